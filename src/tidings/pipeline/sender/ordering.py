"""Keeps each endpoint's `KeyOrder` consistent with the `ordered` option, the backlog and checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

from tidings.core import clock
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.pipeline.sender.pending_deliveries import PendingDeliveries
from tidings.pipeline.sender.queue_trimming import trim_queue
from tidings.pipeline.sender.scheduler.key_order import KeyOrder
from tidings.pipeline.sender.state import EndpointState, get_order_position
from tidings.storage.backlog_queues import HEAD_OFFSET


@dataclass(frozen=True)
class RecoveryProgress:
    checkpoints: Mapping[PartitionId, Checkpoint]  # updated in place as the partitions are consumed
    end_offsets: Mapping[PartitionId, int]  # the end offsets when the partitions were assigned

    def has_caught_up(self) -> bool:
        """Return True once this process has read each delivery that the partitions' previous owners had read.

        Until then, an unread delivery may precede a row that was stored while the endpoint was unordered.
        """
        return all(
            offset >= self.end_offsets[partition_id]
            for partition_id, checkpoint in self.checkpoints.items()
            for offset in (
                checkpoint.next_offset,
                *(cursor.offset for cursor in checkpoint.tenant_cursors.values()),
            )
        )


def restore_order(pending: PendingDeliveries, state: EndpointState, min_queue: int, max_queue: int) -> None:
    """Schedule a conversion if the rows that a previous owner stored do not match the `ordered` option.

    `min_queue` and `max_queue` are the lowest and the highest `backlog.queue` value of those rows.
    """
    if state.order:
        state.order.may_have_rows = True
    if min_queue < HEAD_OFFSET if state.order else max_queue >= HEAD_OFFSET:
        pending.conversions[state] = 0


def set_ordered(pending: PendingDeliveries, state: EndpointState, is_ordered: bool) -> None:
    """Apply the `ordered` option.

    If it has changed, move the queued deliveries to the backlog, and schedule the conversion of the rows.
    """
    if state.is_ordered == is_ordered:
        return
    now = monotonic()
    trim_queue(pending, state, 0, now)
    state.options_version += 1  # defers the requests that are scheduled but not sent
    state.is_ordered, state.order = is_ordered, KeyOrder(pending) if is_ordered else None
    if state.test_queue:
        state.test_queue.is_ordered = is_ordered
    if order := state.order:
        order.may_have_rows = True
        pending.active_ordered_endpoints.add(state)
        for delivery in pending.by_id.values():
            if delivery.endpoint.internal_id == state.internal_id:
                delivery.order_key, delivery.sequence = get_order_position(delivery.delivery)
                if not delivery.has_backlog_row:
                    pending.persist_delivery(delivery)
                if delivery.endpoint is state:
                    order.adopt(delivery, now)
    pending.conversions[state] = pending.backlog.request_checkpoint()


def begin_checkpoint(pending: PendingDeliveries) -> None:
    for state in pending.active_ordered_endpoints:
        if state.order:
            state.order.begin_checkpoint()


def commit_checkpoint(pending: PendingDeliveries) -> None:
    for state in list(pending.active_ordered_endpoints):
        if (order := state.order) and order.commit_checkpoint():
            pending.schedule_fetch(state, clock.get_time_ms())
        if not order or not (order.queues or order.has_rows_invisible_to_fetch):
            pending.active_ordered_endpoints.discard(state)
