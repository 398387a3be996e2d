"""SQL for previews, and for match sets: the ids of the deliveries that a preview or a job has counted."""

from collections.abc import Sequence

import asyncpg

from tidings.core import clock
from tidings.storage.history_reader import MAX_ID
from tidings.storage.pool import Db

CHUNK_SIZE = 500
PREVIEW_TTL_MS = clock.HOUR_MS
MAX_ENDPOINT_PREVIEWS = 20  # bounds the storage that one tenant's previews can use


async def insert_chunk(db: Db, match_set: str, ids: Sequence[str]) -> None:
    """Append `ids` to `match_set`. They must be sorted, and higher than the ids of every earlier chunk."""
    if ids:
        query = "insert into replay_matches (match_set, last_id, ids) values ($1, $2, $3::text[]::uuid[])"
        await db.execute(query, match_set, ids[-1], ids)


async def get_ids(db: Db, match_set: str, after_id: str, last_id: str) -> set[str]:
    """Return the ids of `match_set` in (`after_id`, `last_id`]."""
    rows = await db.fetch(
        """
        select id::text from replay_matches, unnest(ids) id
        where match_set = $1 and id > $2 and id <= $3 and last_id > $2 and last_id <= coalesce(
            (select last_id from replay_matches where match_set = $1 and last_id >= $3 order by 1 limit 1), $4
        )
        """,
        match_set,
        after_id,
        last_id,
        MAX_ID,
    )
    return {row[0] for row in rows}


async def delete_match_set(db: Db, match_set: str) -> None:
    await db.execute("delete from replay_matches where match_set = $1", match_set)


async def insert_preview(db: Db, preview_id: str, endpoint: str | None) -> None:
    """Store a preview, and keep only the newest MAX_ENDPOINT_PREVIEWS unused previews of `endpoint`.

    `endpoint` is None for an operator's preview. The limit does not apply to those previews.
    """
    await db.execute(
        """
        with evicted as (
            delete from replay_previews where job is null and id in (
                select id from replay_previews where endpoint = $2 and job is null
                order by created_at desc offset $3
            ) returning id
        ), evicted_matches as (
            delete from replay_matches where match_set in (select id from evicted)
        )
        insert into replay_previews (id, endpoint) values ($1, $2)
        """,
        preview_id,
        endpoint,
        MAX_ENDPOINT_PREVIEWS - 1,
    )


async def lock_preview(db: Db, preview_id: str, endpoint: str | None) -> asyncpg.Record | None:
    """Lock and return the preview. Return None if it is unknown, or expired before it started a job.

    `endpoint` must be the preview's endpoint, which is None for an operator's preview.
    """
    query = """select job from replay_previews
        where id = $1 and endpoint is not distinct from $2 and (job is not null or created_at > now_ms() - $3)
        for update"""
    return await db.fetchrow(query, preview_id, endpoint, PREVIEW_TTL_MS)


async def consume_preview(tx: Db, preview_id: str, job_id: str) -> None:
    await tx.execute("update replay_previews set job = $2 where id = $1", preview_id, job_id)
    await delete_match_set(tx, preview_id)


async def delete_expired(db: Db, now: int) -> None:
    """Delete the expired previews, and the old match sets that no preview or running job uses."""
    await db.execute(
        "delete from replay_previews where job is null and created_at < $1", now - PREVIEW_TTL_MS
    )
    await db.execute(
        """
        delete from replay_matches m where created_at < $1
            and not exists (select from replay_previews where id = m.match_set)
            and not exists (select from replay_jobs where id = m.match_set and state = 'running')
        """,
        now - PREVIEW_TTL_MS,
    )
