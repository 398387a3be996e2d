"""The `backlog` table, which stores the sender's pending deliveries.

A row contains its compressed event, or refers to a shared event in `backlog_events`.
"""

from collections.abc import Collection, Container, Mapping
from typing import NamedTuple

import asyncpg

from tidings.core.events import Trigger
from tidings.storage import backlog_events, backlog_order
from tidings.storage.backlog_events import CompressedEvent, EventKey
from tidings.storage.backlog_order import EndpointOrderKey
from tidings.storage.backlog_pages import Page, fetch_deliveries
from tidings.storage.backlog_queues import (
    ALL_QUEUES,
    BLOCKED_OFFSET,
    FIRST_ATTEMPT_QUEUE,
    HEAD_OFFSET,
    QUEUE_COUNT,
    QUEUES,
    REPLAY_QUEUE,
    RETRY_QUEUE,
    expand_queue,
)
from tidings.storage.bulk import BulkInsert
from tidings.storage.history_reader import MAX_ID
from tidings.storage.pool import Connection, Db


class Row(NamedTuple):
    endpoint: str
    id: str
    partition: int
    generation: int
    run: int  # incremented by each manual retry or replay
    attempts: int
    queue: int  # one of QUEUES
    due_at: int
    expires_at: int
    can_expedite: bool  # whether `expedite_retries` is allowed to make the row due early
    trigger: Trigger
    issued_at: int
    order_key: int | None  # `order_key` and `sequence` are set only if the endpoint is ordered
    sequence: int | None
    event_id: str
    event: CompressedEvent


class Schedule(NamedTuple):
    endpoint: str
    id: str
    run: int
    attempts: int
    due_at: int
    can_expedite: bool = False


class DeletedRows(NamedTuple):
    event_keys: set[EventKey]  # the shared events that the rows referred to
    order_keys: set[EndpointOrderKey]


# A delivery id always has the same event, so a conflict does not update the event, `order_key` or `sequence`.
_upsert = BulkInsert(
    "backlog",
    """endpoint uuid, id uuid, partition int, generation int, run int, attempts int, queue smallint,
    due_at bigint, expires_at bigint, can_expedite boolean, trigger text, issued_at bigint,
    order_key bigint, sequence bigint, event_id uuid, event bytea, event_size int""",
    f"""(endpoint, id) do update
    set (generation, run, attempts, queue, due_at, expires_at, trigger, issued_at, can_expedite) = (
        excluded.generation, excluded.run, excluded.attempts,
        backlog.queue - backlog.queue % {QUEUE_COUNT} + excluded.queue % {QUEUE_COUNT}, excluded.due_at,
        excluded.expires_at, excluded.trigger, excluded.issued_at,
        excluded.can_expedite and (backlog.can_expedite or excluded.run > backlog.run)
    )
    where (excluded.run, excluded.attempts) > (backlog.run, backlog.attempts)""",
)


async def upsert_rows(tx: Connection, rows: Collection[Row], shared_event_keys: Container[EventKey]) -> None:
    """Insert `rows`. An existing row is updated only if the new (`run`, `attempts`) is higher.

    An event whose key is in `shared_event_keys` is stored in `backlog_events`. Other events are stored
    inline, in the `backlog` row.
    """
    shared_events: dict[EventKey, CompressedEvent] = {}
    first_attempts: list[tuple[object, ...]] = []
    later_attempts: list[tuple[object, ...]] = []
    head_ids = await backlog_order.choose_heads(tx, rows)
    for row in rows:
        records = first_attempts if row.queue == FIRST_ATTEMPT_QUEUE else later_attempts
        if row.order_key is not None:
            row = row._replace(queue=row.queue + (HEAD_OFFSET if row.id in head_ids else BLOCKED_OFFSET))
        if (key := (row.event_id, row.partition)) in shared_event_keys:
            shared_events[key] = row.event
            records.append((*row[:-2], row.event_id, None, row.event.size))
        else:
            records.append((*row[:-2], None, *row.event))
    await _upsert.copy_or_insert(tx, first_attempts)
    await _upsert(tx, later_attempts)
    # If a chosen head conflicted with an existing row that has no `order_key`, its key still needs a head.
    await backlog_order.unblock_first_rows(
        tx,
        {(row.endpoint, row.order_key) for row in rows if row.order_key is not None and row.id in head_ids},
    )
    await backlog_events.insert_events(tx, shared_events)
    # An event is unreferenced if all of its rows conflicted with existing rows.
    await backlog_events.delete_unreferenced(tx, shared_events)


async def delete_rows(tx: Connection, finished: Collection[tuple[str, str, int]]) -> DeletedRows:
    """Delete the row of each (endpoint, delivery id, run) in `finished`, unless the stored `run` is higher.

    The caller must pass the result's `event_keys` to `backlog_events.delete_unreferenced` or
    `backlog_events.enqueue_cleanup`. A checkpoint must also pass `order_keys` to
    `backlog_order.unblock_first_rows`.
    """
    if not finished:
        return DeletedRows(set(), set())
    rows = await tx.fetch(
        """
        with deleted as (
            delete from backlog b
            using unnest($1::text[]::uuid[], $2::text[]::uuid[], $3::int[]) f (endpoint, id, run)
            where b.endpoint = f.endpoint and b.id = f.id and b.run <= f.run
            returning event_id, partition, b.endpoint, order_key
        )
        select distinct event_id::text, partition,
            case when order_key is not null then endpoint::text end, order_key
        from deleted where event_id is not null or order_key is not null
        """,
        *zip(*finished, strict=True),
    )
    return DeletedRows(
        {(event_id, partition) for event_id, partition, _, _ in rows if event_id},
        {(endpoint, order_key) for _, _, endpoint, order_key in rows if endpoint},
    )


async def delete_unlocked_rows(db: Db, endpoint: str, ids: Collection[str]) -> int:
    """Delete the rows with `ids`, skipping locked rows to avoid a deadlock. Returns the number deleted."""
    rows = await db.fetch(
        """
        with locked as materialized (
            select endpoint, id from backlog where endpoint = $1 and id = any($2::text[]::uuid[])
            for update skip locked
        ), deleted as (
            delete from backlog where (endpoint, id) in (select * from locked)
            returning endpoint, order_key, partition
        ), enqueued as (
            insert into backlog_changed_keys select distinct * from deleted where order_key is not null
        )
        select from deleted
        """,
        endpoint,
        list(ids),
    )
    return len(rows)


async def reschedule_rows(db: Db, schedules: Collection[Schedule]) -> None:
    """Apply each schedule to its row, unless the row has a different `run` or a higher `attempts`.

    If a schedule sets `can_expedite`, a row with the same `attempts` is also left unchanged.
    """
    if schedules:
        await db.execute(
            f"""
            update backlog b set attempts = s.attempts, due_at = s.due_at,
                queue = b.queue
                    + case when b.queue % {QUEUE_COUNT} = $7 and s.attempts > 0 then $8 else 0 end,
                can_expedite = b.can_expedite and s.can_expedite
            from unnest(
                $1::text[]::uuid[], $2::text[]::uuid[], $3::int[], $4::int[], $5::bigint[], $6::boolean[]
            ) s (endpoint, id, run, attempts, due_at, can_expedite)
            where (b.endpoint, b.id, b.run) = (s.endpoint, s.id, s.run) and b.attempts <= s.attempts
                -- A repeated schedule must not postpone a retry that has been expedited since.
                and not (b.attempts = s.attempts and s.can_expedite)
            """,
            *zip(*schedules, strict=True),
            FIRST_ATTEMPT_QUEUE,
            RETRY_QUEUE - FIRST_ATTEMPT_QUEUE,
        )


async def expedite_retries(db: Db, endpoints: Collection[str], now: int) -> set[str]:
    """Set `due_at` to `now` for a batch of scheduled retries. Returns the endpoints of the updated rows.

    Only rows with `can_expedite` are updated, each at most once per `run`. Without this limit, a delivery
    would exhaust its attempts within minutes if the receiver always rejects it.
    """
    rows = await db.fetch(
        """
        with locked as materialized (
            select b.endpoint, b.id from unnest($1::text[]::uuid[]) e, unnest($3::smallint[]) q, lateral (
                select endpoint, id from backlog
                where endpoint = e and queue = q and due_at > $2 and can_expedite
                limit $4 for update skip locked
            ) b
        )
        update backlog set due_at = $2, can_expedite = false
        where (endpoint, id) in (select * from locked) returning endpoint
        """,
        list(endpoints),
        now,
        expand_queue(RETRY_QUEUE) + expand_queue(REPLAY_QUEUE),
        1000 // len(endpoints) + 1,
    )
    return {row["endpoint"] for row in rows}


async def summarize_endpoints(db: Db, partitions: Collection[int]) -> list[asyncpg.Record]:
    """Return one record for each endpoint that has rows in `partitions`.

    `due_at` is the endpoint's earliest due time. `id` and `generation` come from the endpoint's oldest row.
    `min_queue` < HEAD_OFFSET if it has unordered rows, and `max_queue` >= HEAD_OFFSET if it has ordered rows.
    The query is a loose index scan, so its cost does not depend on the number of rows per endpoint.
    """
    return await db.fetch(
        """
        with recursive oldest as (
            (select endpoint, id, partition, generation from backlog order by endpoint, id limit 1)
            union all
            select b.* from oldest o, lateral (
                select endpoint, id, partition, generation from backlog
                where endpoint > o.endpoint order by endpoint, id limit 1
            ) b
        )
        select endpoint, id, generation, (
            select min((select min(due_at) from backlog where endpoint = o.endpoint and queue = q))
            from unnest($2::smallint[]) q
        ) as due_at,
        (select min(queue) from backlog where endpoint = o.endpoint) as min_queue,
        (select max(queue) from backlog where endpoint = o.endpoint) as max_queue
        from oldest o where partition = any($1::int[])
        """,
        list(partitions),
        list(ALL_QUEUES),
    )


async def fetch_due_rows(
    db: Db, row_limits: Mapping[str, int], now: int, excluded_ids: Collection[str]
) -> Page:
    """Return up to `row_limits[endpoint]` due rows per endpoint, omitting the rows in `excluded_ids`."""
    queues = " union all ".join(
        f"""(select * from backlog
            where endpoint = w.endpoint and queue = {queue} and due_at <= $3 and id <> all($4::text[]::uuid[])
            order by due_at limit w.row_limit)"""
        for queue in QUEUES
    )
    # The outer limit omits no row. It keeps the estimated cost below the threshold for JIT compilation.
    query = f"""select b.* from unnest($1::text[]::uuid[], $2::int[]) w (endpoint, row_limit),
        lateral ({queues} limit w.row_limit) b limit {sum(row_limits.values())}"""
    return await fetch_deliveries(
        db, query, list(row_limits), list(row_limits.values()), now, list(excluded_ids)
    )


async def fetch_next_due_times(
    db: Db, endpoints: Collection[str], now: int, queues: Collection[int]
) -> list[asyncpg.Record]:
    """Return one record per endpoint, for its rows in `queues`.

    `later` is the endpoint's earliest `due_at` after `now`. `any_due` is true if the endpoint has a due row.
    """
    return await db.fetch(
        """
        select e::text as endpoint, min(later) as later, min(first) <= $2 as any_due
        from unnest($1::text[]::uuid[]) e, unnest($3::smallint[]) q,
        lateral (select min(due_at) from backlog where endpoint = e and queue = q) f (first),
        lateral (select min(due_at) from backlog where endpoint = e and queue = q and due_at > $2) l (later)
        group by e
        """,
        list(endpoints),
        now,
        list(queues),
    )


async def fetch_expired_rows(db: Db, partitions: Collection[int], now: int) -> Page:
    query = """
        select b.* from unnest($1::int[]) p, lateral (
            select * from backlog where partition = p and expires_at <= $2 order by expires_at limit 1000
        ) b limit 5000
    """
    return await fetch_deliveries(db, query, list(partitions), now)


async def fetch_page(db: Db, endpoint: str, after_id: str, last_id: str = MAX_ID) -> Page:
    query = "select * from backlog where endpoint = $1 and id > $2 and id <= $3 order by id limit 1000"
    return await fetch_deliveries(db, query, endpoint, after_id, last_id)
