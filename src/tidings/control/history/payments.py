"""Lists a project's payment webhooks with their latest deliveries, and a payment's event bodies."""

from typing import Annotated

from msgspec import Meta, Raw

from tidings.control.auth.principals import Caller
from tidings.control.endpoints.payments import PAYMENT_RULES, Webhook
from tidings.control.endpoints.service import EndpointService
from tidings.control.history import deliveries
from tidings.control.history.deliveries import DeliveryQuery, DeliveryView
from tidings.control.models import Response
from tidings.core.errors import NotFoundError
from tidings.storage import endpoints, history_reader
from tidings.storage.pool import Db

EVENTS_PAGE_SIZE = 1000


class Webhooks(Response):
    endpoints: list[Webhook]
    deliveries: Annotated[list[DeliveryView], Meta(description="The latest 100 deliveries.")]
    delivery_enabled: Annotated[bool, Meta(description="True if at least one origin is approved.")]


async def list_webhooks(caller: Caller, project_id: str | None) -> Webhooks:
    service = EndpointService(PAYMENT_RULES, caller, project_id)
    rows = await endpoints.list_endpoints(caller.runtime.pool, await service.authorize_scope("webhooks:read"))
    latest_deliveries = await deliveries.list_endpoint_deliveries(
        caller, [row.endpoint for row in rows], DeliveryQuery()
    )
    config = await caller.get_config()
    webhooks = [service.build_view(row, config) for row in rows]
    return Webhooks(webhooks, latest_deliveries.items, bool(config.origins))


async def list_event_bodies(
    caller: Caller, project_id: str | None, payment_id: str, after_version: int
) -> list[Raw]:
    """Return the bodies of up to EVENTS_PAGE_SIZE events with a version above `after_version`, oldest first.

    Cancelled events and events outside the caller's policy are omitted. The policy is checked per event,
    because a payment can move to another policy after a retraction. Raises `NotFoundError` if `payment_id`
    has no events in the caller's scope.
    """
    pool = caller.runtime.pool
    scope = await PAYMENT_RULES.authorize_scope(caller, project_id, "webhooks:read")
    markers = (await caller.get_config()).markers
    bodies: list[Raw] = []
    while True:
        events = await history_reader.list_subject_events(
            pool, scope.kind, scope.owner, payment_id, after_version, EVENTS_PAGE_SIZE
        )
        bodies += (
            event.body
            for event in events
            if scope.policy_id in (None, event.policy) and not markers.is_cancelled(event)
        )
        if len(events) < EVENTS_PAGE_SIZE or len(bodies) >= EVENTS_PAGE_SIZE:
            break
        after_version = events[-1].version or 0
    if not bodies and not await _has_events(pool, scope, payment_id):
        raise NotFoundError("payment")
    return bodies[:EVENTS_PAGE_SIZE]


async def _has_events(db: Db, scope: endpoints.Scope, payment_id: str) -> bool:
    query = """select exists (select from events
        where subject = $1 and kind = $2 and owner = $3 and ($4::text is null or policy = $4))"""
    return bool(await db.fetchval(query, payment_id, scope.kind, scope.owner, scope.policy_id))
