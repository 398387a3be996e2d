"""The origins that the operator has approved for payment webhooks."""

from typing import Annotated

from msgspec import Meta

from tidings.control import idempotency
from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.auth.principals import Caller
from tidings.control.models import PAGE_SIZE, Page, Response, build_page
from tidings.core.errors import NotFoundError
from tidings.egress.url_policy import check_origin
from tidings.kinds.audit.record import Resource
from tidings.kinds.registry import KINDS
from tidings.runtime import Runtime
from tidings.storage import config_cache, tenants


class Origin(Response):
    origin: str
    approved: bool
    endpoints: Annotated[int, Meta(description="The number of endpoints with this origin.")]


class ApprovedOrigin(Response):
    origin: str


async def list_origins(runtime: Runtime, cursor: str | None) -> Page[Origin]:
    kind_names = [name for name, kind in KINDS.items() if kind.requires_origin_approval]
    rows = await tenants.list_origins(runtime.pool, kind_names, cursor, PAGE_SIZE + 1)
    return build_page(rows, lambda row: row["origin"], lambda row: Origin(**row))


async def approve_origin(caller: Caller, origin: str) -> ApprovedOrigin:
    approved = ApprovedOrigin(check_origin(origin, exempt=caller.runtime.settings.egress_exempt))
    async with config_cache.config_transaction(caller.runtime.pool) as tx:
        await idempotency.claim_key(caller, tx, approved)
        await tenants.upsert_row(tx, "origins", origin=approved.origin)
        target = AuditTarget(resource=Resource("origin", approved.origin))
        await write_audit_entries(tx, caller.actor, "operator.origin_approve", target)
    return approved


async def withdraw_origin(runtime: Runtime, origin: str) -> None:
    async with config_cache.config_transaction(runtime.pool) as tx:
        # Try `origin` without validation first. The origin may have been approved under an egress exemption.
        # If that exemption has since been removed, `check_origin` rejects the origin.
        if not await tenants.delete_row(tx, "origins", origin=origin):
            origin = check_origin(origin, exempt=runtime.settings.egress_exempt)
            if not await tenants.delete_row(tx, "origins", origin=origin):
                raise NotFoundError("approved origin")
        target = AuditTarget(resource=Resource("origin", origin))
        await write_audit_entries(tx, runtime.actor, "operator.origin_withdraw", target)
