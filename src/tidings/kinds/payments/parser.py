"""Parses a payment record into an `Observation`, and runs every check that needs no stream state."""

from datetime import datetime

import msgspec
from msgspec import Raw

from tidings.core import clock
from tidings.core.config import ApiKey, format_owner
from tidings.core.envelopes import unwrap_record
from tidings.core.errors import ForbiddenError, InvalidRecordError
from tidings.core.json_text import MEMBERS_DECODER, STRING_DECODER, decode_json, has_member, sanitize_text
from tidings.core.records import ParsedRecord, RecordOrigin, check_id, check_member_spelling, normalize_ids
from tidings.kinds.payments.event_types import CANCELLED, MINT_RENEWED, check_network
from tidings.kinds.payments.parent_keys import register_parent
from tidings.kinds.payments.record import Observation, Parent, PaymentRecord
from tidings.kinds.payments.retraction import RETRACTION_RECORD_PREFIX, Retraction, parse_retraction
from tidings.kinds.payments.state import compute_fingerprint

_RECORD_DECODER = msgspec.json.Decoder(PaymentRecord)
_ID_MEMBERS = {
    "project_id": "projectId",
    "payment_id": "paymentId",
    "id": "id",
    "policy_id": "policyId",
    "action_id": "actionId",
}
_PARENT_ID_MEMBERS = {"payment_id": "parent.paymentId", "intermediate_wallet": "parent.intermediateWallet"}
# The members that determine an event's endpoints. `parent` is included, because a transfer inherits its
# parent's policy.
_ROUTING_MEMBERS = ("projectId", "policyId", "parent")


def parse_record(value: bytes, origin: RecordOrigin) -> ParsedRecord[Observation] | ParsedRecord[Retraction]:
    if origin.internal and value.startswith(RETRACTION_RECORD_PREFIX):
        return parse_retraction(value)
    return parse_observation(value, origin)


def parse_observation(value: bytes, origin: RecordOrigin) -> ParsedRecord[Observation]:
    try:
        check_member_spelling(value, _ROUTING_MEMBERS)
        record = decode_json(_RECORD_DECODER, value)
    except InvalidRecordError:
        unwrap_record(value)  # raises a more specific error if `value` exceeds a limit
        raise
    except UnicodeDecodeError, RecursionError:
        unwrap_record(value)  # raises a more specific error for invalid UTF-8 or excessive depth
        raise InvalidRecordError("INVALID_JSON", "The record is not JSON.") from None
    normalize_ids(record, _ID_MEMBERS)
    record_id = origin.header_id if record.id is None else record.id
    check_id("id", record_id)
    _check_record(record)
    owner = format_owner("project", record.project_id)
    parent = record.parent
    return ParsedRecord(
        record=_build_observation(record, origin),
        owner=owner,
        id=record_id,
        subject=record.payment_id,
        stream=parent.payment_id if parent else record.payment_id,
        policy=record.policy_id,
        resolve_unique_keys=register_parent,
        resolve_after_forwarding=True,
    )


def apply_api_key_scope(value: bytes, api_key: ApiKey) -> bytes:
    """Copy `projectId` and `policyId` from `api_key` into `value` where missing, and return the result.

    Raises ForbiddenError if either member differs from the value in `api_key`, and InvalidRecordError if
    `value` is not a JSON object or misspells either member. `parse_record` validates the other members.
    """
    members = decode_json(MEMBERS_DECODER, value)
    missing_members = {}
    for name, required_value in (("projectId", api_key.project_id), ("policyId", api_key.policy_id)):
        if not has_member(members, name):
            missing_members[name] = required_value
        elif _decode_text(members[name]) != required_value:
            raise ForbiddenError(
                "FORBIDDEN", f"This key can publish only with `{name}` set to `{required_value}`."
            )
    check_member_spelling(value, tuple(missing_members))
    return msgspec.json.encode(members | missing_members) if missing_members else value


def _check_record(record: PaymentRecord) -> None:
    check_id("submissionState", record.submission_state)
    if (record.type is None) == (record.fact is None):
        raise InvalidRecordError("INVALID_RECORD", "A record needs exactly one of `type` and `fact`.")
    if record.network:
        check_network(record.network, record.type, record.fact)
    if record.parent:
        _check_parent(record.parent, record.payment_id)


def _check_parent(parent: Parent, payment_id: str) -> None:
    normalize_ids(parent, _PARENT_ID_MEMBERS)
    if parent.payment_id == payment_id:
        raise InvalidRecordError("INVALID_RECORD", "A payment cannot be its own `parent`.")
    if parent.leg > parent.legs:
        raise InvalidRecordError(
            "INVALID_RECORD", f"`parent.leg` is {parent.leg}, but `parent.legs` is {parent.legs}."
        )


def _build_observation(record: PaymentRecord, origin: RecordOrigin) -> Observation:
    data = record.data or {}
    if record.action_id:
        data["actionId"] = Raw(msgspec.json.encode(record.action_id))
    if record.submission_state:
        data["submissionState"] = Raw(msgspec.json.encode(record.submission_state))

    action = authorization = b""
    if (record.approval or record.fact == "action_saved") and has_member(data, "actionId"):
        action = compute_fingerprint(_decode_text(data["actionId"]))
    if record.type == MINT_RENEWED:
        if not (has_member(data, "authorizationId") and has_member(data, "renewedFrom")):
            message = f"`{MINT_RENEWED}` needs `data.authorizationId` and `data.renewedFrom`."
            raise InvalidRecordError("INVALID_RECORD", message)
        authorization = compute_fingerprint(_decode_text(data["authorizationId"]))

    created_at = origin.log_append_time if record.created_at is None else _parse_created_at(record.created_at)
    is_proven_closure = record.fact == "closure_proven" or (
        record.type == CANCELLED and has_member(data, "cancellationHash")
    )
    return Observation(record, created_at, data, action, authorization, is_proven_closure)


def _decode_text(member: Raw) -> str:
    """Return the unescaped value of a JSON string, or the source text of any other JSON value."""
    try:
        return STRING_DECODER.decode(member)
    except msgspec.DecodeError, UnicodeDecodeError:
        return bytes(member).decode(errors="replace")


def _parse_created_at(text: str) -> int:
    # `datetime` has no leap seconds, so second 60 is read as second 59.
    normalized_text = f"{text[:16]}:59{text[19:]}" if text[16:19] == ":60" else text
    try:
        timestamp = msgspec.convert(normalized_text, datetime)
    except msgspec.ValidationError:
        raise _create_time_error(text, "is not an RFC 3339 time in the years 0001 to 9999") from None
    if timestamp.tzinfo is None:
        raise _create_time_error(text, "has no offset from UTC; append `Z` or an offset such as `+02:00`")
    time_ms = clock.from_datetime(timestamp)
    if not clock.MIN_TIMESTAMP_MS <= time_ms <= clock.MAX_TIMESTAMP_MS:
        raise _create_time_error(text, "is outside the years 0001 to 9999 in UTC")
    return time_ms


def _create_time_error(text: str, cause: str) -> InvalidRecordError:
    return InvalidRecordError("INVALID_RECORD", f'`createdAt` "{sanitize_text(text, 50)}" {cause}.')
