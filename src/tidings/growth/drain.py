"""Runs a stage in this process, on all of its partitions and outside its consumer group, up to a barrier."""

from collections.abc import Collection, Iterable, Mapping

from tidings.core.markers import hash_identifier
from tidings.core.offsets import Checkpoint, Cursor, PartitionId
from tidings.kafka import clients
from tidings.kafka.merged_reader import read_merged
from tidings.kafka.reader import Record, open_reader
from tidings.pipeline import deferral
from tidings.pipeline.deferral import SplitRecord
from tidings.pipeline.stage import Stage
from tidings.runtime import Runtime
from tidings.storage.checkpoints import Assignment
from tidings.storage.pool import transaction


def select_unprocessed_parts(split: SplitRecord, checkpoint: Checkpoint) -> SplitRecord:
    """Return `split` with only its unprocessed parts.

    A record at or after `checkpoint.next_offset` is wholly unprocessed. In an earlier record, a part is
    unprocessed only if its tenant has a cursor at or before the record.
    """
    offset, cursors = split.record.offset, checkpoint.tenant_cursors
    if offset >= checkpoint.next_offset:
        return split
    parts = [
        part
        for part in split.parts
        if (cursor := cursors.get(hash_identifier(part[0]))) and cursor.offset <= offset
    ]
    return SplitRecord(split.record, parts)


def advance_checkpoint(checkpoint: Checkpoint, position: Cursor) -> None:
    """Record that every tenant's records before `position` have been processed."""
    deferral.advance_cursors(checkpoint, list(checkpoint.tenant_cursors), position)
    checkpoint.next_offset = max(checkpoint.next_offset, position.offset)
    deferral.drop_finished_cursors(checkpoint)


class StageDrain:
    """Passes records to `stage` and commits its checkpoints.

    This class does not call `stage.get_uncommitted_offsets`, so each snapshot of `stage` must include the
    effects of every processed record.
    """

    def __init__(self, runtime: Runtime, stage: Stage, assignment: Assignment) -> None:
        self._runtime, self._stage, self._assignment = runtime, stage, assignment
        self._partition_ids = clients.map_topic_partitions(runtime.settings, assignment.checkpoints)

    @classmethod
    async def acquire_partitions(
        cls, runtime: Runtime, stage: Stage, partition_ids: Collection[PartitionId]
    ) -> StageDrain:
        async with open_reader(runtime.settings) as reader:
            assignment = await stage.acquire_partitions(runtime.pool, partition_ids, reader)
            await stage.on_partitions_assigned(assignment, reader)
        for checkpoint in assignment.checkpoints.values():
            deferral.resume_checkpoint(checkpoint)
        return cls(runtime, stage, assignment)

    def get_partition_id(self, record: Record) -> PartitionId:
        return self._partition_ids[record.topic, record.partition]

    async def drain_to(self, end_offsets: Mapping[PartitionId, int]) -> None:
        """Process every unprocessed record before `end_offsets`, in timestamp order."""
        checkpoints = self._assignment.checkpoints
        ranges = {
            key: range(deferral.build_stored_checkpoint(checkpoints[key], {}).next_offset, end_offset)
            for key, end_offset in end_offsets.items()
        }
        async for records in read_merged(self._runtime.settings, ranges):
            splits = [
                select_unprocessed_parts(split, checkpoints[self.get_partition_id(split.record)])
                for split in self._split_records(records)
            ]
            for batch in deferral.split_into_batches(splits, self._stage.max_batch_cost):
                await self._stage.process_records([split for split in batch if split.parts])
                self._advance_checkpoints(split.record for split in batch)
                await self._commit_checkpoint()
        # Advance past the transaction markers and aborted records at the end of each range.
        for key, end_offset in end_offsets.items():
            advance_checkpoint(checkpoints[key], Cursor(end_offset, checkpoints[key].watermark or 0))
        await self._commit_checkpoint()

    async def process_ahead(self, records: Iterable[Record]) -> None:
        """Process `records`, and store the stage's state without advancing its offsets."""
        for batch in deferral.split_into_batches(self._split_records(records), self._stage.max_batch_cost):
            await self._stage.process_records(batch)
            await self._commit_checkpoint()

    def _split_records(self, records: Iterable[Record]) -> list[SplitRecord]:
        return [SplitRecord(record, self._stage.split_record(record)) for record in records]

    def _advance_checkpoints(self, records: Iterable[Record]) -> None:
        for key, record in {self.get_partition_id(record): record for record in records}.items():
            checkpoint = self._assignment.checkpoints[key]
            advance_checkpoint(checkpoint, Cursor(record.offset + 1, record.timestamp))
            checkpoint.watermark = max(checkpoint.watermark or 0, record.timestamp)
            checkpoint.last_record_timestamp = max(checkpoint.last_record_timestamp or 0, record.timestamp)

    async def _commit_checkpoint(self) -> None:
        stage, assignment = self._stage, self._assignment
        write_snapshot = stage.take_snapshot()
        stored = {
            key: deferral.build_stored_checkpoint(checkpoint, {})
            for key, checkpoint in assignment.checkpoints.items()
        }
        if stage.producer:
            await stage.producer.flush()
        async with transaction(self._runtime.pool) as tx:
            await assignment.save_checkpoints(tx, stored)
            if write_snapshot:
                await write_snapshot(tx)
        assignment.increment_epochs()
        stage.on_checkpoint_committed()


async def drain_stage(runtime: Runtime, stage: Stage, end_offsets: Mapping[PartitionId, int]) -> None:
    drain = await StageDrain.acquire_partitions(runtime, stage, end_offsets.keys())
    await drain.drain_to(end_offsets)
