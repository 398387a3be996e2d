"""The contract between a stateful stage and the runner."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from heapq import merge
from math import inf
from operator import attrgetter

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from tidings.core.offsets import PartitionId
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.reader import Reader, Record, build_out_of_range_error
from tidings.kafka.topology import STAGE_TOPICS
from tidings.pipeline.deferral import Part, SplitRecord, UncommittedOffsets
from tidings.settings import Settings
from tidings.storage.checkpoints import Assignment
from tidings.storage.pool import Connection, Pool

SnapshotWriter = Callable[[Connection], Awaitable[None]]


class Stage(ABC):
    name: str
    max_batch_cost: int  # a batch for `process_records` is complete when its total cost reaches this value
    # A tenant is deferred if the cost of its parts in one fetch exceeds `burst_cost`. While the stage is
    # lagging, `deferral.find_bursting_tenants` can apply a lower limit.
    burst_cost = inf
    checkpoint_interval_seconds = 0.2
    producer: BufferedProducer | None = None
    static_partitions: Collection[TopicPartition] | None = None  # if None, the consumer group assigns them
    reports_health = True  # if False, the stage has no effect on the liveness or readiness of its process

    def get_topics(self, settings: Settings) -> dict[str, str]:
        """Map the Kafka name of each input topic to its name in a `PartitionId`."""
        return {clients.get_topic_name(settings, topic): topic for topic in STAGE_TOPICS[self.name]}

    async def prepare_to_join(self) -> None:  # noqa: B027
        """Load the state that all partitions need.

        Called before this process joins the consumer group, so that loading does not prolong a rebalance.
        """

    async def acquire_partitions(
        self, pool: Pool, partition_ids: Collection[PartitionId], reader: Reader
    ) -> Assignment:
        """Take ownership of `partition_ids`, and fence their previous owners.

        Raises CheckpointOutOfRangeError if a checkpoint is out of range or its topic has been recreated.
        """
        assignment = await Assignment.acquire_partitions(pool, self.name, partition_ids)
        await reader.validate_checkpoints(self.name, assignment.checkpoints)
        return assignment

    @abstractmethod
    async def on_partitions_assigned(self, assignment: Assignment, reader: Reader) -> None:
        """Discard all in-memory state, and load the stored state of the partitions in `assignment`.

        A rebalance can cancel this method. `on_partitions_revoked` is not called in that case.
        """

    @abstractmethod
    async def process_records(self, records: list[SplitRecord]) -> None:
        """Process `records`, which are in offset order for each tenant within each partition.

        A checkpoint can run at any await, so this method must not await after it has changed state. If this
        method raises one of `availability.RETRYABLE_ERRORS`, the runner retries with the same `records`.
        """

    @abstractmethod
    def take_snapshot(self) -> SnapshotWriter | None:
        """Return a function that writes the changes since the last snapshot, or None if there are none."""

    @abstractmethod
    def split_record(self, record: Record) -> list[Part]:
        """Return a (tenant, cost, item) tuple for each item of `record`.

        This method can be called several times for one record, because a deferred record is read again.
        """

    def interleave_records(self, partitions: Iterable[list[SplitRecord]]) -> Iterable[SplitRecord]:
        """Merge `partitions` by timestamp, so that a burst on one partition does not delay the others."""
        return merge(*partitions, key=attrgetter("record.timestamp"))

    def compute_linger(self, record_count: int) -> float:
        """Return the minimum seconds between a fetch of `record_count` records and the next fetch."""
        return 0

    def on_fetch_processed(self, is_head_drained: bool) -> None:  # noqa: B027
        """Called after each fetch by the main consumer, even an empty fetch.

        `is_head_drained` is True if the fetch reached the end of every partition that returned records.
        """

    def on_checkpoint_committed(self) -> None:  # noqa: B027
        """Called after the transaction that wrote the last snapshot has committed."""

    async def wait_for_capacity(self) -> None:
        """Wait until the stage can accept more records. This applies back-pressure to the readers."""
        if self.producer and self.producer.is_full():
            await self.producer.flush()

    def get_free_capacity(self) -> float:
        """Return the cost that the stage can accept before `wait_for_capacity` blocks."""
        return inf

    def get_uncommitted_offsets(self, partition_id: PartitionId) -> UncommittedOffsets:
        """Return the position of the first record that must not be committed yet, for each deferred tenant.

        The key None holds the position for the records that were not deferred.
        """
        return {}

    async def on_partitions_revoked(self) -> None:  # noqa: B027
        """Stop processing, and include all pending in-memory work in the next snapshot."""

    async def on_shutdown(self) -> None:  # noqa: B027
        """Finish the work that continues after `on_partitions_revoked`.

        Called after the process has left the consumer group.
        """


async def fetch_records(
    consumer: AIOKafkaConsumer, stage: Stage, partition_ids: Mapping[TopicPartition, PartitionId]
) -> dict[TopicPartition, list[Record]]:
    """Return the next records of `consumer`. Raises CheckpointOutOfRangeError if Kafka has deleted them."""
    try:
        fetched: dict[TopicPartition, list[Record]] = await consumer.getmany(timeout_ms=500)
    except OffsetOutOfRangeError as error:
        raise build_out_of_range_error(stage.name, [partition_ids[tp] for tp in error.args[0]]) from None
    return fetched
