"""`tidings rebuild`: rebuilds history from Kafka while the projector keeps running.

The rebuild projects the topics into shadow tables, and then repairs history one id range at a time. For each
range, it blocks the projector and projects the unread records, so the shadow tables catch up with the
projector. It then replaces the history rows that differ from the shadow tables.

No row reverts to an older state, and an interrupted rebuild leaves history consistent.
"""

from collections.abc import Iterable
from typing import Annotated

import asyncpg
from msgspec import Meta, field

from tidings.control.auditing import write_audit_entries
from tidings.control.erasure.recovery import recover_markers
from tidings.control.kafka_cluster import require_cluster
from tidings.control.models import Response
from tidings.control.progress import ProgressCallback, get_fraction, ignore_progress
from tidings.core import clock
from tidings.core.errors import ConflictError
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.core.marker_index import Markers
from tidings.core.offsets import PartitionId
from tidings.core.projection import HistoryBatch
from tidings.kafka import clients
from tidings.kafka.codecs import DECODERS
from tidings.kafka.reader import Reader, Record, open_reader
from tidings.runtime import Runtime
from tidings.storage import (
    checkpoints,
    config_cache,
    history_writer,
    kafka_cluster,
    partition_growth,
    shadow_tables,
)
from tidings.storage.history_reader import MAX_ID
from tidings.storage.pool import Connection, transaction
from tidings.storage.shadow_tables import ShadowTables

# The timestamp of an id or attempt exceeds its Kafka record's log append time by at most this value.
MAX_TIMESTAMP_SKEW_MS = 2 * clock.MINUTE_MS


class RebuildResult(Response, kw_only=True):
    start: Annotated[str, Meta(description="Earlier history is unchanged.")] = field(name="from")
    events: int
    deliveries: int
    attempts: int
    removed: Annotated[
        int | None, Meta(description="Rows that were wrong or spurious. Null in a preview.")
    ] = None
    added: Annotated[int | None, Meta(description="Rows that were wrong or missing. Null in a preview.")] = (
        None
    )


async def rebuild_history(
    runtime: Runtime, since: int = 0, *, apply: bool = False, on_progress: ProgressCallback = ignore_progress
) -> RebuildResult:
    """Rebuild history from `since` (epoch milliseconds). If `apply` is false, only count the rebuilt rows.

    The rebuild starts later than `since` if `since` is outside the retention of Kafka or of history. Raises
    ConflictError if an erasure, a partition count increase or another rebuild drops the shadow tables.
    """
    await require_cluster(runtime.pool, runtime.settings)
    since = max(since, (await kafka_cluster.get_state(runtime.pool)).moved_at)
    await recover_markers(runtime)
    # Create the shadow tables before reading the markers, so that any later erasure drops the tables.
    shadow = await ShadowTables.create(runtime.pool)
    try:
        # A partition count increase that begins after this check also drops the shadow tables.
        await partition_growth.verify_count(runtime.pool, runtime.partitions)
        markers = (await config_cache.load_config(runtime.pool, runtime.settings.brand, ["markers"])).markers
        async with open_reader(runtime.settings) as reader:
            return await _HistoryRebuilder(runtime, reader, shadow, markers, on_progress).run(since, apply)
    except asyncpg.UndefinedTableError as error:
        if shadow.prefix not in str(error):
            raise
        raise ConflictError(
            "REBUILD_DISPLACED",
            "An erasure, a growth or another rebuild interrupted this rebuild. Run it again.",
        ) from None
    finally:
        await shadow_tables.drop_shadow_tables(runtime.pool, shadow.prefix)


def _get_next_day_start(timestamp: int) -> int:
    return (timestamp // clock.DAY_MS + 1) * clock.DAY_MS


class _HistoryRebuilder:
    def __init__(
        self,
        runtime: Runtime,
        reader: Reader,
        shadow: ShadowTables,
        markers: Markers,
        on_progress: ProgressCallback,
    ) -> None:
        self._runtime, self._pool, self._reader = runtime, runtime.pool, reader
        self._shadow, self._markers, self._on_progress = shadow, markers, on_progress
        self._short_topic_names = {clients.get_topic_name(runtime.settings, name): name for name in DECODERS}
        self._partition_ids = [
            PartitionId(topic, partition) for topic in DECODERS for partition in range(runtime.partitions)
        ]
        # The offset and timestamp of the last record that was projected from each partition.
        self._last_read: dict[PartitionId, tuple[int, int]] = {}
        self._projected_days: set[int] = set()  # the day of each projected row, in days since the epoch
        self._actor = runtime.actor
        self._start_time = 0  # epoch milliseconds; earlier history is not changed

    async def run(self, since: int, apply: bool) -> RebuildResult:
        self._start_time = max(since, await self._get_first_complete_day_start())
        offset_ranges = await self._reader.get_offset_ranges(self._partition_ids)
        await self._project_unread(
            self._on_progress,
            sum(offset_range.end - offset_range.start for offset_range in offset_ranges.values()),
        )
        # Check again, since Kafka may have deleted a segment during the read.
        self._start_time = max(self._start_time, await self._get_first_complete_day_start())
        # History older than the first projected record came from topics that no longer exist.
        oldest_id = await self._shadow.get_oldest_id(self._pool)
        self._start_time = max(
            self._start_time, get_id_timestamp(oldest_id) if oldest_id else clock.get_time_ms()
        )
        removed, added = await self._repair_history() if apply else (None, None)
        events, deliveries, attempts = await self._shadow.count_rows(self._pool, get_min_id(self._start_time))
        start = clock.format_rfc3339(self._start_time)
        if apply:
            async with transaction(self._pool) as tx:
                await write_audit_entries(
                    tx,
                    self._actor,
                    "operator.rebuild",
                    details={"from": start, "removed": removed, "added": added},
                )
        return RebuildResult(
            start=start, events=events, deliveries=deliveries, attempts=attempts, removed=removed, added=added
        )

    async def _get_first_complete_day_start(self) -> int:
        """Return the start of the first day for which Kafka still has every record.

        The day is also within the shortest retention period of any event kind.
        """
        now = clock.get_time_ms()
        offset_ranges = await self._reader.get_offset_ranges(self._partition_ids)
        projector_checkpoints = await checkpoints.read_checkpoints(self._pool, "projector")
        incomplete_until = [now - min(self._runtime.settings.retention_days_by_kind.values()) * clock.DAY_MS]
        for partition_id, offset_range in offset_ranges.items():
            if offset_range.start:
                # Kafka has deleted records, so the partition is complete only from its first retained record.
                # If the partition is empty and the projector has caught up, use `last_record_timestamp`.
                # For any other empty partition, use `now`.
                checkpoint = projector_checkpoints[partition_id]
                is_caught_up = checkpoint.next_offset == offset_range.end
                last_timestamp = checkpoint.last_record_timestamp if is_caught_up else None
                incomplete_until.append(offset_range.first_timestamp or last_timestamp or now)
        # A recreated topic starts at offset 0, so the check above misses it. Treat a topic as recreated if
        # history has an attempt that is older than the topic's first record.
        for topic in DECODERS:
            first_timestamp = min(
                offset_range.first_timestamp or now
                for partition_id, offset_range in offset_ranges.items()
                if partition_id.topic == topic
            )
            cutoff = first_timestamp - MAX_TIMESTAMP_SKEW_MS
            incomplete_until.append(await shadow_tables.find_last_attempt_time(self._pool, cutoff) or 0)
        return _get_next_day_start(max(incomplete_until))

    async def _project_unread(
        self, on_progress: ProgressCallback = ignore_progress, total_count: int = 0
    ) -> None:
        """Project the unread records into the shadow tables, with one transaction per batch."""
        read_count = 0
        async for records in self._reader.read_since(self._get_start_times()):
            async with transaction(self._pool) as tx:
                await self._project_records(tx, records)
            read_count += len(records)
            on_progress("Reading Kafka", get_fraction(0, read_count, total_count))

    def _get_start_times(self) -> dict[PartitionId, int]:
        return {
            partition_id: self._last_read[partition_id][1]
            if partition_id in self._last_read
            else self._start_time - MAX_TIMESTAMP_SKEW_MS
            for partition_id in self._partition_ids
        }

    async def _project_records(self, tx: Connection, records: Iterable[Record]) -> None:
        history, min_id = HistoryBatch(), get_min_id(self._start_time)
        for record in records:
            partition_id = PartitionId(self._short_topic_names[record.topic], record.partition)
            if partition_id not in self._last_read or record.offset > self._last_read[partition_id][0]:
                self._last_read[partition_id] = record.offset, record.timestamp
                for item in DECODERS[partition_id.topic](record.value or b"[]"):
                    if item.id >= min_id:
                        history.add(item, self._markers)
                        self._projected_days.add(get_id_timestamp(item.id) // clock.DAY_MS)
        await self._shadow.write_batch(tx, history, self._markers)

    async def _catch_up(self, tx: Connection) -> None:
        """Project the unread records into the shadow tables, all inside `tx`."""
        async for records in self._reader.read_since(self._get_start_times()):
            await self._project_records(tx, records)

    async def _repair_history(self) -> tuple[int, int]:
        removed = added = 0
        for table in history_writer.TABLES:
            start = get_min_id(self._start_time)
            while start < MAX_ID:
                self._on_progress(
                    f"Repairing {table}",
                    get_fraction(self._start_time, get_id_timestamp(start), clock.get_time_ms()),
                )
                # Read ahead, so that `_catch_up` has few records to read while the projector is blocked.
                await self._project_unread()
                end = await self._shadow.find_window_end(self._pool, table, start)
                async with transaction(self._pool) as tx:
                    await history_writer.acquire_exclusive_write_lock(tx)
                    await self._catch_up(tx)
                    await history_writer.create_partitions(
                        self._pool, self._projected_days, self._runtime.settings.max_retention_days
                    )
                    removed_count, added_count = await self._shadow.repair_range(tx, table, start, end)
                start = end
                removed += removed_count
                added += added_count
        return removed, added
