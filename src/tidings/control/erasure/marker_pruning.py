"""Deletes the markers and configuration tombstones that can no longer affect a delivery."""

import asyncio

from tidings.control.erasure.recovery import recover_markers
from tidings.core import clock
from tidings.runtime import Runtime
from tidings.storage import checkpoints, history_writer, markers, retention

PRUNE_INTERVAL_SECONDS = 600
# The minimum age of a marker that `prune_markers` deletes. The value exceeds a delivery's lifetime. It also
# exceeds the default retention of the topics that `rebuild` reads.
MARKER_MARGIN_MS = 31 * clock.DAY_MS


async def run_prune_loop(runtime: Runtime) -> None:
    while True:
        # Delete only the tombstones that existed before the sleep. This gives running workers time to read
        # them, so that the workers do not have to reload the whole configuration.
        revision = await retention.get_revision(runtime.pool)
        await asyncio.sleep(PRUNE_INTERVAL_SECONDS)
        await retention.delete_tombstones(runtime.pool, revision)
        await prune_markers(runtime)


async def prune_markers(runtime: Runtime) -> None:
    """Delete the `stop` and `cancel` markers that can no longer match a delivery. Erasures are kept.

    A `stop` marker stops a replay. It is deleted once it is older than MARKER_MARGIN_MS, because the replay's
    deliveries have expired by then. A `cancel` marker must be that old too, and its `until` must be more than
    MARKER_MARGIN_MS before the oldest event that can still be in history or in a pipeline stage.

    Deleting a marker writes no tombstone. A cached or recovered copy of the marker is harmless, because it
    selects no delivery that can still be sent.
    """
    pool, now = runtime.pool, clock.get_time_ms()
    stage_watermarks = await checkpoints.get_stage_watermarks(pool)
    oldest_event_time = min(
        now - runtime.settings.max_retention_days * clock.DAY_MS,
        *(day * clock.DAY_MS for day in await history_writer.list_partitioned_days(pool)),
        *(timestamp or 0 for timestamp in stage_watermarks.values()),
    )
    if ids := await markers.find_obsolete(pool, now - MARKER_MARGIN_MS, oldest_event_time - MARKER_MARGIN_MS):
        await recover_markers(runtime)  # advances the recovery checkpoint past these markers' records
        await markers.delete_markers(pool, ids)
