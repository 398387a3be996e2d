"""Routes for the catalogue of message event types."""

from typing import Annotated

from msgspec import Meta

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.catalogue import service
from tidings.control.catalogue.service import EventType, EventTypeFields
from tidings.control.models import Name, Page, Query

routes = Routes("Event types")


class EventTypesQuery(Query):
    project_id: Annotated[Name | None, Meta(description="If given, the caller must be able to read it.")] = (
        None
    )
    cursor: Name | None = None


@routes("GET /v1/event-types", skips_owner_check=True)
async def list_event_types(caller: Caller, query: EventTypesQuery) -> Page[EventType]:
    """List the catalogue of message event types, sorted by name."""
    return await service.list_event_types(caller, query.project_id, query.cursor)


@routes("PUT /admin/v1/event-types/{name}")
async def put_event_type(caller: Caller, name: str, body: EventTypeFields) -> EventType:
    """Add or replace an event type. `example` must match `schema`. Published records are not validated."""
    return await service.put_event_type(caller, name, body)


@routes("DELETE /admin/v1/event-types/{name}", 204)
async def delete_event_type(caller: Caller, name: str) -> None:
    """Delete an event type from the catalogue. Endpoints keep their subscriptions."""
    await service.delete_event_type(caller, name)
