"""SQL for the `event_types` table."""

import asyncpg

from tidings.storage.pool import Db


async def lock_catalogue(tx: Db) -> None:
    """Until `tx` ends, block other changes to the catalogue. Readers are not blocked."""
    await tx.execute("select pg_advisory_xact_lock(hashtextextended('event_types', 0))")


async def count_other_types(db: Db, name: str) -> int:
    return int(await db.fetchval("select count(*) from event_types where name <> $1", name))


async def upsert_type(tx: Db, name: str, description: str, schema: str | None, example: str | None) -> None:
    query = """insert into event_types (name, description, schema, example) values ($1, $2, $3, $4)
        on conflict (name) do update set (description, schema, example) = ($2, $3, $4)"""
    await tx.execute(query, name, description, schema, example)


async def delete_type(tx: Db, name: str) -> bool:
    return bool(await tx.fetch("delete from event_types where name = $1 returning 1", name))


async def get_type(db: Db, name: str) -> asyncpg.Record | None:
    return await db.fetchrow("select * from event_types where name = $1", name)


async def list_types(db: Db, after: str, search_text: str, limit: int) -> list[asyncpg.Record]:
    """List the types whose name or description contains `search_text`, starting after the name `after`."""
    query = """select * from event_types
        where name > $1 and strpos(lower(name collate "default" || ' ' || description), lower($2)) > 0
        order by name limit $3"""
    return await db.fetch(query, after, search_text, limit)


async def list_summaries(db: Db) -> list[asyncpg.Record]:
    return await db.fetch("select name, description, example is not null from event_types order by name")
