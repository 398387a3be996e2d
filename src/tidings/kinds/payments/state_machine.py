"""The state machine of one payment, which maps each observation to at most one event."""

from msgspec import Struct

from tidings.core.events import Outcome
from tidings.kinds.payments.event_types import (
    AWAITING_ACTION,
    CANCELLED,
    COMPLETED,
    FACT_EVENT_TYPES,
    FAILED,
    MINT_RENEWED,
    REFUNDED,
    REQUIRES_ATTENTION,
    EventType,
)
from tidings.kinds.payments.record import Observation, Receipts
from tidings.kinds.payments.state import Payment


class NoEvent(Struct, frozen=True):
    """The outcome and reason for an observation that yields no event."""

    outcome: Outcome
    reason: str


NOTHING_TO_REPORT = NoEvent("accepted", "nothing_to_report")
ALREADY_MINTED = NoEvent("accepted", "already_minted")
RECEIPTS_MISSING = NoEvent("suppressed", "receipts_missing")
REPEATED_TYPE = NoEvent("suppressed", "repeated_type")
REPEATED_AUTHORIZATION = NoEvent("suppressed", "repeated_authorization")
APPROVAL_UNCERTAIN = NoEvent("suppressed", "approval_uncertain")
PAYMENT_CLOSED = NoEvent("suppressed", "payment_closed")
PAYMENT_ENDED = NoEvent("suppressed", "payment_ended")

_BOTH_RECEIPTS = Receipts(source=True, settlement=True)
VERIFIED_TYPES = frozenset({COMPLETED, REFUNDED})
_APPROVAL_CLEARING_TYPES = VERIFIED_TYPES | {FAILED, CANCELLED}


def apply_observation(payment: Payment, observation: Observation) -> EventType | NoEvent:
    """Apply `observation` to `payment`, and return the next event type or a NoEvent.

    If the result is an event type, the caller must pass it to `apply_event`, which updates the payment's
    `version`, `type` and `is_ended`.
    """
    if payment.is_ended:
        return PAYMENT_ENDED
    event_type = (
        _apply_saved_action(payment, observation.action)
        if observation.record.fact == "action_saved"
        else get_implied_type(observation)
    )
    if isinstance(event_type, NoEvent):
        return event_type

    if event_type == MINT_RENEWED:
        is_repeated = payment.authorization == observation.authorization
        payment.authorization = observation.authorization
        return REPEATED_AUTHORIZATION if is_repeated else event_type
    if event_type == REQUIRES_ATTENTION:
        _record_attention_cause(payment, observation)
    else:
        payment.has_tracking_error = False
        payment.is_closed |= observation.is_proven_closure
        if event_type in _APPROVAL_CLEARING_TYPES:
            payment.uncertain_approval = None
        elif payment.uncertain_approval is not None:
            return APPROVAL_UNCERTAIN
    return get_suppression(payment, event_type) or event_type


def get_implied_type(observation: Observation) -> EventType | NoEvent:
    """Return the event type or NoEvent that `observation` implies, regardless of the payment's state."""
    record = observation.record
    event_type = FACT_EVENT_TYPES[record.fact] if record.fact else record.type
    if record.fact == "relay_failed" and record.already_minted:
        return ALREADY_MINTED
    if record.fact and event_type in VERIFIED_TYPES and record.receipts != _BOTH_RECEIPTS:
        return RECEIPTS_MISSING
    return event_type or NOTHING_TO_REPORT


def get_suppression(payment: Payment, event_type: EventType) -> NoEvent | None:
    """Return a NoEvent if `event_type` cannot be the next event of `payment`, otherwise None."""
    if payment.is_ended:
        return PAYMENT_ENDED
    if payment.is_closed and event_type == REQUIRES_ATTENTION:
        return PAYMENT_CLOSED
    return REPEATED_TYPE if event_type == payment.type else None


def apply_event(payment: Payment, event_type: EventType) -> int:
    """Make `event_type` the latest event of `payment`, and return the new `payment.version`."""
    payment.version += 1
    payment.type = event_type
    payment.is_ended = event_type in VERIFIED_TYPES
    return payment.version


def _record_attention_cause(payment: Payment, observation: Observation) -> None:
    if payment.is_closed:
        return
    if observation.record.fact == "tracking_error":
        payment.has_tracking_error = True
    elif observation.record.fact == "send_uncertain" and observation.record.approval:
        payment.uncertain_approval = observation.action


def _apply_saved_action(payment: Payment, action: bytes) -> EventType | NoEvent:
    """Clear `payment.uncertain_approval` if `action` is non-empty and differs from that field.

    Returns AWAITING_ACTION if the field was cleared and `payment.has_tracking_error` is False. Returns
    NOTHING_TO_REPORT in every other case.
    """
    if payment.uncertain_approval is None or action in (payment.uncertain_approval, b""):
        return NOTHING_TO_REPORT
    payment.uncertain_approval = None
    return NOTHING_TO_REPORT if payment.has_tracking_error else AWAITING_ACTION
