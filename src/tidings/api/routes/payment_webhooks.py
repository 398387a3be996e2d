"""Routes for payment webhooks, and operator routes that approve the origins of webhook URLs."""

from typing import Annotated

from msgspec import Meta, Raw

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.endpoints import origins
from tidings.control.endpoints.origins import ApprovedOrigin, Origin
from tidings.control.endpoints.payments import (
    PAYMENT_RULES,
    NewWebhook,
    RotateWebhookRequest,
    SetEnabledRequest,
    Webhook,
    WebhookEdit,
    WebhookWithSecret,
)
from tidings.control.endpoints.service import EndpointService, QueuedTestEvent
from tidings.control.history import payments as payment_history
from tidings.control.history.payments import Webhooks
from tidings.control.models import Page, ProjectQuery, Request
from tidings.control.replay import resend
from tidings.control.replay.resend import RetryRequest, RetryResponse
from tidings.control.tenants.service import CursorQuery
from tidings.kinds.payments.body import PaymentEvent

routes = Routes("Payment webhooks")


class PaymentEventsQuery(ProjectQuery):
    after_version: Annotated[int, Meta(ge=0, le=2**62)] = 0


class OriginFields(Request):
    origin: Annotated[str, Meta(description="`https://host[:port]`", pattern=r"^[^\u0000]*$")]


@routes("GET /v1/webhooks")
async def list_endpoints(caller: Caller, query: ProjectQuery) -> Webhooks:
    """List the endpoints, and their latest 100 deliveries."""
    return await payment_history.list_webhooks(caller, query.project_id)


@routes("POST /v1/webhooks", 201, requires_uuid_key=True)
async def create_endpoint(caller: Caller, query: ProjectQuery, body: NewWebhook) -> WebhookWithSecret:
    """Create an endpoint. A project can have at most 100. Only this response includes the secret."""
    return await EndpointService(PAYMENT_RULES, caller, query.project_id).create_endpoint(body)


@routes("GET /v1/webhooks/{id}")
async def get_endpoint(caller: Caller, query: ProjectQuery, id: str) -> Webhook:
    """Read an endpoint."""
    return await EndpointService(PAYMENT_RULES, caller, query.project_id).get_endpoint(id)


@routes("PUT /v1/webhooks/{id}")
async def set_enabled(caller: Caller, query: ProjectQuery, id: str, body: SetEnabledRequest) -> Webhook:
    """Enable or disable an endpoint."""
    return await EndpointService(PAYMENT_RULES, caller, query.project_id).edit_endpoint(id, body)


@routes("PATCH /v1/webhooks/{id}")
async def edit_endpoint(caller: Caller, query: ProjectQuery, id: str, body: WebhookEdit) -> Webhook:
    """Edit an endpoint. If `url` has a new origin, nothing is sent until the operator approves it."""
    return await EndpointService(PAYMENT_RULES, caller, query.project_id).edit_endpoint(id, body)


@routes("DELETE /v1/webhooks/{id}", 204)
async def delete_endpoint(caller: Caller, query: ProjectQuery, id: str) -> None:
    """Delete an endpoint, and cancel its pending deliveries."""
    await EndpointService(PAYMENT_RULES, caller, query.project_id).delete_endpoint(id)


@routes("POST /v1/webhooks/{id}/rotate", requires_uuid_key=True)
async def rotate_secret(
    caller: Caller, query: ProjectQuery, id: str, body: RotateWebhookRequest
) -> WebhookWithSecret:
    """Replace the secret. Requests are no longer signed with the old secret, effective immediately."""
    return await EndpointService(PAYMENT_RULES, caller, query.project_id).rotate_secret(id, body)


@routes("POST /v1/webhooks/{id}/test", 202)
async def send_test_event(caller: Caller, query: ProjectQuery, id: str) -> QueuedTestEvent:
    """Queue a `webhook.test` event."""
    return await EndpointService(PAYMENT_RULES, caller, query.project_id).send_test_event(id)


@routes("POST /v1/webhooks/{id}/retry", 202)
async def retry_delivery(caller: Caller, query: ProjectQuery, id: str, body: RetryRequest) -> RetryResponse:
    """Retry a delivery that is in the `dead` or `disabled` state and is under 24 hours old."""
    return await resend.retry_delivery(caller, query.project_id, id, body)


@routes("GET /v1/payments/{id}/events", response_type=list[PaymentEvent])
async def list_payment_events(caller: Caller, query: PaymentEventsQuery, id: str) -> list[Raw]:
    """Poll a payment's event bodies, oldest first, up to 1,000 at a time."""
    return await payment_history.list_event_bodies(caller, query.project_id, id, query.after_version)


@routes("GET /admin/v1/origins")
async def list_origins(caller: Caller, query: CursorQuery) -> Page[Origin]:
    """List the approved origins, and the endpoint origins that await approval."""
    return await origins.list_origins(caller.runtime, query.cursor)


@routes("POST /admin/v1/origins", 201)
async def approve_origin(caller: Caller, body: OriginFields) -> ApprovedOrigin:
    """Approve an origin for payment webhooks."""
    return await origins.approve_origin(caller, body.origin)


@routes("DELETE /admin/v1/origins", 204)
async def withdraw_origin(caller: Caller, query: OriginFields) -> None:
    """Withdraw an origin's approval. Its pending deliveries are held until they expire."""
    await origins.withdraw_origin(caller.runtime, query.origin)
