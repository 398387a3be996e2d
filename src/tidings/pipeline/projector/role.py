"""The projector: reduces records to history rows in memory, and writes the rows at each checkpoint."""

import asyncio
from math import inf
from typing import Any

from tidings.core import clock
from tidings.core.events import Delivery, DeliveryUpdate
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.core.marker_index import Markers
from tidings.core.message_feed import is_pollable
from tidings.core.offsets import PartitionId
from tidings.core.projection import HistoryBatch
from tidings.kafka import clients
from tidings.kafka.codecs import DECODERS, decode_attempts, decode_delivery_groups, decode_events
from tidings.kafka.linger import AdaptiveLinger
from tidings.kafka.reader import Reader, Record
from tidings.kinds.messages.record import NAME as MESSAGES
from tidings.pipeline.deferral import UNDEFERRABLE, Part, SplitRecord, UncommittedOffsets, group_by_cursor
from tidings.pipeline.projector.write_buffer import WriteBuffer
from tidings.pipeline.runner import run_stage
from tidings.pipeline.stage import SnapshotWriter, Stage
from tidings.runtime import Runtime
from tidings.storage import history_writer, message_feed
from tidings.storage.checkpoints import Assignment
from tidings.storage.config_cache import ConfigCache
from tidings.storage.pool import Connection

MAX_UNSAVED_BYTES = 16 * 1024 * 1024
MAX_WRITE_DELAY_MS = 30 * clock.SECOND_MS
MAX_LOW_RATE_WRITE_DELAY_MS = clock.SECOND_MS


class Projector(Stage):
    name = "projector"
    max_batch_cost = 4000
    burst_cost = 5000
    checkpoint_interval_seconds = 0.25

    def __init__(self, runtime: Runtime, config_cache: ConfigCache) -> None:
        self._runtime, self._config_cache = runtime, config_cache
        self._topics = {clients.get_topic_name(runtime.settings, name): name for name in DECODERS}
        self._linger = AdaptiveLinger(min_seconds=0.1, max_seconds=0.25)
        # Computes how long new delivery rows stay buffered. The delay grows with the rate of attempts.
        self._write_delay = AdaptiveLinger(max_seconds=3)
        self._sender_watermark = 0  # the event time of the newest attempted delivery
        self._has_new_attempts = False  # True if an attempt has been processed since the last snapshot
        self._has_capacity = asyncio.Event()
        # `_unsaved_bytes` is the total size of the Kafka record values processed since the last snapshot.
        self._history, self._unsaved_bytes = HistoryBatch(), 0

    async def on_partitions_assigned(self, assignment: Assignment, reader: Reader) -> None:
        self._write_buffer = WriteBuffer()
        self._partitioned_days = await history_writer.list_partitioned_days(self._runtime.pool)

    async def wait_for_capacity(self) -> None:
        while self._unsaved_bytes > MAX_UNSAVED_BYTES:
            self._has_capacity.clear()
            await self._has_capacity.wait()

    def compute_linger(self, record_count: int) -> float:
        return self._linger.compute_linger(record_count)

    def split_record(self, record: Record) -> list[Part]:
        topic, value = self._topics[record.topic], record.value or b"[]"
        if topic == "events":
            return [(item.owner or "", 1, item) for item in decode_events(value)]
        if topic == "deliveries":
            return [
                (group.event.owner, len(group.endpoints) or 1, group)
                for group in decode_delivery_groups(value)
            ]
        # Attempts are never deferred: the send rate already limits them, and they do not name their tenant.
        updates = decode_attempts(value)
        return [(UNDEFERRABLE, len(updates), updates)] if updates else []

    async def process_records(self, records: list[SplitRecord]) -> None:
        min_retained_id = get_min_id(
            clock.get_time_ms() - self._runtime.settings.max_retention_days * clock.DAY_MS
        )
        item_lists = [
            (
                split.record,
                tenant,
                [item for item in self._expand_items(split.record, items) if item.id >= min_retained_id],
            )
            for split in records
            for tenant, items in group_by_cursor(split).items()
        ]
        id_prefixes = {item.id[:13] for _, _, items in item_lists for item in items}
        days = {get_id_timestamp(id_prefix) // clock.DAY_MS for id_prefix in id_prefixes}
        if not days <= self._partitioned_days:
            await history_writer.create_partitions(
                self._runtime.pool, days, self._runtime.settings.max_retention_days
            )
            self._partitioned_days |= days
        markers = (await self._config_cache.wait_for_config()).markers
        self._unsaved_bytes += sum(len(split.record.value or b"") for split in records)
        for record, tenant, items in item_lists:
            topic = self._topics[record.topic]
            if topic == "deliveries":
                self._add_deliveries(record, tenant, items, markers)
                continue
            for item in items:
                self._history.add(item, markers)
            if topic == "attempts" and items:
                self._release_attempted_deliveries(items)

    def _expand_items(self, record: Record, items: list[Any]) -> list[Any]:
        """Flatten the `items` from `split_record` into events, outcomes, deliveries or delivery updates."""
        topic = self._topics[record.topic]
        if topic == "deliveries":
            return [delivery for group in items for delivery in group.build_deliveries()]
        return items[0] if topic == "attempts" and items else items

    def _add_deliveries(
        self, record: Record, tenant: str | None, deliveries: list[Delivery], markers: Markers
    ) -> None:
        queued = []
        for delivery in deliveries:
            if delivery.skipped or delivery.run or markers.is_erased(delivery.event):
                self._history.add(delivery, markers)
            else:
                queued.append(delivery)
        self._write_buffer.add_deliveries(record.partition, record.offset, record.timestamp, queued, tenant)

    def _release_attempted_deliveries(self, updates: list[DeliveryUpdate]) -> None:
        self._write_delay.compute_linger(len(updates))
        self._has_new_attempts = True
        self._sender_watermark = max(self._sender_watermark, get_id_timestamp(updates[-1].id))
        for update in updates:
            if delivery_ids := self._write_buffer.pop_delivery(update.id):
                self._history.add_queued_delivery(*delivery_ids)

    def _get_buffer_cutoffs(self) -> tuple[float, float]:
        """Return two cutoff times. A buffered row is written if its event time is at or before its cutoff.

        The first cutoff applies to rows that the main consumer read. The second applies to the rows of
        deferred tenants, which a second consumer reads later.

        Every row is written once its event is `max_delay_ms` old. A row from the main consumer is written
        earlier if `_sender_watermark` is `delay_seconds` past the row's event time. `delay_seconds` is 0 at a
        low attempt rate. If the senders are idle, every buffered row is written.
        """
        delay_seconds = self._write_delay.compute_linger(0)
        if not delay_seconds and not self._has_new_attempts:
            return inf, inf
        max_delay_ms = MAX_WRITE_DELAY_MS if delay_seconds else MAX_LOW_RATE_WRITE_DELAY_MS
        oldest_time = clock.get_time_ms() - max_delay_ms
        return max(self._sender_watermark - delay_seconds * clock.SECOND_MS, oldest_time), oldest_time

    def get_uncommitted_offsets(self, partition_id: PartitionId) -> UncommittedOffsets:
        if partition_id.topic != "deliveries":
            return {}
        return self._write_buffer.get_first_buffered_offsets(partition_id.partition)

    def take_snapshot(self) -> SnapshotWriter | None:
        history, has_changes = self._history, self._unsaved_bytes > 0
        for delivery_ids in self._write_buffer.pop_expired(*self._get_buffer_cutoffs()):
            history.add_queued_delivery(*delivery_ids)
            has_changes = True
        self._history, self._unsaved_bytes, self._has_new_attempts = HistoryBatch(), 0, False
        self._has_capacity.set()
        retention_ms = self._runtime.settings.retention_days_by_kind[MESSAGES] * clock.DAY_MS
        history.drop_responses_before(get_min_id(clock.get_time_ms() - retention_ms))

        async def write_history(tx: Connection) -> None:
            inserted_ids = await history_writer.LIVE_WRITER.write_batch(
                tx, history, (await self._config_cache.wait_for_config()).markers
            )
            # `history.events` is in read order, which is sequence order within each key.
            messages = list(filter(is_pollable, history.events.values()))
            await message_feed.append_messages(tx, messages, inserted_ids, clock.get_time_ms())

        return write_history if has_changes else None


async def run(runtime: Runtime) -> None:
    config_cache = ConfigCache(runtime.pool, runtime.settings.brand, ["markers"])
    await run_stage(
        Projector(runtime, config_cache),
        runtime.pool,
        runtime.settings,
        runtime.stop,
        config_cache.run_refresh_loop(),
    )
