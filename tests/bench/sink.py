"""The benchmarks' receiver: a minimal HTTPS server on many ports, in its own process."""

import asyncio
import gc
import math
import multiprocessing
import os
import random
import re
import resource
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

import uvloop

from tidings.local.certificates import LocalCA

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n"
# The response latency in seconds, by behavior.
LATENCIES = {
    b"slow": lambda: 0.1,
    b"flaky": lambda: 0.2,
    b"jittery": lambda: random.lognormvariate(math.log(0.2), 0.5),
    b"very-slow": lambda: 3,
    b"flakier": lambda: 0.13,
    b"erratic": lambda: random.lognormvariate(math.log(0.3), 0.8),
}
FAILURE_SHARES = {b"flaky": 0.01, b"flakier": 0.03}  # the share of requests that get a 503
_LENGTH_PATTERN = re.compile(rb"Content-Length: (\d+)")
_EVENT_ID_PATTERN = re.compile(rb"(?:Event-Id|webhook-id): ([^\r]+)")
_ITEM_ID_PATTERN = re.compile(rb'[\[,]{"id":"([^"]+)"')
_SENT_AT_PATTERN = re.compile(rb'"sent": ?([\d.]+)')


@dataclass
class DeliveryStats:
    """The distinct deliveries to one group of endpoints."""

    delivery_keys: set = field(default_factory=set)
    failed_keys: set = field(default_factory=set)
    count: int = 0  # the size of `delivery_keys` at the last query
    last_received_at: float = 0.0
    latencies: list = field(default_factory=list)  # of the deliveries whose body has a `sent` time
    connections: int = 0
    duplicate_count: int = 0


class Connection(asyncio.Protocol):
    """Request paths have the form `/<behavior>/<group>/<endpoint>`.

    A behavior is `ok`, `hang`, a key of LATENCIES, `batch`, or `stuck`, which fails the message key `stuck`.
    """

    def __init__(self, stats_by_group):
        self.stats_by_group = stats_by_group
        self.buffer = b""
        self.is_new = True

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        data = self.buffer = self.buffer + data
        headers_end = data.find(b"\r\n\r\n")
        if headers_end < 0 or len(data) < headers_end + 4 + int(
            _LENGTH_PATTERN.search(data, 0, headers_end)[1]
        ):
            return
        self.buffer = b""
        _, behavior, group, endpoint = data[5 : data.index(b" ", 5)].split(b"/")
        if behavior == b"hang":
            return
        stats = self.stats_by_group[group.decode()]
        key = endpoint + _EVENT_ID_PATTERN.search(data, 0, headers_end)[1]
        stats.connections += self.is_new
        self.is_new = False
        if behavior == b"batch":
            stats.delivery_keys.update(_ITEM_ID_PATTERN.findall(data, headers_end))
            stats.last_received_at = time.time()
            self.transport.write(OK)
            return
        if behavior == b"stuck" and b'"key":"stuck"' in data:
            self.transport.write(UNAVAILABLE)
            return
        response = OK
        if random.random() < FAILURE_SHARES.get(behavior, 0) and key not in stats.failed_keys:
            stats.failed_keys.add(key)  # only once, since a second retry would come a minute later
            response = UNAVAILABLE
        if key in stats.delivery_keys:
            stats.duplicate_count += 1
        elif response is OK:
            stats.delivery_keys.add(key)
            stats.last_received_at = time.time()
            if match := _SENT_AT_PATTERN.search(data, headers_end):
                stats.latencies.append(stats.last_received_at - float(match[1]))
        if behavior in LATENCIES:
            asyncio.get_running_loop().call_later(LATENCIES[behavior](), self.send_response, response)
        else:
            self.transport.write(OK)

    def send_response(self, response):
        if not self.transport.is_closing():
            self.transport.write(response)


async def _serve_requests(pipe, directory, port_count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    loop = asyncio.get_running_loop()
    stats_by_group = defaultdict(DeliveryStats)
    context = LocalCA(directory).create_server_context()
    context.num_tickets = 1  # enough to resume a session
    servers = [
        await loop.create_server(lambda: Connection(stats_by_group), "127.0.0.1", 0, ssl=context, backlog=512)
        for _ in range(port_count)
    ]
    # A collection would scan every connection and delivery key, and add its pause to the latencies.
    gc.freeze()
    gc.set_threshold(1_000_000)
    pipe.send([server.sockets[0].getsockname()[1] for server in servers])

    def handle_query():
        try:
            group, is_final = pipe.recv()
        except EOFError:
            os._exit(0)
        stats = stats_by_group.pop(group) if is_final else stats_by_group[group]
        stats.count = len(stats.delivery_keys)
        pipe.send(replace(stats, delivery_keys=None) if is_final else stats.count)

    loop.add_reader(pipe.fileno(), handle_query)
    await asyncio.Future()


def _run_server(*arguments):
    uvloop.run(_serve_requests(*arguments))


class Sink:
    def __init__(self, directory, port_count):
        self.ca = LocalCA(directory)
        self._pipe, child_pipe = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_run_server, args=(child_pipe, directory, port_count), daemon=True
        )
        self.process.start()
        self.hosts = [f"localhost:{port}" for port in self._pipe.recv()]

    def build_url(self, number, group, behavior="ok"):
        return f"https://{self.hosts[number % len(self.hosts)]}/{behavior}/{group}/{number}"

    def _query_server(self, group, is_final):
        self._pipe.send((group, is_final))
        return self._pipe.recv()

    async def wait_for_deliveries(self, group, count):
        """Returns the group's DeliveryStats, once `count` distinct deliveries have been received."""
        await self.wait_for_count(group, count)
        return self.pop_stats(group)

    def pop_stats(self, group):
        """Returns the group's DeliveryStats, and resets them."""
        return self._query_server(group, True)

    async def wait_for_count(self, group, count):
        received_count, last_progress_at = 0, time.monotonic()
        while received_count < count:
            await asyncio.sleep(0.1)
            if (new_count := self._query_server(group, False)) > received_count:
                received_count, last_progress_at = new_count, time.monotonic()
            assert time.monotonic() - last_progress_at < 60, f"{group}: stuck at {received_count} of {count}"
