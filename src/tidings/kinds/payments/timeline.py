"""Uses history to reconstruct a payment's sequence of records, and the payment's state after each record."""

from collections.abc import Iterable, Mapping, Sequence
from heapq import merge
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from tidings.core.events import Event, RecordOutcome
from tidings.core.ids import get_id_timestamp
from tidings.core.records import RETRACTION_APPLIED, RETRACTION_OUTDATED, RecordOrigin
from tidings.kinds.payments.composed import get_milestone
from tidings.kinds.payments.event_types import CANCELLED, REQUIRES_ATTENTION, EventType
from tidings.kinds.payments.parser import parse_observation
from tidings.kinds.payments.record import Observation
from tidings.kinds.payments.reducer import DERIVED_FROM_TRANSFERS, RETRACTION_IN_PROGRESS
from tidings.kinds.payments.state import Payment, Position, Reversion
from tidings.kinds.payments.state_machine import PAYMENT_ENDED, apply_event, apply_observation

_CONTROL_REASONS = RETRACTION_APPLIED.reason, RETRACTION_OUTDATED.reason
# A record with one of these reasons had no effect on the state.
_UNAPPLIED_REASONS = DERIVED_FROM_TRANSFERS.reason, PAYMENT_ENDED.reason, RETRACTION_IN_PROGRESS.reason


class Entry(NamedTuple):
    """One of a payment's events, or one of its records that yielded no event for that payment."""

    origin: RecordOrigin
    record_id: str | None  # None for a parent's derived event, whose record belongs to a transfer
    event: Event | None = None
    is_derived: bool = False  # `event` is a parent's event that follows from a transfer's record
    outcome: RecordOutcome | None = None
    parent_event: Event | None = None  # set if the transfer's record yielded an event only for its parent

    @property
    def position(self) -> Position:
        return self.origin.log_append_time, self.origin.offset

    def is_reverted_by(self, reversion: Reversion) -> bool:
        if self.event:
            return reversion.first_version <= (self.event.version or 0) <= reversion.last_version
        return reversion.start <= self.position <= reversion.end


class _Body(Struct):
    data: dict[str, Raw]


_decode_body = msgspec.json.Decoder(_Body).decode


def get_origin(item: Event | RecordOutcome) -> RecordOrigin:
    return RecordOrigin.parse(item.record_origin or "", get_id_timestamp(item.id))


def get_leg_payment_id(event: Event) -> str | None:
    """Return `data.legPaymentId`. A producer can also set that member, so the caller must check the id."""
    value = msgspec.json.decode(_decode_body(event.body).data.get("legPaymentId", b"null"), strict=False)
    return value if isinstance(value, str) else None


def build_timeline(
    events: Sequence[Event],
    outcomes: Iterable[RecordOutcome],
    derived_event_ids: set[str],
    parent_events: Iterable[Event],
) -> list[Entry]:
    """Merge a payment's history into the order in which it was reduced.

    `events` must be in version order. `parent_events` are the parent's events that were derived from this
    payment's records.
    """
    event_entries = [
        Entry(get_origin(event), None, event, is_derived=True)
        if event.id in derived_event_ids
        else Entry(get_origin(event), event.record_id, event)
        for event in events
    ]
    origins = {entry.origin for entry in event_entries}
    other_entries = [
        Entry(get_origin(outcome), outcome.record_id, outcome=outcome)
        for outcome in outcomes
        if outcome.outcome in ("accepted", "suppressed") and outcome.reason not in _CONTROL_REASONS
    ]
    other_entries += (
        Entry(origin, event.record_id, parent_event=event)
        for event in parent_events
        if (origin := get_origin(event)) not in origins
    )
    get_position = attrgetter("position")
    return list(merge(event_entries, sorted(other_entries, key=get_position), key=get_position))


def list_required_origins(entries: Sequence[Entry]) -> set[RecordOrigin]:
    """Return the origins of the records that `compute_state` needs for an exact result.

    An event's body does not show which fact caused REQUIRES_ATTENTION, or whether the fact `closure_proven`
    caused CANCELLED. The rest of the state can be computed from event bodies.
    """
    if any(entry.event and entry.event.type in (REQUIRES_ATTENTION, CANCELLED) for entry in entries):
        return {entry.origin for entry in entries if not entry.is_derived}
    return set()


def compute_state(
    entries: Iterable[Entry], observations: Mapping[RecordOrigin, Observation], route: tuple[int, int] | None
) -> tuple[Payment, EventType | None]:
    """Return the state of a payment after `entries`, and its milestone.

    `route` is (leg, legs) for a transfer. A record that is not in `observations` is inferred from its event.
    """
    payment, milestone, previous_origin = Payment(), None, None
    for entry in entries:
        is_applied = not entry.is_derived and not (
            entry.outcome and entry.outcome.reason in _UNAPPLIED_REASONS
        )
        if is_applied and entry.origin != previous_origin:  # one record can yield two events
            observation = observations.get(entry.origin) or (entry.event and _infer_observation(entry.event))
            if observation:
                apply_observation(payment, observation)
        previous_origin = entry.origin
        if entry.event:
            apply_event(payment, msgspec.convert(entry.event.type, EventType))
            payment.is_ended |= entry.is_derived and payment.type == CANCELLED
        if route:
            milestone = get_milestone(payment, *route) or milestone
    return payment, milestone


def _infer_observation(event: Event) -> Observation:
    record = {"projectId": "-", "paymentId": "-", "type": event.type, "data": _decode_body(event.body).data}
    return parse_observation(msgspec.json.encode(record), get_origin(event)).record
