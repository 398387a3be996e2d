"""Builds the API's JSON responses."""

from functools import lru_cache
from http import HTTPStatus

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.helpers import rfc822_formatted_time
from aiohttp.http import SERVER_SOFTWARE

from tidings.admission.controller import add_retry_after
from tidings.core.error_codes import ErrorDetail, ErrorResponse

_JSON_HEADERS = {"Content-Type": "application/json", "Cache-Control": "no-store"}


def build_json_response(value: object, status: int) -> web.Response:
    if status == 204:
        return web.Response(status=status)
    return web.Response(body=msgspec.json.encode(value), status=status, headers=_JSON_HEADERS)


def build_error_response(status: int, code: str, message: str, index: int | None = None) -> web.Response:
    response = build_json_response(ErrorResponse(ErrorDetail(code, message, index)), status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    add_retry_after(response)
    return response


def get_cached_json_response(request: web.Request, value: object, status: int) -> web.StreamResponse:
    """Like `build_json_response`, for a small `value` that many requests share. Do not modify the result.

    The body of `request` must have been read. Only a persistent HTTP/1.1 connection gets a cached response,
    because a response on any other connection may need a `Connection` header.
    """
    if request.keep_alive and request.version == HttpVersion11:
        return _serialize_response(msgspec.json.encode(value), status, rfc822_formatted_time())
    return build_json_response(value, status)


@lru_cache(maxsize=16)
def _serialize_response(body: bytes, status: int, date: str) -> web.StreamResponse:
    headers = {**_JSON_HEADERS, "Content-Length": len(body), "Date": date, "Server": SERVER_SOFTWARE}
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        *(f"{name}: {headers[name]}" for name in headers),
    ]
    return _SerializedResponse(status, "\r\n".join([*lines, "", ""]).encode() + body)


class _SerializedResponse(web.StreamResponse):
    """Writes `message` unchanged. Concurrent requests can share an instance: it has no per-request state."""

    def __init__(self, status: int, message: bytes) -> None:
        super().__init__(status=status)
        self._message = message

    @property
    def keep_alive(self) -> bool:
        return True

    async def prepare(self, request: web.BaseRequest) -> None:
        await request.writer.write_eof(self._message)

    async def write_eof(self, data: bytes = b"") -> None:
        """Do nothing, because `prepare` writes the body too."""
