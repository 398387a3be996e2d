"""Previews, starts and cancels replay jobs, without access checks. The housekeeper executes the jobs."""

from dataclasses import dataclass
from uuid import uuid4

import msgspec
from msgspec.structs import asdict, replace

from tidings.control import idempotency
from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.auth.principals import Caller
from tidings.control.history.selection import resolve_selectors
from tidings.control.progress import ProgressCallback, ignore_progress
from tidings.control.replay import preview_queries, queries, status
from tidings.control.replay.models import Replay, ReplayAuthor, ReplayRequest
from tidings.control.replay.plan import ReplayPlan, decode_plan, get_retention_start
from tidings.core import clock
from tidings.core.config import Config, Endpoint
from tidings.core.errors import ConflictError
from tidings.core.ids import make_time_ordered_id, parse_uuid
from tidings.core.markers import Marker
from tidings.kinds.audit.record import Actor, Resource
from tidings.runtime import Runtime
from tidings.storage import config_cache, markers
from tidings.storage.pool import Connection, Db, transaction

# The assumed maximum skew between this host's clock and the Kafka brokers' clocks, which timestamp events.
# No event that existed when a job started has a timestamp later than the start time plus this margin.
MAX_HOST_CLOCK_SKEW_MS = clock.HOUR_MS


@dataclass(frozen=True)
class ReplayService:
    """Handles one `request`. `tenant_endpoint` is set for a tenant's replay, and None for an operator's."""

    runtime: Runtime
    config: Config
    request: ReplayRequest
    tenant_endpoint: Endpoint | None = None
    on_progress: ProgressCallback = ignore_progress

    async def create_preview(self) -> Replay:
        """Count the deliveries that the request selects, and store their ids under a new token."""
        plan, token = self._build_plan(), str(uuid4())
        await self._find_started_job(self.runtime.pool)  # rejects an invalid `preview_token`
        target_endpoints = await self._count_candidates(plan, token)
        await preview_queries.insert_preview(self.runtime.pool, token, self._internal_id)
        return replace(status.describe_plan(plan, target_endpoints, self.config), preview_token=token)

    async def start_job(self, caller: Caller | None = None) -> Replay:
        """Start a job. If the request's `preview_token` has already started one, return that job instead.

        The idempotency key of `caller` is claimed in the same transaction.
        """
        plan, pool, target_endpoints = self._build_plan(), self.runtime.pool, set[str]()
        job_id = make_time_ordered_id(plan.issued_at, str(uuid4()))
        # These checks are repeated under the locks. Checking early avoids a needless history scan.
        if not await self._find_started_job(pool):
            await self._require_no_running_job(pool)
            target_endpoints = await self._count_candidates(plan, job_id)
        async with transaction(pool) as tx:
            if self._internal_id:
                await queries.lock_endpoint(tx, self._internal_id)
            if (started_id := await self._find_started_job(tx)) is None:
                await self._require_no_running_job(tx)
                await self._create_job(tx, job_id, plan, target_endpoints)
            row = await queries.get_job(tx, started_id or job_id)
            assert row
            job = status.describe_job(row, self.config, for_operator=self.runtime.actor.type == "staff")
            if caller:
                await idempotency.claim_key(caller, tx, job)
            return job

    @property
    def _internal_id(self) -> str | None:
        return self.tenant_endpoint.internal_id if self.tenant_endpoint else None

    @property
    def _preview_id(self) -> str | None:
        return parse_uuid(self.request.preview_token or "")

    def _build_plan(self) -> ReplayPlan:
        request, now = self.request, clock.get_time_ms()
        return ReplayPlan(
            search=resolve_selectors(request, self.config).clamp_since(
                get_retention_start(self.runtime, now)
            ),
            states=request.states,
            rate=request.rate,
            backfill=request.backfill,
            issued_at=now,
        )

    async def _count_candidates(self, plan: ReplayPlan, match_set: str) -> set[str]:
        return await plan.count_candidates(
            self.runtime, self.config, match_set, self._preview_id, self.on_progress
        )

    async def _find_started_job(self, db: Db) -> str | None:
        """Return the id of the job that `preview_token` has started. Raises if the token is not valid."""
        if self.request.preview_token is None:
            return None
        if self._preview_id and (
            preview := await preview_queries.lock_preview(db, self._preview_id, self._internal_id)
        ):
            job_id: str | None = preview["job"]
            return job_id
        raise ConflictError(
            "PREVIEW_EXPIRED",
            "The preview has expired, or is not a preview of this replay. Preview it again.",
        )

    async def _require_no_running_job(self, db: Db) -> None:
        """Raise ConflictError if a running job selects `tenant_endpoint` by id.

        The running job may belong to the tenant or to an operator.
        """
        if not self._internal_id:
            return
        plans = map(decode_plan, await queries.list_running_jobs(db))
        is_running = any(plan.search.selection.endpoint == self._internal_id for plan in plans)
        # A concurrent request with the same token may have started the running job.
        if is_running and not await self._find_started_job(db):
            raise ConflictError("REPLAY_RUNNING", "A replay to this endpoint is still running.")

    async def _create_job(
        self, tx: Connection, job_id: str, plan: ReplayPlan, target_endpoints: set[str]
    ) -> None:
        actor, request = self.runtime.actor, self.request
        await queries.create_job(
            tx,
            job_id,
            msgspec.json.encode(plan),
            created_at=plan.issued_at,
            cursor=plan.search.start,
            endpoint=self._internal_id,
            author=_get_author(actor),
            target_endpoints=target_endpoints,
        )
        if self._preview_id:
            await preview_queries.consume_preview(tx, self._preview_id, job_id)
        details = {"job_id": job_id, "states": plan.states, **plan.search.describe_selection()}
        if plan.backfill:
            details["backfill"] = True
            await queries.set_awaited_stage(tx, job_id, 0, plan.issued_at, plan.issued_at)
        owners = {self.config.endpoints[id_].owner for id_ in target_endpoints & self.config.endpoints.keys()}
        if self.tenant_endpoint:
            target, owners = AuditTarget.for_endpoint(self.tenant_endpoint), {self.tenant_endpoint.owner}
        else:
            selected_id = plan.search.selection.endpoint
            target = AuditTarget.for_selection(
                self.config, selected_id, request.project, request.organization
            )
        await write_audit_entries(tx, actor, _get_operation(actor, "replay"), target, details, owners=owners)


def _get_author(actor: Actor) -> ReplayAuthor:
    if actor.type == "staff":
        return ReplayAuthor("operator", actor.name)
    return ReplayAuthor("user" if actor.type == "user" else "key", str(actor.uid))


def _get_operation(actor: Actor, action: str) -> str:
    return f"{'operator' if actor.type == 'staff' else 'webhook_endpoint'}.{action}"


async def cancel_job(
    runtime: Runtime, config: Config, job_id: str, tenant_endpoint: Endpoint | None = None
) -> Replay:
    """Stop the job, and cancel the unfinished redeliveries that it queued.

    A delivery that was already pending before the job stays pending.
    """
    actor = runtime.actor
    job = await status.get_status(runtime, config, job_id)
    assert job.job_id
    async with config_cache.config_transaction(runtime.pool) as tx:
        if row := await queries.cancel_job(tx, job.job_id):
            if job.is_active:
                await _store_stop_marker(tx, job.job_id, decode_plan(row))
            await preview_queries.delete_match_set(tx, job.job_id)
            target, owners = AuditTarget(resource=Resource("replay_job", job.job_id)), []
            if tenant_endpoint:
                target, owners = AuditTarget.for_endpoint(tenant_endpoint), [tenant_endpoint.owner]
            operation = _get_operation(actor, "replay_cancel")
            await write_audit_entries(tx, actor, operation, target, {"job_id": job.job_id}, owners=owners)
    return await status.get_status(runtime, config, job_id, for_operator=actor.type == "staff")


async def _store_stop_marker(tx: Connection, job_id: str, plan: ReplayPlan) -> None:
    # Cap `until`, because every event that is older than any marker's `until` requires a marker lookup.
    until = min(plan.search.selection.until, plan.issued_at + MAX_HOST_CLOCK_SKEW_MS)
    selection = replace(plan.search.selection, until=until)
    marker = Marker(id=job_id, action="stop", issued_at=plan.issued_at, **asdict(selection))
    await markers.insert_and_publish_marker(tx, marker)
