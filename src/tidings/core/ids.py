"""Deterministic, time-ordered ids.

An event id is a version 7 UUID: the record's log append time, followed by a hash. History tables are
partitioned and ordered by id. New rows therefore go at the end of an index, and a row's id determines its
table partition.
"""

import re
from collections.abc import Iterable
from hashlib import blake2b
from uuid import UUID

_BATCH_ID = re.compile("batch_([0-9a-f]{16})[0-9a-f]{16}")
_VARIANT_DIGITS = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))


def hash_parts(*parts: str) -> bytes:
    """Return a 16-byte hash of `parts`, which must not contain the separator U+001F."""
    return blake2b("\x1f".join(parts).encode(), digest_size=16).digest()


def make_time_ordered_id(timestamp_ms: int, *parts: str) -> str:
    time_hex, hash_hex = f"{timestamp_ms:012x}", hash_parts(*parts).hex()
    variant = _VARIANT_DIGITS[hash_hex[3]]
    return f"{time_hex[:8]}-{time_hex[8:]}-7{hash_hex[:3]}-{variant}{hash_hex[4:7]}-{hash_hex[7:19]}"


def make_delivery_id(event_id: str, endpoint_internal_id: str) -> str:
    """Return an id with the prefix of `event_id`, so that an event's deliveries are adjacent in an index."""
    hash_hex = hash_parts(event_id, endpoint_internal_id).hex()
    return f"{event_id[:19]}{_VARIANT_DIGITS[hash_hex[0]]}{hash_hex[1:4]}-{hash_hex[4:16]}"


def get_delivery_id_range(event_id: str) -> tuple[str, str]:
    """Return inclusive bounds that contain the id of every delivery of `event_id`."""
    return f"{event_id[:19]}0000-000000000000", f"{event_id[:19]}ffff-ffffffffffff"


def make_batch_id(event_ids: Iterable[str]) -> str:
    """Return a batch's `webhook-id`: the prefix of its lowest event id, then a hash of its `event_ids`."""
    sorted_ids = sorted(event_ids)
    return f"batch_{sorted_ids[0][:18].replace('-', '')}{hash_parts(*sorted_ids)[:8].hex()}"


def parse_batch_id(text: str) -> tuple[str, str] | None:
    """Return the delivery id range for the batch's lowest event id, or None if `text` is not a batch id."""
    match = _BATCH_ID.fullmatch(text)
    return get_delivery_id_range(str(UUID(match[1].ljust(32, "0")))) if match else None


def parse_uuid(text: str) -> str | None:
    """Return `text` in canonical UUID form, or None if it is not a UUID."""
    try:
        return str(UUID(text))
    except ValueError:
        return None


def get_id_timestamp(id_: str) -> int:
    """Return the timestamp of a time-ordered id, in Unix milliseconds."""
    return int(id_[:8] + id_[9:13], 16)


def get_min_id(timestamp_ms: int) -> str:
    """Return the lowest id for `timestamp_ms`, for use as a bound in a time range query."""
    time_hex = f"{min(max(timestamp_ms, 0), 2**48 - 1):012x}"
    return f"{time_hex[:8]}-{time_hex[8:]}-0000-0000-000000000000"
