"""The housekeeper loop that completes erasures after a database restore or an interrupted command."""

import asyncio

import structlog

from tidings.control.erasure.purge import finish_purges
from tidings.core import clock
from tidings.runtime import Runtime
from tidings.telemetry import heartbeat

POLL_INTERVAL_SECONDS = 2
HEARTBEAT_TIMEOUT_MS = 30 * clock.SECOND_MS

log = structlog.get_logger()


async def run_erasure_loop(runtime: Runtime) -> None:
    """Every POLL_INTERVAL_SECONDS, finish the erasures that have had no heartbeat for HEARTBEAT_TIMEOUT_MS.

    The housekeeper reports ready only after the first iteration. If the database was restored, a successful
    `/readyz` therefore means that every recovered erasure has deleted its data again.
    """
    while True:
        for marker in await finish_purges(runtime, min_idle_ms=HEARTBEAT_TIMEOUT_MS):
            log.info("erasure finished", erasure=marker.id)
        heartbeat.set_not_ready_reason(None)
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
