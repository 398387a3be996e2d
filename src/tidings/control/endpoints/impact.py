"""Counts for the confirmation pages: the impact of disabling an endpoint or revoking an origin's approval."""

from typing import NamedTuple

from tidings.control.auth.principals import Caller
from tidings.control.endpoints.service import require_readable_endpoint
from tidings.core.errors import NotFoundError
from tidings.kinds.registry import KINDS
from tidings.storage.endpoints import Scope
from tidings.storage.pool import Db


class OriginImpact(NamedTuple):
    endpoint_count: int
    owner_count: int
    waiting_count: int


async def count_waiting_deliveries(caller: Caller, scope: Scope, endpoint_id: str) -> int:
    """Authorize `caller`, and return the number of the endpoint's deliveries in the backlog."""
    endpoint = await require_readable_endpoint(caller, scope, endpoint_id)
    return await _count_backlog_rows(caller.runtime.pool, [endpoint.internal_id])


async def get_origin_impact(caller: Caller, origin: str) -> OriginImpact:
    """Count the enabled endpoints that require `origin` to be approved, their owners and their backlog.

    Performs no access check.
    """
    config = await caller.get_config()
    if origin not in config.origins:
        raise NotFoundError("approved origin")
    endpoints = [
        endpoint
        for endpoint in config.endpoints.values()
        if endpoint.origin == origin and endpoint.enabled and KINDS[endpoint.kind].requires_origin_approval
    ]
    return OriginImpact(
        len(endpoints),
        len({endpoint.owner for endpoint in endpoints}),
        await _count_backlog_rows(caller.runtime.pool, [endpoint.internal_id for endpoint in endpoints]),
    )


async def _count_backlog_rows(db: Db, internal_ids: list[str]) -> int:
    query = "select count(*) from backlog where endpoint = any($1::text[]::uuid[])"
    return int(await db.fetchval(query, internal_ids))
