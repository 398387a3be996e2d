"""The dashboard's delivery search."""

from typing import Literal
from uuid import UUID

from tidings.control.auth.principals import Caller
from tidings.control.endpoints.service import require_readable_endpoint
from tidings.control.history.deliveries import DeliveryView, find_deliveries, get_lookup_ids
from tidings.control.history.selection import get_event_owners
from tidings.control.models import Name, Page, Query
from tidings.core.config import Endpoint
from tidings.core.events import State
from tidings.core.ids import parse_uuid
from tidings.storage import delivery_search, endpoints, history_reader
from tidings.storage.delivery_search import DeliverySelector, EventLookup
from tidings.storage.endpoints import Scope

DEFAULT_PAGE_SIZE = 25
LATEST_DELIVERY_COUNT = 10


class DeliveryFilter(Query):
    q: Name | None = None  # a payment's id, a message's key, or the id of a record, event or delivery
    endpoint: Name | None = None
    state: State | Literal["failing"] | None = None  # "failing" means that the last attempt failed
    type: Name | None = None
    cursor: UUID | None = None


async def list_scope_endpoints(caller: Caller, scope: Scope) -> list[Endpoint]:
    """Authorize `caller`, and list the endpoints in `scope`.

    Deleted endpoints are included, because their history remains.
    """
    await caller.require_owner(scope.owner, "webhooks:read", kind=scope.kind)
    owned_endpoints = await endpoints.find_endpoints(caller.runtime.pool, owners=[scope.owner])
    return [
        endpoint
        for endpoint in owned_endpoints
        if endpoint.kind == scope.kind and scope.policy_id in (None, endpoint.policy_id)
    ]


async def search_deliveries(caller: Caller, scope: Scope, filters: DeliveryFilter) -> Page[DeliveryView]:
    """Return a page of the deliveries that match `filters`, newest first.

    A page with fewer than DEFAULT_PAGE_SIZE items may still have a `next_cursor`.
    """
    selected_endpoints = [
        endpoint
        for endpoint in await list_scope_endpoints(caller, scope)
        if filters.endpoint in (None, endpoint.id)
    ]
    selector = DeliverySelector(
        endpoints=[endpoint.internal_id for endpoint in selected_endpoints],
        before_id=str(filters.cursor or history_reader.MAX_ID),
        state=None if filters.state == "failing" else filters.state,
        failing=filters.state == "failing" or None,
        type_pattern=filters.type,
        lookup=await _resolve_search_text(caller, scope, filters.q) if filters.q else None,
    )
    return await find_deliveries(caller, selected_endpoints, selector, DEFAULT_PAGE_SIZE)


async def _resolve_search_text(caller: Caller, scope: Scope, text: str) -> EventLookup:
    """Return the `EventLookup` for the search text `text`.

    Surrounding whitespace is stripped, unless `text` exactly matches an event's subject or record id.
    """
    owners = get_event_owners([scope.owner], await caller.get_config())
    if text != text.strip():
        exact_lookup = EventLookup(owners=owners, subjects=[text], record_ids=[text])
        if await delivery_search.has_matching_event(caller.runtime.pool, exact_lookup):
            return exact_lookup
    ids = get_lookup_ids(text.strip())
    return EventLookup(owners=owners, subjects=ids, record_ids=ids, ids=[*filter(None, map(parse_uuid, ids))])


async def list_latest_deliveries(caller: Caller, scope: Scope, endpoint_id: str) -> list[DeliveryView]:
    """Return the endpoint's latest LATEST_DELIVERY_COUNT deliveries that were not skipped."""
    endpoint = await require_readable_endpoint(caller, scope, endpoint_id)
    selector = DeliverySelector(endpoints=[endpoint.internal_id], excluded_state="skipped")
    return (await find_deliveries(caller, [endpoint], selector, LATEST_DELIVERY_COUNT)).items
