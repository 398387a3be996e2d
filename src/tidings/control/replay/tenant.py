"""A tenant's replays to its message endpoints. Each function authorizes the caller."""

from tidings.control.auth.principals import Caller, KeyScope
from tidings.control.endpoints import service as endpoints_service
from tidings.control.endpoints.messages import MESSAGE_RULES
from tidings.control.models import PAGE_SIZE, Page
from tidings.control.replay import service, status
from tidings.control.replay.authorization import authorize_message_endpoint
from tidings.control.replay.models import EndpointReplayRequest, Replay, ReplayRequest
from tidings.core.config import Endpoint, split_owner
from tidings.core.errors import NotFoundError
from tidings.storage import endpoints


async def replay_endpoint(
    caller: Caller, project_id: str | None, endpoint_id: str, request: EndpointReplayRequest
) -> Replay:
    """Preview or start a replay of the endpoint's unacknowledged deliveries in the requested time range."""
    endpoint = await _require_endpoint(caller, project_id, endpoint_id, "webhooks:write")
    if not endpoint.enabled:
        raise endpoints_service.build_not_active_error("endpoint_disabled")
    selectors = ReplayRequest(
        project=split_owner(endpoint.owner)[1],
        endpoint=endpoint_id,
        since=request.since,
        until=request.until,
        backfill=request.backfill,
        preview_token=request.preview_token,
    )
    replay = service.ReplayService(caller.runtime, await caller.get_config(), selectors, endpoint)
    return await (replay.create_preview() if request.preview else replay.start_job(caller))


async def list_jobs(
    caller: Caller, project_id: str | None, endpoint_id: str, cursor: str | None, limit: int = PAGE_SIZE
) -> Page[Replay]:
    endpoint = await _require_endpoint(caller, project_id, endpoint_id, "webhooks:read")
    return await status.list_jobs(
        caller.runtime,
        await caller.get_config(),
        cursor,
        endpoint=endpoint.internal_id,
        for_operator=caller.is_operator,
        limit=limit,
    )


async def get_job(caller: Caller, project_id: str | None, job_id: str) -> Replay:
    await _require_job_endpoint(caller, project_id, job_id, "webhooks:read")
    config = await caller.get_config()
    return await status.get_status(caller.runtime, config, job_id, for_operator=caller.is_operator)


async def cancel_job(caller: Caller, project_id: str | None, job_id: str) -> Replay:
    endpoint = await _require_job_endpoint(caller, project_id, job_id, "webhooks:write")
    return await service.cancel_job(caller.runtime, await caller.get_config(), job_id, endpoint)


async def _require_endpoint(
    caller: Caller, project_id: str | None, endpoint_id: str, permission: KeyScope
) -> Endpoint:
    scope = await MESSAGE_RULES.authorize_scope(caller, project_id, permission)
    return (await endpoints_service.require_endpoint(caller, scope, endpoint_id)).endpoint


async def _require_job_endpoint(
    caller: Caller, project_id: str | None, job_id: str, permission: KeyScope
) -> Endpoint:
    """Return the endpoint of a tenant's job. An operator's job has none, and is reported as not found."""
    internal_id = (await status.require_job(caller.runtime, job_id))["endpoint"]
    matches = (
        await endpoints.find_endpoints(caller.runtime.pool, internal_id=internal_id) if internal_id else []
    )
    if not matches:
        raise NotFoundError("replay job")
    await authorize_message_endpoint(caller, project_id, matches[0], permission, "replay job")
    return matches[0]
