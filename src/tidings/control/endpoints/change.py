"""The transaction in which one endpoint is changed and the change is audited."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.auth.principals import Caller
from tidings.core.config import Config, Endpoint, split_owner
from tidings.kinds.audit.entries import build_audit_entry
from tidings.kinds.audit.record import Resource
from tidings.storage import config_cache, outbox, tenants
from tidings.storage.endpoints import Scope
from tidings.storage.pool import Connection


@dataclass(frozen=True)
class Change:
    """An uncommitted change to one endpoint.

    Configuration changes are serialized, so a check made in `tx` stays true until `tx` commits.
    """

    caller: Caller
    scope: Scope
    tx: Connection
    config: Config  # read before `tx` began
    audit_log_owner: str  # the organization or enterprise whose audit log records the change
    start_offsets: bytes | None  # None unless `begin_change` was called with `read_start_offsets`

    async def add_audit_entry(self, action: str, endpoint: Endpoint, **details: object) -> None:
        details |= {"kind": endpoint.kind, "origin": endpoint.origin, "enabled": endpoint.enabled}
        await audit_privileged_action(self.caller, self.tx, action, endpoint, details)
        owner_type, owner_id = split_owner(endpoint.owner)
        if owner_type == "project":
            details["project_id"] = owner_id
        record = build_audit_entry(
            self.audit_log_owner,
            f"webhook_endpoint.{action}",
            self.caller.actor,
            resources=[Resource("webhook_endpoint", endpoint.id)],
            details=details,
        )
        await outbox.add_records(self.tx, [record])


async def audit_privileged_action(
    caller: Caller, tx: Connection, action: str, endpoint: Endpoint, details: dict[str, object] | None = None
) -> None:
    """Add `webhook_endpoint.<action>` to the operations log if `caller` is an operator or a service key."""
    if caller.is_privileged:
        target = AuditTarget.for_endpoint(endpoint)
        await write_audit_entries(tx, caller.actor, f"webhook_endpoint.{action}", target, details)


@asynccontextmanager
async def begin_change(
    caller: Caller, scope: Scope, *, read_start_offsets: bool = False
) -> AsyncIterator[Change]:
    """Open a configuration transaction. After the context exits, every worker uses the new configuration.

    If `read_start_offsets` is true, `Change.start_offsets` is set to the end offsets of the input topic for
    `scope.kind`. Creating an endpoint needs these offsets. Enabling an endpoint needs them only if
    `EndpointRules.resets_offsets_on_enable` is true.
    """
    start_offsets = None
    if read_start_offsets:  # before the transaction, so that no other change waits for Kafka
        start_offsets = (await caller.runtime.end_offset_reader.read_offsets()).get(scope.kind, b"")
    config = await caller.get_config()
    async with config_cache.config_transaction(caller.runtime.pool) as tx:
        # Query in `tx`, which holds the configuration lock. Since `config` was read, the owner may have been
        # erased or moved to another organization.
        audit_log_owner = await tenants.get_owner_account(tx, scope.owner)
        yield Change(caller, scope, tx, config, audit_log_owner, start_offsets)
