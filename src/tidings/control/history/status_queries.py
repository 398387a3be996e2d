"""Queries of `tidings status`. Their cost is independent of the size of history."""

import asyncpg

from tidings.storage.backlog_queues import BLOCKED_OFFSET
from tidings.storage.pauses import IS_PAUSED_SQL
from tidings.storage.pool import Db


async def list_largest_backlogs(db: Db, limit: int) -> list[asyncpg.Record]:
    return await db.fetch(
        f"""
        select e.id, e.owner, e.origin, b.size, b.due_at, h.last_status, h.last_error,
            {IS_PAUSED_SQL} as paused
        from (
            select endpoint, count(*) as size,
                coalesce(min(due_at) filter (where queue < {BLOCKED_OFFSET}), min(due_at)) as due_at
            from backlog group by endpoint
        ) b
        join endpoints e on e.internal_id = b.endpoint left join endpoint_health h using (endpoint)
        order by b.size desc, e.internal_id limit $1
        """,
        limit,
    )


async def count_latest_states(db: Db, delivery_count: int) -> list[asyncpg.Record]:
    """Return the count and the lowest id for each state among the latest `delivery_count` deliveries."""
    return await db.fetch(
        """
        select state, count(*), min(id::text collate "C") as first
        from (select id, state from deliveries order by id desc limit $1) latest group by state
        """,
        delivery_count,
    )
