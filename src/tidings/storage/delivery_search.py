"""Finds the ids of the deliveries that match a filter, newest first.

An index yields candidates, and the remaining conditions are checked on each candidate. One search checks at
most MAX_SCANNED_ROWS candidates. A search with a `lookup` first reads every event that the lookup matches.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import asyncpg

from tidings.core.events import State
from tidings.core.ids import get_min_id
from tidings.storage.history_reader import LAST_ATTEMPT_QUERY, MAX_ID, build_newest_first_clause
from tidings.storage.pool import Db

MAX_SCANNED_ROWS = 4000
_BATCH_GROWTH_FACTOR = 4

# This text must equal the predicate of the partial index in `migrations/0002/failures.sql`.
_MAY_HAVE_FAILED = "state <> 'delivered' and (state = 'dead' or run > 0 or rank & 8388592 <> 0)"
_IN_ID_RANGE = "id >= $2 and id < $3"
_ID_PREFIX = "left(id::text, 19)"  # an event's id and its deliveries' ids share this prefix


@dataclass(frozen=True, kw_only=True)
class EventLookup:
    """Selects the events of `owners` with one of `subjects` or `record_ids`, and the events in `ids`."""

    owners: Collection[str]
    subjects: Collection[str] = ()
    record_ids: Collection[str] = ()
    ids: Collection[str] = ()  # event ids or delivery ids; a delivery id selects only that delivery


@dataclass(frozen=True, kw_only=True)
class DeliverySelector:
    """Selects the deliveries that meet every condition. A field that is None is ignored."""

    endpoints: Collection[str]  # internal ids
    since_id: str = get_min_id(0)  # inclusive
    before_id: str = MAX_ID  # exclusive
    state: State | None = None
    excluded_state: State | None = None
    type_pattern: str | None = None  # `*` matches any text
    failing: bool | None = None  # whether the last attempt failed
    lookup: EventLookup | None = None


class SearchResult(NamedTuple):
    ids: list[str]
    next_before_id: str | None  # the `before_id` that continues the search, or None if it is complete


async def find_delivery_ids(db: Db, selector: DeliverySelector, limit: int) -> SearchResult:
    """Return up to `limit` ids. A delivery is omitted if its event is not yet in the `events` table."""
    ids, before_id = list[str](), selector.before_id
    batch_size, remaining_rows = limit + 1, MAX_SCANNED_ROWS
    while batch_size := min(batch_size, remaining_rows):
        rows = await _fetch_candidates(db, selector, before_id, batch_size)
        ids += (row["id"] for row in rows if row["is_match"])
        if len(ids) > limit:
            return SearchResult(ids[:limit], ids[limit - 1])
        if len(rows) < batch_size:
            return SearchResult(ids, None)
        before_id, remaining_rows = rows[-1]["id"], remaining_rows - batch_size
        batch_size *= _BATCH_GROWTH_FACTOR
    return SearchResult(ids, before_id)


async def _fetch_candidates(
    db: Db, selector: DeliverySelector, before_id: str, limit: int
) -> list[asyncpg.Record]:
    lookup = selector.lookup
    lookup_arguments = (lookup.owners, lookup.subjects, lookup.record_ids, lookup.ids) if lookup else ()
    return await db.fetch(
        f"""
        select id, (
            select true from deliveries d
            where d.id = c.id and ($5::text is null or state = $5) and state is distinct from $6::text
                and (select type like $7 from events where id = d.event limit 1)
                and ($8::boolean is null or $8 = exists (
                    select from ({LAST_ATTEMPT_QUERY}) a where coalesce(status, 0) not between 200 and 299
                ))
            limit 1
        ) as is_match
        from ({_build_candidate_query(selector)} limit $4) c order by id desc
        """,
        list(selector.endpoints),
        selector.since_id,
        before_id,
        limit,
        selector.state,
        selector.excluded_state,
        re.sub(r"[\\%_]", r"\\\g<0>", selector.type_pattern or "*").replace("*", "%"),
        selector.failing,
        *map(list, lookup_arguments),
    )


def _build_candidate_query(selector: DeliverySelector) -> str:
    """Return the query that selects the candidate ids, newest first. It uses the most selective index."""
    if selector.lookup:
        return _LOOKUP_QUERY
    if selector.failing:
        scans = f"""
            (select id from deliveries
            where {_MAY_HAVE_FAILED} and {_IN_ID_RANGE} and {build_newest_first_clause("k")} limit $4)
            union
            (select distinct on (failed_endpoint, id) id from retry_attempts
            where failed_endpoint = any(array[k]) and {_IN_ID_RANGE}
            order by failed_endpoint desc, id desc limit $4)
        """
    else:
        # The state `delivered` has no index, to save an index write per delivery.
        condition = "true" if selector.state in (None, "delivered") else "state = $5"
        scans = f"""select id from deliveries
            where {condition} and {_IN_ID_RANGE} and {build_newest_first_clause("k")} limit $4"""
    return f"select id from unnest($1::text[]::uuid[]) k, lateral ({scans}) scans order by id desc"


def _build_record_id_sql(parameter: str) -> str:
    """Return the SQL condition that `record_id` is in the array `parameter`.

    The condition also compares hashes, because the index is on `hashtext(record_id)`.
    """
    hashes = f"array(select hashtext(unnest({parameter}::text[])))"
    return f"hashtext(record_id) = any({hashes}) and record_id = any({parameter})"


# Each `offset 0` is an optimization fence. Without it, the planner could scan the whole history by id or by
# endpoint. The events are sorted first, so that only the deliveries of the newest events are read.
_LOOKUP_QUERY = f"""
    select d.id from (
        select id, {_ID_PREFIX} collate "C" as prefix from (
            (select id from events where subject = any($10) and owner = any($9) offset 0)
            union (select id from events where {_build_record_id_sql("$11")} and owner = any($9) offset 0)
            union select unnest($12::text[]::uuid[])
        ) matches
        where {_ID_PREFIX} collate "C" between left($2::uuid::text, 19) and left($3::uuid::text, 19)
        order by prefix desc offset 0
    ) e, lateral (
        select id, endpoint from deliveries
        where id between (prefix || '0000-000000000000')::uuid and (prefix || 'ffff-ffffffffffff')::uuid
            and e.id in (event, id)
        offset 0
    ) d
    where d.endpoint = any($1::text[]::uuid[]) and d.id >= $2 and d.id < $3
    order by prefix desc, d.id desc
"""


async def has_matching_event(db: Db, lookup: EventLookup) -> bool:
    """Return True if an event of `lookup.owners` has one of `lookup.subjects` or `lookup.record_ids`."""
    query = f"""select exists (
        select from (
            select owner from events where subject = any($2) or {_build_record_id_sql("$3")} offset 0
        ) e
        where owner = any($1)
    )"""
    return bool(await db.fetchval(query, *map(list, (lookup.owners, lookup.subjects, lookup.record_ids))))
