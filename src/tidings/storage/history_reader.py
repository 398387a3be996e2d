"""Queries on the history tables. Ids are time-ordered, so pagination uses id ranges."""

from collections.abc import Collection

import asyncpg
import msgspec
from msgspec import Raw

from tidings.core.events import STORED_EVENT_FIELDS, Event
from tidings.storage.event_bodies import decode_body
from tidings.storage.pool import Db

MAX_ID = "ffffffff-ffff-ffff-ffff-ffffffffffff"

# The last attempt of the delivery that has the alias `d`. Yields no row if it has no attempt.
LAST_ATTEMPT_QUERY = """
    select d.at, 0 as run, 1 as number, d.status, null as error where d.at is not null
    union all select at, run, number, status, error from retry_attempts where id = d.id
    order by at desc, run desc, number desc limit 1
"""


def build_newest_first_clause(endpoint_expression: str) -> str:
    """Return a query's last WHERE condition and its ORDER BY. They force the use of an `endpoint` index.

    With `=` instead of `= any`, the planner may scan the primary key and read other endpoints' deliveries.
    """
    return f"endpoint = any(array[{endpoint_expression}]) order by endpoint desc, id desc"


def decode_event(row: asyncpg.Record) -> Event:
    event = Event(**{name: row[name] for name in STORED_EVENT_FIELDS})
    event.body = Raw(decode_body(row["body"]))
    return event


async def list_deliveries(db: Db, ids: Collection[str]) -> list[asyncpg.Record]:
    """Return the deliveries with `ids`, newest first. Omits a delivery whose event is not stored yet."""
    return await db.fetch(
        f"""
        select d.id, d.event, d.endpoint, d.state, d.reason, d.run, d.next_at,
            e.type, e.subject, e.created_at, e.endpoint is not null as is_test_event,
            (d.at is not null)::int + (select count(*) from retry_attempts where id = d.id) as attempts,
            a.at as last_attempt_at, a.status as last_status, a.error as last_error
        from unnest($1::text[]::uuid[]) k,
            lateral (select * from deliveries where id = k limit 1) d,
            lateral (select * from events where id = d.event limit 1) e
            left join lateral ({LAST_ATTEMPT_QUERY}) a on true
        order by d.id desc
        """,
        list(ids),
    )


async def get_delivery(db: Db, id_: str) -> asyncpg.Record | None:
    return next(iter(await list_deliveries(db, [id_])), None)


async def get_event(db: Db, id_: str) -> Event | None:
    row = await db.fetchrow("select * from events where id = $1", id_)
    return decode_event(row) if row else None


async def get_events(db: Db, ids: Collection[str]) -> dict[str, Event]:
    if not ids:
        return {}
    # The id range limits planning to the table partitions that hold `ids`.
    query = "select * from events where id = any($1::text[]::uuid[]) and id between $2 and $3"
    return {row["id"]: decode_event(row) for row in await db.fetch(query, list(ids), min(ids), max(ids))}


async def list_attempts(db: Db, delivery_ids: Collection[str]) -> list[asyncpg.Record]:
    query = """
        select a.*, r.response_body, r.is_exempt_host from attempts a left join lateral (
            select response_body, is_exempt_host from retry_attempts
            where (id, run, number, at) = (a.id, a.run, a.number, a.at) limit 1
        ) r on true
        where a.id = any($1::text[]::uuid[]) order by at, run, number
    """
    return await db.fetch(query, list(delivery_ids))


async def list_subject_events(
    db: Db, kind: str, owner: str, subject: str, after_version: int, limit: int
) -> list[Event]:
    rows = await db.fetch(
        """
        select * from events where subject = $3 and kind = $1 and owner = $2 and version > $4
        order by version limit $5
        """,
        kind,
        owner,
        subject,
        after_version,
        limit,
    )
    return [decode_event(row) for row in rows]


async def list_audit_events(
    db: Db, types_by_owner: dict[str, list[str] | None], *, since: str, before: str, limit: int
) -> list[asyncpg.Record]:
    """Return up to `limit` audit events with ids in [`since`, `before`), newest first.

    `types_by_owner` maps each owner to the event types to select, or to None for every type. Test events,
    which target one endpoint, are omitted.
    """
    return await db.fetch(
        """
        select e.* from jsonb_each($1) o (owner, types), lateral (
            select id, body from events
            where kind = 'audit' and owner = o.owner and endpoint is null and id >= $2 and id < $3
                and (o.types = 'null' or o.types ? type)
            order by id desc limit $4
        ) e order by id desc limit $4
        """,
        msgspec.json.encode(types_by_owner).decode(),
        since,
        before,
        limit,
    )
