"""A local receiver that verifies each request's signature, and the responders that choose its status."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from tidings.core.kind import Kind
from tidings.core.verification import verify_signature
from tidings.kinds.registry import KINDS

_CONNECTION_HEADERS = {"host", "connection", "keep-alive"}


@dataclass(frozen=True)
class ReceivedRequest:
    kind: Kind
    headers: Mapping[str, str]
    body: bytes
    verified: bool  # the result of `verify_signature`


class ReceiverResponse(NamedTuple):
    status: int
    note: str | None = None  # printed for the developer, never sent
    retry_after: str | None = None


type Responder = Callable[[ReceivedRequest], Awaitable[ReceiverResponse]]
type RequestLogger = Callable[[ReceivedRequest, ReceiverResponse], None]


def create_application(
    path: str, secret: str, respond: Responder, log_request: RequestLogger
) -> web.Application:
    """Return an application that serves `path/<kind>`. Only validly signed requests reach `respond`."""

    async def handle_request(request: web.Request) -> web.Response:
        kind = KINDS[request.match_info["kind"]]
        body = await request.read()
        verified = verify_signature(kind, secret, request.headers, body, time.time())
        received = ReceivedRequest(kind, request.headers, body, verified)
        response = await respond(received) if verified else ReceiverResponse(401)
        log_request(received, response)
        headers = {"Retry-After": response.retry_after} if response.retry_after else {}
        return web.Response(status=response.status, headers=headers)

    app = web.Application()
    app.router.add_post(f"{path}/{{kind:{'|'.join(KINDS)}}}", handle_request)
    return app


def create_status_responder(status: int) -> Responder:
    async def respond(request: ReceivedRequest) -> ReceiverResponse:
        return ReceiverResponse(status)

    return respond


def create_forwarding_responder(url: str) -> Responder:
    """Return a Responder that forwards each request to `url`, without the headers in _CONNECTION_HEADERS.

    The Responder normally returns the server's status and Retry-After header. It returns 504 on a timeout,
    and 502 on any other ClientError.
    """

    async def respond(request: ReceivedRequest) -> ReceiverResponse:
        headers = CIMultiDict(
            (name, value)
            for name, value in request.headers.items()
            if name.lower() not in _CONNECTION_HEADERS
        )
        try:
            # Open a new connection for each request, because a developer's server restarts often.
            async with aiohttp.request(
                "POST",
                url,
                data=request.body,
                headers=headers,
                skip_auto_headers=("Accept", "Accept-Encoding"),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=request.kind.timeout_seconds),
            ) as response:
                return ReceiverResponse(
                    response.status, "from your server", response.headers.get("Retry-After")
                )
        except TimeoutError:
            return ReceiverResponse(
                504, f"your server did not respond within {request.kind.timeout_seconds:g} s"
            )
        except aiohttp.ClientConnectorError as error:
            return ReceiverResponse(
                502, f"cannot connect to {error.host}:{error.port}. Is your server running?"
            )
        except aiohttp.ClientError as error:
            return ReceiverResponse(502, f"your server sent an invalid response: {error}")

    return respond
