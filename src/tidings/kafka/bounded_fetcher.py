"""Limits the decompressed bytes of each read, for every aiokafka consumer in the process.

aiokafka limits only compressed bytes, and has no hook for decoding, so `install` patches aiokafka.
"""

import asyncio
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.consumer import consumer, fetcher

from tidings.kafka.fetched_batches import FetchedBatches, PartitionDecoder

# A read can exceed this limit by at most one buffered batch or one streamed record.
MAX_READ_BYTES = 8 * 1024 * 1024
# A fetch result with unread records blocks new fetches from the same broker. A new fetch would long-poll only
# the idle partitions, and would delay the busy partitions. A result does not block in any of these cases:
# - The result is older than PREFETCH_BACKOFF_SECONDS.
# - Its decoder's `cost_bytes` exceeds PREFETCH_BACKOFF_BYTES.
# - Its decoder is waiting to open a streaming decompressor.
PREFETCH_BACKOFF_SECONDS = 30
PREFETCH_BACKOFF_BYTES = 2 * MAX_READ_BYTES
_TIMER_RESOLUTION_SECONDS = 0.001


@dataclass
class _ReadBudget:
    remaining_bytes: int
    # True if a partition in this read has an open streaming decompressor. Other partitions must not open one
    # at the same time, because each decompressor can allocate a large window.
    is_streaming: bool


_budget: ContextVar[_ReadBudget] = ContextVar("read_budget")
# Set this variable around a `getmany` call to lower that call's limit.
read_limit_bytes: ContextVar[int] = ContextVar("read_limit_bytes", default=MAX_READ_BYTES)


class _BoundedResult(fetcher.FetchResult):  # type: ignore[misc]
    _partition_records: PartitionDecoder | None

    def calculate_backoff(self) -> float:
        decoder = self._partition_records
        if decoder and (decoder.needs_decompressor or decoder.cost_bytes > PREFETCH_BACKOFF_BYTES):
            return 0
        return float(super().calculate_backoff())

    def is_streaming(self) -> bool:
        return self._partition_records is not None and self._partition_records.is_streaming

    def getall(self, max_records: int | None = None) -> list[ConsumerRecord]:
        if not self.check_assignment(self._topic_partition) or (decoder := self._partition_records) is None:
            return []
        budget = _budget.get()
        is_other_decoder_streaming = budget.is_streaming and not decoder.is_streaming
        if budget.remaining_bytes <= 0 or (decoder.needs_decompressor and is_other_decoder_streaming):
            return []
        records, cost_limit, is_exhausted = [], decoder.cost_bytes + budget.remaining_bytes, False
        for record in decoder.steps:
            if record is not None:
                records.append(record)
            elif decoder.needs_decompressor and is_other_decoder_streaming:
                break
            if decoder.cost_bytes >= cost_limit or len(records) == max_records:
                break
        else:
            is_exhausted = True
        budget.remaining_bytes = cost_limit - decoder.cost_bytes
        budget.is_streaming = is_other_decoder_streaming or decoder.is_streaming
        self._update_position()
        if is_exhausted:
            self._partition_records = None
        return records


class _BoundedFetcher(fetcher.Fetcher):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options, prefetch_backoff=PREFETCH_BACKOFF_SECONDS)
        self.next_fetch_at = 0.0  # in monotonic seconds

    def _get_actions_per_node(self, assignment: Any) -> Any:
        if (delay_seconds := self.next_fetch_at - monotonic()) > _TIMER_RESOLUTION_SECONDS:
            # Return no fetch requests. The fetch loop uses `delay_seconds` as the timeout of its next wait.
            return [], {}, delay_seconds, False, []
        return super()._get_actions_per_node(assignment)

    async def fetched_records(
        self, partitions: Collection[TopicPartition], timeout: float = 0, max_records: int | None = None
    ) -> Any:
        unread_results = [
            result
            for tp, result in self._records.items()
            if isinstance(result, _BoundedResult) and (not partitions or tp in partitions)
        ]
        if unread_results:
            await asyncio.sleep(0)  # lets heartbeats run between the reads of one large fetch
        token = _budget.set(
            _ReadBudget(read_limit_bytes.get(), any(result.is_streaming() for result in unread_results))
        )
        try:
            records = await super().fetched_records(partitions, 0 if unread_results else timeout, max_records)
        finally:
            _budget.reset(token)
        if self._records:
            self._records.move_to_end(next(iter(self._records)))  # partitions are read round-robin
            self._notify(self._wait_consume_future)  # makes the fetch loop recalculate the backoff
        return records


def delay_fetches(client: AIOKafkaConsumer, until: float) -> None:
    """Send no fetch request before the monotonic time `until`. Unlike `pause`, has no cost per partition."""
    client._fetcher.next_fetch_at = until


def install() -> None:
    """Patch aiokafka's fetcher. Call before any consumer starts. `getone` is not supported afterwards."""
    fetcher.MemoryRecords = FetchedBatches
    fetcher.PartitionRecords = PartitionDecoder
    fetcher.FetchResult = _BoundedResult
    consumer.Fetcher = _BoundedFetcher
