"""Queries of `tidings trace`. Their cost is independent of the size of history."""

from collections.abc import Collection

import asyncpg

from tidings.core.events import Event
from tidings.core.ids import get_delivery_id_range, get_min_id
from tidings.storage.history_reader import decode_event
from tidings.storage.pool import Db


async def find_by_id(
    db: Db, lookup_id: str, uuid: str | None, owner: str | None, limit: int
) -> tuple[list[Event], list[asyncpg.Record]]:
    """Return the latest events and record outcomes whose subject or record id is `lookup_id`.

    `limit` applies separately to three lookups: events by subject, events by record id, and record outcomes.
    If `uuid` is the id of an event or a delivery, the result also includes the corresponding event.
    If `owner` is not None, only that owner's rows match.
    """
    events = await db.fetch(
        """
        with owned as not materialized (select * from events where $4::text is null or owner = $4)
        select distinct on (id) * from (
            (select * from owned where subject = $1 order by version desc limit $3)
            union all (
                select * from owned where hashtext(record_id) = hashtext($1) and record_id = $1
                order by log_append_time desc limit $3
            )
            union all select * from owned where id = $2
            union all select * from owned where id = (select event from deliveries where id = $2)
        ) matches order by id
        """,
        lookup_id,
        uuid,
        limit,
        owner,
    )
    outcome_rows = await db.fetch(
        """
        with matches as materialized (select * from record_outcomes where subject = $1 or record_id = $1)
        select * from matches where $3::text is null or owner = $3 order by id desc limit $2
        """,
        lookup_id,
        limit,
        owner,
    )
    return [decode_event(row) for row in events], outcome_rows


async def find_by_record_origin(
    db: Db, kind: str, record_origin: str, log_append_time: int
) -> tuple[list[Event], list[asyncpg.Record]]:
    """Return the events and record outcomes of the Kafka record at `record_origin` ("partition:offset")."""
    query = "select * from {} where id >= $1 and id < $2 and kind = $3 and record_origin = $4"
    arguments = get_min_id(log_append_time), get_min_id(log_append_time + 1), kind, record_origin
    events = await db.fetch(query.format("events"), *arguments)
    return [decode_event(row) for row in events], await db.fetch(query.format("record_outcomes"), *arguments)


async def list_event_deliveries(db: Db, event_ids: Collection[str]) -> list[asyncpg.Record]:
    if not event_ids:
        return []
    first_ids, last_ids = zip(*map(get_delivery_id_range, event_ids), strict=True)
    return await db.fetch(
        """
        select d.*, coalesce(p.id, d.endpoint::text) as endpoint_id, p.origin, p.created_at
        from unnest($1::text[]::uuid[], $2::text[]::uuid[], $3::text[]::uuid[]) e (id, first, last),
        lateral (select * from deliveries where id between e.first and e.last and event = e.id offset 0) d
        left join endpoints p on p.internal_id = d.endpoint
        """,
        list(event_ids),
        first_ids,
        last_ids,
    )


async def list_events_by_id_prefix(db: Db, delivery_id: str) -> list[Event]:
    """Return the events that have the same id prefix as `delivery_id`."""
    query = "select * from events where id between $1 and $2"
    return [decode_event(row) for row in await db.fetch(query, *get_delivery_id_range(delivery_id))]


async def list_owner_endpoints(db: Db, owners: Collection[str], since: int) -> list[asyncpg.Record]:
    """Return the endpoints of `owners`, including those that were deleted after `since`."""
    query = "select * from endpoints where owner = any($1) and (not deleted or deleted_at > $2)"
    return await db.fetch(query, list(owners), since)
