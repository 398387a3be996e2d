"""Pure functions for the request and response of the OAuth 2.0 client credentials grant (RFC 6749)."""

import base64
import re
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import msgspec

from tidings.core.receiver_auth import OAuth2Auth

DEFAULT_LIFETIME_SECONDS = 3600.0  # for a response with no `expires_in`
MAX_LIFETIME_SECONDS = 86400.0
# The maximum margins that are subtracted from the server's expiry time to compute `Token.renew_at` and
# `Token.expires_at`.
MAX_RENEWAL_MARGIN_SECONDS = 300.0
MAX_EXPIRY_MARGIN_SECONDS = 30.0
# After one of these statuses, the client retries with its other authentication method: basic authentication
# or credentials in the body. RFC 6749 requires servers to accept the first, but some read only the body.
CLIENT_REJECTED_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED)

_TOKEN_PATTERN = re.compile(r"[!-~]+")
# Only these codes are quoted in an error message, because any other text might echo a credential.
_ERROR_CODES = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope", "invalid_target"),
    *("unauthorized_client", "unsupported_grant_type", "access_denied", "temporarily_unavailable"),
)


class TokenResponseError(Exception):
    """A response has no usable token. The message begins with "responded", and contains no credential."""


class Token(NamedTuple):
    value: str
    renew_at: float  # in monotonic seconds, like `expires_at`
    expires_at: float  # slightly before the server's expiry time, to allow for a request in transit

    def __repr__(self) -> str:
        return "Token(…)"


def format_basic_authorization(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()


def build_token_request(auth: OAuth2Auth, *, uses_basic_auth: bool) -> tuple[dict[str, str], bytes]:
    """Return the headers and body. The client's credentials are in the body unless `uses_basic_auth`."""
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
    fields = {"grant_type": "client_credentials", "scope": auth.scope, "audience": auth.audience}
    if uses_basic_auth:
        headers["Authorization"] = format_basic_authorization(
            quote(auth.client_id, safe=""), quote(auth.client_secret, safe="")
        )
    else:
        fields |= {"client_id": auth.client_id, "client_secret": auth.client_secret}
    return headers, urlencode({name: value for name, value in fields.items() if value}).encode()


def parse_token_response(status: int, body: bytes, requested_at: float) -> Token:
    """Return the response's token, or raise TokenResponseError."""
    members = _decode_members(body)
    if not 200 <= status < 300:
        code = f" ({members['error']})" if members.get("error") in _ERROR_CODES else ""
        raise TokenResponseError(f"responded with status {status}{code}")
    value, token_type = members.get("access_token"), members.get("token_type") or "bearer"
    if not isinstance(value, str) or not _TOKEN_PATTERN.fullmatch(value):
        raise TokenResponseError("responded with no valid `access_token`")
    # The prefix comparison also accepts the variant `BearerToken`.
    if not isinstance(token_type, str) or not token_type.lower().startswith("bearer"):
        raise TokenResponseError("responded with a `token_type` other than `Bearer`")
    lifetime = _parse_lifetime_seconds(members.get("expires_in"))
    expires_at = requested_at + lifetime
    renew_at = expires_at - min(lifetime / 4, MAX_RENEWAL_MARGIN_SECONDS)
    return Token(value, renew_at, expires_at - min(lifetime / 10, MAX_EXPIRY_MARGIN_SECONDS))


def _decode_members(body: bytes) -> dict[str, Any]:
    with suppress(msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return msgspec.json.decode(body, type=dict[str, Any])
    return {}


def _parse_lifetime_seconds(expires_in: Any) -> float:
    """Parse `expires_in`, which some servers send as a string."""
    with suppress(TypeError, ValueError, OverflowError):
        if (seconds := float(expires_in)) > 0:
            return min(max(seconds, 1), MAX_LIFETIME_SECONDS)
    return DEFAULT_LIFETIME_SECONDS
