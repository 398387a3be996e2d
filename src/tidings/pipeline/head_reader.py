"""A stage's main consumer. It skips a bursting tenant's records, which `DeferredReader` processes later."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from time import monotonic

from aiokafka import AIOKafkaConsumer, TopicPartition

from tidings.core.offsets import Checkpoint, PartitionId
from tidings.kafka.bounded_fetcher import delay_fetches
from tidings.kafka.fetch_progress import advance_watermarks, is_drained
from tidings.kafka.reader import Record
from tidings.pipeline import deferral
from tidings.pipeline.deferral import SplitRecord
from tidings.pipeline.deferred_reader import BatchProcessor, DeferredReader
from tidings.pipeline.stage import Stage, fetch_records
from tidings.storage.checkpoints import Assignment


def _advance_checkpoints(checkpoints: Mapping[TopicPartition, Checkpoint], records: Iterable[Record]) -> None:
    """Advance each partition's checkpoint past that partition's last record in `records`."""
    for tp, record in {(record.topic, record.partition): record for record in records}.items():
        checkpoint = checkpoints[tp]
        checkpoint.next_offset = record.offset + 1
        checkpoint.watermark = max(checkpoint.watermark or 0, record.timestamp)


class HeadReader:
    def __init__(
        self,
        stage: Stage,
        consumer: AIOKafkaConsumer,
        process_batch: BatchProcessor,
        deferred_reader: DeferredReader,
    ) -> None:
        self._stage, self._consumer = stage, consumer
        self._process_batch, self._deferred_reader = process_batch, deferred_reader

    async def read_once(
        self,
        assignment: Assignment,
        partition_ids: Mapping[TopicPartition, PartitionId],
        is_assigned: Callable[[], bool],
    ) -> None:
        """Fetch once and process the records. `is_assigned` returns False once a rebalance has begun."""
        consumer, stage = self._consumer, self._stage
        fetched = await fetch_records(consumer, stage, partition_ids)
        if not is_assigned():
            return
        checkpoints = {tp: assignment.checkpoints[partition_id] for tp, partition_id in partition_ids.items()}
        is_head_drained = is_drained(consumer, fetched)
        linger_seconds = stage.compute_linger(sum(map(len, fetched.values())))
        linger_until = monotonic() + linger_seconds
        # Without the delay, aiokafka prefetches immediately, and the next getmany() returns only the records
        # that existed before the linger began.
        if should_linger := bool(linger_seconds and fetched) and is_head_drained:
            delay_fetches(consumer, linger_until)
        records = stage.interleave_records(self._select_records(fetched, checkpoints, is_head_drained))
        for batch in deferral.split_into_batches(records, stage.max_batch_cost):
            advance_offsets = partial(_advance_checkpoints, checkpoints, [split.record for split in batch])
            if not await self._process_batch(assignment, batch, advance_offsets) or not is_assigned():
                return
        _advance_checkpoints(checkpoints, (records[-1] for records in fetched.values()))
        await advance_watermarks(consumer, partition_ids, assignment.checkpoints)
        self._deferred_reader.notify(assignment, is_head_drained)
        stage.on_fetch_processed(is_head_drained)
        if should_linger:
            # Sleep slightly past `linger_until`, so that every broker responds before the next getmany().
            await asyncio.sleep(linger_until + linger_seconds / 10 - monotonic())

    def _select_records(
        self,
        fetched: Mapping[TopicPartition, list[Record]],
        checkpoints: Mapping[TopicPartition, Checkpoint],
        is_head_drained: bool,
    ) -> list[list[SplitRecord]]:
        """Return each partition's records, omitting the parts that belong to deferred tenants.

        Also updates `tenant_cursors` and `last_record_timestamp` in `checkpoints`.
        """
        for checkpoint in checkpoints.values():
            deferral.drop_finished_cursors(checkpoint)
        split_record = self._stage.split_record
        splits = {tp: [SplitRecord(record, split_record(record)) for record in fetched[tp]] for tp in fetched}
        costs = {tp: deferral.count_costs(records) for tp, records in splits.items()}
        total_costs = Counter[str]()
        for tp, records in fetched.items():
            total_costs.update(costs[tp])
            # Timestamps can decrease: a topic that a producer auto-created uses CreateTime.
            checkpoints[tp].last_record_timestamp = max(
                checkpoints[tp].last_record_timestamp or 0, records[0].timestamp, records[-1].timestamp
            )
        is_lagging = not is_head_drained or total_costs.total() > self._stage.get_free_capacity()
        bursting = deferral.find_bursting_tenants(total_costs, self._stage.burst_cost, is_lagging)
        return [
            deferral.select_head_records(splits[tp], costs[tp], bursting, checkpoints[tp]) for tp in fetched
        ]
