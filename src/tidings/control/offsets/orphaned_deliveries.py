"""Runs after `tidings position reset`, and finds the deliveries whose Kafka records were lost.

These deliveries are marked `dead`, so that a replay selects them.
"""

import asyncio

import msgspec
import structlog

from tidings.control import outbox_relay
from tidings.control.history import selection_queries
from tidings.control.offsets import queries
from tidings.control.offsets.queries import Run
from tidings.core import clock
from tidings.core.events import DeliveryUpdate
from tidings.core.ids import get_min_id
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.topology import get_partition
from tidings.runtime import Runtime
from tidings.storage import checkpoints

RESET_POLL_INTERVAL_SECONDS = 2
WATERMARK_POLL_INTERVAL_SECONDS = 0.5
BATCH_SIZE = 10_000

log = structlog.get_logger()


async def run_orphan_sweep_loop(runtime: Runtime, producer: BufferedProducer) -> None:
    while True:
        if reset_at := await queries.get_pending_reset_time(runtime.pool):
            await _sweep_orphaned_runs(runtime, producer, reset_at)
            await queries.clear_pending_reset(runtime.pool, reset_at)
        await asyncio.sleep(RESET_POLL_INTERVAL_SECONDS)


async def _sweep_orphaned_runs(runtime: Runtime, producer: BufferedProducer, reset_at: int) -> None:
    await _wait_for_stage(runtime, "projector")
    cursor, last_id = get_min_id(0), get_min_id(reset_at)
    candidates = set[Run]()
    while cursor < last_id:
        after = cursor
        cursor = await selection_queries.get_window_end(runtime.pool, None, cursor, last_id)
        candidates |= await queries.find_orphaned_runs(runtime.pool, after, cursor)
        if len(candidates) >= BATCH_SIZE or (candidates and cursor >= last_id):
            await _mark_runs_dead(runtime, producer, candidates)
            candidates = set()


async def _mark_runs_dead(runtime: Runtime, producer: BufferedProducer, runs: set[Run]) -> None:
    """Wait for the sender and the projector to catch up, then mark the still-orphaned `runs` dead.

    A run is the original send of a delivery, or one manual retry or replay of it. A run also appears orphaned
    while its Kafka record is waiting to be consumed. After both stages catch up, such a run is in the backlog
    or has a terminal state in history.
    """
    await outbox_relay.flush_outbox(runtime, producer)
    for stage in "sender", "projector":
        await _wait_for_stage(runtime, stage)
        runs = await queries.filter_orphaned_runs(runtime.pool, runs)
    for run in runs:
        update = DeliveryUpdate(
            id=run.delivery,
            event=run.event,
            endpoint=run.endpoint,
            generation=0,
            at=clock.get_time_ms(),
            state="dead",
            attempts=0,
            run=run.number,
            reason="lost_from_log",
        )
        producer.send_aggregated(
            "attempts", get_partition(run.endpoint, runtime.partitions), msgspec.json.encode(update)
        )
    await producer.flush()
    if runs:
        log.warning("lost deliveries ended; `tidings replay` sends them", count=len(runs))


async def _wait_for_stage(runtime: Runtime, stage: str) -> None:
    """Wait until the watermark of `stage` passes the time of the call."""
    now = clock.get_time_ms()
    while ((await checkpoints.get_stage_watermarks(runtime.pool))[stage] or 0) <= now:  # noqa: ASYNC110 (polls SQL)
        await asyncio.sleep(WATERMARK_POLL_INTERVAL_SECONDS)
