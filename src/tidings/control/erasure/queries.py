"""SQL that finds and deletes the rows that an erasure selects."""

from collections.abc import Collection
from typing import Literal

import asyncpg

from tidings.core.config import split_owner
from tidings.core.ids import get_min_id
from tidings.storage.pool import Db, Pool
from tidings.storage.tenants import PROJECT_IDS_SQL

PAGE_SIZE = 2000

_ORGANIZATION_IDS_SQL = (
    "array(select substr(owner, 14) from unnest($1::text[]) owner where owner like 'organization:%')"
)

Table = Literal["events", "record_outcomes"]


async def list_erasure_candidates(
    db: Db, table: Table, subjects: Collection[str] | None, after: str, before: str
) -> list[asyncpg.Record]:
    """Return a page of (id, kind, owner, subject, actor) with ids between `after` and `before`, exclusive.

    If `subjects` is not None, the query uses the subject index and returns only rows with one of `subjects`.
    """
    columns = f"id, kind, owner, subject, {'actor' if table == 'events' else 'null'} as actor"
    # `offset 0` makes PostgreSQL plan the subquery separately from the outer `order by id limit`. Without it,
    # PostgreSQL could scan the table in id order instead of using the subject index.
    source = table if subjects is None else f"(select * from {table} where subject = any($4) offset 0) named"
    query = f"select {columns} from {source} where id > $1 and id < $2 order by id limit $3"
    return await db.fetch(query, after, before, PAGE_SIZE, *([] if subjects is None else [list(subjects)]))


async def delete_record_outcomes(tx: Db, ids: Collection[str]) -> None:
    await tx.execute("delete from record_outcomes where id = any($1::text[]::uuid[])", list(ids))


async def wait_for_checkpoints(pool: Pool) -> None:
    """Wait for every checkpoint transaction in progress to end.

    A checkpoint transaction begins by locking the `checkpoints` rows of its `owner_id`. This function
    requests a shared lock on one row per `owner_id`. Each request blocks until that owner's transaction ends.
    """
    for row in await pool.fetch("select distinct on (owner_id) stage, topic, partition from checkpoints"):
        query = "select from checkpoints where (stage, topic, partition) = ($1, $2, $3) for share"
        await pool.execute(query, *row)


async def find_tenants(db: Db, owner: str) -> list[str]:
    """Return `owner` if it is registered. For an organization, also return its projects."""
    owner_type, owner_id = split_owner(owner)
    query = "select 'project:' || id from projects where id = $1"
    if owner_type == "organization":
        query = """select 'organization:' || id from organizations where id = $1
            union all select 'project:' || id from projects where organization_id = $1"""
    return [row[0] for row in await db.fetch(query, owner_id)]


async def count_endpoints(db: Db, owners: Collection[str]) -> int:
    query = "select count(*) from endpoints where owner = any($1) and not deleted"
    return int(await db.fetchval(query, list(owners)))


async def list_import_entries(db: Db, owners: Collection[str], max_delay_ms: int) -> list[asyncpg.Record]:
    """Return the `operator.import` events that have no subject and might list an endpoint of `owners`.

    Only the projects in `owners` are considered. A row's `endpoint_ids` lists each endpoint of those projects
    that was created within `max_delay_ms` of the event.

    Two owners can have imported endpoints with the same id. If the event is in another owner's audit log, and
    that owner has an endpoint with the same id, `endpoint_ids` omits the id.
    """
    query = "select min(created_at) from endpoints where owner = any($1) and owner like 'project:%'"
    if (first_created_at := await db.fetchval(query, list(owners))) is None:
        return []
    return await db.fetch(
        """
        with endpoint_owners as not materialized (
            select e.id, e.owner, e.created_at,
                coalesce('organization:' || p.organization_id, e.owner) as log_owner
            from endpoints e left join projects p on e.owner like 'project:%' and p.id = substr(e.owner, 9)
        )
        select entry.id, entry.owner, entry.body, array_agg(erased.id) as endpoint_ids
        from events entry join endpoint_owners erased on abs(erased.created_at - entry.created_at) < $2
        where entry.kind = 'audit' and entry.type = 'operator.import' and entry.subject is null
            and entry.id >= $3 and erased.owner = any($1) and erased.owner like 'project:%'
            and (erased.log_owner = entry.owner or not exists (
                select from endpoint_owners other where (other.id, other.log_owner) = (erased.id, entry.owner)
            ))
        group by entry.id
        """,
        list(owners),
        max_delay_ms,
        get_min_id(first_created_at - max_delay_ms),
    )


async def has_user(db: Db, user_id: str) -> bool:
    query = "select from members where user_id = $1 union all select from sessions where user_id = $1"
    return bool(await db.fetch(f"{query} limit 1", user_id))


async def list_user_ids(db: Db) -> list[str]:
    rows = await db.fetch(
        """select user_id from members union select user_id from sessions where user_id is not null
        union select author_name from replay_jobs where author_type = 'user' and author_name is not null"""
    )
    return [row[0] for row in rows]


async def list_exclusive_members(db: Db, owners: Collection[str]) -> list[str]:
    """Return the ids of the users who are members of one of `owners`, and of no other account."""
    query = """select user_id from members m where owner = any($1)
        and not exists (select from members where user_id = m.user_id and owner <> all($1))"""
    return [row[0] for row in await db.fetch(query, list(owners))]


async def delete_users(tx: Db, ids: Collection[str]) -> None:
    for table in "members", "sessions":
        await tx.execute(f"delete from {table} where user_id = any($1)", list(ids))
    query = "update replay_jobs set author_name = null where author_type = 'user' and author_name = any($1)"
    await tx.execute(query, list(ids))


_TENANT_FROM_CLAUSES = (
    """pauses where scope = any($1)
    or scope in (select internal_id::text from endpoints where owner = any($1))""",
    "endpoints where owner = any($1)",
    "idempotency_keys where owner = any($1) or mentioned_owner = any($1)",
    f"api_keys where project_id = any({PROJECT_IDS_SQL})",
    f"policies where project_id = any({PROJECT_IDS_SQL})",
    f"projects where id = any({PROJECT_IDS_SQL})",
    # A session belongs to a user. Delete the session only if the user has no membership outside `owners`.
    """sessions s where user_id in (select user_id from members where owner = any($1))
    and not exists (select from members where user_id = s.user_id and owner <> all($1))""",
    "members where owner = any($1)",
    # Keep an organization that still has a project. This happens if a project moved to another organization
    # before the erasure, and the database was then restored from a backup that predates the move.
    f"""organizations o where id = any({_ORGANIZATION_IDS_SQL})
    and not exists (select from projects where organization_id = o.id)""",
)


async def delete_tenants(tx: Db, owners: Collection[str]) -> None:
    for from_clause in _TENANT_FROM_CLAUSES:
        await tx.execute(f"delete from {from_clause}", list(owners))
    await tx.execute("update installation set revision = revision + 1, erasure_revision = revision + 1")
