"""The engine's record types, with Python values in place of encoded JSON.

Each constructor validates the record with the engine's own parser, and raises InvalidRecordError on failure.
"""

from datetime import datetime
from math import isfinite
from typing import Any, ClassVar, NamedTuple

import msgspec

from tidings.core import clock
from tidings.core.envelopes import unwrap_record
from tidings.core.errors import InvalidRecordError
from tidings.core.kind import Kind
from tidings.core.records import RecordOrigin
from tidings.kinds.audit import record as audit_record
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.messages.record import MessageRecord
from tidings.kinds.payments import record as payment_record
from tidings.kinds.payments.kind import PAYMENTS

_encode = msgspec.json.Encoder(decimal_format="number").encode


class Message(MessageRecord, kw_only=True, gc=True):
    """An event of any type, for a project's endpoints. With an API key, `project_id` is optional."""

    kind: ClassVar[Kind] = MESSAGES
    project_id: str | None = None  # type: ignore[assignment]
    data: Any

    def __post_init__(self) -> None:
        encode_record(self)


class PaymentRecord(payment_record.PaymentRecord, frozen=True, kw_only=True, omit_defaults=True, gc=True):
    """One observation of a payment, with a `type` or a `fact`. With an API key, `project_id` is optional."""

    kind: ClassVar[Kind] = PAYMENTS
    project_id: str | None = None  # type: ignore[assignment]
    created_at: datetime | str | None = None  # type: ignore[assignment]
    data: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        encode_record(self)


class AuditRecord(audit_record.AuditRecord, kw_only=True, gc=True):
    """One entry of an audit log. Needs `organization_id` or `enterprise_id`."""

    kind: ClassVar[Kind] = AUDIT
    details: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        encode_record(self)


type Record = Message | PaymentRecord | AuditRecord


class EncodedRecord(NamedTuple):
    topic: str
    key: str | None  # records with the same key must be written to one partition
    value: bytes


def encode_record(record: Record, *, has_default_project: bool = True) -> EncodedRecord:
    """Encode and validate `record`. If `has_default_project` is true, `record.project_id` may be None."""
    if not isinstance(record, Message | PaymentRecord | AuditRecord):
        raise TypeError(f"Expected a Message, PaymentRecord or AuditRecord, not {type(record).__name__}.")
    try:
        value = checked_value = _encode(record)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRecordError("INVALID_JSON", f"The record cannot be encoded as JSON: {error}.") from None
    if b"null" in value:
        _check_finite(record)
    if has_default_project and not isinstance(record, AuditRecord) and record.project_id is None:
        checked_value = b'{"projectId":"?",' + value[1:]
    parsed = record.kind.parse_record(unwrap_record(checked_value), RecordOrigin(0, 0, clock.get_time_ms()))
    return EncodedRecord(record.kind.name, parsed.stream, value)


def encode_records(records: tuple[Record, ...], *, has_default_project: bool) -> list[EncodedRecord]:
    """Encode all of `records`. An InvalidRecordError has the `index` of the first invalid record."""
    encoded_records: list[EncodedRecord] = []
    try:
        for record in records:
            encoded_records.append(encode_record(record, has_default_project=has_default_project))
    except InvalidRecordError as error:
        error.index = len(encoded_records)
        raise
    return encoded_records


def _check_finite(record: Record) -> None:
    """Raise InvalidRecordError for a NaN or an infinity, which msgspec would silently encode as null."""
    values = [msgspec.to_builtins(record, enc_hook=lambda _: None)]
    while values:
        match values.pop():
            case float(number) if not isfinite(number):
                raise InvalidRecordError(
                    "INVALID_JSON", f"The record contains `{number}`, which JSON does not allow."
                )
            case dict(members):
                values += members.values()
            case list(items) | tuple(items):
                values += items
