"""One HTTP/1.1 connection, serialized and parsed by aiohttp.

This module bypasses `ClientSession`, which spends most of a request's CPU time on features that are not
needed here: redirects, cookies, decompression, pool queueing, and the environment's proxies and credentials.

To end a connection, call `abort`. `close` waits for the peer's TLS close_notify, so it must have a deadline.
"""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import cast

from aiohttp import ClientError, EofStream, StreamReader
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from aiohttp.http_writer import _serialize_headers

from tidings.egress import upload
from tidings.egress.errors import (
    CLOSED_AFTER_HANDSHAKE,
    HandshakeRejectedError,
    ReceiverError,
    describe_cause,
    is_certificate_alert,
)
from tidings.egress.responses import Response, parse_malformed_response

MAX_RESPONSE_BYTES = 16 * 1024  # including headers
# `finish_response` waits at most this long for the response body, so that the connection can be reused.
# A longer wait would cost more than a new handshake.
BODY_TIMEOUT_SECONDS = 0.1
BASE_MEMORY_BYTES = 64 * 1024  # memory that a TLS connection uses before its first request
# A request of up to this size fits in one TLS record. A receiver decrypts only whole records, so it reads all
# of such a request before it responds.
MAX_TLS_RECORD_BYTES = 16 * 1024
# The maximum number of excess response bytes to read and discard during the upload of a request that is
# larger than one TLS record. The connection is aborted at this limit.
MAX_DISCARDED_BYTES = 4 * 1024 * 1024

_INVALID_HTTP_MESSAGE = "the response is not valid HTTP"
_CONNECTION_ERRORS = (HttpProcessingError, ClientError, EofStream, OSError)


class Connection(ResponseHandler):
    def __init__(self, peer: str, lower_transports: upload.TransportStack = ()) -> None:
        super().__init__(asyncio.get_running_loop())
        self.set_response_params(
            read_until_eof=True, auto_decompress=False, max_field_size=MAX_RESPONSE_BYTES
        )
        self.peer = peer
        self.memory_bytes = BASE_MEMORY_BYTES
        self.on_lost: Callable[[], None] | None = None
        self.transports = lower_transports
        self.ssl_object: ssl.SSLObject | None = None
        self._disconnect_error: BaseException | None = None
        self._needs_graceful_close = False
        # How many more response bytes may be discarded. 0 if the request fits in one TLS record.
        self._discardable_bytes = 0
        self._raw_response = b""  # the raw bytes of the current response, for `_recover_response`
        self._remaining_response_bytes = 0  # 0 except while a response is expected
        self._body: StreamReader | None = None
        # `_deadline` is the current request's deadline. `_timer_deadline` is when `_timeout_handle` fires.
        self._deadline = self._timer_deadline = inf
        self._timeout_handle: asyncio.TimerHandle | None = None

    def __bool__(self) -> bool:
        return True  # the base class is a queue, which is falsy while empty

    async def request(
        self,
        request_line: str,
        headers: dict[str, str],
        body: bytes,
        deadline: float = inf,
        max_response_bytes: int = MAX_RESPONSE_BYTES,
    ) -> Response:
        """Send a request and return the response's status and headers. `deadline` is in monotonic seconds.

        Raises ReceiverError if no valid status arrives, and TimeoutError at `deadline`. The connection is
        aborted on any exception.
        """
        self._raw_response = b""
        self._remaining_response_bytes = max_response_bytes
        # `memory_bytes` includes the largest body sent so far, because OpenSSL's buffer never shrinks.
        self.memory_bytes = max(self.memory_bytes, BASE_MEMORY_BYTES + len(body))
        try:
            data = _serialize_headers(request_line, headers) + body  # type: ignore[arg-type]
            is_multi_record = len(data) > MAX_TLS_RECORD_BYTES
            self._needs_graceful_close = False
            self._discardable_bytes = MAX_DISCARDED_BYTES if is_multi_record else 0
            self._deadline = deadline
            if deadline < self._timer_deadline:
                self._schedule_timeout(deadline)
            response = await self._send_and_receive(data)
            self._deadline = inf
            if is_multi_record:
                await self._finish_upload(response, deadline)
        except BaseException:
            self.abort()
            raise
        return response

    async def read_body(self, min_bytes: int, deadline: float) -> tuple[bytes, bool]:
        """Read at least `min_bytes` of the response body. Stop early on EOF, on an error, or at `deadline`.

        Returns the bytes, and whether they are the whole body.
        """
        content = b""
        with suppress(Exception):
            async with asyncio.timeout(deadline - monotonic()):
                while self._body and len(content) < min_bytes:
                    if not (chunk := await self._body.readany()):
                        return content, True
                    content += chunk
        return content, False

    async def finish_response(self, deadline: float) -> None:
        """Discard the response body. If the connection is not reusable, abort it."""
        body, self._body = self._body, None
        try:
            if body is not None and not body.is_eof() and self.is_connected() and not self._should_close:
                with suppress(Exception):  # the status alone determines the result
                    async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                        await body.wait_eof()
            if self._needs_graceful_close and self.should_close:
                await self._close_gracefully(deadline)
        finally:
            self._raw_response = b""
            self._remaining_response_bytes = self._discardable_bytes = 0
            if self.should_close:
                self.abort()

    async def _send_and_receive(self, data: bytes) -> Response:
        try:
            if not self.is_connected():
                raise ConnectionResetError
            # Defer the write to the next event loop iteration, so that the writes of all connections run
            # together. A system call after each request would evict this code from the CPU's caches, and use
            # 10% more CPU.
            self._loop.call_soon(self._write_request, data)
            message, self._body = await self.read()
            while 100 <= message.code < 200 and message.code != 101:
                message, self._body = await self.read()
        except TimeoutError:
            raise
        except _CONNECTION_ERRORS as error:
            self.force_close()
            return self._recover_response(error)
        if message.code < 100:
            raise ReceiverError(_INVALID_HTTP_MESSAGE)
        return Response(message.code, message.headers, message.should_close)

    def _write_request(self, data: bytes) -> None:
        """Write `data` without draining the buffer, because a receiver may respond before reading it all."""
        if self.transport is not None and not self.transport.is_closing():
            self.transport.write(data)

    async def _finish_upload(self, response: Response, deadline: float) -> None:
        """If `response` is a 2xx, wait until the rest of the request body is sent.

        For any status, abort the connection if bytes remain unsent.
        """
        try:
            if 200 <= response.status < 300:
                self._needs_graceful_close = True
                await upload.wait_until_sent(self.transports, lambda: self.transport is not None, deadline)
        finally:
            if self.transport is not None and upload.count_unsent_bytes(self.transports):
                upload.discard_unsent_bytes(self.transports)
                self.abort()

    async def _close_gracefully(self, deadline: float) -> None:
        """Close the connection, and wait until `deadline` for the peer's close_notify.

        The wait delays the TCP FIN, because some servers discard their unread input when they receive a FIN.
        """
        if self.transport is None or (closed := self.closed) is None:
            return
        if not self.transport.is_closing():
            self.transport.close()
        with suppress(ClientError, TimeoutError):
            await asyncio.wait_for(closed, deadline - monotonic())

    def _schedule_timeout(self, deadline: float) -> None:
        """Reschedule the timer that this connection's requests share.

        A timer per request would cost 10% more CPU.
        """
        if self._timeout_handle:
            self._timeout_handle.cancel()
        self._timer_deadline = deadline
        self._timeout_handle = (
            None if deadline == inf else self._loop.call_later(deadline - monotonic(), self._check_deadline)
        )

    def _check_deadline(self) -> None:
        if monotonic() < self._deadline:
            self._schedule_timeout(self._deadline)
        else:
            self.set_exception(TimeoutError())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transports = (*self.transports, cast(asyncio.Transport, transport))
        self.ssl_object = transport.get_extra_info("ssl_object")

    def data_received(self, data: bytes) -> None:
        accepted = data[: self._remaining_response_bytes]
        self._remaining_response_bytes -= len(accepted)
        self._raw_response += accepted
        super().data_received(accepted)
        if len(accepted) < len(data) or self.exception():
            self._discardable_bytes -= len(data)
            if self._discardable_bytes <= 0:
                self.abort()
            else:
                self._remaining_response_bytes = 0
                self.set_exception(HttpProcessingError())

    def connection_lost(self, exc: BaseException | None) -> None:
        self._disconnect_error = exc
        super().connection_lost(exc)
        self._schedule_timeout(inf)
        if self.on_lost:
            self.on_lost()
            self.on_lost = None

    def _recover_response(self, error: Exception) -> Response:
        """Return the response if its status line arrived, even if the rest is malformed or truncated.

        If no status line arrived, raise a ReceiverError that describes `error`.
        """
        if response := parse_malformed_response(self._raw_response):
            return response
        if self._raw_response:
            raise ReceiverError(_INVALID_HTTP_MESSAGE)
        # In TLS 1.3 the client's handshake ends before the server has checked for a client certificate.
        if isinstance(self._disconnect_error, ssl.SSLError):
            error = self._disconnect_error
            raise (HandshakeRejectedError if is_certificate_alert(error) else ReceiverError)(
                describe_cause(error)
            )
        if self._lacks_tls13_ticket():
            raise HandshakeRejectedError(CLOSED_AFTER_HANDSHAKE)
        raise ReceiverError(
            describe_cause(error) if isinstance(error, OSError) else "the connection was closed"
        )

    def _lacks_tls13_ticket(self) -> bool:
        """Return True if this is a TLS 1.3 connection that has received no session ticket.

        Most TLS 1.3 servers send a session ticket as soon as they have accepted the handshake.
        """
        if self.ssl_object is None or self.ssl_object.version() != "TLSv1.3":
            return False
        session = self.ssl_object.session
        return session is None or not session.has_ticket
