"""A TCP proxy on loopback that adds latency between the engine and the tests' PostgreSQL."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit


class DelayProxy:
    """`url` is `target_url` through the proxy. `round_trip_seconds` may be changed while it runs."""

    def __init__(self, target_url, round_trip_seconds=0.0):
        self._target, self.round_trip_seconds = urlsplit(target_url), round_trip_seconds
        self._tasks = set()
        self.request_count = 0  # chunks from clients, which for small queries are round trips

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve_client, "127.0.0.1", 0)
        login, port = self._target.netloc.rpartition("@")[0], self._server.sockets[0].getsockname()[1]
        self.url = self._target._replace(netloc=f"{login}@127.0.0.1:{port}").geturl()
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.drop_connections()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def drop_connections(self):
        for task in self._tasks:
            task.cancel()

    async def _serve_client(self, client_reader, client_writer):
        self._tasks.add(asyncio.current_task())
        server_reader, server_writer = await asyncio.open_connection(self._target.hostname, self._target.port)
        try:
            with suppress(asyncio.CancelledError):
                await asyncio.gather(
                    self._forward_bytes(client_reader, server_writer, from_client=True),
                    self._forward_bytes(server_reader, client_writer, from_client=False),
                )
        finally:
            client_writer.close()
            server_writer.close()

    async def _forward_bytes(self, reader, writer, from_client):
        loop, queue = asyncio.get_running_loop(), asyncio.Queue()

        async def read_chunks():
            with suppress(ConnectionError):
                while chunk := await reader.read(65536):
                    self.request_count += from_client
                    queue.put_nowait((loop.time() + self.round_trip_seconds / 2, chunk))
            queue.put_nowait((0, b""))

        async def write_chunks():
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - loop.time())
                writer.write(item[1])
            writer.close()

        await asyncio.gather(read_chunks(), write_chunks())
