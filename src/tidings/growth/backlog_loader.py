"""Moves pending deliveries to the new partitions.

The deliveries that the sender has not consumed are stored as backlog rows, to be sent later.
"""

from time import monotonic

from tidings.core.offsets import PartitionId
from tidings.kafka.codecs import decode_attempts, decode_delivery_groups
from tidings.kafka.reader import Reader, Record, open_reader
from tidings.kafka.topology import compute_partition
from tidings.pipeline.deferral import Part, SplitRecord
from tidings.pipeline.sender.backlog_writer import BacklogWriter
from tidings.pipeline.sender.journal import RECOVERY_LOOKBACK_MS
from tidings.pipeline.sender.state import EndpointState, PendingDelivery, count_slots
from tidings.pipeline.stage import SnapshotWriter, Stage
from tidings.runtime import Runtime
from tidings.storage import backlog, backlog_events, backlog_order, backlog_partitions
from tidings.storage.checkpoints import Assignment
from tidings.storage.config_cache import ConfigCache
from tidings.storage.pool import Connection, transaction


class BacklogLoader(Stage):
    """Advances the sender's checkpoints by storing each delivery in the backlog."""

    name = "sender"
    max_batch_cost = 5000  # measured in slots; see `count_slots`

    def __init__(self, config_cache: ConfigCache, partition_count: int) -> None:
        self._config_cache, self._partition_count = config_cache, partition_count

    async def on_partitions_assigned(self, assignment: Assignment, reader: Reader) -> None:
        self._writer = BacklogWriter(self._config_cache, self._partition_count)

    def split_record(self, record: Record) -> list[Part]:
        return [
            (group.event.owner, count_slots(group.event) * (len(group.endpoints) or 1), group)
            for group in decode_delivery_groups(record.value or b"[]")
        ]

    async def process_records(self, records: list[SplitRecord]) -> None:
        config = await self._config_cache.wait_for_config()
        states: dict[str, EndpointState] = {}
        for owner, _, group in (part for split in records for part in split.parts):
            for delivery in group.build_deliveries():
                if delivery.skipped:
                    continue
                if (state := states.get(delivery.endpoint)) is None:
                    endpoint = config.endpoints.get(delivery.endpoint)
                    state = states[delivery.endpoint] = EndpointState(
                        delivery.endpoint, owner, is_ordered=bool(endpoint and endpoint.options.ordered)
                    )
                self._writer.store(PendingDelivery(delivery, state, monotonic()))

    def take_snapshot(self) -> SnapshotWriter | None:
        return self._writer.take_snapshot()


async def apply_journal(runtime: Runtime, sender_saved_at: int) -> None:
    """Apply the attempts since `sender_saved_at` to the backlog, so that they are not repeated.

    An endpoint's next sender cannot apply them, because that sender reads a different partition of
    `attempts`.
    """
    since = sender_saved_at - RECOVERY_LOOKBACK_MS
    start_times = {PartitionId("attempts", partition): since for partition in range(runtime.partitions)}
    async with open_reader(runtime.settings) as reader:
        async for records in reader.read_since(start_times):
            updates = {
                (update.id, update.run): update
                for record in records
                for update in decode_attempts(record.value or b"[]")
            }.values()
            schedules = [
                backlog.Schedule(u.endpoint, u.id, u.run, u.attempts, u.next_at, can_expedite=True)
                for u in updates
                if u.next_at
            ]
            async with transaction(runtime.pool) as tx:
                await backlog.reschedule_rows(tx, schedules)
                deleted = await backlog.delete_rows(
                    tx, [(update.endpoint, update.id, update.run) for update in updates if not update.next_at]
                )
                await backlog_events.delete_unreferenced(tx, deleted.event_keys)
                await backlog_order.unblock_first_rows(tx, deleted.order_keys)


async def move_backlog(tx: Connection, partition_count: int) -> None:
    """Move every backlog row to its endpoint's partition under the new `partition_count`."""
    endpoints = await backlog_partitions.lock_and_list_endpoints(tx)
    await backlog_partitions.move_rows(
        tx, {endpoint: compute_partition(endpoint, partition_count) for endpoint in endpoints}
    )
