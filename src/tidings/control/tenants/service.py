"""Generic create, read, list and delete operations on the tenant tables. Each change is audited."""

import uuid
from typing import Annotated, Any

import asyncpg
from msgspec import Meta

from tidings.control import idempotency
from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.auth import sessions
from tidings.control.auth.principals import Caller
from tidings.control.models import PAGE_SIZE, Page, Query, Response, build_page
from tidings.control.tenants.audit_targets import describe_row
from tidings.core.config import format_owner
from tidings.core.errors import NotFoundError
from tidings.storage import config_cache, tenants
from tidings.storage.pool import Connection, transaction
from tidings.storage.tenants import Table


class CursorQuery(Query):
    cursor: Annotated[str, Meta(pattern=r"^[^\u0000]*$")] | None = None


def build_model[V: Response](model_type: type[V], row: asyncpg.Record) -> V:
    """Build a `model_type`, reading each field from the column of `row` with the same name."""
    return model_type(**{name: row[name] for name in model_type.__struct_fields__})


async def audit_row_change(
    caller: Caller, tx: Connection, action: str, table: Table, row: asyncpg.Record, **extra_details: object
) -> None:
    """Add the entry `operator.<resource type>_<action>` for `row` to the operations log."""
    resource_type, target, details = describe_row(table, row)
    operation = f"operator.{resource_type}_{action}"
    await write_audit_entries(tx, caller.actor, operation, target, details | extra_details)


async def put_resource[V: Response](caller: Caller, model_type: type[V], table: Table, **columns: Any) -> V:
    async with config_cache.config_transaction(caller.runtime.pool) as tx:
        row = await tenants.upsert_row(tx, table, **columns)
        await audit_row_change(caller, tx, "put", table, row)
    return build_model(model_type, row)


async def get_resource[V: Response](caller: Caller, model_type: type[V], table: Table, **columns: Any) -> V:
    if row := await tenants.get_row(caller.runtime.pool, table, **columns):
        return build_model(model_type, row)
    raise NotFoundError(model_type.__name__.lower())


async def list_resources[V: Response](
    caller: Caller, model_type: type[V], table: Table, query: CursorQuery, **columns: Any
) -> Page[V]:
    rows = await tenants.fetch_page(caller.runtime.pool, table, query.cursor, PAGE_SIZE + 1, **columns)
    return build_page(
        rows, lambda row: row[tenants.ID_COLUMNS.get(table, "id")], lambda row: build_model(model_type, row)
    )


async def delete_resource(caller: Caller, resource_name: str, table: Table, **columns: Any) -> None:
    async with config_cache.config_transaction(caller.runtime.pool) as tx:
        if (row := await tenants.get_row(tx, table, **columns)) is None:
            raise NotFoundError(resource_name)
        await tenants.delete_row(tx, table, **columns)
        await audit_row_change(caller, tx, "revoke" if table == "api_keys" else "remove", table, row)


async def require_existing_owner(caller: Caller, owner_type: str, owner_id: str) -> str:
    """Return the owner string, such as `project:prj_1`. Raises NotFoundError if the owner does not exist."""
    owner = format_owner(owner_type, owner_id)
    await tenants.get_owner_account(caller.runtime.pool, owner)
    return owner


async def put_project(caller: Caller, project_id: str, organization_id: str) -> asyncpg.Record:
    async with config_cache.config_transaction(caller.runtime.pool) as tx:
        return await save_project(caller, tx, project_id, organization_id)


async def save_project(
    caller: Caller, tx: Connection, project_id: str, organization_id: str
) -> asyncpg.Record:
    """Create a project or move it to `organization_id`, and upsert its `default` policy."""
    previous = await tenants.get_row(tx, "projects", id=project_id)
    row = await tenants.upsert_row(tx, "projects", id=project_id, organization_id=organization_id)
    await tenants.upsert_row(tx, "policies", project_id=project_id, id="default")
    move_id = None
    if previous and previous["organization_id"] != organization_id:
        # Write separate audit entries for the project and for each organization, so that erasing one tenant
        # affects only its own entry. `move_id` links the entries.
        move_id = str(uuid.uuid4())
        for direction, id_ in ("out", previous["organization_id"]), ("in", organization_id):
            target = AuditTarget(format_owner("organization", id_))
            operation = f"operator.project_move_{direction}"
            await write_audit_entries(tx, caller.actor, operation, target, {"move_id": move_id})
    await audit_row_change(caller, tx, "put", "projects", row, move_id=move_id)
    return row


async def create_session(
    caller: Caller, user_id: str | None, authenticated_at: int | None
) -> tuple[str, str]:
    """Claim the caller's idempotency key and call `sessions.create_session`, in one transaction."""
    async with transaction(caller.runtime.pool) as tx:
        await idempotency.claim_key(caller, tx)
        return await sessions.create_session(caller.runtime, user_id, authenticated_at, tx)
