"""The `deferred_ranges` table: the ranges of a tenant's events that fan-out has skipped and must route later.

`pipeline.fanout.deferred_ranges` has in-memory equivalents of the `_EXTEND` and `_ADVANCE` statements.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tidings.storage.pool import Db, Pool, transaction


class RangeKey(NamedTuple):
    partition: int
    tenant_hash: str


class Range(NamedTuple):
    start: int
    end: int  # exclusive


class RangeChange(NamedTuple):
    """Marks a tenant's events in `span` as routed (`is_routed` is True) or skipped.

    A change is correct even if its writer no longer owns the partition, so writes need no fencing.
    """

    key: RangeKey
    span: Range
    is_routed: bool


_EXTEND = """
    insert into deferred_ranges as r values ($1, $2, $3, $4) on conflict (partition, tenant_hash) do update
    set start_position = least(r.start_position, $3), end_position = greatest(r.end_position, $4)
"""
_ADVANCE = """
    merge into deferred_ranges using (select) change
    on partition = $1 and tenant_hash = $2 and start_position >= $3 and start_position < $4
    when matched and end_position <= $4 then delete
    when matched then update set start_position = $4
"""


async def read_ranges(db: Db) -> dict[RangeKey, Range]:
    rows = await db.fetch("select partition, tenant_hash, start_position, end_position from deferred_ranges")
    return {RangeKey(row[0], row[1]): Range(row[2], row[3]) for row in rows}


async def apply_changes(pool: Pool, changes: Iterable[RangeChange]) -> None:
    async with transaction(pool) as tx:
        # Lock rows in key order, to avoid deadlocks. The stable sort keeps the order of each key's changes.
        for change in sorted(changes, key=lambda change: change.key):
            await tx.execute(_ADVANCE if change.is_routed else _EXTEND, *change.key, *change.span)
