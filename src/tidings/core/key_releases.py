"""Releases unique keys after an event is retracted.

After a release, a producer can reuse a record id or assign a payment to a different parent.

A unique key is never overwritten. A release instead gives the key a new name for all later records. Those
records can arrive on any partition, so a `ReleaseBatch` is written to every partition of the input topic. A
release applies to a record only if it precedes the record in the record's own partition. The result therefore
does not depend on the order in which partitions are read, even after a database restore.

Releases are stored as three types of unique key:

- A flag for each owner that has any release. The records of other owners need no further lookup.
- A `_Link` for each release. The releases of one key are numbered from 1.
- The offset and timestamp of each batch on each partition.
"""

from functools import lru_cache, partial
from itertools import count

import msgspec
from msgspec import Struct

from tidings.core.config import OWNER_TYPES, format_owner, split_owner
from tidings.core.errors import InvalidRecordError
from tidings.core.ids import hash_parts
from tidings.core.json_text import decode_json
from tidings.core.records import RETRACTION_APPLIED, ParsedRecord, RecordOrigin, ReduceResult, Release
from tidings.core.unique_keys import UniqueKeyTransaction

RELEASE_RECORD_PREFIX = b'{"releaseId":'


class KeyRelease(Struct, array_like=True, frozen=True):
    name: bytes
    token: str  # a repeated release of `name` with the same token has no effect
    version: int = 0  # for a payment, the version of its last event


class ReleaseBatch(Struct, rename="camel", omit_defaults=True, kw_only=True):
    """An internal record that is written to an input topic.

    It names its owner with the same fields as a producer's record. If that tenant's records are deferred,
    the batch is therefore deferred with them.
    """

    release_id: str  # must be the first member: see RELEASE_RECORD_PREFIX
    project_id: str | None = None
    organization_id: str | None = None
    enterprise_id: str | None = None
    partition_count: int  # the input topic's partition count; the batch is written to every partition
    ttl_ms: int | None = None  # None keeps the releases permanently
    releases: list[KeyRelease]


class _Link(Struct, array_like=True, gc=False):
    token: str
    version: int
    release_id: str
    partition_count: int
    ttl_ms: int | None


_BATCH_DECODER = msgspec.json.Decoder(ReleaseBatch)
_decode_link = msgspec.msgpack.Decoder(_Link).decode
_decode_position = msgspec.msgpack.Decoder(tuple[int, int]).decode


def encode_release_batch(
    release_id: str, owner: str, releases: list[KeyRelease], partition_count: int, ttl_ms: int | None
) -> bytes:
    owner_type, owner_id = split_owner(owner)
    return msgspec.json.encode(
        ReleaseBatch(
            release_id=release_id,
            partition_count=partition_count,
            ttl_ms=ttl_ms,
            releases=releases,
            **{f"{owner_type}_id": owner_id},
        )
    )


def parse_release_batch(kind: str, value: bytes) -> ParsedRecord[ReleaseBatch]:
    batch = decode_json(_BATCH_DECODER, value)
    for owner_type in OWNER_TYPES:
        if owner_id := getattr(batch, f"{owner_type}_id"):
            owner = format_owner(owner_type, owner_id)
            return ParsedRecord(record=batch, owner=owner, resolve_unique_keys=partial(_store_batch, kind))
    raise InvalidRecordError("INVALID_RECORD", "The release batch names no owner.")


def _store_batch(
    kind: str, transaction: UniqueKeyTransaction, parsed: ParsedRecord[ReleaseBatch], origin: RecordOrigin
) -> ReduceResult:
    batch = parsed.record
    transaction.set_flag(_get_flag_name(kind, parsed.owner))
    release_ids = {_store_link(transaction, release, batch, origin) for release in batch.releases}
    # An interrupted command might have written an earlier batch to only some partitions. If this batch
    # repeats a release of the earlier batch, its position is also stored under the earlier batch's id.
    position = msgspec.msgpack.encode((origin.offset, origin.log_append_time))
    for release_id in release_ids:
        transaction.insert_if_absent(_get_position_name(release_id, origin.partition), position)
    return RETRACTION_APPLIED


def _store_link(
    transaction: UniqueKeyTransaction, release: KeyRelease, batch: ReleaseBatch, origin: RecordOrigin
) -> str:
    """Store `release` unless it is stored already. Return the id of the batch that stored it."""
    for number in count(1):
        link_name = _get_link_name(release.name, number)
        if (value := transaction.get_value(link_name)) is None:
            break
        link = _read_link(transaction, link_name, value, origin)
        if link.token == release.token:
            return link.release_id
    link = _Link(release.token, release.version, batch.release_id, batch.partition_count, batch.ttl_ms)
    expires_at = None if batch.ttl_ms is None else origin.log_append_time + batch.ttl_ms
    transaction.insert_if_absent(link_name, msgspec.msgpack.encode(link), expires_at)
    return batch.release_id


def has_releases(transaction: UniqueKeyTransaction, kind: str, owner: str) -> bool:
    """Return True if `owner` has had a release. If not, the caller can skip `find_last_release`."""
    return transaction.is_flag_set(_get_flag_name(kind, owner))


def find_last_release(transaction: UniqueKeyTransaction, name: bytes, origin: RecordOrigin) -> Release | None:
    """Return the last release of the key `name` that precedes the record at `origin`, or None."""
    # For a forwarded record, compare its position on the target partition, because after a database restore
    # the release on its original partition might not have been read yet.
    partition, offset, timestamp = origin.forwarded_to or (
        origin.partition,
        origin.offset,
        origin.log_append_time,
    )
    release = None
    for number in count(1):
        link_name = _get_link_name(name, number)
        if (value := transaction.get_value(link_name)) is None:
            break
        link = _read_link(transaction, link_name, value, origin)
        is_added_later = partition >= link.partition_count
        stored = transaction.get_value(
            _get_position_name(link.release_id, 0 if is_added_later else partition)
        )
        # If the partition was added after the release, all of its records follow the release. Use -1 as the
        # release's offset, and take the release's timestamp from partition 0.
        if is_added_later:
            position = -1, _decode_position(stored)[1] if stored else 0
        elif stored:
            position = _decode_position(stored)
        else:
            break
        # A record with a lower offset but a later timestamp follows the release: the topic was recreated.
        if offset <= position[0] and timestamp <= position[1]:
            break
        release = Release(number, link.token, link.version, *position)
    return release


def get_released_name(name: bytes, release: Release | None) -> bytes:
    """Return the name under which the key `name` is stored after `release`."""
    return hash_parts(name.hex(), "released", release.token) if release else name


def _read_link(transaction: UniqueKeyTransaction, name: bytes, value: bytes, origin: RecordOrigin) -> _Link:
    link = _decode_link(value)
    if link.ttl_ms is not None:  # the later links and the released name can be found only through this link
        transaction.extend_expiry(name, origin.log_append_time + link.ttl_ms)
    return link


@lru_cache(maxsize=4096)
def _get_flag_name(kind: str, owner: str) -> bytes:
    return hash_parts("release flag", kind, owner)


def _get_link_name(name: bytes, number: int) -> bytes:
    return hash_parts("release", name.hex(), str(number))


def _get_position_name(release_id: str, partition: int) -> bytes:
    return hash_parts("release position", release_id, str(partition))
