"""Schedules the steps of replay jobs, so that the jobs yield to live traffic."""

import asyncio
from collections.abc import Collection
from math import ceil
from time import monotonic

import asyncpg

from tidings.control.history.catch_up import HISTORY_STAGES
from tidings.control.replay import queries, step
from tidings.control.replay.live_latency import LiveLatencyMonitor
from tidings.control.replay.pacing import ReplayPacer
from tidings.control.replay.plan import decode_plan
from tidings.control.replay.step import STEP_INTERVAL_MS
from tidings.core import clock
from tidings.core.config import Config
from tidings.storage import checkpoints, outbox
from tidings.storage.config_cache import ConfigCache
from tidings.storage.pool import Connection, Pool, transaction
from tidings.tasks import run_until_first_completes
from tidings.telemetry import heartbeat

CONFIG_TABLES = "endpoints", "organizations", "projects", "origins", "audit_operations", "pauses", "markers"
CONFIG_IDLE_TIMEOUT_SECONDS = 60
IDLE_INTERVAL_SECONDS = 0.5
BACKPRESSURE_INTERVAL_SECONDS = 0.05
MAX_OUTBOX_ROWS = 250  # limits how long a test event or an audit entry waits behind replays
# The pipeline stages that a backfill waits for, in order. The first stage (the sequencer) is listed twice,
# because it may forward a record to another partition of the same topic.
AWAITED_STAGES = HISTORY_STAGES[0], *HISTORY_STAGES
MAX_SENDER_LAG_MS = 10 * clock.SECOND_MS
# A job is postponed while its endpoints together have this many replayed deliveries due in the backlog. The
# sender drains the backlog at full speed, so the pacer cannot throttle deliveries that are already there.
MAX_DUE_REPLAYS = 5000


async def run_jobs(pool: Pool, brand: str) -> None:
    """Run jobs until cancelled. The configuration can be large, so its cache is dropped while idle."""
    while True:
        heartbeat.record_heartbeat("replays")
        if await queries.get_next_due_at(pool) is not None:
            config_cache = ConfigCache(pool, brand, CONFIG_TABLES)
            await run_until_first_completes(
                _run_until_idle(pool, config_cache), config_cache.run_refresh_loop()
            )
            del config_cache
        await asyncio.sleep(IDLE_INTERVAL_SECONDS)


async def _run_until_idle(pool: Pool, config_cache: ConfigCache) -> None:
    """Execute job steps. Return when no job has been running for CONFIG_IDLE_TIMEOUT_SECONDS."""
    monitor, active_at = LiveLatencyMonitor(), monotonic()
    while monotonic() - active_at < CONFIG_IDLE_TIMEOUT_SECONDS:
        heartbeat.record_heartbeat("replays")
        due_at, now = await queries.get_next_due_at(pool), clock.get_time_ms()
        if due_at is None:
            delay_seconds = IDLE_INTERVAL_SECONDS
        elif due_at > now:
            delay_seconds = min((due_at - now) / clock.SECOND_MS, IDLE_INTERVAL_SECONDS)
        elif await _has_capacity(pool, now):
            pacer = await monitor.refresh_pacer(pool, await config_cache.wait_for_config())
            delay_seconds = await _run_due_job(pool, await config_cache.wait_for_config(), pacer)
        else:
            delay_seconds = BACKPRESSURE_INTERVAL_SECONDS
        if due_at is not None:
            active_at = monotonic()
        await asyncio.sleep(delay_seconds)


async def _has_capacity(pool: Pool, now: int) -> bool:
    """Return False if the outbox exceeds MAX_OUTBOX_ROWS, or the sender's lag reaches MAX_SENDER_LAG_MS.

    In either case, more replays would delay live traffic.
    """
    first_id, last_id = await outbox.get_id_range(pool)
    if last_id - first_id > MAX_OUTBOX_ROWS:
        return False
    return now - ((await checkpoints.get_stage_watermarks(pool))["sender"] or 0) < MAX_SENDER_LAG_MS


async def _run_due_job(pool: Pool, config: Config, pacer: ReplayPacer) -> float:
    """Run one step of the most overdue job. Return the delay in seconds before the next step of any job."""
    started_at = monotonic()
    async with transaction(pool) as tx:
        if (job := await queries.lock_due_job(tx, now := clock.get_time_ms())) is None:
            return BACKPRESSURE_INTERVAL_SECONDS
        if job["awaited_stage_index"] is not None:
            await _poll_awaited_stage(tx, job)
            return 0
        if await _are_all_backlogged(tx, job["targets"] or (), config, now):
            await queries.postpone_job(tx, job["id"], now + STEP_INTERVAL_MS)
            return 0
        run_count = await step.run_step(tx, job, config, pacer.max_step_deliveries, now)
    return pacer.record_step(run_count, monotonic() - started_at, bool(decode_plan(job).rate))


async def _are_all_backlogged(
    tx: Connection, internal_ids: Collection[str], config: Config, now: int
) -> bool:
    """Return True if every endpoint has at least `MAX_DUE_REPLAYS / len(internal_ids)` replays due.

    In that case, queueing more replays would not increase throughput. Returns False if an endpoint is paused
    or ordered, because its backlog may be stalled. A paused endpoint sends nothing, and an ordered endpoint's
    rows can be blocked behind one failing delivery.
    """
    if not internal_ids or not all(
        endpoint and not endpoint.options.ordered and not config.is_paused(endpoint)
        for endpoint in map(config.endpoints.get, internal_ids)
    ):
        return False
    share = ceil(MAX_DUE_REPLAYS / len(internal_ids))
    return len(await queries.find_backlogged_endpoints(tx, internal_ids, now, share)) == len(internal_ids)


async def _poll_awaited_stage(tx: Connection, job: asyncpg.Record) -> None:
    """Advance a backfill `job` to the next stage if the current stage's watermark has passed `awaited_time`.

    A backfill starts only after each of AWAITED_STAGES has processed the previous stage's output. Until then,
    a delivery that is missing from history may be in transit. The backfill would send that delivery again.
    """
    index, awaited_time = job["awaited_stage_index"], job["awaited_time"]
    stage = AWAITED_STAGES[index]
    watermark, now = (await checkpoints.get_stage_watermarks(tx)).get(stage) or 0, clock.get_time_ms()
    if watermark > awaited_time:
        index, awaited_time = (index + 1, now) if index + 1 < len(AWAITED_STAGES) else (None, None)
    await queries.set_awaited_stage(tx, job["id"], index, awaited_time, now + STEP_INTERVAL_MS)
