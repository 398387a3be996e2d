"""The sequencer: forwards each record to its target partition, or reduces it to events or an outcome."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from time import time_ns
from typing import Any

import msgspec

from tidings.core.config import Config
from tidings.core.errors import InvalidRecordError
from tidings.core.events import Event, Outcome, RecordOutcome
from tidings.core.ids import make_time_ordered_id
from tidings.core.offsets import PartitionId
from tidings.core.records import ParsedRecord, RecordOrigin, ReduceResult
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.linger import compute_read_linger
from tidings.kafka.reader import Reader, Record
from tidings.kafka.sticky_partitioner import StickyPartitioner
from tidings.kinds.registry import KINDS
from tidings.pipeline.deferral import Part, SplitRecord
from tidings.pipeline.runner import run_stage
from tidings.pipeline.sequencer.forwarding import ForwardTracker, get_marks_key
from tidings.pipeline.sequencer.parser import (
    COST_UNIT_BYTES,
    MAX_LABEL_BYTES,
    ConsumedRecord,
    get_record_coordinates,
    parse_consumed_record,
    to_invalid_record_error,
)
from tidings.pipeline.sequencer.sources.context import SourceContext
from tidings.pipeline.sequencer.sources.supervisor import SourceSupervisor
from tidings.pipeline.sequencer.spans import trace_results
from tidings.pipeline.sequencer.state_store import StateStore
from tidings.pipeline.sequencer.tenants import get_tenant
from tidings.pipeline.sequencer.unique_keys import Resolution, UniqueKeyStore
from tidings.pipeline.stage import SnapshotWriter, Stage
from tidings.runtime import Runtime
from tidings.storage.checkpoints import Assignment
from tidings.storage.config_cache import ConfigCache
from tidings.telemetry import metrics, tracing

_REPEATED_FORWARD = ReduceResult(outcome="duplicate", reason="repeated_forward")

_encode = msgspec.json.Encoder().encode


class Sequencer(Stage):
    name = "sequencer"
    max_batch_cost = 2000
    burst_cost = 2500
    producer: BufferedProducer

    def __init__(self, runtime: Runtime, producer: BufferedProducer, config_cache: ConfigCache) -> None:
        self._runtime, self.producer, self._config_cache = runtime, producer, config_cache
        self._kinds_by_topic = {
            clients.get_topic_name(runtime.settings, name): kind for name, kind in KINDS.items()
        }
        self._audit_topic = clients.get_topic_name(runtime.settings, "audit")
        self._outcome_counts: Counter[tuple[str, Outcome]] = Counter()
        self._partitioner = StickyPartitioner()
        self._unkeyed_partition = 0  # the partition of `events` for the current batch's items without a key
        self._source_context = SourceContext(runtime, config_cache)
        self.sources = SourceSupervisor(self._source_context)

    async def on_partitions_assigned(self, assignment: Assignment, reader: Reader) -> None:
        self._checkpoints = assignment.checkpoints
        self._end_offsets_at_assignment = await reader.get_end_offsets(assignment.checkpoints.keys())
        self._state_store = StateStore(self._runtime.pool, assignment)
        self._unique_key_store = UniqueKeyStore(self._runtime.pool)
        self._source_context.set_assignment(assignment)

    def on_fetch_processed(self, is_head_drained: bool) -> None:
        is_caught_up = self._source_context.is_sequencer_caught_up
        (is_caught_up.set if is_head_drained else is_caught_up.clear)()

    async def on_shutdown(self) -> None:
        await self.sources.stop()

    def compute_linger(self, record_count: int) -> float:
        return compute_read_linger(self.producer.average_write_seconds, record_count)

    def split_record(self, record: Record) -> list[Part]:
        if (value := record.value) is None:  # a tombstone
            return []
        return [
            (get_tenant(value, record.topic == self._audit_topic), 1 + len(value) // COST_UNIT_BYTES, value)
        ]

    async def process_records(self, records: list[SplitRecord]) -> None:
        start_time_ns = time_ns()
        consumed_records, marks_keys = [], []
        for split in records:
            for tenant, _, value in split.parts:
                kind = self._kinds_by_topic[split.record.topic]
                consumed = parse_consumed_record(kind, split.record, value, self._runtime.partitions)
                consumed_records.append(consumed)
                marks_keys.append(get_marks_key(consumed, tenant))
        config = await self._config_cache.wait_for_config()
        forwards = ForwardTracker(await self._state_store.load_states(set(filter(None, marks_keys))))
        repeat_flags = [
            key is not None and forwards.detect_repeat(key, consumed, self._get_partition_marks(consumed))
            for consumed, key in zip(consumed_records, marks_keys, strict=True)
        ]
        new_records = [
            consumed
            for consumed, is_repeat in zip(consumed_records, repeat_flags, strict=True)
            if not is_repeat
        ]
        results = await self._compute_results(new_records, config)
        await self._config_cache.wait_for_config()
        if tracing.tracer:
            trace_results(tracing.tracer, new_records, results, start_time_ns)
        # Do not await below this line. A checkpoint can run at any await, and would save a partial batch.
        for key, marks in forwards.encode_marks().items():
            self._state_store.put_state(key, marks)
        self._unkeyed_partition = self._partitioner.choose_partition(len(records), self._runtime.partitions)
        for consumed, result in zip(new_records, results, strict=True):
            self._apply_result(consumed, result)
        for consumed in compress(consumed_records, repeat_flags):
            # Emit an outcome only for a repeat that an external tool produced.
            if not consumed.may_be_repeated():
                consumed.origin = RecordOrigin(*get_record_coordinates(consumed.record))
                self._apply_result(consumed, _REPEATED_FORWARD)

    def _get_partition_marks(self, consumed: ConsumedRecord) -> dict[int, int]:
        return self._checkpoints[PartitionId(consumed.kind.name, consumed.record.partition)].forwarded_offsets

    async def _compute_results(
        self, consumed_records: Sequence[ConsumedRecord], config: Config
    ) -> list[Resolution]:
        """Return one result per record. The result is a ParsedRecord if the record must be forwarded."""
        results: list[Resolution] = [consumed.parsed for consumed in consumed_records]
        records_to_resolve = {
            index: (parsed, consumed.origin)
            for index, consumed in enumerate(consumed_records)
            if isinstance(parsed := consumed.parsed, ParsedRecord)
            and (not consumed.is_forwarded or parsed.resolve_after_forwarding)
        }
        # Load the states and resolve the unique keys concurrently, to save a database round trip.
        states_task = asyncio.create_task(
            self._state_store.load_states(
                {consumed.state_key for consumed in consumed_records if consumed.state_key}
            )
        )
        try:
            resolutions = await self._unique_key_store.resolve_records(
                list(records_to_resolve.values()), config.markers
            )
            states = await states_task
        finally:
            states_task.cancel()
        for index, resolution in zip(records_to_resolve, resolutions, strict=True):
            results[index] = resolution

        for index, consumed in enumerate(consumed_records):
            resolved = results[index]
            if not isinstance(resolved, ParsedRecord) or (
                resolved.stream is not None and not consumed.state_key
            ):
                continue
            result: Resolution = _reduce_record(consumed, resolved, states, config)
            if resolved.unique_keys_deferred and isinstance(result, ReduceResult):
                [resolution] = await self._unique_key_store.resolve_records(
                    [(resolved, consumed.origin)], config.markers
                )
                result = result if isinstance(resolution, ParsedRecord) else resolution
            if consumed.state_key and isinstance(result, ReduceResult) and result.state:
                states[consumed.state_key] = result.state
            results[index] = result
        return results

    def _apply_result(self, consumed: ConsumedRecord, result: Resolution) -> None:
        if isinstance(result, InvalidRecordError):
            self._reject_record(consumed, result)
        elif isinstance(result, ParsedRecord):
            self._forward_record(consumed)
        else:
            if consumed.state_key and result.state:
                self._state_store.put_state(consumed.state_key, result.state)
            if result.events:
                self._outcome_counts[consumed.kind.name, "accepted"] += 1
            else:
                self._emit_outcome(consumed, result.outcome, result.reason or result.outcome)
            for event in result.events:
                self._emit_item(consumed, event)

    def _forward_record(self, consumed: ConsumedRecord) -> None:
        topic, record = consumed.kind.name, consumed.record
        may_be_repeated = (
            record.offset < self._end_offsets_at_assignment[PartitionId(topic, record.partition)]
        )
        key = record.key and record.key[:MAX_LABEL_BYTES]
        self.producer.send(
            topic,
            consumed.target_partition,
            consumed.value,
            key,
            consumed.build_forwarding_headers(may_be_repeated),
        )

    def _reject_record(self, consumed: ConsumedRecord, error: InvalidRecordError) -> None:
        record_outcome = self._emit_outcome(consumed, "rejected", error.code, error.message)
        if not self._config_cache.config.markers.is_erased(record_outcome):
            partition = consumed.origin.partition % self._runtime.partitions
            self.producer.send("rejects", partition, _encode(consumed.build_reject(error)))
        metrics.REJECTS.inc()

    def _emit_outcome(
        self, consumed: ConsumedRecord, outcome: Outcome, reason: str, message: str | None = None
    ) -> RecordOutcome:
        kind_name, origin, source_header = consumed.kind.name, consumed.origin, consumed.source_header
        owner, subject, record_id = consumed.extract_ids()
        record_outcome = RecordOutcome(
            id=make_time_ordered_id(origin.log_append_time, "receipt", kind_name, origin.partition_offset),
            kind=kind_name,
            record_origin=origin.partition_offset,
            outcome=outcome,
            reason=reason,
            message=message,
            owner=owner,
            subject=subject,
            record_id=record_id,
            source_position=source_header.get_position().format() if source_header else None,
        )
        self._outcome_counts[kind_name, outcome] += 1
        self._emit_item(consumed, record_outcome)
        return record_outcome

    def _emit_item(self, consumed: ConsumedRecord, item: Event | RecordOutcome) -> None:
        # An erased event consumes its sequence number, but is not written to Kafka.
        if self._config_cache.config.markers.is_erased(item):
            return
        record = consumed.record
        # A Kafka key that equals the record id is unique, so there is no order to preserve.
        is_unkeyed = item.subject is None and record.key in (None, item.record_id and item.record_id.encode())
        partition = self._unkeyed_partition if is_unkeyed else record.partition % self._runtime.partitions
        self.producer.send_aggregated("events", partition, _encode(item))

    def take_snapshot(self) -> SnapshotWriter | None:
        while self._outcome_counts:
            label_values, count = self._outcome_counts.popitem()
            metrics.RECORDS.labels(*label_values).inc(count)
        return self._state_store.take_snapshot()

    def on_checkpoint_committed(self) -> None:
        self._state_store.on_checkpoint_committed()


def _reduce_record(
    consumed: ConsumedRecord, parsed: ParsedRecord[Any], states: dict[bytes, bytes], config: Config
) -> ReduceResult | InvalidRecordError:
    try:
        return consumed.kind.reduce_record(
            consumed.state_key and states.get(consumed.state_key), parsed, consumed.origin, config
        )
    except Exception as error:
        return to_invalid_record_error(error)


async def run(runtime: Runtime) -> None:
    settings = runtime.settings
    config_cache = ConfigCache(runtime.pool, settings.brand, ["audit_operations", "markers", "sources"])
    async with clients.open_producer(settings) as client:
        stage = Sequencer(runtime, BufferedProducer(client, settings), config_cache)
        await run_stage(
            stage, runtime.pool, settings, runtime.stop, config_cache.run_refresh_loop(), stage.sources.run()
        )
