"""Scriptable mock receivers, proxies and DNS resolvers, all on loopback."""

import asyncio
import functools
import inspect
import re
import socket
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil
import uvloop

from tidings.egress.client import Client
from tidings.local.certificates import LocalCA
from tidings.settings import Settings

HOST_NAME = "shop.test"
OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
SECRET = "s3cr3t"
LONG_TIMEOUT_SECONDS = 20  # for operations that are expected to succeed
SHORT_TIMEOUT_SECONDS = 0.4  # for operations that are expected to time out


class Peer:
    """The server's end of one connection."""

    def __init__(self, server, reader, writer):
        self.server, self.reader, self.writer = server, reader, writer

    async def read(self):
        header_block = await self.reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"Content-Length: (\d+)", header_block)
        request = header_block + await self.reader.readexactly(int(length[1]) if length else 0)
        self.server.requests.append(request)
        return request

    async def write(self, data):
        self.writer.write(data)
        await self.writer.drain()


class MockServer:
    def __init__(self):
        self.requests = []
        self.connection_count = 0
        self.open_writers = set()

    def get_url(self, path_and_query="/hook", host=HOST_NAME):
        return f"https://{host}:{self.port}{path_and_query}"

    def stop(self):
        self.listener.close()
        for writer in self.open_writers:
            writer.transport.abort()


def respond_with(response=OK_RESPONSE):
    async def handler(peer):
        while True:
            await peer.read()
            await peer.write(response)

    return handler


def respond_and_close(response):
    async def handler(peer):
        await peer.read()
        await peer.write(response)
        peer.writer.close()
        await peer.writer.wait_closed()

    return handler


async def never_respond(_=None):
    await asyncio.Event().wait()


async def serve_tunnel(peer, established_response=b"HTTP/1.1 200 Connection established\r\n\r\n"):
    """Act as a CONNECT proxy that accepts only loopback destinations."""
    match = re.match(rb"CONNECT (127\.0\.0\.\d+):(\d+) ", await peer.read())
    if not match:
        return await peer.write(b"HTTP/1.1 400 No\r\nContent-Length: 0\r\n\r\n")
    try:
        reader, writer = await asyncio.open_connection(match[1].decode(), int(match[2]))
    except OSError:
        return await peer.write(b"HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n")

    async def copy(source, sink):
        with suppress(OSError, RuntimeError):
            while data := await source.read(65536):
                sink.write(data)
        sink.close()

    await peer.write(established_response)
    await asyncio.gather(copy(peer.reader, writer), copy(reader, peer.writer))
    return None


class MockNetwork:
    """The servers and DNS records of one test. `dns` maps a name, or `*`, to addresses or a coroutine
    function."""

    def __init__(self, directory):
        self.directory = directory
        self.ca = LocalCA(directory)
        self.dns = {HOST_NAME: ["127.0.0.1"], "*": []}
        self.queried_names = []
        self.handlers = []  # the event loop references tasks weakly, so blocked handlers would be collected
        self.stack = AsyncExitStack()

    async def resolve(self, name):
        self.queried_names.append(name)
        addresses = self.dns.get(name, self.dns["*"])
        return await addresses() if callable(addresses) else addresses

    async def start_server(self, handler=None, *, tls=True, host="127.0.0.1", port=0):
        server, handler = MockServer(), handler or respond_with()

        async def handle(reader, writer):
            self.handlers.append(asyncio.current_task())
            server.connection_count += 1
            server.open_writers.add(writer)
            with suppress(OSError, EOFError, RuntimeError, asyncio.CancelledError):
                await handler(Peer(server, reader, writer))
            server.open_writers.discard(writer)
            writer.transport.abort()

        context = self.ca.create_server_context(HOST_NAME) if tls is True else tls or None
        server.listener = await asyncio.start_server(handle, host, port, ssl=context, backlog=1024)
        server.port = server.listener.sockets[0].getsockname()[1]
        self.stack.callback(server.stop)
        return server

    def create_refusing_server(self, host="127.0.0.1", port=0):
        """Bind a port without listening, so that connections to it are refused."""
        server = MockServer()
        server.socket = self.stack.enter_context(socket.socket())
        server.socket.bind((host, port))
        server.port = server.socket.getsockname()[1]
        return server

    def create_black_hole(self, host="127.0.0.1", port=0):
        """Return a listener with a full accept queue, so that connecting to it hangs."""
        server = self.create_refusing_server(host, port)
        server.socket.listen(0)
        self.stack.enter_context(socket.create_connection((host, server.port)))
        return server

    async def create_client(self, *servers, names=(HOST_NAME,), resolver=None, **settings):
        """Return a Client for which the port of each of `servers` is exempt under each of `names`."""
        settings = Settings(
            kafka_brokers=(),
            database_url="",
            egress_exempt=tuple(f"{name}:{server.port}" for server in servers for name in names),
            **{"ca_file": str(self.ca.ca_file), **settings},
        )
        return await self.stack.enter_async_context(Client(settings, dns_lookup=resolver or self.resolve))

    async def post_once(self, server, timeout=LONG_TIMEOUT_SECONDS, **settings):
        """Send a request with SECRET in its path, query and headers, and check that the result omits it."""
        client = await self.create_client(server, **settings)
        url = server.get_url(f"/{SECRET}?token={SECRET}")
        result = await client.post(url, {"Authorization": SECRET}, b"{}", timeout)
        assert SECRET not in repr(result)
        assert (result.status is None) == (result.failure is not None) == (result.error is not None)
        assert all(
            text.isascii() and text.isprintable() for text in (result.error, result.retry_after) if text
        )
        return result


def with_mock_network(test):
    """Run `test` on uvloop, as the sender runs, with a MockNetwork as its first argument.

    The test fails on any exception that the event loop would only log.
    """

    async def run(directory, arguments):
        logged_errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: logged_errors.append(context))
        network = MockNetwork(directory)
        async with network.stack:
            await test(network, **arguments)
        assert not logged_errors, logged_errors[0]

    @functools.wraps(test)
    def wrapper(**arguments):
        with tempfile.TemporaryDirectory() as directory:
            uvloop.run(run(Path(directory), arguments))

    signature = inspect.signature(test)
    wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return wrapper


async def post(client, url, timeout=LONG_TIMEOUT_SECONDS, body=b"{}"):
    return await client.post(url, {}, body, timeout)


def count_sockets_to(server):
    return sum(
        bool(connection.raddr) and connection.raddr.port == server.port
        for connection in psutil.Process().net_connections("tcp")
    )


async def wait_for_condition(condition):
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110 (socket state has no event to wait on)
            await asyncio.sleep(0.01)
