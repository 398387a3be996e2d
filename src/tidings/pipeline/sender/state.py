"""The sender's in-memory state of a Kafka record, a delivery and an endpoint."""

from collections.abc import Awaitable
from dataclasses import dataclass, field

from tidings.core.endpoint_options import BatchOptions
from tidings.core.events import Attempt, Delivery, DeliveryUpdate, Event, State
from tidings.core.ids import hash_parts
from tidings.core.marker_index import MarkerSummary
from tidings.pipeline.sender.scheduler.batching import Batching
from tidings.pipeline.sender.scheduler.endpoint_queue import EndpointQueue
from tidings.pipeline.sender.transport import Transport

# A slot is the unit of the limits on queued and in-flight deliveries. A delivery takes one slot, plus one per
# SLOT_BYTES of its body, so that these limits also bound memory.
SLOT_BYTES = 16 * 1024
# If the endpoint uses batching, a delivery instead takes this fraction of a slot per KiB of its body.
BATCH_SLOT_FRACTION = 1024 / SLOT_BYTES


def count_slots(event: Event) -> int:
    return 1 + len(event.body) // SLOT_BYTES


def get_order_position(delivery: Delivery) -> tuple[int, int]:
    """Return the delivery's `order_key` and `sequence`. Backlog rows store them, so never change the hash."""
    event = delivery.event
    sequence = (event.version or 0) if event.subject else 0
    digest = hash_parts(delivery.endpoint, event.subject or "") if sequence else hash_parts(delivery.id)
    return int.from_bytes(digest[:8], signed=True), sequence


@dataclass(slots=True, eq=False)
class UncommittedRecord:
    """A record of the `deliveries` topic. Its offset may be committed once `pending_count` is 0."""

    offset: int
    timestamp: int
    read_at: float
    pending_count: int = 0  # the deliveries that are neither finished nor buffered for the backlog
    deliveries: list[PendingDelivery] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class PendingDelivery:
    delivery: Delivery
    endpoint: EndpointState
    read_at: float
    attempt_count: int = 0
    record: UncommittedRecord | None = None  # None once the delivery is finished or has a backlog row
    has_backlog_row: bool = False  # also True if the row is only buffered
    is_from_backlog: bool = False
    options_version: int = 0  # the endpoint's `options_version` when the request was scheduled
    order_key: int = 0  # `order_key` and `sequence` are set only if the endpoint is ordered
    sequence: int = 0
    slot_count: float = field(init=False)
    body_size: int = field(init=False)
    is_replay: bool = field(init=False)

    def __post_init__(self) -> None:
        size = self.body_size = len(self.delivery.event.body)
        if self.endpoint.batching:
            self.slot_count = (1 + size // 1024) * BATCH_SLOT_FRACTION
        else:
            self.slot_count = count_slots(self.delivery.event)
        self.is_replay = self.delivery.trigger == "replay"
        if self.endpoint.is_ordered:
            self.order_key, self.sequence = get_order_position(self.delivery)

    def release_offset(self) -> None:
        """Allow the checkpoint to advance past this delivery."""
        if record := self.record:
            self.record = None
            record.pending_count -= 1
            if not record.pending_count:  # free the bodies even if an older record is still uncommitted
                record.deliveries.clear()


def build_update(
    pending: PendingDelivery,
    at: int,
    state: State,
    reason: str | None,
    next_at: int | None,
    attempt: Attempt | None,
) -> DeliveryUpdate:
    delivery = pending.delivery
    return DeliveryUpdate(
        id=delivery.id,
        event=delivery.event.id,
        endpoint=delivery.endpoint,
        generation=delivery.generation,
        at=at,
        state=state,
        attempts=pending.attempt_count,
        run=delivery.run,
        reason=reason,
        next_at=next_at,
        is_operational=delivery.event.is_operational,
        attempt=attempt,
    )


@dataclass(slots=True, eq=False)
class EndpointState(EndpointQueue[PendingDelivery]):
    due_at: int | None = None  # when to next fetch the endpoint's backlog rows, in Unix milliseconds
    # The endpoint's backlog rows are validated, or scheduled for validation, against these two values.
    validated_generation: int = 0
    validated_markers: MarkerSummary | None = None
    transport: Transport | None = None  # holds the decrypted credentials
    # While the endpoint is paused, the first attempts of test events use this separate queue. It ignores a
    # pause by the tenant, but not a pause by an operator.
    test_queue: EndpointState | None = None
    is_test_queue: bool = False
    options_version: int = 0  # incremented when an option that the scheduler applies changes
    is_ordered: bool = False  # if True, `order` is not None, unless this is a test queue
    batch_options: BatchOptions | None = None  # the option that `batching` was built from

    async def count_as_blocked[T](self, waiter: Awaitable[T]) -> T:
        """Await `waiter`, and include the caller in `blocked_count` meanwhile."""
        self.blocked_count += 1
        try:
            return await waiter
        finally:
            self.blocked_count -= 1

    def set_batch_options(self, options: BatchOptions | None) -> None:
        if options != self.batch_options:
            self.batch_options = options
            self.options_version += 1
            self.set_batching(Batching(options.max_events, options.max_wait_ms / 1000) if options else None)
