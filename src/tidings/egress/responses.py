"""Pure functions that parse and interpret the status line and headers of an HTTP response."""

import re

from msgspec import Struct
from multidict import CIMultiDict, MultiMapping

# A server may send an unsolicited response when it closes an idle connection. Such a response arrives at most
# one round trip after the request is sent. This limit covers the round trip plus event loop lag.
MAX_IDLE_CLOSE_DELAY_SECONDS = 1.0

_FINAL_STATUS = re.compile(
    rb"(?>HTTP/1\.[01] 1\d\d.*?\n\r?\n)*+HTTP/1\.([01]) +([2-9]\d\d)(?=[ \r\n])", flags=re.DOTALL
)


class Response(Struct, frozen=True, gc=False):
    status: int
    headers: MultiMapping[str]
    closes_connection: bool


def parse_malformed_response(data: bytes) -> Response | None:
    """Recover the final status and every complete header line. Return None if `data` has no status."""
    if not (match := _FINAL_STATUS.match(data)):
        return None
    headers: CIMultiDict[str] = CIMultiDict()
    for line in data[match.end() :].decode("latin-1").split("\n")[1:-1]:
        if line in ("", "\r"):
            break
        name, _, value = line.partition(":")
        headers.add(name.strip(), value.strip(" \t\r"))
    connection_options = headers.get("Connection", "close" if match[1] == b"0" else "")
    return Response(int(match[2]), headers, "close" in connection_options.lower())


def is_idle_close_notice(response: Response, elapsed_seconds: float) -> bool:
    """Return True if `response` might be a notice that the server closed an idle connection.

    Such a notice does not answer the request. It has no `Retry-After` and no request-specific status, such as
    404 or 429. A 408 can be a notice at any time. For other statuses, `elapsed_seconds` must be at most
    MAX_IDLE_CLOSE_DELAY_SECONDS.
    """
    return (
        response.closes_connection
        and (response.status in (400, 408) or response.status >= 500)
        and "Retry-After" not in response.headers
        and (response.status == 408 or elapsed_seconds <= MAX_IDLE_CLOSE_DELAY_SECONDS)
    )
