"""Queries on the tenant configuration tables, which `Table` lists."""

from collections.abc import Collection
from typing import Any, Literal

import asyncpg

from tidings.core.config import Project, format_owner, split_owner
from tidings.core.errors import NotFoundError
from tidings.storage.pool import Db

Table = Literal[
    "enterprises",
    "organizations",
    "members",
    "projects",
    "policies",
    "api_keys",
    "origins",
    "audit_operations",
]

# The identifying column of each table that does not use `id`.
ID_COLUMNS: dict[Table, str] = {"members": "user_id", "origins": "origin", "audit_operations": "name"}
_PARENT_COLUMNS: dict[Table, str] = {"members": "owner", "policies": "project_id"}
_TABLES_BY_OWNER_TYPE: dict[str, Table] = {
    "project": "projects",
    "organization": "organizations",
    "enterprise": "enterprises",
}
# This SQL expression extracts an array of project ids from the owner names in `$1`.
PROJECT_IDS_SQL = "array(select substr(owner, 9) from unnest($1::text[]) owner where owner like 'project:%')"
_SOFT_DELETE_TABLES = {"organizations", "projects", "api_keys", "origins", "audit_operations"}
# If a column's foreign key is violated, NotFoundError names the missing resource with this label.
_NOT_FOUND_LABELS_BY_COLUMN = {
    "enterprise_id": "enterprise",
    "organization_id": "organization",
    "policy_id": "project or policy",
}


def _build_condition(table: Table, columns: dict[str, Any]) -> str:
    not_deleted = "not deleted" if table in _SOFT_DELETE_TABLES else "true"
    return " and ".join([not_deleted, *(f"{name} = ${number}" for number, name in enumerate(columns, 1))])


async def upsert_row(db: Db, table: Table, **columns: Any) -> asyncpg.Record:
    """Insert or update a row. Raises NotFoundError if a referenced row does not exist.

    The names in `columns` are interpolated into SQL, so they must not come from a request.
    """
    if table in _SOFT_DELETE_TABLES:
        columns["deleted"] = False
    key = ", ".join(filter(None, (_PARENT_COLUMNS.get(table), ID_COLUMNS.get(table, "id"))))
    try:
        [row] = await db.fetch(
            f"""
            insert into {table} ({", ".join(columns)})
            values ({", ".join(f"${number}" for number in range(1, len(columns) + 1))})
            on conflict ({key}) do update set {", ".join(f"{name} = excluded.{name}" for name in columns)}
            returning *
            """,
            *columns.values(),
        )
    except asyncpg.ForeignKeyViolationError:
        labels = filter(None, map(_NOT_FOUND_LABELS_BY_COLUMN.get, columns))
        raise NotFoundError(next(labels, "project")) from None
    return row


async def get_row(db: Db, table: Table, **columns: Any) -> asyncpg.Record | None:
    return await db.fetchrow(
        f"select * from {table} where {_build_condition(table, columns)}", *columns.values()
    )


async def get_owner_account(db: Db, owner: str) -> str:
    """Return the organization or enterprise that holds the members and the audit log of `owner`.

    The account of a project is its organization. Any other `owner` is its own account.
    Raises NotFoundError if `owner` does not exist.
    """
    owner_type, id_ = split_owner(owner)
    if (row := await get_row(db, _TABLES_BY_OWNER_TYPE[owner_type], id=id_)) is None:
        raise NotFoundError(owner_type)
    return format_owner("organization", row["organization_id"]) if owner_type == "project" else owner


async def fetch_page(
    db: Db, table: Table, after: str | None, limit: int, **columns: Any
) -> list[asyncpg.Record]:
    id_column, column_count = ID_COLUMNS.get(table, "id"), len(columns)
    query = f"""select * from {table} where {_build_condition(table, columns)}
        and {id_column} > ${column_count + 1} order by {id_column} limit ${column_count + 2}"""
    return await db.fetch(query, *columns.values(), after or "", limit)


async def delete_row(db: Db, table: Table, **columns: Any) -> bool:
    action = f"update {table} set deleted = true" if table in _SOFT_DELETE_TABLES else f"delete from {table}"
    return bool(
        await db.fetch(f"{action} where {_build_condition(table, columns)} returning 1", *columns.values())
    )


async def list_origins(db: Db, kinds: list[str], after: str | None, limit: int) -> list[asyncpg.Record]:
    """Return a page of the origins that are approved or are used by an undeleted endpoint of `kinds`."""
    return await db.fetch(
        """
        select origin, o.origin is not null as approved, coalesce(e.count, 0) as endpoints
        from (select origin from origins where not deleted) o
        full join (
            select origin, count(*) from endpoints where kind = any($1) and not deleted group by origin
        ) e using (origin)
        where origin > $2 order by origin limit $3
        """,
        kinds,
        after or "",
        limit,
    )


async def list_owners(db: Db) -> set[str]:
    """Return the owner name of every enterprise, organization and project that is not deleted."""
    rows = await db.fetch(
        """
        select 'enterprise', id from enterprises
        union all select 'organization', id from organizations where not deleted
        union all select 'project', id from projects where not deleted
        """
    )
    return {format_owner(*row) for row in rows}


async def list_policies(db: Db) -> set[tuple[str, str]]:
    """Return every policy as (owner, policy id)."""
    rows = await db.fetch("select project_id, id from policies")
    return {(format_owner("project", project_id), id_) for project_id, id_ in rows}


async def list_erasable_owners(db: Db) -> list[str]:
    """Return the owner name of every organization and project, including soft-deleted ones.

    An erasure marker stores only hashes, so callers hash these names to find the owners that it refers to.
    Paused owners are included too, because after a restore a pause can refer to an owner that has no row.
    """
    rows = await db.fetch(
        """select 'organization:' || id from organizations union select 'project:' || id from projects
        union select scope from pauses where scope ~ '^(organization|project):'"""
    )
    return [row[0] for row in rows]


async def get_projects(db: Db, owners: Collection[str]) -> dict[str, Project]:
    """Return the stored projects among `owners`, keyed by project id. Includes soft-deleted projects."""
    query = f"select id, organization_id from projects where id = any({PROJECT_IDS_SQL})"
    return {row["id"]: Project(*row) for row in await db.fetch(query, list(owners))}
