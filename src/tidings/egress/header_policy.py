"""Validation of an endpoint's extra request headers."""

import re
from collections.abc import Mapping

from tidings.core.errors import RequestError

MAX_HEADER_COUNT = 20
MAX_TOTAL_LENGTH = 8192  # the total of all names and values; common servers reject larger headers

_RESERVED_NAMES = {
    *("host", "user-agent", "content-type", "content-length", "content-encoding", "transfer-encoding"),
    *("connection", "keep-alive", "te", "trailer", "upgrade", "expect"),
    *("proxy-authorization", "proxy-connection"),
    *("webhook-id", "webhook-timestamp", "webhook-signature", "webhook-topic"),
    *("svix-id", "svix-timestamp", "svix-signature"),
    *("x-outpost-event-id", "x-outpost-topic", "x-outpost-timestamp", "x-outpost-signature"),
    *("x-route-event-id", "x-route-timestamp", "x-route-signature"),
}
_NAME_PATTERN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}")
_VALUE_PATTERN = re.compile(r"[\t -~]*")


def check_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Validate `headers` and return them with the whitespace around each value stripped, as HTTP does."""
    if len(headers) > MAX_HEADER_COUNT:
        raise _create_header_error(f"An endpoint may have at most {MAX_HEADER_COUNT} extra headers.")
    if sum(len(name) + len(value) for name, value in headers.items()) > MAX_TOTAL_LENGTH:
        raise _create_header_error(f"Extra headers may total at most {MAX_TOTAL_LENGTH:,} characters.")
    seen_names = set()
    for name, value in headers.items():
        if not _NAME_PATTERN.fullmatch(name):  # do not quote `name`: it may contain a secret value
            raise _create_header_error(
                "A header's name must be 1 to 128 letters, digits or symbols such as - and _."
            )
        lowercase_name = name.lower()
        # CGI and WSGI servers treat `_` and `-` alike.
        if lowercase_name.replace("_", "-") in _RESERVED_NAMES:
            raise _create_header_error(f"The header {name} is reserved.")
        if lowercase_name in seen_names:
            raise _create_header_error(f"The header {name} appears more than once.")
        if not _VALUE_PATTERN.fullmatch(value):
            raise _create_header_error(f"The value of {name} must be printable ASCII on one line.")
        seen_names.add(lowercase_name)
    return {name: value.strip() for name, value in headers.items()}


def _create_header_error(message: str) -> RequestError:
    return RequestError("INVALID_HEADER", message)
