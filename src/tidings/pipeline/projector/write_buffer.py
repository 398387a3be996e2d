"""Buffers the rows of new deliveries, so that a delivery that finishes quickly is written only once."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from math import inf
from sys import intern
from typing import NamedTuple

from tidings.core.events import Delivery
from tidings.core.offsets import Cursor
from tidings.pipeline.deferral import UncommittedOffsets

MAX_BUFFERED_ROWS = 200_000  # about 60 MB

DeliveryIds = tuple[str, str, str]  # delivery id, event id and endpoint internal id


class _BufferedRecord(NamedTuple):
    offset: int
    timestamp: int
    event_time: int  # the log append time of the last delivery's event
    delivery_count: int  # the initial length of `delivery_ids`
    delivery_ids: list[str]


class WriteBuffer:
    def __init__(self) -> None:
        self._rows: dict[str, DeliveryIds] = {}
        # The key is (partition, tenant) for deferred records, and (partition, None) otherwise.
        self._records: dict[tuple[int, str | None], deque[_BufferedRecord]] = defaultdict(deque)
        self._row_count = 0  # the sum of `delivery_count` in `_records`; popped rows still count

    def add_deliveries(
        self,
        partition: int,
        offset: int,
        timestamp: int,
        deliveries: Iterable[Delivery],
        tenant: str | None = None,
    ) -> None:
        """Buffer `deliveries`, which are from the Kafka record at `partition` and `offset`.

        `tenant` is None if the main consumer read the record. Otherwise the record is deferred: the main
        consumer skipped the deliveries of `tenant`, and a second consumer read them later.
        """
        delivery_ids, event_time = [], 0
        for delivery in deliveries:
            event = delivery.event
            self._rows[delivery.id] = delivery.id, event.id, intern(delivery.endpoint)
            delivery_ids.append(delivery.id)
            event_time = event.log_append_time
        self._records[partition, tenant].append(
            _BufferedRecord(offset, timestamp, event_time, len(delivery_ids), delivery_ids)
        )
        self._row_count += len(delivery_ids)

    def pop_delivery(self, delivery_id: str) -> DeliveryIds | None:
        return self._rows.pop(delivery_id, None)

    def pop_expired(self, head_cutoff_ms: float, deferred_cutoff_ms: float = -inf) -> Iterator[DeliveryIds]:
        """Remove and yield the rows of the expired records at the front of each queue.

        A record is expired if its `event_time` is at most the cutoff. The cutoff is `deferred_cutoff_ms` for
        deferred records, and `head_cutoff_ms` for the other records. While `_row_count` exceeds
        MAX_BUFFERED_ROWS, records are removed even if they have not expired.
        """
        for key, records in list(self._records.items()):
            cutoff_ms = head_cutoff_ms if key[1] is None else deferred_cutoff_ms
            while records:
                record, delivery_ids = records[0], records[0].delivery_ids
                if record.event_time <= cutoff_ms or self._row_count > MAX_BUFFERED_ROWS:
                    yield from filter(None, map(self.pop_delivery, delivery_ids))
                while delivery_ids and delivery_ids[-1] not in self._rows:
                    delivery_ids.pop()
                if delivery_ids:
                    break
                self._row_count -= records.popleft().delivery_count
            if not records:
                del self._records[key]

    def get_first_buffered_offsets(self, partition: int) -> UncommittedOffsets:
        """Return the offset and timestamp of the first buffered record in `partition`, by deferred tenant.

        The key None stands for the records that are not deferred.
        """
        return {
            tenant: Cursor(records[0].offset, records[0].timestamp)
            for (record_partition, tenant), records in self._records.items()
            if record_partition == partition
        }
