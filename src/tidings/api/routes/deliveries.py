"""Routes for deliveries and endpoints of all kinds: payment, audit and message."""

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.cancellation import delivery as delivery_cancellation
from tidings.control.cancellation.delivery import CancelledDelivery
from tidings.control.endpoints import overview
from tidings.control.endpoints.overview import EndpointSummary, EndpointSummaryQuery
from tidings.control.history import deliveries
from tidings.control.history.deliveries import DeliveryDetail, DeliveryQuery, DeliveryView
from tidings.control.models import OptionalProjectQuery, Page

routes = Routes("Deliveries")


@routes("GET /v1/deliveries")
async def list_deliveries(caller: Caller, query: DeliveryQuery) -> Page[DeliveryView]:
    """List deliveries the caller may read, newest first. Even a partial page may have a `nextCursor`."""
    return await deliveries.list_deliveries(caller, query)


@routes("GET /v1/deliveries/{id}")
async def get_delivery(caller: Caller, id: str) -> DeliveryDetail:
    """Read a delivery, with its body and each attempt."""
    return await deliveries.get_delivery(caller, id)


@routes("POST /v1/deliveries/{id}/cancel", creates_resource=False)
async def cancel_delivery(caller: Caller, query: OptionalProjectQuery, id: str) -> CancelledDelivery:
    """Cancel a pending delivery. On an ordered endpoint, this unblocks the next one with the same key."""
    return await delivery_cancellation.cancel_delivery(caller, query.project_id, id)


@routes("GET /admin/v1/endpoints")
async def list_all_endpoints(caller: Caller, query: EndpointSummaryQuery) -> Page[EndpointSummary]:
    """List the endpoints of all tenants, optionally only the failing or the disabled ones."""
    return await overview.list_endpoint_summaries(caller.runtime, query, await caller.get_config())
