"""Deduplicates records by their producer-assigned id."""

from tidings.core.clock import DAY_MS
from tidings.core.ids import hash_parts
from tidings.core.key_releases import find_last_release, get_released_name, has_releases
from tidings.core.marker_index import Markers
from tidings.core.markers import hash_identifier
from tidings.core.records import DUPLICATE, ParsedRecord, RecordOrigin, ReduceResult
from tidings.core.unique_keys import UniqueKeyTransaction

DEDUPLICATION_TTL_MS = DAY_MS
# A release makes a retracted record's id reusable; see `tidings.core.key_releases`. The release must outlive
# the unique key that stores the id.
RELEASE_TTL_MS = 2 * DEDUPLICATION_TTL_MS


def get_unique_key_name(kind: str, owner: str, record_id: str) -> bytes:
    return hash_parts(kind, owner, record_id)


def deduplicate_record[R](
    kind: str, unique_keys: UniqueKeyTransaction, parsed: ParsedRecord[R], origin: RecordOrigin
) -> ParsedRecord[R] | ReduceResult:
    """Return DUPLICATE if an earlier, unerased record has the id `parsed.id`. Otherwise return `parsed`.

    Each record id is stored as a unique key, which has a name and a value. The name is a hash of `kind`, the
    owner and the id. The value is the record's partition, offset and timestamp, followed by the hashes of its
    subject and actor. A record that is consumed again after a crash therefore matches its own unique key, and
    is not a duplicate.

    Unique keys are never overwritten. If the earlier record was erased, the next record with the same id is
    stored under a new name. The new name is derived from the name and value of the erased record's key.
    A retraction also gives the id a new name: see `tidings.core.key_releases`.
    """
    if parsed.id is None:
        return parsed
    name = get_unique_key_name(kind, parsed.owner, parsed.id)
    if has_releases(unique_keys, kind, parsed.owner):
        name = get_released_name(name, find_last_release(unique_keys, name, origin))
    record_position = f"{origin.partition_offset}@{origin.log_append_time}"
    hashes = [
        hash_identifier(parsed.subject) if parsed.subject else "",
        hash_identifier(parsed.actor) if parsed.actor else "",
    ]
    expires_at = origin.log_append_time + DEDUPLICATION_TTL_MS
    while (value := unique_keys.get_value(name)) is not None:
        stored_position, *stored_hashes = value.decode().split(" ")
        if stored_position == record_position:
            return parsed
        # Tidings 0.1 stored no hashes. For such a value, assume the same subject and actor as `parsed`.
        if not _is_erased(
            unique_keys.markers, kind, parsed.owner, stored_position, stored_hashes or hashes, origin
        ):
            return DUPLICATE
        unique_keys.extend_expiry(name, expires_at)  # the next name can be derived only from this key
        name = hash_parts(name.hex(), stored_position)
    unique_keys.insert_if_absent(name, " ".join((record_position, *hashes)).encode(), expires_at)
    return parsed


def _is_erased(
    markers: Markers,
    kind: str,
    owner: str,
    stored_position: str,
    stored_hashes: list[str],
    origin: RecordOrigin,
) -> bool:
    """Return True if the record at `stored_position` was erased before the one at `origin` was published."""
    subject_hash, actor_hash = stored_hashes
    erased_until = markers.get_max_erasure_until(
        kind, hash_identifier(owner), subject_hash or None, actor_hash or None, before=origin.log_append_time
    )
    return erased_until > 0 and int(stored_position.partition("@")[2]) <= erased_until
