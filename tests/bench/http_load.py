"""Publishers that send one record in each HTTP request. They share the cores, so they must be cheap."""

import asyncio
import re
import subprocess
import time
from pathlib import Path

from tests.bench.load import add_publish_time

WRK_CONNECTIONS = 32
MAX_STEADY_CONNECTIONS = 256
_SCRIPT = Path(__file__).with_name("publish.lua")
_LENGTH_PATTERN = re.compile(rb"Content-Length: (\d+)")


async def run_wrk(engine, endpoint_set, seconds):
    """Publishes messages as fast as the API responds. Returns the counts of accepted and failed requests.

    The engine may also accept the requests that are in flight when wrk stops, which neither count includes.
    """
    lines = (
        b"%b\t%b\n" % (endpoint_set.keys[tenant].encode(), re.sub(rb'"id": "\w+"', b'"id": "w%d"', value))
        for tenant, _, value in endpoint_set.build_records(len(endpoint_set.tenants))
    )
    (requests_file := engine.directory / f"{endpoint_set.group}.tsv").write_bytes(b"".join(lines))
    process = await asyncio.create_subprocess_exec(
        *("wrk", "--threads=1", f"--connections={WRK_CONNECTIONS}", f"--duration={seconds}s"),
        *(f"--script={_SCRIPT}", f"{engine.operator.base_url}/v1/publish/messages", "--", requests_file),
        stdout=subprocess.PIPE,
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, f"wrk exited with {process.returncode}: {output}"
    accepted_count, failed_count = map(int, output.splitlines()[-1].split())
    assert accepted_count, f"the API accepted no request: {output}"
    return accepted_count, failed_count


class SteadyPublisher:
    """An open-loop publisher: a request starts on schedule, whether or not earlier ones have finished."""

    def __init__(self, engine, endpoint_set):
        self._address = engine.settings.address
        path, host = f"/v1/publish/{endpoint_set.kind}", engine.settings.listen
        self._headers = {
            tenant: (
                f"POST {path} HTTP/1.1\r\nHost: {host}\r\n"
                f"Authorization: Bearer {key}\r\nContent-Type: application/json\r\n"
            ).encode()
            for tenant, key in endpoint_set.keys.items()
        }
        self._idle_connections = []
        self._semaphore = asyncio.Semaphore(MAX_STEADY_CONNECTIONS)

    async def publish_at_rate(self, records, rate, untimed_count, on_timing_start=lambda: None):
        """Publishes `rate` records a second. Each after the first `untimed_count` has its publish time."""
        try:
            async with asyncio.TaskGroup() as tasks:
                started_at = time.time()
                for index, (tenant, _, value) in enumerate(records):
                    if index == untimed_count:
                        on_timing_start()
                    await asyncio.sleep(started_at + index / rate - time.time())
                    body = value if index < untimed_count else add_publish_time(value)
                    tasks.create_task(self._post_record(tenant, body))
        finally:
            while self._idle_connections:
                self._idle_connections.pop()[1].close()

    async def _post_record(self, tenant, body):
        async with self._semaphore:
            idle = self._idle_connections
            reader, writer = idle.pop() if idle else await asyncio.open_connection(*self._address)
            writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (self._headers[tenant], len(body), body))
            headers = await reader.readuntil(b"\r\n\r\n")
            response_body = await reader.readexactly(int(_LENGTH_PATTERN.search(headers)[1]))
            assert headers.startswith(b"HTTP/1.1 202"), headers + response_body
            idle.append((reader, writer))
