"""Reads the latency of live traffic from history, and feeds it to a ReplayPacer.

A delivery's latency is the time from its Kafka record's append time to the start of its first attempt.
"""

from math import inf
from time import monotonic
from typing import NamedTuple

from tidings.control.replay import queries
from tidings.control.replay.pacing import ReplayPacer, compute_late_threshold_ms
from tidings.core import clock
from tidings.core.config import Config, Endpoint
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.storage.pool import Db

ADJUSTMENT_INTERVAL_SECONDS = 1.0
MAX_LIVE_ROWS = 2000
MAX_BASELINE_ROWS = 10_000
LIVE_WINDOW_MS = 10 * clock.SECOND_MS  # the maximum age of a delivery that counts as live traffic
BASELINE_WINDOW_MS = 10 * clock.MINUTE_MS
# The baseline latency is remeasured only after replay jobs have been idle for this long, so that replay load
# does not affect the baseline.
BASELINE_LATENCY_TTL_SECONDS = 60


class _Sample(NamedTuple):
    attempted_at: int
    latency_ms: int


def _has_delaying_option(endpoint: Endpoint) -> bool:
    return bool(endpoint.options.batch or endpoint.options.ordered or endpoint.options.rate_limit)


async def _read_samples(db: Db, config: Config, since: int, until: int, limit: int) -> list[_Sample]:
    """Return the latencies of the newest `limit` deliveries between `since` and `until`.

    Includes only deliveries whose first attempt succeeded. Excludes endpoints that use batching, ordering or
    a rate limit.
    """
    rows = await db.fetch(
        """select id::text, endpoint::text, at from (
            select id, endpoint, at from deliveries where id > $1 and id < $2 order by id desc limit $3
        ) d where at is not null""",
        get_min_id(since),
        get_min_id(until),
        limit,
    )
    return [
        _Sample(at, at - get_id_timestamp(id_))
        for id_, internal_id, at in rows
        if (endpoint := config.endpoints.get(internal_id)) and not _has_delaying_option(endpoint)
    ]


class LiveLatencyMonitor:
    def __init__(self) -> None:
        self._pacer = ReplayPacer(inf)
        self._adjusted_at = -inf  # in monotonic seconds
        self._last_attempted_at = 0  # the latest `attempted_at` of the previous adjustment's samples

    async def refresh_pacer(self, db: Db, config: Config) -> ReplayPacer:
        """Return the pacer, after adjusting its rate if ADJUSTMENT_INTERVAL_SECONDS have elapsed."""
        elapsed_seconds, now = monotonic() - self._adjusted_at, clock.get_time_ms()
        if elapsed_seconds < ADJUSTMENT_INTERVAL_SECONDS:
            return self._pacer
        if elapsed_seconds > BASELINE_LATENCY_TTL_SECONDS:
            until = await queries.get_oldest_running_job_time(db) or now
            baseline = await _read_samples(db, config, until - BASELINE_WINDOW_MS, until, MAX_BASELINE_ROWS)
            self._pacer = ReplayPacer(compute_late_threshold_ms([sample.latency_ms for sample in baseline]))
        samples = await _read_samples(db, config, now - LIVE_WINDOW_MS, now, MAX_LIVE_ROWS)
        latencies_ms = [latency_ms for at, latency_ms in samples if at > self._last_attempted_at]
        self._pacer.adjust_rate(latencies_ms if samples else None, elapsed_seconds)
        self._last_attempted_at = max((at for at, _ in samples), default=0)
        self._adjusted_at = monotonic()
        return self._pacer
