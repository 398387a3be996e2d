"""The retraction record and its reducer. `tidings cancel --retract` publishes it to change a stream state.

The record is in the `payments` topic and contains the values to restore. Reducing it needs no history and no
configuration, so it has the same effect after a crash or a database restore.

If all of a payment's events are retracted, the payment is sealed: its new records are suppressed, so that its
version cannot change. The command then publishes a release of the payment's unique keys, which contains that
version. After the release, the payment's next record can name another parent, and so belong to another
stream. Its event versions continue from the version in the release.
"""

import msgspec
from msgspec import Struct

from tidings.core.config import format_owner
from tidings.core.ids import hash_parts
from tidings.core.json_text import decode_json
from tidings.core.key_releases import KeyRelease
from tidings.core.records import ParsedRecord, RecordOrigin, Release, check_id
from tidings.kinds.payments.event_types import CANCELLED, NAME, EventType
from tidings.kinds.payments.state import Payment, PaymentState, Position, Reversion, compute_fingerprint
from tidings.kinds.payments.state_machine import VERIFIED_TYPES

RETRACTION_RECORD_PREFIX = b'{"retractionId":'


class Rollback(Struct, rename="camel", kw_only=True):
    """The state of a payment before the retracted events."""

    # The rollback is valid only while the payment has this version and this number of reversions.
    expected_version: int
    expected_reversion_count: int
    first_version: int  # the first version to revert; 1 if no event remains
    start: Position  # the position of the first record to revert
    type: EventType | None
    is_ended: bool
    is_closed: bool
    uncertain_approval: bytes | None
    has_tracking_error: bool
    authorization: bytes
    milestone: EventType | None


class PaymentChange(Struct, rename="camel"):
    fingerprint: bytes  # the fingerprint of the payment id
    freed_ids: list[bytes]  # fingerprints of the record ids that may be published again
    rollback: Rollback | None


class Retraction(Struct, rename="camel"):
    retraction_id: str  # the id of the cancellation. Must be the first member: see RETRACTION_RECORD_PREFIX.
    project_id: str
    payment_id: str  # the root payment of the stream
    changes: list[PaymentChange]


_RETRACTION_DECODER = msgspec.json.Decoder(Retraction)


def parse_retraction(value: bytes) -> ParsedRecord[Retraction]:
    retraction = decode_json(_RETRACTION_DECODER, value)
    check_id("projectId", retraction.project_id)
    check_id("paymentId", retraction.payment_id)
    return ParsedRecord(
        record=retraction,
        owner=format_owner("project", retraction.project_id),
        subject=retraction.payment_id,
        stream=retraction.payment_id,
    )


def apply_retraction(state: PaymentState, retraction: Retraction, origin: RecordOrigin) -> bool:
    """Apply `retraction` to `state`. Return False, and change nothing, if a rollback is out of date."""
    payments = state.get_payments(retraction.payment_id)
    if not all(_is_current(change, payments.get(change.fingerprint)) for change in retraction.changes):
        return False
    first_transfer = state.transfers[0] if state.transfers else None
    was_route_closed = first_transfer is not None and first_transfer.milestone == CANCELLED
    transfers = {transfer.id: transfer for transfer in state.transfers if transfer}
    fingerprints_without_events = set()
    for change in retraction.changes:
        payment = payments[change.fingerprint]
        payment.remove_record_ids(change.freed_ids)
        if rollback := change.rollback:
            _roll_back(payment, rollback, (origin.log_append_time, origin.offset))
            if transfer := transfers.get(change.fingerprint):
                transfer.milestone = rollback.milestone
            if not payment.has_events:
                fingerprints_without_events.add(change.fingerprint)
    if first_transfer and was_route_closed and first_transfer.milestone != CANCELLED:
        # The first transfer's closure (a proven cancellation) was reverted, so recompute the parent's
        # `is_ended`. The parent may have no rollback of its own: if its latest event was already CANCELLED,
        # the closure ended it without an event.
        state.payment.is_ended = state.payment.type in VERIFIED_TYPES
    if fingerprints_without_events:
        is_stream_empty = not any(payment.has_events for payment in payments.values())
        state.payment.is_sealed = is_stream_empty
        _seal_transfers(state, set(transfers) if is_stream_empty else fingerprints_without_events)
    return True


def _is_current(change: PaymentChange, payment: Payment | None) -> bool:
    if payment is None or (rollback := change.rollback) is None:
        return payment is not None
    expected = rollback.expected_version, rollback.expected_reversion_count
    return (payment.version, len(payment.reversions)) == expected


def _roll_back(payment: Payment, rollback: Rollback, end: Position) -> None:
    payment.type, payment.is_ended, payment.is_closed = rollback.type, rollback.is_ended, rollback.is_closed
    payment.uncertain_approval = rollback.uncertain_approval
    payment.has_tracking_error = rollback.has_tracking_error
    payment.authorization = rollback.authorization
    payment.reversions += (Reversion(rollback.first_version, payment.version, rollback.start, end),)


def _seal_transfers(state: PaymentState, fingerprints: set[bytes]) -> None:
    """Move the transfers in `fingerprints` to `state.sealed_transfers`, which frees their legs."""
    for index, transfer in enumerate(state.transfers):
        if transfer and transfer.id in fingerprints:
            transfer.payment.is_sealed = True
            state.sealed_transfers[transfer.id], state.transfers[index] = transfer.payment, None
    if not any(state.transfers):
        state.transfers = []


def apply_key_release(payment: Payment, release: Release | None) -> None:
    """If `payment` was created after `release`, continue from the version that `release` carries."""
    if release and payment.last_release_number < release.number:
        payment.last_release_number, payment.version = release.number, max(payment.version, release.version)
        end = release.log_append_time, release.offset
        payment.reversions = (Reversion(1, payment.version, (0, 0), end),)


def is_released(sealed_payment: Payment, release: Release | None) -> bool:
    return release is not None and release.number > sealed_payment.last_release_number


def list_releases(state: PaymentState, owner: str, root_id: str) -> list[KeyRelease]:
    """Return the releases for the sealed payments of `state`. Publishing a release is idempotent."""
    root_fingerprint = compute_fingerprint(root_id)
    sealed = state.sealed_transfers | ({root_fingerprint: state.payment} if state.payment.is_sealed else {})
    releases = [
        KeyRelease(
            get_release_name(owner, fingerprint), str(payment.last_release_number + 1), payment.version
        )
        for fingerprint, payment in sealed.items()
    ]
    if state.sealed_transfers and not state.payment.is_sealed:
        releases.append(KeyRelease(get_route_release_name(owner, root_fingerprint), "1"))
    return releases


def get_release_name(owner: str, fingerprint: bytes) -> bytes:
    return hash_parts(NAME, owner, "payment", fingerprint.hex())


def get_route_release_name(owner: str, root_fingerprint: bytes) -> bytes:
    """Return the name that is released when a retraction seals a transfer but not its parent."""
    return hash_parts(NAME, owner, "route", root_fingerprint.hex())
