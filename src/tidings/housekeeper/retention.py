"""Periodically deletes expired rows, and each day of history that is past the retention period."""

import asyncio

import asyncpg
import structlog

from tidings.control.replay import preview_queries
from tidings.control.replay import queries as replay_queries
from tidings.core import clock
from tidings.kinds.messages.kind import MESSAGES
from tidings.runtime import Runtime
from tidings.storage import (
    checkpoints,
    history_writer,
    kind_retention,
    message_feed,
    option_versions,
    retention,
    stream_state,
)

INTERVAL_SECONDS = 60
DELETE_BATCH_SIZE = 10_000
# An expired day of history is kept for this much longer, so that the projector can finish writing to it.
GRACE_PERIOD_MS = 10 * clock.MINUTE_MS
MAX_DATABASE_CLOCK_SKEW_MS = clock.HOUR_MS  # between PostgreSQL and the Kafka brokers

log = structlog.get_logger()


async def run_retention_loop(runtime: Runtime) -> None:
    while True:
        try:
            await delete_expired_data(runtime, clock.get_time_ms())
        except asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError:
            log.info("retention deferred: a history table is locked")
        await asyncio.sleep(INTERVAL_SECONDS)


async def delete_expired_data(runtime: Runtime, now: int) -> None:
    """Delete expired rows and expired unique keys.

    Also deletes replay jobs, feed segments and history that are past retention. A running replay job is
    never deleted.
    """
    await retention.delete_expired_rows(runtime.pool)
    await preview_queries.delete_expired(runtime.pool, now)
    while True:
        deleted_count = await stream_state.delete_expired_unique_keys(runtime.pool, DELETE_BATCH_SIZE)
        if deleted_count < DELETE_BATCH_SIZE:
            break
        await asyncio.sleep(0.05)
    today, settings = (now - GRACE_PERIOD_MS) // clock.DAY_MS, runtime.settings
    first_retained_day = today - settings.max_retention_days
    first_days = {kind: today - days for kind, days in settings.retention_days_by_kind.items()}
    await replay_queries.drop_jobs_before(runtime.pool, first_retained_day * clock.DAY_MS)
    await option_versions.delete_replaced_before(
        runtime.pool, first_retained_day * clock.DAY_MS - MAX_DATABASE_CLOCK_SKEW_MS
    )
    await message_feed.prune_feeds(runtime.pool, first_days[MESSAGES.name] * clock.DAY_MS)
    if watermark := (await checkpoints.get_stage_watermarks(runtime.pool)).get("projector"):
        await message_feed.delete_rebuilt_events(runtime.pool, watermark - MAX_DATABASE_CLOCK_SKEW_MS)
    if await history_writer.drop_history_before(runtime.pool, first_retained_day):
        log.info("history dropped", before=clock.format_rfc3339(first_retained_day * clock.DAY_MS)[:10])
    for kind, first_day in first_days.items():
        if first_day > first_retained_day:
            await kind_retention.expire_kind(runtime.pool, kind, first_day, (watermark or 0) // clock.DAY_MS)
