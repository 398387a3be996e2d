"""A producer whose `send` never blocks: records are buffered, and a background loop writes them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from time import monotonic
from typing import Any

from aiokafka import AIOKafkaProducer

from tidings.core.aggregation import aggregate_items
from tidings.kafka.clients import get_topic_name
from tidings.kafka.linger import AdaptiveLinger, update_average_write_seconds
from tidings.kafka.writes import require_ack
from tidings.settings import Settings

MAX_BUFFER_BYTES = 8 * 1024 * 1024

Headers = Sequence[tuple[str, bytes]]
_BufferedRecord = tuple[bytes | None, bytes, Headers]

# Marks a record that the engine itself published.
INTERNAL_HEADER = "tidings-internal"


class BufferedProducer:
    """Buffers records, which `run` writes to Kafka. `run` raises UnavailableError if any write fails."""

    def __init__(
        self, producer: AIOKafkaProducer, settings: Settings, linger: AdaptiveLinger | None = None
    ) -> None:
        self._producer, self._settings, self._linger = producer, settings, linger or AdaptiveLinger()
        self._records: dict[tuple[str, int], list[_BufferedRecord]] = defaultdict(list)
        # The JSON values that `send_aggregated` has buffered, by topic and partition. `_weights` holds the
        # number of bytes that each value counts toward the size limit of its array.
        self._items: dict[tuple[str, int], list[bytes]] = defaultdict(list)
        self._weights: dict[tuple[str, int], list[int]] = defaultdict(list)
        self._item_count = self._buffered_bytes = 0  # totals of both `_records` and `_items`
        self._has_items = asyncio.Event()
        self._buffer_acked = asyncio.Event()  # set when the broker acknowledges the current buffer
        # Set when the broker acknowledges the in-flight write. None if no write is in flight.
        self._in_flight_acked: asyncio.Event | None = None
        self._send_started_at = 0.0
        self.average_write_seconds = 0.0  # from the start of a write to its acknowledgement

    def send(
        self, topic: str, partition: int, value: bytes, key: bytes | None = None, headers: Headers = ()
    ) -> None:
        """Buffer one Kafka record."""
        self._records[topic, partition].append((key, value, headers))
        self._count_buffered_item(len(value))

    def send_aggregated(self, topic: str, partition: int, item: bytes, extra_weight_bytes: int = 0) -> None:
        """Buffer the JSON value `item`, to be sent in one array with other items for the same partition.

        `item` counts as `len(item) + extra_weight_bytes` toward the array's size limit. Pass
        `extra_weight_bytes` if `item` grows when a consumer decodes it.
        """
        self._weights[topic, partition].append(len(item) + extra_weight_bytes)
        self._items[topic, partition].append(item)
        self._count_buffered_item(len(item))

    def _count_buffered_item(self, size_bytes: int) -> None:
        if not self._item_count:
            self._has_items.set()
        self._item_count += 1
        self._buffered_bytes += size_bytes

    async def flush(self) -> None:
        """Wait until the broker has acknowledged every record buffered before this call."""
        if acked := self._buffer_acked if self._item_count else self._in_flight_acked:
            await acked.wait()

    async def wait_for_in_flight_write(self) -> None:
        """Wait until the broker has acknowledged the write in flight. Do not wait for buffered records."""
        if self._in_flight_acked:
            await self._in_flight_acked.wait()

    def is_full(self) -> bool:
        return self._buffered_bytes > MAX_BUFFER_BYTES

    def is_stalled(self, timeout_seconds: float) -> bool:
        """Return True if the write in flight has been unacknowledged for over `timeout_seconds`."""
        return self._in_flight_acked is not None and monotonic() - self._send_started_at > timeout_seconds

    async def run(self) -> None:
        while True:
            await self._has_items.wait()
            self._has_items.clear()
            records, items, item_count = self._records, self._items, self._item_count
            weights = self._weights
            self._records = defaultdict(list)
            self._items = defaultdict(list)
            self._weights = defaultdict(list)
            self._item_count = self._buffered_bytes = 0
            self._in_flight_acked, self._buffer_acked = self._buffer_acked, asyncio.Event()
            self._send_started_at = monotonic()
            for partition_id, values in items.items():
                records[partition_id] += [
                    (None, value, ()) for value in aggregate_items(values, weights[partition_id])
                ]
            async with require_ack():
                await self._send_records(records)
            self._in_flight_acked.set()
            self._in_flight_acked = None
            self.average_write_seconds = update_average_write_seconds(
                self.average_write_seconds, monotonic() - self._send_started_at
            )
            next_send_at = self._send_started_at + self._linger.compute_linger(item_count)
            if (linger_seconds := next_send_at - monotonic()) > 0:
                await asyncio.sleep(linger_seconds)

    async def _send_records(self, records: dict[tuple[str, int], list[_BufferedRecord]]) -> None:
        # Keep one batch in flight per partition, so that no batch is written after an earlier one has failed.
        for batches in zip_longest(*map(self._build_batches, records.values())):
            futures = [
                await self._producer.send_batch(
                    batch, get_topic_name(self._settings, topic), partition=partition
                )
                for (topic, partition), batch in zip(records, batches, strict=True)
                if batch is not None
            ]
            await asyncio.gather(*futures)

    def _build_batches(self, records: list[_BufferedRecord]) -> Iterator[Any]:
        batch = self._producer.create_batch()
        for key, value, headers in records:
            while batch.append(timestamp=None, key=key, value=value, headers=list(headers)) is None:
                yield batch
                batch = self._producer.create_batch()
        yield batch
