"""Publishes one source's lag and error, as metrics and in PostgreSQL."""

import asyncio
from contextlib import suppress

import asyncpg
import structlog

from tidings.core.json_text import sanitize_text
from tidings.core.sources import Source
from tidings.storage import sources
from tidings.storage.pool import UNAVAILABLE_ERRORS, Pool
from tidings.tasks import wait_for_event
from tidings.telemetry import metrics

MAX_ERROR_LENGTH = 500
OUTCOMES = ("mapped", "filtered", "rejected", "expired")

log = structlog.get_logger()


class SourceReporter:
    def __init__(self, source: Source, pool: Pool) -> None:
        self._source, self._pool = source, pool
        self._lags: dict[int, int | None] = {}  # the keys are the partitions that this process reads
        self._error: str | None = None
        self._changed = asyncio.Event()
        # Initialize every series to 0, so that PromQL's `increase()` includes the first increment.
        self.counters = {outcome: metrics.SOURCE_RECORDS.labels(source.name, outcome) for outcome in OUTCOMES}

    def set_partitions(self, partitions: list[int]) -> None:
        self._lags = {partition: self._lags.get(partition) for partition in partitions}

    def set_lags(self, lags: dict[int, int]) -> None:
        self._lags |= lags
        self._changed.set()

    def set_error(self, error: str | None) -> None:
        """Record why the source is waiting. None means that it is reading."""
        error = error and sanitize_text(error, MAX_ERROR_LENGTH)
        if error == self._error:
            return
        if error:
            log.warning("source is waiting", source=self._source.name, error=error)
        else:
            log.info("source has resumed", source=self._source.name)
        self._error = error
        self._changed.set()

    async def run(self) -> None:
        lag_gauge = metrics.SOURCE_LAG.labels(self._source.name)
        waiting_gauge = metrics.SOURCE_WAITING.labels(self._source.name)
        try:
            while True:
                await wait_for_event(self._changed, 2 * sources.REPORT_INTERVAL_SECONDS)
                self._changed.clear()
                lag_gauge.set(sum(filter(None, self._lags.values())))
                waiting_gauge.set(self._error is not None)
                await self._save_report()
        finally:  # reset the gauges, because prometheus-client cannot remove a series in multiprocess mode
            lag_gauge.set(0)
            waiting_gauge.set(0)

    async def _save_report(self) -> None:
        """Store the lags and the error.

        Suppresses database errors, because a failed report must not stop the source. The next report replaces
        the failed one.
        """
        if self._lags:
            with suppress(*UNAVAILABLE_ERRORS, asyncpg.PostgresError):
                await sources.save_report(self._pool, self._source, self._lags, self._error)
