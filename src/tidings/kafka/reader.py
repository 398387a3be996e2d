"""Reads offset ranges and records without joining a consumer group."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from time import monotonic
from typing import NamedTuple, Protocol

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaTimeoutError

from tidings.core.errors import CheckpointOutOfRangeError, UnavailableError
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.kafka import bounded_fetcher, clients
from tidings.settings import Settings

_READ_TIMEOUT_SECONDS = 15
_MAX_LIST_OFFSETS_ATTEMPTS = 4
_MAX_READ_BYTES = 512 * 1024  # per read, after decompression; decoded rows take several times as much memory


class Record(Protocol):
    """The fields of aiokafka's `ConsumerRecord` that Tidings uses."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: tuple[tuple[str, bytes | None], ...]


class OffsetRange(NamedTuple):
    start: int
    end: int
    first_timestamp: int | None  # the timestamp of the oldest retained record

    def is_out_of_range(self, checkpoint: Checkpoint) -> bool:
        """Return True if `checkpoint` is outside this range, or the topic has been recreated.

        aiokafka does not expose topic ids, so a topic counts as recreated if its first record is newer
        than `checkpoint.last_record_timestamp`.
        """
        furthest_offset = max(checkpoint.next_offset, checkpoint.head_offset or 0)
        if checkpoint.next_offset < self.start or furthest_offset > self.end:
            return True
        if (
            furthest_offset == self.start
            or checkpoint.last_record_timestamp is None
            or self.first_timestamp is None
        ):
            return False
        return self.first_timestamp > checkpoint.last_record_timestamp


def build_out_of_range_error(stage: str, partitions: Collection[PartitionId]) -> CheckpointOutOfRangeError:
    names = ", ".join(f"{topic}/{partition}" for topic, partition in sorted(partitions))
    return CheckpointOutOfRangeError(
        f"The {stage}'s position in {names} is no longer in Kafka: the records expired, or the topic was"
        f" recreated. Run `tidings position reset {stage}` to see the missed range."
    )


class Reader:
    def __init__(self, consumer: AIOKafkaConsumer, settings: Settings) -> None:
        self._consumer, self._settings = consumer, settings

    async def get_end_offsets(self, partitions: Collection[PartitionId]) -> dict[PartitionId, int]:
        partition_ids = clients.map_topic_partitions(self._settings, partitions)
        return {
            partition_ids[tp]: end_offset
            for tp, end_offset in (await self._consumer.end_offsets(list(partition_ids))).items()
        }

    async def get_offset_ranges(self, partitions: Collection[PartitionId]) -> dict[PartitionId, OffsetRange]:
        partition_ids = clients.map_topic_partitions(self._settings, partitions)
        for remaining_attempts in reversed(range(_MAX_LIST_OFFSETS_ATTEMPTS)):
            try:
                start_offsets = await self._consumer.beginning_offsets(list(partition_ids))
                break
            except KafkaTimeoutError:  # a newly elected leader may not be ready to serve requests yet
                if not remaining_attempts:
                    raise
        first_records = await self._consumer.offsets_for_times(dict.fromkeys(partition_ids, 0))
        end_offsets = await self.get_end_offsets(partitions)
        return {
            partition_id: OffsetRange(
                start_offsets[tp],
                end_offsets[partition_id],
                first_records[tp] and first_records[tp].timestamp,
            )
            for tp, partition_id in partition_ids.items()
        }

    async def validate_checkpoints(self, stage: str, checkpoints: Mapping[PartitionId, Checkpoint]) -> None:
        """Raise CheckpointOutOfRangeError if a checkpoint is out of range or its topic has been recreated."""
        offset_ranges = await self.get_offset_ranges(checkpoints)
        if out_of_range := [
            partition_id
            for partition_id, checkpoint in checkpoints.items()
            if offset_ranges[partition_id].is_out_of_range(checkpoint)
        ]:
            raise build_out_of_range_error(stage, out_of_range)

    async def has_records_since(self, partitions: Collection[PartitionId], timestamp: int) -> bool:
        offsets = await self._consumer.offsets_for_times(
            dict.fromkeys(clients.map_topic_partitions(self._settings, partitions), timestamp)
        )
        return any(offsets.values())

    async def read_since(self, start_times: Mapping[PartitionId, int]) -> AsyncGenerator[list[Record]]:
        """Yield batches of each partition's records, from `start_times[partition]` to the end offset."""
        partition_ids = clients.map_topic_partitions(self._settings, start_times)
        end_offsets = await self.get_end_offsets(start_times)
        start_offsets = await self._consumer.offsets_for_times(
            {tp: max(start_times[partition_id], 0) for tp, partition_id in partition_ids.items()}
        )
        pending_end_offsets = {
            tp: end_offsets[partition_ids[tp]] for tp, start_offset in start_offsets.items() if start_offset
        }
        if not pending_end_offsets:
            return
        self._consumer.assign(list(pending_end_offsets))
        try:
            for tp in pending_end_offsets:
                self._consumer.seek(tp, start_offsets[tp].offset)
            last_fetch_at = monotonic()
            while pending_end_offsets:
                with bounded_fetcher.read_limit_bytes.set(_MAX_READ_BYTES):
                    records_by_partition = await self._consumer.getmany(timeout_ms=200)
                for tp, records in records_by_partition.items():
                    yield [record for record in records if record.offset < pending_end_offsets[tp]]
                    last_fetch_at = monotonic()
                await pause_finished_partitions(self._consumer, pending_end_offsets)
                if pending_end_offsets and monotonic() - last_fetch_at > _READ_TIMEOUT_SECONDS:
                    raise _build_read_timeout_error()
                await asyncio.sleep(0)
        finally:
            self._consumer.unsubscribe()

    async def read_at(self, topic: str, positions: Collection[tuple[int, int]]) -> AsyncIterator[Record]:
        """Yield the record of `topic` at each (partition, offset) in `positions`. Skip missing records."""
        offsets = defaultdict[PartitionId, set[int]](set)
        for partition, offset in positions:
            offsets[PartitionId(topic, partition)].add(offset)
        offset_ranges = await self.get_offset_ranges(offsets) if offsets else {}
        try:
            for tp, partition_id in clients.map_topic_partitions(self._settings, offsets).items():
                start, end, _ = offset_ranges[partition_id]
                pending = deque(sorted(offset for offset in offsets[partition_id] if start <= offset < end))
                self._consumer.assign([tp])
                while pending:
                    self._consumer.seek(tp, pending[0])
                    for record in await self._fetch_next(tp):
                        if record.offset in offsets[partition_id]:
                            yield record
                    position = await self._consumer.position(tp)
                    while pending and pending[0] < position:
                        pending.popleft()
        finally:
            self._consumer.unsubscribe()

    async def _fetch_next(self, tp: TopicPartition) -> list[Record]:
        """Wait until the position of `tp` advances, and return the fetched records, if any."""
        position, deadline = await self._consumer.position(tp), monotonic() + _READ_TIMEOUT_SECONDS
        while monotonic() < deadline:
            with bounded_fetcher.read_limit_bytes.set(_MAX_READ_BYTES):
                records: list[Record] = (await self._consumer.getmany(timeout_ms=200)).get(tp, [])
            if await self._consumer.position(tp) > position:
                return records
        raise _build_read_timeout_error()


async def pause_finished_partitions(
    consumer: AIOKafkaConsumer, end_offsets: dict[TopicPartition, int]
) -> None:
    """Pause each partition that `consumer` has read to its end offset, and remove it from `end_offsets`."""
    for tp, end_offset in list(end_offsets.items()):
        # Check `position`, because the last offset may be a transaction marker, which is never returned.
        if await consumer.position(tp) >= end_offset:
            del end_offsets[tp]
            consumer.pause(tp)


def _build_read_timeout_error() -> UnavailableError:
    return UnavailableError(f"Kafka returned no records for {_READ_TIMEOUT_SECONDS} s during a read.")


@asynccontextmanager
async def open_reader(settings: Settings) -> AsyncIterator[Reader]:
    async with clients.open_consumer(settings) as consumer:
        yield Reader(consumer, settings)
