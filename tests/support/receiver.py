"""An HTTPS server on loopback. Each MockEndpoint is one URL with its own responses and request log."""

import asyncio
import json
import socket
import time
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from aiohttp import web

from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS, wait_until

HANG = "hang"  # as a response: send nothing until `MockEndpoint.release`
PORT_COUNT = 64


@dataclass
class Request:
    at: float
    path: str  # with its query, as sent
    headers: object  # case-insensitive
    body: bytes

    @cached_property
    def json(self):
        return json.loads(self.body)

    @property
    def id(self):
        return self.headers.get("webhook-id") or self.headers["X-Route-Event-Id"]


@dataclass
class MockEndpoint:
    """A response is a status, `(status, headers)`, a `web.Response`, `HANG`, or a function from the request
    to one of these."""

    origin: str
    url: str
    responses: deque  # consumed in order
    default_response: object  # used once `responses` is empty
    requests: list = field(default_factory=list)
    hanging_count: int = 0
    _release_status: int = 200
    _released: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait_for_requests(self, count=1, where=lambda request: True, timeout=DEFAULT_TIMEOUT_SECONDS):
        """Returns the requests that satisfy `where`, once there are at least `count`."""
        try:
            await wait_until(lambda: sum(map(where, self.requests)) >= count, timeout)
        except AssertionError:
            raise AssertionError(
                f"expected {count} requests, received {sum(map(where, self.requests))}"
            ) from None
        return [request for request in self.requests if where(request)]

    def release(self, status=200):
        """Responds with `status` to every request that is hanging."""
        self._release_status = status
        self._released.set()
        self._released = asyncio.Event()

    async def handle_request(self, request):
        self.requests.append(request)
        response = self.responses.popleft() if self.responses else self.default_response
        response = response(request) if callable(response) else response
        if response == HANG:
            self.hanging_count += 1
            try:
                await self._released.wait()
            finally:
                self.hanging_count -= 1
            response = self._release_status
        if isinstance(response, web.Response):
            return response
        status, headers = response if isinstance(response, tuple) else (response, None)
        return web.Response(status=status, headers=headers)


class Receiver:
    def __init__(self, ca):
        self.ca = ca
        self._sockets = [socket.create_server(("127.0.0.1", 0), backlog=2048) for _ in range(PORT_COUNT)]
        self.hosts = [f"localhost:{server_socket.getsockname()[1]}" for server_socket in self._sockets]
        self.origin = f"https://{self.hosts[0]}"  # approved in every test engine
        self._spare_hosts = iter(self.hosts[1:])
        self._endpoints = {}
        self._counter = count()

    def create_endpoint(self, *responses, default_response=200, own_origin=False):
        """With `own_origin`, the endpoint is on a separate port, whose origin is not approved."""
        origin = f"https://{next(self._spare_hosts)}" if own_origin else self.origin
        name = f"in{next(self._counter)}"
        self._endpoints[name] = MockEndpoint(origin, f"{origin}/{name}", deque(responses), default_response)
        return self._endpoints[name]

    async def _dispatch_request(self, raw_request):
        request = Request(
            time.time(), raw_request.raw_path, raw_request.headers, await raw_request.content.read()
        )
        return await self._endpoints[raw_request.path.split("/")[1]].handle_request(request)

    async def __aenter__(self):
        server = web.Server(self._dispatch_request, access_log=None, handler_cancellation=True)
        self._runner, context = (
            web.ServerRunner(server, shutdown_timeout=0.1),
            self.ca.create_server_context(),
        )
        await self._runner.setup()
        for server_socket in self._sockets:
            await web.SockSite(self._runner, server_socket, ssl_context=context, backlog=2048).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
