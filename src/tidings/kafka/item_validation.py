"""Validates the field values of the items in internal topics, so that every role can process them.

The limits are those of PostgreSQL's columns and indexes. Every item that Tidings writes is within them.
"""

import re

from msgspec import Struct
from msgspec.structs import astuple

from tidings.core.events import DeliveryGroup, DeliveryUpdate, Event, RecordOutcome
from tidings.kinds.registry import KINDS

# This limit counts characters. A character takes up to 4 bytes, and a B-tree entry holds about 2,700 bytes.
MAX_INDEXED_LENGTH = 600

_UUID_TAIL = r"[0-9a-f]{7}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
_match_uuid = re.compile(f"[0-9a-f]{_UUID_TAIL}").fullmatch
# An id starts with a 48-bit timestamp. The last day of that range has no PostgreSQL table partition. To
# exclude that day, this pattern accepts only timestamps below 2**47 ms.
_match_time_ordered_id = re.compile(f"[0-7]{_UUID_TAIL}").fullmatch
_MAX_TIME_MS = 2**48
_MAX_INT32 = 2**31 - 1
_MAX_INT64 = 2**63 - 1


def is_valid_event(item: Event | RecordOutcome) -> bool:
    if not (
        item.kind in KINDS
        and _match_time_ordered_id(item.id)
        and len(item.owner or "") <= MAX_INDEXED_LENGTH
        and len(item.subject or "") <= MAX_INDEXED_LENGTH
        and len(item.record_id or "") <= MAX_INDEXED_LENGTH
    ):
        return False
    return isinstance(item, RecordOutcome) or bool(
        abs(item.log_append_time) < _MAX_TIME_MS
        and abs(item.created_at) < _MAX_TIME_MS
        and abs(item.version or 0) <= _MAX_INT64
        and (item.endpoint is None or _match_uuid(item.endpoint))
    )


def is_valid_delivery_group(item: DeliveryGroup) -> bool:
    for recipient in item.get_recipients():
        if not (_match_uuid(recipient.endpoint) and 0 <= recipient.generation <= _MAX_INT32):
            return False
    return bool(
        (item.id is None or (item.endpoint and _match_time_ordered_id(item.id)))
        and 0 <= item.run <= _MAX_INT32
        and abs(item.expires_at) <= _MAX_INT64
        and (not item.issued_at or abs(item.issued_at) <= _MAX_INT64)
        and is_valid_event(item.event)
    )


def is_valid_delivery_update(item: DeliveryUpdate) -> bool:
    attempt = item.attempt
    return bool(
        _match_time_ordered_id(item.id)
        and _match_time_ordered_id(item.event)
        and _match_uuid(item.endpoint)
        and 0 <= item.generation <= _MAX_INT32
        and 0 <= item.run <= _MAX_INT32
        and abs(item.at) < _MAX_TIME_MS
        and abs(item.next_at or 0) < _MAX_TIME_MS
        and 0 <= item.attempts <= _MAX_INT32
        and (not attempt or max(abs(attempt.duration_ms), abs(attempt.status or 0)) <= _MAX_INT32)
    )


def contains_nul(item: Struct) -> bool:
    """Return True if a string field of `item` contains U+0000, which PostgreSQL rejects in text.

    A body is stored as bytes, so it is not checked.
    """
    return any(map(_contains_nul_value, astuple(item)))


def _contains_nul_value(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_contains_nul_value, value))
    return "\0" in value if isinstance(value, str) else isinstance(value, Struct) and contains_nul(value)
