"""SQL for replay jobs.

A run is one series of attempts of a delivery. A job starts a new run for each delivery that it resends.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import asyncpg

from tidings.control.replay.models import ReplayAuthor
from tidings.core import clock
from tidings.core.events import Delivery, Event
from tidings.storage.backlog_queues import REPLAY_QUEUE, expand_queue
from tidings.storage.pool import Db

RETRY_MARGIN_MS = clock.SECOND_MS  # allows for the transaction's duration and for clock skew with the sender
RETRY_POSTPONEMENT_MS = clock.MINUTE_MS  # allows time for a new run to pass through the outbox and Kafka
MAX_LOADED_TARGETS = 200


class JobPosition(NamedTuple):
    cursor: str  # the scan continues after this id
    resume_cursor: str | None  # the cursor to rescan from if this pass deferred a delivery, otherwise None
    deferred_endpoints: Collection[str]  # the ordered endpoints that have a deferred delivery in this pass
    is_done: bool


async def create_job(
    tx: Db,
    job_id: str,
    plan: bytes,
    *,
    created_at: int,
    cursor: str,
    endpoint: str | None,
    author: ReplayAuthor,
    target_endpoints: Collection[str],
) -> None:
    """Insert a running job. If `endpoint` is set, the job belongs to that endpoint's tenant."""
    await tx.execute(
        """insert into replay_jobs
            (id, plan, created_at, due_at, cursor, endpoint, author_type, author_name, target_endpoints)
        values ($1, $2, $3, $3, $4, $5, $6, $7, $8)""",
        job_id,
        plan,
        created_at,
        cursor,
        endpoint,
        author.type,
        author.name,
        list(target_endpoints),
    )


async def set_awaited_stage(
    tx: Db, job_id: str, stage_index: int | None, awaited_time: int | None, due_at: int
) -> None:
    query = "update replay_jobs set awaited_stage_index = $2, awaited_time = $3, due_at = $4 where id = $1"
    await tx.execute(query, job_id, stage_index, awaited_time, due_at)


async def postpone_job(tx: Db, job_id: str, due_at: int) -> None:
    await tx.execute("update replay_jobs set due_at = $2 where id = $1", job_id, due_at)


async def get_subscription_times(db: Db, internal_ids: list[str] | None, after: int) -> dict[str, int]:
    """Return the later of each endpoint's `created_at` and `types_changed_at`, keyed by internal id.

    Only times later than `after` are included. If `internal_ids` is None, all endpoints are considered.
    """
    query = """select internal_id, greatest(created_at, types_changed_at) from endpoints
        where ($1::text[] is null or internal_id = any($1::text[]::uuid[]))
            and greatest(created_at, types_changed_at) > $2"""
    return {row[0]: row[1] for row in await db.fetch(query, internal_ids, after)}


async def get_job(db: Db, job_id: str) -> asyncpg.Record | None:
    return await db.fetchrow("select * from replay_jobs where id = $1", job_id)


async def list_jobs(db: Db, endpoint: str | None, before: str, limit: int) -> list[asyncpg.Record]:
    """Return the newest jobs of the tenant's `endpoint`, or all jobs if `endpoint` is None."""
    query = """select * from replay_jobs where id < $1 and ($2::uuid is null or endpoint = $2)
        order by id desc limit $3"""
    return await db.fetch(query, before, endpoint, limit)


async def list_running_jobs(db: Db) -> list[asyncpg.Record]:
    return await db.fetch("select plan from replay_jobs where state = 'running'")


async def lock_endpoint(tx: Db, internal_id: str) -> None:
    """Until `tx` ends, block other tenant requests from starting a replay to the endpoint `internal_id`."""
    await tx.execute("select pg_advisory_xact_lock(hashtextextended($1, 0))", internal_id)


async def get_next_due_at(db: Db) -> int | None:
    due_at: int | None = await db.fetchval("select min(due_at) from replay_jobs where state = 'running'")
    return due_at


async def lock_due_job(tx: Db, now: int) -> asyncpg.Record | None:
    """Lock and return the most overdue job.

    The row's `targets` is null if the job has more than MAX_LOADED_TARGETS target endpoints.
    """
    query = """select id, plan, due_at, cursor, resume_cursor, deferred_endpoints, awaited_stage_index,
            awaited_time, case when cardinality(target_endpoints) <= $2 then target_endpoints end as targets
        from replay_jobs where state = 'running' and due_at <= $1
        order by due_at limit 1 for update skip locked"""
    return await tx.fetchrow(query, now, MAX_LOADED_TARGETS)


async def get_oldest_running_job_time(db: Db) -> int | None:
    query = "select min(created_at) from replay_jobs where state = 'running'"
    created_at: int | None = await db.fetchval(query)
    return created_at


async def find_earlier_version_range(
    db: Db, events: Collection[Event], after_id: str, last_id: str
) -> tuple[str, str] | None:
    """Return the lowest and highest id in (`after_id`, `last_id`] of the earlier versions of `events`."""
    if not events or after_id >= last_id:
        return None
    row = await db.fetchrow(
        """
        select min(e.id::text collate "C"), max(e.id::text collate "C")
        from unnest($1::text[], $2::text[], $3::text[], $4::bigint[]) k (kind, owner, subject, version),
        lateral (
            select id from events
            where subject = k.subject and version < k.version and kind = k.kind and owner = k.owner
                and id > $5 and id <= $6
            offset 0
        ) e
        """,
        *zip(*{(event.kind, event.owner, event.subject, event.version) for event in events}, strict=True),
        after_id,
        last_id,
    )
    return (row[0], row[1]) if row and row[0] else None


async def filter_handled_deliveries(db: Db, job_id: str, delivery_ids: Collection[str]) -> set[str]:
    """Return the `delivery_ids` for which the job already has a row in `runs` or `replay_items`."""
    rows = await db.fetch(
        """
        select k::text from unnest($2::text[]::uuid[]) k
        where $1 = any(array(select job from runs where delivery = k))
            or exists (select from replay_items where job = $1 and delivery = k offset 0)
        """,
        job_id,
        list(delivery_ids),
    )
    return {row[0] for row in rows}


async def reserve_waiting_retries(tx: Db, runs: Collection[Delivery], now: int) -> dict[str, int]:
    """For each of `runs`, postpone the previous run's scheduled retry, so that the new run can replace it.

    Returns the `issued_at` of each postponed run, by delivery id. A row that is locked, or due within
    RETRY_MARGIN_MS, is left unchanged, because the sender may already be sending it.
    """
    if not runs:
        return {}
    rows = await tx.fetch(
        """
        with locked as materialized (
            select b.endpoint, b.id
            from unnest($1::text[]::uuid[], $2::text[]::uuid[], $3::int[]) r (endpoint, id, run), lateral (
                select endpoint, id from backlog
                where (endpoint, id) = (r.endpoint, r.id) and run = r.run - 1 and attempts > 0 and due_at > $4
                for update skip locked
            ) b
        )
        update backlog set can_expedite = false, due_at = greatest(due_at, $5)
        where (endpoint, id) in (select * from locked) returning id, coalesce(issued_at, 0)
        """,
        *zip(*((run.endpoint, run.id, run.run) for run in runs), strict=True),
        now + RETRY_MARGIN_MS,
        now + RETRY_POSTPONEMENT_MS,
    )
    return {row[0]: row[1] for row in rows}


async def insert_withheld_items(tx: Db, job_id: str, reasons: Mapping[str, str]) -> None:
    """Record why the job does not send each delivery id in `reasons`."""
    if reasons:
        query = """insert into replay_items (job, delivery, reason)
            select $1, * from unnest($2::text[]::uuid[], $3::text[])"""
        await tx.execute(query, job_id, list(reasons), list(reasons.values()))


async def insert_tracked_items(tx: Db, job_id: str, delivery_ids: Collection[str]) -> int:
    """Include the latest existing run of each of `delivery_ids` in the job's results.

    Ids that are not in history are skipped. Returns the number of inserted rows.
    """
    if not delivery_ids:
        return 0
    rows = await tx.fetch(
        """
        insert into replay_items (job, delivery, run)
        select $1, k, greatest(d.run, (select max(run) from runs where delivery = k))
        from unnest($2::text[]::uuid[]) k, lateral (select run from deliveries where id = k limit 1) d
        returning 1
        """,
        job_id,
        list(delivery_ids),
    )
    return len(rows)


async def find_backlogged_endpoints(db: Db, endpoints: Collection[str], now: int, min_count: int) -> set[str]:
    """Return the `endpoints` that have at least `min_count` replays due at `now`."""
    rows = await db.fetch(
        """
        select k::text from unnest($1::text[]::uuid[]) k, lateral (
            select from backlog where endpoint = k and queue = any($2::smallint[]) and due_at <= $3
            offset $4 limit 1
        ) b
        """,
        list(endpoints),
        expand_queue(REPLAY_QUEUE),
        now,
        min_count - 1,
    )
    return {row[0] for row in rows}


async def advance_job(tx: Db, job_id: str, position: JobPosition, queued_count: int, due_at: int) -> None:
    await tx.execute(
        """update replay_jobs set cursor = $2, resume_cursor = $3, deferred_endpoints = $4, state = $5,
            queued = queued + $6, due_at = $7
        where id = $1""",
        job_id,
        position.cursor,
        position.resume_cursor,
        list(position.deferred_endpoints),
        "done" if position.is_done else "running",
        queued_count,
        due_at,
    )


async def cancel_job(tx: Db, job_id: str) -> asyncpg.Record | None:
    """Mark the job cancelled and return its row, or None if the job is unknown or already cancelled."""
    query = "update replay_jobs set state = 'cancelled' where id = $1 and state <> 'cancelled' returning *"
    return await tx.fetchrow(query, job_id)


async def drop_jobs_before(db: Db, cutoff: int) -> None:
    await db.execute("delete from replay_jobs where state <> 'running' and due_at < $1", cutoff)
