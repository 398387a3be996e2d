"""Exports the number of failing and disabled endpoints and the backlog size, totaled across all senders."""

import asyncio
from itertools import product
from time import monotonic

from tidings.kinds.registry import KINDS
from tidings.storage import endpoints
from tidings.storage.endpoints import EndpointState
from tidings.storage.pool import Pool
from tidings.telemetry import metrics

MIN_INTERVAL_SECONDS = 5
# The count queries read every row. The interval grows so that they run for at most this fraction of the time.
MAX_DUTY_CYCLE = 0.05
_REPORTED_STATES: tuple[EndpointState, ...] = "failing", "disabled"


async def run_delivery_metrics_loop(pool: Pool) -> None:
    while True:
        started_at = monotonic()
        counts = await endpoints.count_unhealthy_endpoints(pool)
        for labels in product(KINDS, _REPORTED_STATES):
            metrics.ENDPOINTS.labels(*labels).set(counts.get(labels, 0))
        metrics.BACKLOG.set(await pool.fetchval("select count(*) from backlog"))
        await asyncio.sleep(max(MIN_INTERVAL_SECONDS, (monotonic() - started_at) / MAX_DUTY_CYCLE))
