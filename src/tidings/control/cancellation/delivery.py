"""Cancels one delivery for a tenant. An ordered endpoint can then receive later events with the same key."""

from uuid import uuid4

from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.auth.principals import Caller
from tidings.control.history import deliveries
from tidings.control.models import Response
from tidings.core import clock
from tidings.core.config import format_owner
from tidings.core.errors import ConflictError, NotFoundError
from tidings.core.ids import get_id_timestamp
from tidings.core.markers import Marker
from tidings.storage import backlog_order, config_cache, markers


class CancelledDelivery(Response):
    delivery_id: str
    event_id: str


async def cancel_delivery(caller: Caller, project_id: str | None, delivery_id: str) -> CancelledDelivery:
    """Cancel a pending delivery. No new attempt starts after this function returns.

    A request that is already in flight can still succeed. A later resend or replay can send the event again.
    """
    pool = caller.runtime.pool
    row, endpoint = await deliveries.find_delivery(caller, delivery_id)
    is_other_project = project_id is not None and endpoint.owner != format_owner("project", project_id)
    if is_other_project or not await deliveries.filter_authorized_endpoints(
        caller, [endpoint], "webhooks:write"
    ):
        raise NotFoundError("delivery")
    response = CancelledDelivery(row["id"], row["event"])
    # `row["state"]` stays `delivered` while a replay is pending, so also check the backlog. Each resend or
    # replay of a delivery has a higher `run` number.
    stored_run = await backlog_order.get_stored_run(pool, endpoint.internal_id, row["id"])
    if row["state"] != "pending" and (stored_run is None or stored_run <= row["run"]):
        if row["reason"] == "cancelled_by_tenant":
            return response
        raise ConflictError(
            "DELIVERY_NOT_PENDING",
            f"The delivery is {row['state']}. Only a pending delivery can be cancelled.",
        )
    appended_at = get_id_timestamp(row["event"])
    marker = Marker(
        id=str(uuid4()),
        action="cancel",
        issued_at=clock.get_time_ms(),
        since=appended_at,
        until=appended_at,
        endpoint=endpoint.internal_id,
        event=row["event"],
        last_run=max(row["run"], stored_run or 0),
    )
    async with config_cache.config_transaction(pool) as tx:
        await markers.insert_and_publish_marker(tx, marker)
        target, details = AuditTarget.for_endpoint(endpoint), {"delivery_id": row["id"]}
        operation = "webhook_endpoint.delivery_cancel"
        await write_audit_entries(tx, caller.actor, operation, target, details, owners=[endpoint.owner])
    return response
