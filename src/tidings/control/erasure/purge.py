"""Deletes the data that a marker selects.

A purge needs only the marker, so it can be repeated after a database restore.
"""

from collections.abc import AsyncGenerator, Collection

from tidings.control.erasure import queries
from tidings.control.progress import ProgressCallback, get_fraction, ignore_progress
from tidings.core import clock
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.core.marker_index import Markers
from tidings.core.markers import Marker
from tidings.core.partition_growth import MAX_PARTITION_COUNT
from tidings.runtime import Runtime
from tidings.storage import backlog, backlog_events, history_writer, markers, retention, shadow_tables
from tidings.storage.pool import Pool, transaction


async def iterate_ids_to_erase(
    pool: Pool,
    table: queries.Table,
    erasures: Collection[Marker],
    subjects: Collection[str] | None,
    on_progress: ProgressCallback,
) -> AsyncGenerator[list[str]]:
    """Yield batches of the ids in `table` that any of `erasures` selects. A batch may be empty.

    If `subjects` is not None, only the rows that have one of `subjects` are searched.
    """
    marker_index = Markers(erasures)
    until = max(marker.until for marker in erasures)
    cursor, first_timestamp = get_min_id(0), 0
    while rows := await queries.list_erasure_candidates(pool, table, subjects, cursor, get_min_id(until + 1)):
        cursor = rows[-1]["id"]
        first_timestamp = first_timestamp or get_id_timestamp(rows[0]["id"])
        on_progress(
            f"Searching {table}",
            get_fraction(first_timestamp, get_id_timestamp(cursor), min(until, clock.get_time_ms())),
        )
        yield [row["id"] for row in rows if any(marker_index.find_erasures(*row))]


async def purge_erased_data(
    runtime: Runtime,
    erasures: Collection[Marker],
    subjects: Collection[str] | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> int:
    """Delete the data that the stored `erasures` select, and return the number of events deleted.

    This function first waits for the checkpoint transactions in progress to end. After that wait, no stage
    can write an erased row again, because each new checkpoint transaction reads the markers.
    """
    pool = runtime.pool
    event_count = 0
    await queries.wait_for_checkpoints(pool)
    await shadow_tables.drop_shadow_tables(pool)  # aborts any rebuild that began before the marker was stored
    async for ids in iterate_ids_to_erase(pool, "events", erasures, subjects, on_progress):
        await markers.record_erasure_heartbeat(pool, erasures, clock.get_time_ms())
        if ids:
            event_count += len(ids)
            async with transaction(pool) as tx:
                await history_writer.acquire_exclusive_write_lock(tx)
                await history_writer.LIVE_WRITER.erase_events(tx, ids)
    async for ids in iterate_ids_to_erase(pool, "record_outcomes", erasures, subjects, on_progress):
        await queries.delete_record_outcomes(pool, ids)
    await _purge_backlog(runtime, Markers(erasures), on_progress)
    await queries.wait_for_checkpoints(pool)
    await retention.delete_expired_rows(pool)
    await markers.delete_erasure_jobs(pool, erasures)
    return event_count


async def finish_purges(runtime: Runtime, min_idle_ms: int = 0) -> list[Marker]:
    """Finish the erasures that have had no heartbeat for `min_idle_ms`, and return their markers."""
    unfinished = await markers.list_stale_erasures(runtime.pool, clock.get_time_ms() - min_idle_ms)
    if unfinished:
        await purge_erased_data(runtime, unfinished)
    return unfinished


async def _purge_backlog(runtime: Runtime, erasures: Markers, on_progress: ProgressCallback) -> None:
    """Delete the `backlog` rows and the unreferenced `backlog_events` rows that `erasures` selects.

    The deletion does not need a running sender.
    """
    # Search every possible partition, because the partition count may have grown beyond `runtime.partitions`.
    backlogs = await backlog.summarize_endpoints(runtime.pool, range(MAX_PARTITION_COUNT))
    for index, summary in enumerate(backlogs):
        on_progress("Searching the backlog", index / len(backlogs))
        cursor = get_min_id(0)
        while rows := (await backlog.fetch_page(runtime.pool, summary["endpoint"], cursor)).deliveries:
            ids = [delivery.id for delivery, _ in rows if erasures.find_terminating_marker(delivery)]
            if await backlog.delete_unlocked_rows(runtime.pool, summary["endpoint"], ids) == len(ids):
                cursor = rows[-1][0].id
            else:  # a sender has locked or deleted a row, so read the page again
                await queries.wait_for_checkpoints(runtime.pool)
    last_key = get_min_id(0), 0
    while events := await backlog_events.fetch_unreferenced(runtime.pool, last_key):
        erased_keys = [key for key, event in events.items() if erasures.is_erased(event)]
        await backlog_events.delete_unreferenced(runtime.pool, erased_keys)
        last_key = max(events)
