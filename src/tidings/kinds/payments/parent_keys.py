"""Uses unique keys to enforce one rule: a payment's records all name the same parent, or all name none.

The reducer cannot enforce this rule, because a record that names another parent is reduced against another
stream state. The parent is therefore stored in a unique key before the reducer runs, while the record is
still on the partition to which it was published.

A record that the reducer rejects must not insert a key. The keys therefore also store the values that the
reducer checks: the policy, network and transfers of a root payment (a payment with no parent). If a record
might conflict with those values, its keys are inserted only after the reducer has accepted the record.
"""

from typing import NamedTuple

from msgspec.structs import replace

from tidings.core.errors import InvalidRecordError
from tidings.core.ids import hash_parts
from tidings.core.key_releases import find_last_release, get_released_name, has_releases
from tidings.core.markers import hash_identifier
from tidings.core.records import ParsedRecord, RecordOrigin, Release
from tidings.core.unique_keys import HistoryQuery, UniqueKeyTransaction
from tidings.kinds.payments.event_types import NAME, STATUSES, Network, check_network
from tidings.kinds.payments.record import Observation, PaymentRecord
from tidings.kinds.payments.retraction import get_release_name, get_route_release_name
from tidings.kinds.payments.state import compute_fingerprint

_OTHER_PARENT_MESSAGE = (
    "`parent` must name the same payment as in this payment's first record, or be absent in both."
)
_NESTED_PARENT_MESSAGE = "`parent` names a payment that is itself a transfer."

# A root payment's key stores the fingerprint of the policy id, followed by a network byte.
# A transfer's key stores the digest of the parent's id, followed by a leg byte.
# Tidings 0.1 stored an empty value for a root payment, and only the digest for a transfer.
_DIGEST_BYTES = 16
_LEGACY_VALUE_LENGTHS = (0, _DIGEST_BYTES)
_NETWORK_BYTES: dict[Network, bytes] = {"mainnet": b"m", "testnet": b"t"}


class _UniqueKey(NamedTuple):
    name: bytes
    value: bytes | None  # None if the key has not been inserted
    erased_until: int  # `until` of the last erasure that resets the payment's state, or 0
    release: Release | None


def register_parent(
    transaction: UniqueKeyTransaction, parsed: ParsedRecord[Observation], origin: RecordOrigin
) -> ParsedRecord[Observation]:
    """Insert the unique keys that store the payment's parent.

    Returns `parsed` with its `*_erased_until` and `*_release` fields set.

    If the reducer might reject the record, the first call inserts no keys for the record and sets
    `unique_keys_deferred` in the result. A second call inserts the keys after the reducer accepts the record.

    Raises InvalidRecordError if the parent differs from the stored parent, or is itself a transfer.
    """
    record, parent = parsed.record.record, parsed.record.record.parent
    own_key = root_key = _load_unique_key(transaction, parsed.owner, (record.payment_id,), origin)
    if parent:
        root_key = _load_unique_key(transaction, parsed.owner, (parent.payment_id, record.payment_id), origin)
    if own_key.erased_until or root_key.erased_until or own_key.release or root_key.release:
        parsed = replace(
            parsed,
            subject_erased_until=own_key.erased_until,
            stream_erased_until=root_key.erased_until,
            subject_release=own_key.release,
            stream_release=root_key.release,
        )
    parent_digest = hash_parts(parent.payment_id) if parent else None
    has_same_parent = own_key.value is not None and _get_parent_digest(own_key.value) == parent_digest
    is_nested = (
        parent is not None and root_key.value is not None and _get_parent_digest(root_key.value) is not None
    )
    if has_same_parent and root_key.value is not None and not is_nested:
        return parsed

    leg_keys = _build_leg_keys(root_key.name, record)
    if not (
        parsed.unique_keys_deferred
        or is_nested
        or (
            _will_reducer_accept(transaction, record, root_key.value, leg_keys)
            and not _are_leg_keys_stale(transaction, parsed, origin)
        )
    ):
        return replace(parsed, unique_keys_deferred=True)
    if own_key.value is not None and not has_same_parent:
        raise InvalidRecordError("PARENT_MISMATCH", _OTHER_PARENT_MESSAGE)
    if is_nested:
        raise InvalidRecordError("PARENT_MISMATCH", _NESTED_PARENT_MESSAGE)

    root_value = (
        compute_fingerprint(record.policy_id or "default") + _NETWORK_BYTES[record.network or "mainnet"]
    )
    transaction.insert_if_absent(root_key.name, root_value)
    if parent and parent_digest:
        for name, value in (leg_keys | {own_key.name: parent_digest + bytes([parent.leg])}).items():
            transaction.insert_if_absent(name, value)
    return parsed


def _load_unique_key(
    transaction: UniqueKeyTransaction, owner: str, payment_ids: tuple[str, ...], origin: RecordOrigin
) -> _UniqueKey:
    """Load the unique key of `payment_ids[0]`. Each key release or erasure gives the key a new name.

    The key's original name can hold a value that Tidings 0.1 stored. That value is copied to the new name if
    any of `payment_ids` has history since the erasure.
    """
    name, markers = hash_parts(NAME, owner, payment_ids[0]), transaction.markers
    release = None
    if has_releases(transaction, NAME, owner):
        release_name = get_release_name(owner, compute_fingerprint(payment_ids[0]))
        release = find_last_release(transaction, release_name, origin)
        name = get_released_name(name, release)
    erased_until = markers.has_erasures and markers.get_max_erasure_until(
        NAME, hash_identifier(owner), hash_identifier(payment_ids[0]), None, before=origin.log_append_time
    )
    if not erased_until:
        return _UniqueKey(name, transaction.get_value(name), 0, release)
    original_name, name = name, hash_parts(name.hex(), f"erased {erased_until}")
    if (value := transaction.get_value(name)) is None:
        # Tidings 0.1 did not reset the key or the stream state after an erasure. If that version accepted a
        # record since the erasure, the payment is in progress and keeps its key value and state.
        original_value = transaction.get_value(original_name)
        query = HistoryQuery(NAME, owner, payment_ids, erased_until, origin.log_append_time)
        if original_value is not None and _is_legacy(original_value) and transaction.has_history(query):
            transaction.insert_if_absent(name, value := original_value)
    return _UniqueKey(name, value, 0 if value is not None and _is_legacy(value) else erased_until, release)


def _are_leg_keys_stale(
    transaction: UniqueKeyTransaction, parsed: ParsedRecord[Observation], origin: RecordOrigin
) -> bool:
    """Return True if a retraction has removed a transfer from the route that the record names."""
    if (parent := parsed.record.record.parent) is None or not has_releases(transaction, NAME, parsed.owner):
        return False
    name = get_route_release_name(parsed.owner, compute_fingerprint(parent.payment_id))
    return find_last_release(transaction, name, origin) is not None


def _is_legacy(value: bytes) -> bool:
    return len(value) in _LEGACY_VALUE_LENGTHS


def _get_parent_digest(value: bytes) -> bytes | None:
    return value[:_DIGEST_BYTES] if len(value) >= _DIGEST_BYTES else None


def _build_leg_keys(root_name: bytes, record: PaymentRecord) -> dict[bytes, bytes]:
    """Return the unique keys (name -> value) for `parent.legs` and `parent.leg`, or {} for a root payment."""
    if (parent := record.parent) is None:
        return {}
    return {
        hash_parts(root_name.hex(), "legs"): bytes([parent.legs]),
        hash_parts(root_name.hex(), f"leg {parent.leg}"): compute_fingerprint(record.payment_id),
    }


def _will_reducer_accept(
    transaction: UniqueKeyTransaction,
    record: PaymentRecord,
    root_value: bytes | None,
    leg_keys: dict[bytes, bytes],
) -> bool:
    """Return whether the stored unique keys show that the reducer will accept `record`."""
    if record.network is None and record.type and record.type not in STATUSES["mainnet"]:
        # `record.type` exists only on testnet, so `record` is valid only if another record has already set
        # the network. The unique keys do not show whether that record is reduced first.
        return False
    if record.parent is None or root_value is None:
        return True
    if _is_legacy(root_value):
        return False
    network: Network = "mainnet" if root_value.endswith(_NETWORK_BYTES["mainnet"]) else "testnet"
    try:
        check_network(network, record.type, record.fact)
    except InvalidRecordError:
        return False
    return (
        record.network in (None, network)
        and (record.policy_id is None or root_value.startswith(compute_fingerprint(record.policy_id)))
        and all(transaction.get_value(name) in (None, value) for name, value in leg_keys.items())
    )
