"""Rules for deferring one tenant's burst, so that other tenants in the partition do not wait for it.

A stage's main consumer reads each partition in order, and its position is called the head. When one tenant
dominates a fetch, a cursor is created for that tenant at the head, and the main consumer starts to skip the
tenant's records. A second consumer reads the partition again from the cursor, and processes only the skipped
records. The cursor is dropped when it reaches the head. No record is copied, so offsets and event ids are
preserved.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tidings.core.markers import hash_identifier
from tidings.core.offsets import Checkpoint, Cursor
from tidings.kafka.reader import Record

# A tenant is deferred if its cost in one fetch exceeds the stage's `burst_cost`. A lagging stage also applies
# a second threshold: DOMINANT_SHARE * max(total cost of the fetch, `burst_cost`).
DOMINANT_SHARE = 1 / 8

# (tenant, processing cost, item) for one item of a record. A record may contain items of several tenants.
type Part = tuple[str, int, Any]
UNDEFERRABLE = "\0"  # the tenant of a part that is never deferred; no id contains this character
# Each value is the position of the first record that has been processed but must not be committed yet.
# Deferred records use their tenant as the key. Records that the main consumer processed use the key None.
type UncommittedOffsets = Mapping[str | None, Cursor]


class SplitRecord(Struct, gc=False):
    record: Record
    parts: list[Part]
    is_deferred: bool = False  # True if the second consumer read the record, starting from a tenant's cursor


def group_by_cursor(split: SplitRecord) -> dict[str | None, list[Any]]:
    """Group the items of `split` by tenant if `split.is_deferred`. Otherwise put all under the key None."""
    if not split.is_deferred:
        return {None: [item for _, _, item in split.parts]}
    items: dict[str | None, list[Any]] = {}
    for tenant, _, item in split.parts:
        items.setdefault(tenant, []).append(item)
    return items


def count_costs(records: Iterable[SplitRecord]) -> Counter[str]:
    costs = Counter[str]()
    for split in records:
        for tenant, cost, _ in split.parts:
            costs[tenant] += cost
    return costs


def find_bursting_tenants(costs: Counter[str], burst_cost: float, is_lagging: bool) -> set[str]:
    """Return the tenants to defer, given each tenant's cost in one fetch.

    The threshold is `burst_cost`. If `is_lagging`, DOMINANT_SHARE can lower the threshold, because a burst
    would then delay other tenants' records.
    """
    limit = min(burst_cost, max(costs.total(), burst_cost) * DOMINANT_SHARE) if is_lagging else burst_cost
    return {tenant for tenant, cost in costs.items() if cost > limit and tenant != UNDEFERRABLE}


def select_head_records(
    records: list[SplitRecord], tenants: Iterable[str], bursting: set[str], checkpoint: Checkpoint
) -> list[SplitRecord]:
    """Return one partition's `records` without the parts of deferred tenants.

    `tenants` lists every tenant that has a part in `records`. If a listed tenant is in `bursting` and has no
    cursor yet, this function adds a cursor for it to `checkpoint`.
    """
    cursors = checkpoint.tenant_cursors
    if not cursors and not bursting:
        return records
    deferred = set()
    for tenant in tenants:
        tenant_hash = hash_identifier(tenant)
        if tenant in bursting:
            cursors.setdefault(tenant_hash, Cursor(checkpoint.next_offset, records[0].record.timestamp))
        if tenant_hash in cursors:
            deferred.add(tenant)
    return [
        SplitRecord(split.record, parts)
        for split in records
        if (parts := [part for part in split.parts if part[0] not in deferred])
    ]


def drop_finished_cursors(checkpoint: Checkpoint) -> None:
    """Remove the cursors that have reached the head.

    Do not call this while the main consumer is processing a fetch, because it may have skipped records that
    are beyond `checkpoint.next_offset`.
    """
    if cursors := checkpoint.tenant_cursors:
        head_offset = checkpoint.next_offset
        checkpoint.tenant_cursors = {
            key: cursor for key, cursor in cursors.items() if cursor.offset < head_offset
        }


def select_deferred_records(
    records: Sequence[SplitRecord], start_offsets: Mapping[str, int]
) -> list[SplitRecord]:
    """Return the parts of `records` that the main consumer skipped. `records` must be before the head.

    `start_offsets` maps tenant hashes to their cursors' offsets. A part is selected if its tenant's cursor is
    at or before the part's record. The last record is always returned, even with no selected parts.
    Processing the result therefore advances the cursors past all of `records`.
    """
    selected = []
    for split in records:
        offset = split.record.offset
        parts = [part for part in split.parts if start_offsets.get(hash_identifier(part[0]), inf) <= offset]
        if parts or split is records[-1]:
            selected.append(SplitRecord(split.record, parts, is_deferred=True))
    return selected


def interleave_round_robin(partitions: Iterable[list[SplitRecord]]) -> Iterator[SplitRecord]:
    return filter(None, chain.from_iterable(zip_longest(*partitions)))


def advance_cursors(checkpoint: Checkpoint, tenant_hashes: Iterable[str], position: Cursor) -> None:
    cursors = checkpoint.tenant_cursors
    for tenant_hash in tenant_hashes:
        if tenant_hash in cursors and cursors[tenant_hash].offset < position.offset:
            cursors[tenant_hash] = position


def split_into_batches(records: Iterable[SplitRecord], max_cost: int) -> Iterator[list[SplitRecord]]:
    """Yield batches of whole records. A batch ends as soon as its total cost reaches `max_cost`."""
    batch, cost = [], 0
    for split in records:
        batch.append(split)
        for part in split.parts:
            cost += part[1]
        if cost >= max_cost:
            yield batch
            batch, cost = [], 0
    if batch:
        yield batch


def build_stored_checkpoint(current: Checkpoint, uncommitted: UncommittedOffsets) -> Checkpoint:
    """Return the checkpoint to commit, with `next_offset` and `watermark` at the oldest unfinished record."""
    stored = replace(current, tenant_cursors={})
    if head := uncommitted.get(None):
        stored.next_offset, stored.last_record_timestamp = head
        stored.watermark = head.timestamp
    uncommitted_cursors = (
        (hash_identifier(tenant), cursor) for tenant, cursor in uncommitted.items() if tenant is not None
    )
    for tenant_hash, cursor in (*current.tenant_cursors.items(), *uncommitted_cursors):
        if cursor.offset < stored.next_offset:
            stored.tenant_cursors[tenant_hash] = min(cursor, stored.tenant_cursors.get(tenant_hash, cursor))
    if stored.tenant_cursors:
        stored.head_offset = stored.next_offset
        stored.next_offset = min(cursor.offset for cursor in stored.tenant_cursors.values())
        stored.watermark = min(cursor.timestamp for cursor in stored.tenant_cursors.values())
    return stored


def resume_checkpoint(stored: Checkpoint) -> None:
    """If `stored.head_offset` is set, move its value back into `stored.next_offset`.

    `tidings position reset` can advance `stored.next_offset` past the head or a cursor. Each position that
    is behind the new offset then moves forward to that offset.
    """
    if stored.head_offset is not None:
        stored.tenant_cursors = {
            tenant_hash: Cursor(max(cursor.offset, stored.next_offset), cursor.timestamp)
            for tenant_hash, cursor in stored.tenant_cursors.items()
        }
        stored.next_offset, stored.head_offset = max(stored.head_offset, stored.next_offset), None
