"""Extends aiohttp's server with a timeout for request headers, and a fast path for the busiest routes.

aiohttp's `keepalive_timeout` is too long to use as the header timeout, because it must exceed a load
balancer's idle timeout.
"""

import asyncio
from collections.abc import Awaitable
from typing import cast

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

HEADER_TIMEOUT_SECONDS = 10
# A connection buffers up to twice this size before a handler reads the body. The buffered bytes are not
# counted towards any memory quota.
READ_BUFFER_BYTES = 32 * 1024

# Handlers by method and exact request target. They bypass the router and the middlewares, so their requests
# have no `match_info` or `app`. Register the same routes with the router too, because it handles a request
# whose target is not an exact match or that has an `Expect` header.
DIRECT_ROUTES = web.AppKey[dict[tuple[str, str], Handler]]("direct_routes")

_TIMEOUT_BODY = (
    b'{"error":{"code":"REQUEST_TIMEOUT","message":"The request headers did not arrive within %d s."}}'
    % HEADER_TIMEOUT_SECONDS
)
_TIMEOUT_RESPONSE = (
    b"HTTP/1.1 408 Request Timeout\r\nContent-Type: application/json\r\nConnection: close\r\n"
    b"Content-Length: %d\r\n\r\n%b" % (len(_TIMEOUT_BODY), _TIMEOUT_BODY)
)


def install_direct_routes(server: web.Server, app: web.Application) -> None:
    """Make `server` call the handlers in `app[DIRECT_ROUTES]`, if there are any."""
    handlers, handle_with_router = app.get(DIRECT_ROUTES, {}), server.request_handler

    def dispatch_request(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        handler = handlers.get((request.method, request.raw_path))
        if handler is None or hdrs.EXPECT in request.headers:  # the router sends `100 Continue`
            return handle_with_router(request)
        return handler(cast("web.Request", request))

    server.request_handler = dispatch_request


class HeaderTimeoutProtocol(web.RequestHandler):
    """Responds 408 if a request's headers do not arrive within HEADER_TIMEOUT_SECONDS.

    The timeout starts when the connection opens, and again at the first byte of each later request. aiohttp's
    `_waiter` future is pending until a request's headers are complete.
    """

    _timed_waiter: asyncio.Future[None] | None = None  # the last `_waiter` for which a timer was started

    def __init__(self, server: web.Server) -> None:
        loop = asyncio.get_running_loop()
        # aiohttp documents `access_log=None` as disabling the log, but its type hint does not allow None.
        super().__init__(server, loop=loop, access_log=None, read_bufsize=READ_BUFFER_BYTES)  # type: ignore[arg-type]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._start_header_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if data.lstrip(b"\r\n"):  # some clients send an empty line after a body
            self._start_header_timer()

    def _start_header_timer(self) -> None:
        waiter = self._waiter
        if waiter is not None and not waiter.done() and waiter is not self._timed_waiter:
            self._timed_waiter = waiter
            timer = self._loop.call_later(HEADER_TIMEOUT_SECONDS, self._close_if_waiting, waiter)
            waiter.add_done_callback(lambda _: timer.cancel())

    def _close_if_waiting(self, waiter: asyncio.Future[None]) -> None:
        if not waiter.done() and self.transport is not None:
            self.transport.write(_TIMEOUT_RESPONSE)
            self.force_close()
