"""Applies a record to its stream state.

The reducer reads no clock and no configuration, so reprocessing a record yields the same bytes.
"""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tidings.core.config import Config
from tidings.core.errors import InvalidRecordError
from tidings.core.events import Event
from tidings.core.ids import make_time_ordered_id
from tidings.core.markers import ERASED
from tidings.core.records import (
    DUPLICATE,
    RETRACTION_APPLIED,
    RETRACTION_OUTDATED,
    ParsedRecord,
    RecordOrigin,
    ReduceResult,
)
from tidings.kinds.payments.body import build_event_data, render_body
from tidings.kinds.payments.composed import FROM_TRANSFERS_ONLY, derive_parent_events, get_or_add_transfer
from tidings.kinds.payments.event_types import NAME, REQUIRES_ATTENTION, EventType, check_network
from tidings.kinds.payments.record import Observation, Parent, PaymentRecord
from tidings.kinds.payments.retraction import Retraction, apply_key_release, apply_retraction, is_released
from tidings.kinds.payments.state import Payment, PaymentState, Transfer, compute_fingerprint, decode_state
from tidings.kinds.payments.state_machine import NoEvent, apply_event, apply_observation, get_implied_type

# Forwarding can delay a record until newer records have been reduced. The reducer returns this result if the
# record was published before an erasure, and that erasure has already reset the state.
_ERASED_RESULT = ReduceResult(outcome="suppressed", reason=ERASED)
RETRACTION_IN_PROGRESS = ReduceResult(outcome="suppressed", reason="retraction_in_progress")
DERIVED_FROM_TRANSFERS = NoEvent("suppressed", "derived_from_transfers")

_encode_state = msgspec.msgpack.Encoder().encode


def reduce_record(
    encoded_state: bytes | None, parsed: ParsedRecord[Any], origin: RecordOrigin, config: Config
) -> ReduceResult:
    state = decode_state(encoded_state) if encoded_state else None
    if not isinstance(parsed.record, Retraction):
        return _reduce_observation(state, parsed, origin)
    if state and apply_retraction(state, parsed.record, origin):
        return replace(RETRACTION_APPLIED, state=_encode_state(state))
    return RETRACTION_OUTDATED


def _reduce_observation(
    state: PaymentState | None, parsed: ParsedRecord[Observation], origin: RecordOrigin
) -> ReduceResult:
    record = parsed.record.record
    if state is None or state.payment.erased_until < parsed.stream_erased_until:
        state = _create_state(record, parsed.stream_erased_until, state)
    elif state.payment.erased_until > parsed.stream_erased_until:
        return _ERASED_RESULT
    elif state.payment.is_sealed:
        if not is_released(state.payment, parsed.stream_release):
            return RETRACTION_IN_PROGRESS
        state = _create_state(record, parsed.stream_erased_until, state)
    apply_key_release(state.payment, parsed.stream_release)
    _check_policy_and_network(state, record)
    if state.sealed_transfers and not _unseal_transfer(state, parsed):
        return RETRACTION_IN_PROGRESS
    transfer = get_or_add_transfer(state, record.payment_id, record.parent) if record.parent else None
    if transfer and transfer.payment.erased_until < parsed.subject_erased_until:
        transfer.payment = Payment(transfer.payment.version, erased_until=parsed.subject_erased_until)
        transfer.milestone = None
    elif transfer and transfer.payment.erased_until > parsed.subject_erased_until:
        return _ERASED_RESULT
    payment = transfer.payment if transfer else state.payment
    apply_key_release(payment, parsed.subject_release)
    if parsed.id is not None and not payment.add_record_id(parsed.id):
        return DUPLICATE

    reduction = _Reduction(state, parsed, origin, [])
    result = (
        reduction.apply_to_transfer(transfer, record.parent)
        if transfer and record.parent
        else reduction.apply_to_payment()
    )
    if isinstance(result, NoEvent) and not reduction.events:
        return ReduceResult(state=_encode_state(state), outcome=result.outcome, reason=result.reason)
    return ReduceResult(state=_encode_state(state), events=reduction.events)


def _create_state(record: PaymentRecord, erased_until: int, previous: PaymentState | None) -> PaymentState:
    """Return a new stream state for `record`. Only the event versions are copied from `previous`."""
    state = PaymentState(
        record.policy_id or "default", record.network or "mainnet", Payment(erased_until=erased_until)
    )
    if previous:
        state.payment.version = previous.payment.version
        state.erased_versions = previous.erased_versions | {
            fingerprint: payment.version for fingerprint, payment in previous.get_all_transfers().items()
        }
    return state


def _unseal_transfer(state: PaymentState, parsed: ParsedRecord[Observation]) -> bool:
    """If the record's payment is a sealed transfer, unseal it. Return False if it must stay sealed."""
    fingerprint = compute_fingerprint(parsed.record.record.payment_id)
    if sealed := state.sealed_transfers.get(fingerprint):
        if (
            not is_released(sealed, parsed.subject_release)
            and sealed.erased_until >= parsed.subject_erased_until
        ):
            return False
        state.erased_versions[fingerprint] = state.sealed_transfers.pop(fingerprint).version
    return True


def _check_policy_and_network(state: PaymentState, record: PaymentRecord) -> None:
    requirement = "the one that the first record of this payment, its parent or its transfers fixed"
    if record.policy_id not in (None, state.policy):
        raise InvalidRecordError("POLICY_MISMATCH", f"The policy `{record.policy_id}` is not {requirement}.")
    if record.network not in (None, state.network):
        raise InvalidRecordError("NETWORK_MISMATCH", f"The network `{record.network}` is not {requirement}.")
    check_network(state.network, record.type, record.fact)


class _Reduction(Struct, gc=False):
    """Applies one record to `state`, and collects the resulting `events`."""

    state: PaymentState
    parsed: ParsedRecord[Observation]
    origin: RecordOrigin
    events: list[Event]

    def apply_to_payment(self) -> EventType | NoEvent:
        payment, observation = self.state.payment, self.parsed.record
        if self.state.transfers and get_implied_type(observation) in FROM_TRANSFERS_ONLY:
            return DERIVED_FROM_TRANSFERS
        result = apply_observation(payment, observation)
        if not isinstance(result, NoEvent):
            self._emit_event(payment, result)
        return result

    def apply_to_transfer(self, transfer: Transfer, parent: Parent) -> EventType | NoEvent:
        payment, was_closed = transfer.payment, transfer.payment.is_closed
        result = apply_observation(payment, self.parsed.record)
        # On mainnet, a proven cancellation of the first transfer is preceded by REQUIRES_ATTENTION, unless
        # the transfer already has that type. The extra event is emitted for the transfer, not the parent.
        closes_route = parent.leg == 1 and payment.is_closed and not was_closed
        if not isinstance(result, NoEvent):
            if closes_route and self.state.network == "mainnet" and payment.type != REQUIRES_ATTENTION:
                self._emit_event(payment, REQUIRES_ATTENTION)
            self._emit_event(payment, result)
        if self.events or closes_route:
            for event_type in derive_parent_events(self.state, transfer, parent.leg):
                self._emit_event(self.state.payment, event_type, parent)
        return result

    def _emit_event(self, payment: Payment, event_type: EventType, parent: Parent | None = None) -> None:
        observation, origin = self.parsed.record, self.origin
        project_id, subject = observation.record.project_id, (parent or observation.record).payment_id
        version, record_origin = apply_event(payment, event_type), origin.partition_offset
        event_id = make_time_ordered_id(
            origin.log_append_time, project_id, subject, str(version), event_type, record_origin
        )
        data = build_event_data(observation, self.state.network, event_type, version, parent)
        self.events.append(
            Event(
                id=event_id,
                kind=NAME,
                owner=self.parsed.owner,
                type=event_type,
                log_append_time=origin.log_append_time,
                created_at=observation.created_at,
                body=render_body(event_id, event_type, observation.created_at, project_id, data),
                policy=self.state.policy,
                subject=subject,
                version=version,
                record_id=self.parsed.id,
                record_origin=record_origin,
            )
        )
