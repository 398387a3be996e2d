"""Reads request bodies within a size limit, a memory budget and a deadline.

Bytes are counted after decompression. The `Content-Length` header is also checked against the size limit.
"""

import asyncio
from contextlib import AbstractAsyncContextManager
from time import monotonic

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from tidings.core.errors import RequestError

MIB = 1024 * 1024
MAX_BODY_BYTES = 64 * 1024  # for every API route except the publish routes
MAX_PUBLISH_BYTES = 16 * MIB

# The `*_FOR_LARGE_BODY` limits apply while a body larger than `MAX_SMALL_BODY_BYTES` is read. They are lower
# than `MAX_TOTAL_BYTES` and `MAX_CLIENT_BYTES`, so part of each budget is reserved for small bodies.
MAX_SMALL_BODY_BYTES = MIB
MAX_TOTAL_BYTES = 80 * MIB
MAX_TOTAL_BYTES_FOR_LARGE_BODY = 56 * MIB
MAX_CLIENT_BYTES = 36 * MIB
MAX_CLIENT_BYTES_FOR_LARGE_BODY = 32 * MIB

READ_TIMEOUT_SECONDS = 10
MIN_BYTES_PER_SECOND = 64 * 1024


class BodyTooLargeError(RequestError):
    status = 413


class RequestTimeoutError(RequestError):
    status = 408


class OverloadedError(RequestError):
    status = 503


class BodyBudget:
    """Counts the buffered body bytes of in-flight requests, in total and for each client."""

    def __init__(self) -> None:
        self._total_bytes = 0
        self._client_bytes: dict[str, int] = {}

    def read_body(
        self, request: web.Request, client_id: str, max_bytes: int
    ) -> AbstractAsyncContextManager[bytes]:
        """Return a context manager that yields the whole body. Its bytes stay reserved until the block exits.

        Bytes are counted as they arrive, so a stalled upload reserves only the bytes received so far.
        Raises a `RequestError` if the body exceeds `max_bytes` or the budget, times out, or is malformed.
        """
        return _BodyReader(self, request, client_id, max_bytes)

    def reserve_bytes(self, client_id: str, byte_count: int, body_bytes: int) -> None:
        """Reserve `byte_count` more bytes for `client_id`, or raise `OverloadedError` if they exceed a limit.

        `body_bytes` is a lower bound on the size of the whole body. If it exceeds `MAX_SMALL_BODY_BYTES`,
        the `*_FOR_LARGE_BODY` limits apply.
        """
        is_large = body_bytes > MAX_SMALL_BODY_BYTES
        max_client_bytes = MAX_CLIENT_BYTES_FOR_LARGE_BODY if is_large else MAX_CLIENT_BYTES
        max_total_bytes = MAX_TOTAL_BYTES_FOR_LARGE_BODY if is_large else MAX_TOTAL_BYTES
        if (client_bytes := self._client_bytes.get(client_id, 0) + byte_count) > max_client_bytes:
            raise OverloadedError(
                "UNAVAILABLE",
                f"Your concurrent request bodies exceed {max_client_bytes // MIB} MiB. "
                "This request had no effect. Retry with fewer concurrent requests.",
            )
        if self._total_bytes + byte_count > max_total_bytes:
            raise OverloadedError(
                "UNAVAILABLE",
                "The server is reading too many request bodies. This request had no effect. Retry it.",
            )
        self._client_bytes[client_id] = client_bytes
        self._total_bytes += byte_count

    def release_bytes(self, client_id: str, byte_count: int) -> None:
        self._total_bytes -= byte_count
        if client_bytes := self._client_bytes.pop(client_id, 0) - byte_count:
            self._client_bytes[client_id] = client_bytes


class _BodyReader:
    """The context manager of `BodyBudget.read_body`. A class is faster than `asynccontextmanager`."""

    def __init__(self, budget: BodyBudget, request: web.Request, client_id: str, max_bytes: int) -> None:
        self._budget, self._request, self._client_id, self._max_bytes = budget, request, client_id, max_bytes
        self._reserved_bytes = 0

    async def __aenter__(self) -> bytes:
        content, declared_bytes = self._request.content, self._request.content_length or 0
        _check_size(declared_bytes, self._max_bytes)
        chunks: list[bytes] = []
        try:
            deadline = monotonic() + READ_TIMEOUT_SECONDS
            while not content.at_eof():
                chunk = await _read_chunk(content, deadline)
                body_bytes = self._reserved_bytes + len(chunk)
                _check_size(body_bytes, self._max_bytes)
                self._budget.reserve_bytes(self._client_id, len(chunk), max(body_bytes, declared_bytes))
                self._reserved_bytes = body_bytes
                chunks.append(chunk)
                deadline = extend_deadline(deadline, monotonic(), len(chunk))
            return b"".join(chunks)
        except BaseException:
            await self.__aexit__()
            raise
        finally:
            chunks.clear()  # an exception's traceback keeps this frame alive

    async def __aexit__(self, *_: object) -> None:
        self._budget.release_bytes(self._client_id, self._reserved_bytes)


def extend_deadline(deadline: float, now: float, byte_count: int) -> float:
    """Extend `deadline` by `byte_count / MIN_BYTES_PER_SECOND` seconds.

    The result is at most READ_TIMEOUT_SECONDS after `now`.
    """
    return min(deadline + byte_count / MIN_BYTES_PER_SECOND, now + READ_TIMEOUT_SECONDS)


def _check_size(body_bytes: int, max_bytes: int) -> None:
    if body_bytes > max_bytes:
        raise BodyTooLargeError("BODY_TOO_LARGE", f"The body may be at most {max_bytes // 1024:,} KiB.")


async def _read_chunk(content: StreamReader, deadline: float) -> bytes:
    try:
        if chunk := content.read_nowait():
            return chunk
        async with asyncio.timeout(deadline - monotonic()):
            return await content.readany()
    except TimeoutError:
        raise RequestTimeoutError(
            "REQUEST_TIMEOUT",
            f"The body stalled for {READ_TIMEOUT_SECONDS} s, or arrived at under "
            f"{MIN_BYTES_PER_SECOND // 1024} KiB a second.",
        ) from None
    except web.RequestPayloadError, ConnectionError:
        raise RequestError("INVALID_REQUEST", "The body does not match its length or encoding.") from None


@web.middleware
async def close_connection_if_body_unread(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Close the connection after the response if `handler` returns before the whole body has arrived."""
    response = await handler(request)
    if not request.content.is_eof():
        response.force_close()
        if "Content-Encoding" in request.headers:
            # aiohttp drains the rest of the body. Closing the protocol skips decompressing those bytes.
            request.protocol.close()
    return response
