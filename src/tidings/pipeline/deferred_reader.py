"""Reads the records that `HeadReader` skipped, starting at each deferred tenant's cursor."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from time import monotonic

from aiokafka import AIOKafkaConsumer, TopicPartition

from tidings.core.offsets import Checkpoint, Cursor, PartitionId
from tidings.kafka import clients
from tidings.kafka.reader import Record
from tidings.pipeline import deferral
from tidings.pipeline.deferral import SplitRecord
from tidings.pipeline.stage import Stage, fetch_records
from tidings.settings import Settings
from tidings.storage.checkpoints import Assignment
from tidings.tasks import wait_for_event

# The maximum time that each deferred batch waits for HeadReader to catch up. The wait gives HeadReader
# priority, so that it quickly reaches the records that follow a burst.
HEAD_PRIORITY_SECONDS = 0.2
# If a partition has cursors at different offsets, DeferredReader reads from those offsets round robin. It
# switches to the next offset after at most about this many seconds.
TIME_SLICE_SECONDS = 0.25

# Processes a batch and then calls the callback that advances the offsets, with no await between the two.
# Returns False if the assignment has ended.
type BatchProcessor = Callable[[Assignment, list[SplitRecord], Callable[[], None]], Awaitable[bool]]


def _get_lagging_offsets(checkpoint: Checkpoint) -> list[int]:
    offsets = {cursor.offset for cursor in checkpoint.tenant_cursors.values()}
    return sorted(offset for offset in offsets if offset < checkpoint.next_offset)


class DeferredReader:
    def __init__(self, stage: Stage, settings: Settings, process_batch: BatchProcessor) -> None:
        self._stage, self._settings, self._process_batch = stage, settings, process_batch
        self._assignment: Assignment | None = None
        self._has_work = asyncio.Event()
        self._is_head_drained = asyncio.Event()
        self._turn_counter = count()  # selects each partition's cursor offset, round robin

    def notify(self, assignment: Assignment, is_head_drained: bool) -> None:
        """Wake the reader if any tenant is deferred. Call after each fetch by HeadReader.

        `is_head_drained` is True if that fetch reached the end of every partition that returned records.
        """
        self._assignment = assignment
        if any(checkpoint.tenant_cursors for checkpoint in assignment.checkpoints.values()):
            self._has_work.set()
        (self._is_head_drained.set if is_head_drained else self._is_head_drained.clear)()

    async def run(self) -> None:
        await self._has_work.wait()  # most processes never need the second consumer
        async with clients.open_consumer(self._settings) as consumer:
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                while self._assignment and await self._read_once(consumer, self._assignment):
                    pass
                consumer.unsubscribe()

    async def _read_once(self, consumer: AIOKafkaConsumer, assignment: Assignment) -> bool:
        """Fetch from one cursor offset of each partition, and process the deferred records.

        Returns False if no cursor is behind the head, or if `assignment` has ended.
        """
        turn, has_competing_cursors = next(self._turn_counter), False
        partition_ids: dict[TopicPartition, PartitionId] = {}
        offsets: dict[TopicPartition, int] = {}
        for partition_id, checkpoint in assignment.checkpoints.items():
            if lagging := _get_lagging_offsets(checkpoint):
                tp = clients.get_topic_partition(self._settings, partition_id)
                partition_ids[tp], offsets[tp] = partition_id, lagging[turn % len(lagging)]
                has_competing_cursors |= len(lagging) > 1
        if not offsets:
            return False
        await self._seek(consumer, offsets)
        fetched = await fetch_records(consumer, self._stage, partition_ids)
        checkpoints = {tp: assignment.checkpoints[partition_id] for tp, partition_id in partition_ids.items()}
        selected, start_offsets, end_positions = [], {}, {}
        for tp, checkpoint in checkpoints.items():
            # Also include the cursors after `offsets[tp]`. All cursors that the fetch reaches then advance to
            # the same offset.
            start_offsets[tp] = {
                tenant_hash: cursor.offset
                for tenant_hash, cursor in checkpoint.tenant_cursors.items()
                if cursor.offset >= offsets[tp]
            }
            head_offset = checkpoint.next_offset
            records = [record for record in fetched.get(tp, ()) if record.offset < head_offset]
            splits = [SplitRecord(record, self._stage.split_record(record)) for record in records]
            selected.append(deferral.select_deferred_records(splits, start_offsets[tp]))
            # Use the consumer's position, which also advances past transaction markers and aborted records.
            end_offset = min(await consumer.position(tp), head_offset)
            timestamp = records[-1].timestamp if records else _get_cursor_timestamp(checkpoint, offsets[tp])
            end_positions[tp] = Cursor(end_offset, timestamp)
            if not records:
                deferral.advance_cursors(checkpoint, start_offsets[tp], end_positions[tp])

        def advance_cursors(batch: list[SplitRecord]) -> None:
            last_records: dict[tuple[str, int], Record] = {
                (split.record.topic, split.record.partition): split.record for split in batch
            }
            for tp, record in last_records.items():
                position = Cursor(record.offset + 1, record.timestamp)
                deferral.advance_cursors(checkpoints[tp], start_offsets[tp], position)

        # Interleave the partitions round robin. If the records were sorted by timestamp, the partition with
        # the oldest burst would use the whole time slice.
        time_slice_deadline = monotonic() + TIME_SLICE_SECONDS
        for batch in deferral.split_into_batches(
            deferral.interleave_round_robin(selected), self._stage.max_batch_cost
        ):
            if has_competing_cursors and monotonic() > time_slice_deadline:
                return True
            await wait_for_event(self._is_head_drained, HEAD_PRIORITY_SECONDS)
            if not await self._process_batch(assignment, batch, partial(advance_cursors, batch)):
                return False
        for tp, position in end_positions.items():
            deferral.advance_cursors(checkpoints[tp], start_offsets[tp], position)
        return True

    async def _seek(self, consumer: AIOKafkaConsumer, offsets: dict[TopicPartition, int]) -> None:
        """Position `consumer` at `offsets`. Redundant seeks are skipped, because they discard prefetches."""
        is_reassigned = consumer.assignment() != offsets.keys()
        if is_reassigned:
            consumer.assign(list(offsets))
        for tp, offset in offsets.items():
            if is_reassigned or await consumer.position(tp) != offset:
                consumer.seek(tp, offset)


def _get_cursor_timestamp(checkpoint: Checkpoint, offset: int) -> int:
    """Return the highest timestamp of the cursors at `offset`, or 0 if no cursor is at `offset`."""
    return max(
        (cursor.timestamp for cursor in checkpoint.tenant_cursors.values() if cursor.offset == offset),
        default=0,
    )
