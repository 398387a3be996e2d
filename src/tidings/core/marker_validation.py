"""Validates the records of the `markers` topic. Any Kafka client with write access can produce to it."""

import re

import msgspec

from tidings.core.clock import MAX_TIMESTAMP_MS
from tidings.core.ids import parse_uuid
from tidings.core.markers import Marker

_HASH = re.compile("[0-9a-f]{32}")
_decode_marker = msgspec.json.Decoder(Marker).decode


def parse_marker(value: bytes | None) -> Marker:
    """Decode and validate a marker. Raises ValueError if it is invalid. The error never quotes `value`."""
    if value is None:
        raise ValueError("The record is a tombstone.")
    try:
        marker = _decode_marker(value)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        raise ValueError("The value is not a JSON object with a marker's members and types.") from None
    for name, id_ in {"id": marker.id, "endpoint": marker.endpoint, "event": marker.event}.items():
        if id_ is not None and parse_uuid(id_) != id_:
            raise ValueError(f"`{name}` is not a UUID in canonical form.")
    if any(parse_uuid(id_) != id_ for id_ in marker.dependent_events or ()):
        raise ValueError("An item of `dependentEvents` is not a UUID in canonical form.")
    timestamps = marker.since, marker.until, marker.issued_at, marker.withdrawn_at or 0
    if not all(0 <= timestamp <= MAX_TIMESTAMP_MS for timestamp in timestamps):
        raise ValueError(f"A timestamp is not between 0 and {MAX_TIMESTAMP_MS}.")
    hashes = [*(marker.owners or ()), *(marker.subjects or ()), marker.actor, marker.organization]
    if not all(text is None or _HASH.fullmatch(text) for text in hashes):
        raise ValueError("An owner, subject or actor is not a hash of 32 hexadecimal digits.")
    if "\0" in f"{marker.type}{marker.event_kind}":
        raise ValueError("`type` or `profile` contains NUL.")
    if marker.action == "erase" and not (marker.owners or marker.subjects or marker.actor):
        raise ValueError("The erasure has no `owners`, `subjects` or `actor`.")
    if marker.action != "cancel" and marker.withdrawn_at is not None:
        raise ValueError("Only a cancellation can have `withdrawnAt`.")
    if marker.action != "cancel" and (marker.is_retraction or marker.dependent_events is not None):
        raise ValueError("Only a cancellation can have `retract` or `dependentEvents`.")
    return marker
