"""Delivery pauses that the operator sets. A `scope` is "all", an owner, or an endpoint's `internal_id`."""

import asyncpg

from tidings.storage.pool import Db

# `Config.is_paused` in SQL, for the row of `endpoints` that has the alias `e`.
IS_PAUSED_SQL = """(e.paused or e.lost_credentials <> '{}' or exists (
    select from pauses p where not p.deleted and p.scope in ('all', e.owner, e.internal_id::text)
))"""


async def add_pause(tx: Db, scope: str) -> None:
    await tx.execute(
        """
        insert into pauses (scope) values ($1)
        on conflict (scope) do update set deleted = false, created_at = now_ms() where pauses.deleted
        """,
        scope,
    )


async def remove_pause(tx: Db, scope: str) -> int | None:
    """Remove the pause of `scope`. Returns its creation time, or None if `scope` was not paused."""
    query = "update pauses set deleted = true where scope = $1 and not deleted returning created_at"
    created_at: int | None = await tx.fetchval(query, scope)
    return created_at


async def list_active_pauses(db: Db) -> list[asyncpg.Record]:
    """Return the active pauses. `name` is `endpoint:<public id>` for an endpoint, otherwise `scope`."""
    return await db.fetch(
        """
        select p.scope, coalesce('endpoint:' || e.id, p.scope) as name, p.created_at,
            e.id as endpoint_id, coalesce(e.owner, nullif(p.scope, 'all')) as owner
        from pauses p left join endpoints e on e.internal_id::text = p.scope
        where not p.deleted order by p.created_at
        """
    )
