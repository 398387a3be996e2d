"""Routes that manage message endpoints."""

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.catalogue import service as catalogue
from tidings.control.endpoints.messages import (
    MESSAGE_RULES,
    EditedMessageEndpoint,
    EndpointEdit,
    MessageEndpoint,
    MessageEndpoints,
    MessageEndpointWithSecret,
    NewEndpoint,
    RotateEndpointRequest,
)
from tidings.control.endpoints.service import EndpointService, QueuedTestEvent
from tidings.control.models import ProjectQuery

routes = Routes("Message endpoints")


@routes("GET /v1/endpoints")
async def list_endpoints(caller: Caller, query: ProjectQuery) -> MessageEndpoints:
    """List the endpoints."""
    return MessageEndpoints(await EndpointService(MESSAGE_RULES, caller, query.project_id).list_endpoints())


@routes("POST /v1/endpoints", 201)
async def create_endpoint(
    caller: Caller, query: ProjectQuery, body: NewEndpoint
) -> MessageEndpointWithSecret:
    """Create an endpoint. A project can have at most 100. Only this response includes the secret."""
    return await EndpointService(MESSAGE_RULES, caller, query.project_id).create_endpoint(body)


@routes("GET /v1/endpoints/{id}")
async def get_endpoint(caller: Caller, query: ProjectQuery, id: str) -> MessageEndpoint:
    """Read an endpoint."""
    return await EndpointService(MESSAGE_RULES, caller, query.project_id).get_endpoint(id)


@routes("PATCH /v1/endpoints/{id}", response_type=EditedMessageEndpoint)
async def edit_endpoint(caller: Caller, query: ProjectQuery, id: str, body: EndpointEdit) -> MessageEndpoint:
    """Edit, enable or disable an endpoint."""
    return await EndpointService(MESSAGE_RULES, caller, query.project_id).edit_endpoint(id, body)


@routes("DELETE /v1/endpoints/{id}", 204)
async def delete_endpoint(caller: Caller, query: ProjectQuery, id: str) -> None:
    """Delete an endpoint, and cancel its pending deliveries."""
    await EndpointService(MESSAGE_RULES, caller, query.project_id).delete_endpoint(id)


@routes("POST /v1/endpoints/{id}/rotate")
async def rotate_secret(
    caller: Caller, query: ProjectQuery, id: str, body: RotateEndpointRequest
) -> MessageEndpointWithSecret:
    """Issue a new secret. For `overlapSeconds`, requests are signed with both the old and new secrets."""
    return await EndpointService(MESSAGE_RULES, caller, query.project_id).rotate_secret(id, body)


@routes("POST /v1/endpoints/{id}/test", 202)
async def send_test_event(
    caller: Caller, query: ProjectQuery, id: str, body: catalogue.TestEventRequest
) -> QueuedTestEvent:
    """Queue a `webhook.test` message, or the catalogue's example of `type`."""
    return await catalogue.send_test_event(caller, query.project_id, id, body)


@routes("POST /v1/endpoints/{id}/resume", creates_resource=False, paused=False)
@routes("POST /v1/endpoints/{id}/pause", creates_resource=False, paused=True)
async def set_paused(caller: Caller, query: ProjectQuery, id: str, paused: bool) -> MessageEndpoint:
    """Pause or resume an endpoint. While it is paused, deliveries stay pending and use no attempts."""
    return await EndpointService(MESSAGE_RULES, caller, query.project_id).set_paused(id, paused=paused)
