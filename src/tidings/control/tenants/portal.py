"""Sets up a customer's portal: creates a standalone project, and creates a portal link."""

import secrets
from typing import Annotated, Literal

import asyncpg
from msgspec import Meta, field

from tidings.control import idempotency
from tidings.control.auth import sessions
from tidings.control.auth.principals import Caller
from tidings.control.models import Name, Request
from tidings.control.tenants import service
from tidings.storage import config_cache, tenants
from tidings.storage.pool import transaction

# The name must not contain the project's id, because the organization remains after the project's erasure.
GENERATED_ORGANIZATION_NAME = "Standalone project"

PortalKind = Literal["messages", "payments"]


def _get_default_kinds() -> list[PortalKind]:
    return ["messages"]


class NewPortalLink(Request):
    project_id: Name
    kinds: Annotated[
        list[PortalKind],
        Meta(min_length=1, description="The portal opens on the first. Default: only `messages`."),
    ] = field(default_factory=_get_default_kinds)
    read_only: Annotated[bool, Meta(description="If true, the session can change nothing.")] = False


async def ensure_project(caller: Caller, project_id: str) -> asyncpg.Record:
    """Return the project's row. If there is none, create the project in a new organization of its own.

    The organization's id is random, so that the caller cannot choose an existing organization.
    """
    pool = caller.runtime.pool
    if row := await tenants.get_row(pool, "projects", id=project_id):  # the usual case needs no lock
        return row
    async with config_cache.config_transaction(pool) as tx:
        if row := await tenants.get_row(tx, "projects", id=project_id):
            return row
        organization_id = f"org_{secrets.token_hex(12)}"
        await tenants.upsert_row(
            tx, "organizations", id=organization_id, name=GENERATED_ORGANIZATION_NAME, plan="free"
        )
        return await service.save_project(caller, tx, project_id, organization_id)


async def create_link(caller: Caller, request: NewPortalLink) -> tuple[str, str]:
    """Create a portal session, and return its one-time link and its bearer token."""
    await caller.require_project(request.project_id, "tenants:write")
    async with transaction(caller.runtime.pool) as tx:
        await idempotency.claim_key(caller, tx)
        return await sessions.create_portal_session(
            caller.runtime,
            tx,
            request.project_id,
            list(dict.fromkeys(request.kinds)),
            read_only=request.read_only,
        )
