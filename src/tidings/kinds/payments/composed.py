"""Derives a composed payment's events from the events of its transfers.

A composed payment (the parent) consists of consecutive transfers. Each transfer is itself a payment, and its
`leg` is its 1-based index in the parent.
"""

from collections.abc import Iterator

from tidings.core.errors import InvalidRecordError
from tidings.kinds.payments.event_types import (
    CANCELLED,
    COMPLETED,
    FAILED,
    REFUNDED,
    REQUIRES_ATTENTION,
    SOURCE_CONFIRMED,
    STATUSES,
    SUBMITTED,
    EventType,
)
from tidings.kinds.payments.record import Parent
from tidings.kinds.payments.state import Payment, PaymentState, Transfer, compute_fingerprint
from tidings.kinds.payments.state_machine import get_suppression

# These event types report where the funds are. Once a parent has a transfer, the reducer derives these types
# only from the parent's transfers. It suppresses the parent's own records of these types.
FROM_TRANSFERS_ONLY = frozenset({SUBMITTED, SOURCE_CONFIRMED, COMPLETED, REFUNDED})

_SUBMITTED_TYPE_BY_LEG: dict[int, EventType] = {
    2: "payment.second_leg_submitted",
    3: "payment.third_leg_submitted",
}
_RECEIVED_TYPE_BY_LEG: dict[int, EventType] = {
    1: "payment.intermediate_received",
    2: "payment.second_intermediate_received",
}


def get_or_add_transfer(state: PaymentState, payment_id: str, parent: Parent) -> Transfer:
    """Return the transfer `payment_id` from the parent's `state`. A new transfer is added at `parent.leg`.

    Raises InvalidRecordError if `parent.leg` or `parent.legs` conflicts with `state.transfers`.
    """
    if not state.transfers:
        state.transfers = [None] * parent.legs
    if len(state.transfers) != parent.legs:
        raise _create_mismatch_error(
            f"`parent.legs` is {parent.legs}, but the parent has {len(state.transfers)} transfers."
        )
    id_fingerprint = compute_fingerprint(payment_id)
    for leg, existing in enumerate(state.transfers, 1):
        if existing and existing.id == id_fingerprint:
            if leg != parent.leg:
                raise _create_mismatch_error(
                    f"`parent.leg` is {parent.leg}, but this payment is transfer {leg}."
                )
            return existing
    if state.transfers[parent.leg - 1]:
        raise _create_mismatch_error(f"Another payment is already transfer {parent.leg} of this parent.")
    transfer = state.transfers[parent.leg - 1] = Transfer(
        id_fingerprint, Payment(version=state.erased_versions.pop(id_fingerprint, 0))
    )
    return transfer


def derive_parent_events(state: PaymentState, transfer: Transfer, leg: int) -> Iterator[EventType]:
    """Yield the parent's event types that follow from a change to `transfer`.

    Stores the result of `get_milestone` in `transfer.milestone`, unless it is None. If the milestone changes
    to CANCELLED, sets `state.payment.is_ended`.

    The caller must apply each yielded type to the parent with `apply_event` before resuming the generator.
    """
    milestone = get_milestone(transfer.payment, leg, len(state.transfers))
    if milestone and milestone != transfer.milestone:
        transfer.milestone = milestone
        if milestone in STATUSES[state.network] and not get_suppression(state.payment, milestone):
            yield milestone
        state.payment.is_ended |= milestone == CANCELLED
    all_completed = all(sibling and sibling.payment.type == COMPLETED for sibling in state.transfers)
    if all_completed and not get_suppression(state.payment, COMPLETED):
        yield COMPLETED


def get_milestone(transfer: Payment, leg: int, legs: int) -> EventType | None:
    """Return the parent event type that the current state of `transfer` maps to, or None."""
    event_type = transfer.type
    if leg == 1 and transfer.is_closed:
        return CANCELLED
    if event_type in (SUBMITTED, SOURCE_CONFIRMED):
        return _SUBMITTED_TYPE_BY_LEG.get(leg, event_type)
    if event_type == COMPLETED:
        return _RECEIVED_TYPE_BY_LEG[leg] if leg < legs else None
    return event_type if event_type in (REQUIRES_ATTENTION, FAILED, REFUNDED) else None


def _create_mismatch_error(message: str) -> InvalidRecordError:
    return InvalidRecordError("PARENT_MISMATCH", message)
