"""Explains why an event has no delivery at all."""

from typing import Literal

from tidings.core.config import Config, Endpoint, split_owner
from tidings.core.errors import NotFoundError
from tidings.core.events import Event
from tidings.kinds.registry import KINDS
from tidings.runtime import Runtime
from tidings.storage import tenants

NoDeliveryReason = Literal["no_endpoint_in_scope", "awaiting_fanout"]


def get_no_delivery_reason(
    event: Event, config: Config, watermark: int | None, unsubscribed: list[Endpoint]
) -> NoDeliveryReason | None:
    """Return why `event` has no row in `deliveries`, or None if only `unsubscribed` endpoints were in scope.

    Return "awaiting_fanout" if a row is still expected. Until `watermark` passes `event.log_append_time`, a
    row is expected for each endpoint that is in scope and not in `unsubscribed`. After that, the endpoint
    must also belong to `event.owner` and have been created by `event.log_append_time`.
    """
    unsubscribed_ids = {endpoint.internal_id for endpoint in unsubscribed}
    is_unprocessed = watermark is None or watermark <= event.log_append_time
    is_delivery_expected = any(
        is_unprocessed or (endpoint.owner == event.owner and endpoint.created_at <= event.log_append_time)
        for endpoint in KINDS[event.kind].find_candidate_endpoints(event, config)
        if endpoint.internal_id not in unsubscribed_ids
    )
    if is_delivery_expected:
        return "awaiting_fanout"
    return None if unsubscribed else "no_endpoint_in_scope"


async def describe_unknown_scope(runtime: Runtime, owner: str, policy_id: str | None) -> str | None:
    """Return a message if `owner` or `policy_id` does not exist, and None otherwise."""
    owner_type, owner_id = split_owner(owner)
    try:
        await tenants.get_owner_account(runtime.pool, owner)
    except NotFoundError:
        return f"No such {owner_type} exists: `{owner_id}`."
    if policy_id and not await tenants.get_row(runtime.pool, "policies", project_id=owner_id, id=policy_id):
        return f"No such policy exists in project `{owner_id}`: `{policy_id}`."
    return None
