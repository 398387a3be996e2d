"""The audit log of an organization or an enterprise."""

from uuid import UUID

from msgspec import Raw

from tidings.control.auth.principals import MANAGER_ROLES, Caller
from tidings.control.history.deliveries import get_lookup_ids
from tidings.control.history.selection import get_event_owners
from tidings.control.models import PAGE_SIZE, Name, Page, PageLimit, Query, Time, build_page
from tidings.core import clock
from tidings.core.config import split_owner
from tidings.core.ids import get_min_id
from tidings.kinds.audit import catalogue
from tidings.storage import history_reader
from tidings.storage.event_bodies import decode_body


class AuditLogQuery(Query):
    operation: Name | None = None
    since: Time | None = None
    cursor: UUID | None = None
    limit: PageLimit = PAGE_SIZE


async def get_audit_uid(caller: Caller, event_id: str) -> str | None:
    """Return the `metadata.uid` of an audit event, without an access check."""
    event = await history_reader.get_event(caller.runtime.pool, event_id)
    return get_lookup_ids(event.webhook_id)[-1] if event and event.webhook_id else None


async def list_audit_events(caller: Caller, owner: str, query: AuditLogQuery) -> Page[Raw]:
    """Return the OCSF events in the audit log of `owner`, newest first.

    If `owner` is an enterprise, also return its organizations' events for enterprise-scope operations.
    """
    await caller.require_owner(owner, "webhooks:read", roles=(*MANAGER_ROLES, "auditor"))
    config = await caller.get_config()
    operations_by_owner = {owner: [query.operation] if query.operation else None}
    if split_owner(owner)[0] == "enterprise":
        shared_operations = [
            name
            for name in catalogue.list_enterprise_scope_operations(config)
            if query.operation in (None, name)
        ]
        operations_by_owner |= dict.fromkeys(get_event_owners([owner], config) - {owner}, shared_operations)
    rows = await history_reader.list_audit_events(
        caller.runtime.pool,
        operations_by_owner,
        since=get_min_id(clock.from_datetime(query.since) if query.since else 0),
        before=str(query.cursor or history_reader.MAX_ID),
        limit=query.limit + 1,
    )
    return build_page(rows, lambda row: row["id"], lambda row: Raw(decode_body(row["body"])), query.limit)
