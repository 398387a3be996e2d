"""Routes that send deliveries again: a tenant's replays and resends, and the operator's replays."""

from typing import Annotated
from uuid import UUID

from msgspec import Meta

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.models import OptionalProjectQuery, Page, ProjectQuery, Query
from tidings.control.replay import resend, service, status, tenant
from tidings.control.replay.models import EndpointReplayRequest, Replay, ReplayRequest
from tidings.control.replay.resend import RetryResponse

routes = Routes("Replays")


class JobsQuery(Query):
    cursor: UUID | None = None


class EndpointJobsQuery(ProjectQuery):
    cursor: UUID | None = None


class NewReplay(ReplayRequest, kw_only=True):
    yes: Annotated[bool, Meta(description="If true, start the job. If false, return a preview.")] = False


@routes("POST /v1/endpoints/{id}/replay", 202)
async def replay_endpoint(
    caller: Caller, query: ProjectQuery, id: str, body: EndpointReplayRequest
) -> Replay:
    """Preview or start a replay of a message endpoint's unacknowledged messages from a time range."""
    return await tenant.replay_endpoint(caller, query.project_id, id, body)


@routes("GET /v1/endpoints/{id}/replays")
async def list_endpoint_replays(caller: Caller, query: EndpointJobsQuery, id: str) -> Page[Replay]:
    """List a message endpoint's replay jobs, newest first."""
    return await tenant.list_jobs(caller, query.project_id, id, str(query.cursor or ""))


@routes("GET /v1/replays/{id}")
async def get_endpoint_replay(caller: Caller, query: OptionalProjectQuery, id: str) -> Replay:
    """Read the progress and results of a message endpoint's replay job."""
    return await tenant.get_job(caller, query.project_id, id)


@routes("POST /v1/replays/{id}/cancel", creates_resource=False)
async def cancel_endpoint_replay(caller: Caller, query: OptionalProjectQuery, id: str) -> Replay:
    """Stop a message endpoint's replay job. Deliveries that were pending before the job stay pending."""
    return await tenant.cancel_job(caller, query.project_id, id)


@routes("POST /v1/deliveries/{id}/resend", 202)
async def resend_delivery(caller: Caller, query: OptionalProjectQuery, id: str) -> RetryResponse:
    """Send a message delivery again now, whatever its state."""
    return await resend.resend_delivery(caller, query.project_id, id)


@routes("POST /admin/v1/replays")
async def start_replay(caller: Caller, body: NewReplay) -> Replay:
    """Preview a replay, or start a replay job if `yes` is true."""
    replay = service.ReplayService(caller.runtime, await caller.get_config(), body)
    return await (replay.start_job(caller) if body.yes else replay.create_preview())


@routes("GET /admin/v1/replays")
async def list_replays(caller: Caller, query: JobsQuery) -> Page[Replay]:
    """List all replay jobs, newest first."""
    return await status.list_jobs(caller.runtime, await caller.get_config(), str(query.cursor or ""))


@routes("GET /admin/v1/replays/{id}")
async def get_replay(caller: Caller, id: str) -> Replay:
    """Read a replay job's progress and results."""
    return await status.get_status(caller.runtime, await caller.get_config(), id)


@routes("POST /admin/v1/replays/{id}/cancel", creates_resource=False)
async def cancel_replay(caller: Caller, id: str) -> Replay:
    """Stop a replay job. Deliveries that were pending before the job stay pending."""
    return await service.cancel_job(caller.runtime, await caller.get_config(), id)
