"""Queries on the `sessions` table, which stores bearer tokens, link tokens and cookies only as hashes."""

from typing import Any

import asyncpg

from tidings.storage.pool import Db

_IS_ACTIVE_SQL = """expires_at > now_ms() and (issuer_key_id is null
    or exists (select from api_keys k where k.id = issuer_key_id and not k.deleted))"""


async def insert_session(db: Db, **columns: Any) -> None:
    """Insert a session. The names in `columns` are interpolated into SQL, so they must be constants."""
    placeholders = ", ".join(f"${number}" for number in range(1, len(columns) + 1))
    await db.execute(
        f"insert into sessions ({', '.join(columns)}) values ({placeholders})", *columns.values()
    )


async def get_session_by_token(db: Db, token_hash: bytes) -> asyncpg.Record | None:
    return await db.fetchrow(f"select * from sessions where token_hash = $1 and {_IS_ACTIVE_SQL}", token_hash)


async def exchange_link(
    db: Db, link_hash: bytes, cookie_hash: bytes, created_after: int
) -> asyncpg.Record | None:
    """Clear a session's `link_hash` and set its `cookie_hash`. Return the session, or None.

    A session matches if it is active, has `link_hash`, and was created after `created_after`. The update is
    atomic. If concurrent requests use the same link, only one succeeds.
    """
    query = f"""update sessions set link_hash = null, cookie_hash = $2
        where link_hash = $1 and created_at > $3 and {_IS_ACTIVE_SQL} returning *"""
    return await db.fetchrow(query, link_hash, cookie_hash, created_after)


async def get_session_by_cookie(db: Db, cookie_hash: bytes) -> asyncpg.Record | None:
    query = f"select * from sessions where cookie_hash = $1 and {_IS_ACTIVE_SQL}"
    return await db.fetchrow(query, cookie_hash)


async def delete_sessions(db: Db, cookie_hashes: list[bytes]) -> None:
    await db.execute("delete from sessions where cookie_hash = any($1)", cookie_hashes)
