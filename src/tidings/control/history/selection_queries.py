"""SQL that scans history for the deliveries that a selection matches, one window (id range) at a time."""

from collections.abc import Collection

import asyncpg

from tidings.core.events import STORED_EVENT_FIELDS
from tidings.core.ids import get_delivery_id_range
from tidings.storage.event_bodies import MAX_FRAME_HEADER_BYTES, get_decoded_size
from tidings.storage.pool import Db

WINDOW_SIZE = 4000  # the approximate number of rows that one query scans, whether or not they match

_EVENT_WITHOUT_BODY = ", ".join(
    "''::bytea as body" if name == "body" else f"e.{name}" for name in STORED_EVENT_FIELDS
)
_BODY_SIZE_COLUMNS = (
    f"substring(e.body for {MAX_FRAME_HEADER_BYTES}) as body_prefix, octet_length(e.body) as stored_size"
)
# Matches the legacy rows that an earlier release wrote for endpoints that were not subscribed to the event's
# type. This module never returns those rows.
_IS_UNSUBSCRIBED = "(d.rank = 0 and d.reason is not distinct from 'not_subscribed')"


def get_body_size(row: asyncpg.Record) -> int:
    """Return the event's uncompressed body size in bytes. `row` must have the `_BODY_SIZE_COLUMNS`."""
    return get_decoded_size(row["body_prefix"], row["stored_size"])


async def get_window_end(db: Db, internal_ids: Collection[str] | None, after_id: str, last_id: str) -> str:
    """Return the last id of the window that starts after `after_id`. The result is at most `last_id`.

    The window has at most about `WINDOW_SIZE` deliveries to `internal_ids`, plus 10 per endpoint.

    The function computes two ids that both satisfy this limit, and returns the larger one:
    - `global_end` limits the total number of deliveries to all endpoints. It is usually larger if
      `internal_ids` has many endpoints and one of them is busy.
    - `endpoint_end` limits the number of deliveries to each of `internal_ids`. It is usually larger if each
      of those endpoints has few deliveries.
    """
    query = "select id from deliveries where id > $1 and id < $2 order by id offset $3 limit 1"
    global_end: str | None = await db.fetchval(query, after_id, last_id, WINDOW_SIZE)
    if global_end is None or internal_ids is None:
        return global_end or last_id
    # This form of the query forces the planner to use the index on (endpoint, id).
    query = """
        select d.id from unnest($4::text[]::uuid[]) k, lateral (
            select id from deliveries where endpoint = any(array[k]) and id > $1 and id < $2
            order by endpoint, id offset $3 limit 1
        ) d order by d.id limit 1
    """
    endpoint_end = await db.fetchval(
        query, after_id, last_id, WINDOW_SIZE // (len(internal_ids) + 1) + 10, list(internal_ids)
    )
    return max(global_end, endpoint_end or last_id)


async def list_window_deliveries(
    db: Db,
    internal_ids: Collection[str] | None,
    states: Collection[str],
    after_id: str,
    last_id: str,
    limit: int | None,
) -> list[asyncpg.Record]:
    """Return up to `limit` deliveries to `internal_ids` whose state is in `states`, in order of id.

    The ids are in (`after_id`, `last_id`]. Each row includes the event's columns except the body. The `run`
    column is the delivery's highest run number; each manual retry or replay starts a new run. A `delivered`
    row stores the number of the run that succeeded, so the query checks `runs` and `retry_attempts` for
    later runs.
    """
    return await db.fetch(
        f"""
        select d.id as delivery, d.endpoint as target, d.state, {_BODY_SIZE_COLUMNS},
            case when d.state <> 'delivered' then d.run else greatest(
                d.run,
                (select max(run) from runs where delivery = d.id),
                (select max(run) from retry_attempts where id = d.id)
            ) end as run,
            {_EVENT_WITHOUT_BODY}
        from deliveries d, lateral (select * from events where id = d.event limit 1) e
        where d.id > $1 and d.id <= $2 and d.state = any($3) and not {_IS_UNSUBSCRIBED}
            and ($4::text[] is null or d.endpoint = any($4::text[]::uuid[]))
        order by d.id limit $5
        """,
        after_id,
        last_id,
        list(states),
        internal_ids if internal_ids is None else list(internal_ids),
        limit,
    )


async def list_window_events(
    db: Db, owners: Collection[str] | None, after_id: str, last_id: str, target_count: int
) -> tuple[list[asyncpg.Record], str]:
    """Return a window of about `target_count` events of `owners`, in order of id, and the window's last id.

    The window is a range of delivery ids, from `after_id` to the returned id. An event is included if its
    range of possible delivery ids overlaps the window. Test events and event bodies are omitted. If `owners`
    is None, every owner matches.
    """
    first_id, previous_end = get_delivery_id_range(after_id)
    condition = "e.endpoint is null and ($3::text[] is null or e.owner = any($3))"
    owner_list = owners if owners is None else list(owners)
    end_event_id = await db.fetchval(
        f"""
        with e as materialized (
            select id, owner, endpoint from events where id > $1 and id < $2 order by id limit $5
        )
        select coalesce(
            (select id from e where {condition} order by id offset $4 limit 1),
            (select id from e order by id offset $5 - 1 limit 1)
        )
        """,
        previous_end,
        last_id,
        owner_list,
        target_count,
        WINDOW_SIZE,
    )
    window_end = get_delivery_id_range(end_event_id)[1] if end_event_id else last_id
    query = f"""select {_EVENT_WITHOUT_BODY}, {_BODY_SIZE_COLUMNS} from events e
        where e.id >= $1 and e.id <= $2 and {condition} order by e.id"""
    return await db.fetch(query, first_id, window_end, owner_list), window_end


async def filter_routed_deliveries(db: Db, delivery_ids: Collection[str]) -> set[str]:
    """Return the `delivery_ids` that are in history, except for the rows that match `_IS_UNSUBSCRIBED`."""
    rows = await db.fetch(
        f"""select d.id from unnest($1::text[]::uuid[]) k,
        lateral (select * from deliveries where id = k limit 1) d where not {_IS_UNSUBSCRIBED}""",
        list(delivery_ids),
    )
    return {row["id"] for row in rows}
