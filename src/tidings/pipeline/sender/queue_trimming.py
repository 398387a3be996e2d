"""Moves queued deliveries to the backlog if their endpoint cannot send them soon."""

from tidings.pipeline.sender.pending_deliveries import PendingDeliveries
from tidings.pipeline.sender.prefetch import PREFETCH_SECONDS, get_prefetch_count, get_stall_threshold
from tidings.pipeline.sender.state import EndpointState


def trim_queues(pending: PendingDeliveries, is_memory_full: bool, now: float) -> None:
    """Move the deliveries that exceed an endpoint's prefetch count to the backlog.

    An endpoint is trimmed if it is paused or unresponsive, or if it cannot start a request within
    PREFETCH_SECONDS. A stalled ordering key keeps only the deliveries that are queued or in flight.

    If `is_memory_full`:
    - Every endpoint is trimmed.
    - An endpoint that is waiting for a scheduler slot keeps no queued delivery in memory.
    - Partial batches become ready to send. The caller must start their requests.
    """
    for state in list(pending.nonempty_endpoints):
        if is_memory_full and pending.scheduler.is_waiting_for_slot(state):
            trim_queue(pending, state, 0, now)
        elif (
            is_memory_full
            or not state.waiting_count
            or state.is_paused
            or state.requires_probe_slot(now)
            or state.not_before > now + PREFETCH_SECONDS
        ):
            trim_queue(pending, state, get_prefetch_count(state, now), now)
        if is_memory_full and state.batching:
            state.batching.flushed_at = now
            pending.scheduler.update_queue(state, now)
    for state in pending.active_ordered_endpoints:
        if (order := state.order) and order.waiting_count:
            keep_count = get_prefetch_count(state, now) if is_memory_full else order.waiting_count
            order.evict_waiting(keep_count, get_stall_threshold(state, now))


def trim_queue(pending: PendingDeliveries, state: EndpointState, keep_count: int, now: float) -> None:
    """Keep the endpoint's first `keep_count` waiting deliveries, and move the rest to the backlog."""
    if (order := state.order) and state.waiting_count + order.waiting_count > keep_count:
        order.evict_waiting(max(keep_count - state.waiting_count, 0))
    while state.waiting_count > keep_count:
        delivery = (state.from_kafka or state.from_backlog).pop()
        pending.release_queue_capacity(delivery)
        pending.defer_delivery(delivery)
    if not state.waiting_count:
        pending.nonempty_endpoints.discard(state)
        pending.scheduler.update_queue(state, now)
