"""Queries that list accounts for the dashboard's navigation. An account is an organization or enterprise."""

from collections.abc import Collection

import asyncpg

from tidings.storage.pool import Db


async def list_memberships(db: Db, user_id: str, roles: Collection[str]) -> list[str]:
    """Return the accounts, such as `organization:org_1`, in which `user_id` has one of `roles`."""
    query = "select owner from members where user_id = $1 and role = any($2) order by owner"
    return [row["owner"] for row in await db.fetch(query, user_id, list(roles))]


async def list_account_names(db: Db, user_id: str, limit: int) -> list[str]:
    """Return the names of up to `limit` accounts in which `user_id` has any role."""
    owners = await db.fetch("select owner from members where user_id = $1", user_id)
    return [row["name"] for row in await search_accounts(db, [row["owner"] for row in owners], "", limit)]


async def search_accounts(
    db: Db, owners: list[str] | None, search_text: str, limit: int
) -> list[asyncpg.Record]:
    """Return up to `limit` accounts whose name, id or project id contains `search_text`, ignoring case.

    The search covers the accounts in `owners`. If `owners` is None, it covers every account. Each row has up
    to `limit` project ids, with the matching ids first. Deleted organizations and projects are omitted.
    """
    return await db.fetch(
        """
        with requested as (
            select array(select substr(o, strpos(o, ':') + 1) from unnest($1::text[]) o) as ids
        )
        select owner_type, id, name, projects from (
            select 'enterprise' as owner_type, id, name, '{}'::text[] as projects from enterprises
            where $1 is null or id = any((select ids from requested)::text[])
            union all
            select 'organization', id, name, array(
                select p.id from projects p where p.organization_id = o.id and not p.deleted
                order by strpos(lower(p.id), lower($2)) = 0, p.id limit $3
            ) from organizations o
            where not deleted and ($1 is null or id = any((select ids from requested)::text[]))
        ) t
        where ($1 is null or owner_type || ':' || id = any($1))
            and ($2 = '' or strpos(lower(concat_ws(' ', name, id, projects[1])), lower($2)) > 0)
        order by name, id limit $3
        """,
        owners,
        search_text,
        limit,
    )
