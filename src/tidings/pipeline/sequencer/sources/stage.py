"""The stage that reads some partitions of one source's topic.

Its only state is its offsets. After a crash it writes some records again, and the sequencer drops those by
their `SourceHeader`: see `sequencer.forwarding`.
"""

import asyncio
from collections import Counter
from collections.abc import Collection

import structlog
from aiokafka import AIOKafkaConsumer, TopicPartition

from tidings.core.errors import FencedError, UnavailableError
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.core.source_offsets import compute_epoch, resolve_position
from tidings.core.sources import Source, TopicMetadata
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.linger import compute_read_linger
from tidings.kafka.reader import Reader, Record
from tidings.kafka.source_topics import list_offsets
from tidings.pipeline.deferral import UNDEFERRABLE, Part, SplitRecord
from tidings.pipeline.sequencer.parser import COST_UNIT_BYTES
from tidings.pipeline.sequencer.sources.chunks import build_chunk
from tidings.pipeline.sequencer.sources.context import PartitionOwnership, SourceContext
from tidings.pipeline.sequencer.sources.output import OutputBuilder, OutputRecord
from tidings.pipeline.sequencer.sources.reporter import SourceReporter
from tidings.pipeline.stage import Stage
from tidings.settings import Settings
from tidings.storage import source_checkpoints
from tidings.storage.checkpoints import Assignment
from tidings.storage.pool import Pool
from tidings.tasks import wait_for_event

# The maximum time that each batch waits for the sequencer to catch up. Without the wait, a source that starts
# at `earliest` would flood the input topic and delay other producers' records.
SEQUENCER_PRIORITY_SECONDS = 0.2
REGISTRY_RETRY_SECONDS = 1.0

log = structlog.get_logger()


class SourceStage(Stage):
    max_batch_cost = 500
    checkpoint_interval_seconds = 1.0
    reports_health = False
    producer: BufferedProducer

    def __init__(
        self,
        source: Source,
        context: SourceContext,
        ownership: PartitionOwnership,
        metadata: TopicMetadata,
        consumer: AIOKafkaConsumer,
        producer: BufferedProducer,
        reporter: SourceReporter,
    ) -> None:
        self.name, self.producer = f"source {source.name}", producer
        self._source, self._context, self._ownership = source, context, ownership
        self._metadata, self._consumer, self._reporter = metadata, consumer, reporter
        self._partitions = ownership.select_partitions(source, metadata.partition_count)
        self.static_partitions = [TopicPartition(source.topic, partition) for partition in self._partitions]
        self._pool = context.create_pool_view()
        self._checkpoints: dict[PartitionId, Checkpoint] = {}
        self._is_reading = self._was_reading_at_snapshot = False

    def get_topics(self, settings: Settings) -> dict[str, str]:
        return {self._source.topic: self._source.topic}

    async def acquire_partitions(
        self, pool: Pool, partition_ids: Collection[PartitionId], reader: Reader
    ) -> Assignment:
        if (sequencer_assignment := self._context.assignment) is None:
            raise FencedError("The sequencer is stopping.")
        return await source_checkpoints.acquire_partitions(
            pool, self._source, partition_ids, sequencer_assignment
        )

    async def on_partitions_assigned(self, assignment: Assignment, reader: Reader) -> None:
        source, pool, partitions = self._source, self._pool, self._partitions
        # List the offsets after acquiring the partitions. Otherwise a previous owner could still commit an
        # offset beyond `end_offsets`.
        start_offsets = await list_offsets(self._consumer, source.topic, partitions, "earliest")
        end_offsets = await list_offsets(self._consumer, source.topic, partitions, "latest")
        stored = await source_checkpoints.read_positions(pool, source)
        if not stored.keys() >= set(partitions):
            raise FencedError(f"The checkpoints of source {source.name} were deleted.")
        positions = {
            partition: resolve_position(
                stored[partition], self._metadata, start_offsets[partition], end_offsets[partition]
            )
            for partition in partitions
        }
        await source_checkpoints.save_positions(pool, assignment, positions)
        for partition, position in positions.items():
            details = {"source": source.name, "partition": partition, "offset": position.next_offset}
            if position.reset_count != stored[partition].reset_count:
                log.warning("the source's topic was recreated or truncated", **details)
            if expired_count := position.expired_count - stored[partition].expired_count:
                log.error(
                    "Kafka deleted records that the source had not read", count=expired_count, **details
                )
                self._reporter.counters["expired"].inc(expired_count)
        epochs = {
            partition: compute_epoch(source, position, self._ownership.partition_count)
            for partition, position in positions.items()
        }
        self._output_builder = OutputBuilder(source, self._context.decoder, self._ownership, epochs)
        self._checkpoints = assignment.checkpoints
        self._set_lags(end_offsets)

    async def report_lag(self) -> None:
        self._set_lags(await list_offsets(self._consumer, self._source.topic, self._partitions, "latest"))

    def _set_lags(self, end_offsets: dict[int, int]) -> None:
        self._reporter.set_lags(
            {
                partition: max(end_offsets[partition] - checkpoint.next_offset, 0)
                for (_, partition), checkpoint in self._checkpoints.items()
            }
        )

    def compute_linger(self, record_count: int) -> float:
        return compute_read_linger(self.producer.average_write_seconds, record_count)

    def split_record(self, record: Record) -> list[Part]:
        return [(UNDEFERRABLE, 1 + len(record.value or b"") // COST_UNIT_BYTES, None)]

    async def wait_for_capacity(self) -> None:
        await super().wait_for_capacity()
        await wait_for_event(self._context.is_sequencer_caught_up, SEQUENCER_PRIORITY_SECONDS)

    async def process_records(self, records: list[SplitRecord]) -> None:
        """Send the outputs in chunks. A checkpoint between two chunks can cause duplicates, but no loss."""
        pending = [split.record for split in records]
        while pending:
            outputs, record_count = await self._build_chunk_with_retry(pending)
            pending = pending[record_count:]
            await super().wait_for_capacity()
            config = await self._context.config_cache.wait_for_config()
            if config.sources.get(self._source.name) != self._source:
                await asyncio.Future()  # block until the supervisor cancels this outdated stage
            topic, send = self._source.kind, self.producer.send
            for output in outputs:
                send(topic, output.partition, output.value, output.key, output.headers)
            counts = Counter(output.outcome for output in outputs)
            counts["filtered"] = record_count - len(outputs)
            for outcome, count in counts.items():
                self._reporter.counters[outcome].inc(count)
            self._is_reading = True

    async def _build_chunk_with_retry(self, records: list[Record]) -> tuple[list[OutputRecord], int]:
        """Load the schemas and call `build_chunk`. Retries while the schema registry is unavailable."""
        while True:
            try:
                await self._context.decoder.load_schemas(self._output_builder.select_records(records))
                return await build_chunk(records, self._output_builder.build_output)
            except UnavailableError as error:
                self._is_reading = False
                self._reporter.set_error(str(error))
                # The schemas of `records` may not all fit in the cache at once, so retry with fewer records.
                records = records[: len(records) // 2 or 1]
                await asyncio.sleep(REGISTRY_RETRY_SECONDS)

    def on_fetch_processed(self, is_head_drained: bool) -> None:
        self._is_reading = True

    def take_snapshot(self) -> None:
        self._was_reading_at_snapshot = self._is_reading

    def on_checkpoint_committed(self) -> None:
        # Clear the error only after a checkpoint, which shows that the input topic has accepted the writes.
        if self._was_reading_at_snapshot and self._is_reading:
            self._reporter.set_error(None)
