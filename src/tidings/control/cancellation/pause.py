"""The operator's pauses: creating, listing and removing them."""

import shlex
from typing import Annotated

import asyncpg
from msgspec import Meta

from tidings.control import idempotency
from tidings.control.auditing import INSTALLATION, AuditTarget, write_audit_entries
from tidings.control.auth.principals import Caller
from tidings.control.cancellation.current_config import get_or_load_config
from tidings.control.history.selection import Selectors, resolve_selectors
from tidings.control.models import PAGE_SIZE, Page, Response, build_page, format_time
from tidings.control.progress import ProgressCallback, ignore_progress
from tidings.core import clock
from tidings.core.config import Config, format_owner, split_owner
from tidings.core.errors import NotFoundError
from tidings.kinds.audit.record import Actor
from tidings.kinds.registry import KINDS
from tidings.runtime import Runtime
from tidings.storage import config_cache, endpoints, pauses
from tidings.storage.pool import Connection

_MAX_DELIVERY_TTL_MS = max(kind.ttl_ms for kind in KINDS.values())


class PauseResult(Response):
    scope: str


class ActivePause(Response):
    scope: Annotated[str, Meta(description="`all`, `project:ID` or `endpoint:ID`.")]
    project: Annotated[str | None, Meta(description="The paused project, or the endpoint's project.")]
    endpoint: str | None
    since: str


class ResumeResult(Response, kw_only=True):
    scope: str
    paused_at: Annotated[str | None, Meta(description="Null if the scope was not paused.")]
    expired: Annotated[int, Meta(description="The number of deliveries that expired during the pause.")]
    replay: Annotated[str | None, Meta(description="The command that replays the expired deliveries.")]
    still_paused: Annotated[
        list[str], Meta(description="The remaining pauses, including pauses set by tenants.")
    ]


def _resolve_scope(project: str | None, endpoint: str | None, config: Config) -> tuple[str, str, AuditTarget]:
    """Return the `pauses.scope` value, the display name, and the target for the audit entry."""
    internal_id = resolve_selectors(Selectors(project=project, endpoint=endpoint), config).selection.endpoint
    if internal_id:
        return internal_id, f"endpoint:{endpoint}", AuditTarget.for_endpoint(config.endpoints[internal_id])
    if project:
        return (owner := format_owner("project", project)), owner, AuditTarget(owner)
    return "all", "all", INSTALLATION


async def _write_audit_entry(
    tx: Connection, actor: Actor, operation: str, display_name: str, target: AuditTarget
) -> None:
    details = {"scope": display_name.partition(":")[0]}
    await write_audit_entries(tx, actor, operation, target, details, owners=filter(None, [target.owner]))


async def pause_deliveries(
    runtime: Runtime, *, project: str | None = None, endpoint: str | None = None, caller: Caller | None = None
) -> PauseResult:
    """Pause one endpoint, one project, or all endpoints.

    `endpoint` takes precedence over `project`. If both are None, all endpoints are paused. After this
    function returns, no sender starts a request to a paused endpoint.
    """
    config = await get_or_load_config(runtime, caller)
    scope, display_name, target = _resolve_scope(project, endpoint, config)
    async with config_cache.config_transaction(runtime.pool) as tx:
        # `config` was loaded before this transaction took the lock, so check that the endpoint still exists.
        # A pause that is added after the endpoint's deletion would never be removed.
        if endpoint and not any(
            row.encrypted_credentials for row in await endpoints.find_endpoints(tx, internal_id=scope)
        ):
            raise NotFoundError("endpoint")
        if caller:
            await idempotency.claim_key(caller, tx, PauseResult(display_name), target.owner)
        await pauses.add_pause(tx, scope)
        await _write_audit_entry(tx, runtime.actor, "operator.pause", display_name, target)
    return PauseResult(display_name)


async def list_pauses(runtime: Runtime, cursor: str | None) -> Page[ActivePause]:
    """List the operator's pauses. A tenant's own pause of an endpoint is not included."""
    rows = [row for row in await pauses.list_active_pauses(runtime.pool) if row["scope"] > (cursor or "")]
    rows.sort(key=lambda row: row["scope"])
    return build_page(rows[: PAGE_SIZE + 1], lambda row: row["scope"], _describe_pause)


def _describe_pause(row: asyncpg.Record) -> ActivePause:
    owner_type, owner_id = split_owner(row["owner"] or "")
    project_id = owner_id if owner_type == "project" else None
    return ActivePause(row["name"], project_id, row["endpoint_id"], clock.format_rfc3339(row["created_at"]))


async def resume_deliveries(
    runtime: Runtime,
    *,
    project: str | None = None,
    endpoint: str | None = None,
    on_progress: ProgressCallback = ignore_progress,
    caller: Caller | None = None,
) -> ResumeResult:
    """Remove the pause that `pause_deliveries` created with the same `project` and `endpoint`, if any.

    The result counts the deliveries that expired during the pause, and lists the pauses that remain.
    """
    pool = runtime.pool
    config = await get_or_load_config(runtime, caller)
    scope, display_name, target = _resolve_scope(project, endpoint, config)
    async with config_cache.config_transaction(pool) as tx:
        if paused_at := await pauses.remove_pause(tx, scope):
            await _write_audit_entry(tx, runtime.actor, "operator.resume", display_name, target)
    expired_count, first_event_time = 0, None
    if paused_at:
        since = clock.to_datetime(paused_at - _MAX_DELIVERY_TTL_MS)
        search = resolve_selectors(Selectors(project=project, endpoint=endpoint, since=since), config)
        async for candidate in search.iterate_candidates(pool, ["expired"], on_progress):
            if KINDS[candidate.event.kind].get_expiry_time(candidate.event) >= paused_at:
                expired_count += 1
                first_event_time = first_event_time or candidate.event.log_append_time
    options = {
        "project": project,
        "endpoint": endpoint,
        "state": "expired",
        "since": format_time(first_event_time),
    }
    arguments = " ".join(f"--{option} {shlex.quote(value)}" for option, value in options.items() if value)
    tenant_pauses = [
        f"endpoint:{candidate.id} (by its tenant)"
        for candidate in config.endpoints.values()
        if candidate.paused and scope in ("all", candidate.owner, candidate.internal_id)
    ]
    return ResumeResult(
        scope=display_name,
        paused_at=format_time(paused_at),
        expired=expired_count,
        replay=f"tidings replay {arguments} --yes" if expired_count else None,
        still_paused=[row["name"] for row in await pauses.list_active_pauses(pool)] + tenant_pauses,
    )
