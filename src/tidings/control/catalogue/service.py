"""Reads and changes the event type catalogue. Records are not validated against the catalogue."""

from typing import Annotated, NamedTuple

import asyncpg
from msgspec import Meta, Raw, field

from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.auth.principals import Caller
from tidings.control.catalogue import queries
from tidings.control.catalogue.schema_check import check_schema
from tidings.control.endpoints.messages import MESSAGE_RULES
from tidings.control.endpoints.service import EndpointService, QueuedTestEvent
from tidings.control.models import PAGE_SIZE, Description, Name, Page, Request, Response, build_page
from tidings.core.errors import ConflictError, NotFoundError, RequestError
from tidings.kinds.audit.record import Resource
from tidings.kinds.messages.event_types import (
    OPERATIONAL_EVENT_TYPES,
    RESERVED_PREFIX,
    TYPE_NAME_RULE,
    is_valid_type_name,
)
from tidings.kinds.messages.test_event import build_example_event
from tidings.kinds.test_event import TEST_EVENT_TYPE
from tidings.storage.pool import transaction

MAX_EVENT_TYPES = 1000  # limited because the dashboard's endpoint form lists every type on one page

_NULL = Raw(b"null")

Schema = Annotated[Raw, Meta(description="A JSON Schema for a message's `data`, or null.")]
Example = Annotated[Raw, Meta(description="An example of `data` that fits `schema`, or null.")]


class EventTypeFields(Request):
    description: Description
    schema: Schema = field(default_factory=lambda: _NULL)
    example: Example = field(default_factory=lambda: _NULL)


class EventType(Response):
    name: str
    description: str
    schema: Schema
    example: Example


class EventTypeSummary(NamedTuple):
    name: str
    description: str
    has_example: bool


class TestEventRequest(Request):
    type: Annotated[Name | None, Meta(description="A type in the catalogue, whose example is sent.")] = None


def _decode_json_column(text: str | None) -> Raw:
    return _NULL if text is None else Raw(text)


def _encode_json_column(value: Raw) -> str | None:
    return None if value == _NULL else bytes(value).decode()


def _build_event_type(row: asyncpg.Record) -> EventType:
    schema, example = _decode_json_column(row["schema"]), _decode_json_column(row["example"])
    return EventType(row["name"], row["description"], schema, example)


def _check_name(name: str) -> None:
    if not is_valid_type_name(name):
        raise RequestError("INVALID_REQUEST", f"`name` must be {TYPE_NAME_RULE}.")
    if name.startswith(RESERVED_PREFIX) and name not in OPERATIONAL_EVENT_TYPES.values():
        raise RequestError(
            "RESERVED_TYPE", f"A `name` that begins with `{RESERVED_PREFIX}` must be an operational event's."
        )


async def put_event_type(caller: Caller, name: str, fields: EventTypeFields) -> EventType:
    """Add or replace the event type `name`, without an access check."""
    _check_name(name)
    if fields.schema != _NULL:
        await check_schema(fields.schema, fields.example)
    async with transaction(caller.runtime.pool) as tx:
        await queries.lock_catalogue(tx)
        if await queries.count_other_types(tx, name) >= MAX_EVENT_TYPES:
            raise ConflictError(
                "EVENT_TYPE_LIMIT", f"There can be at most {MAX_EVENT_TYPES:,} event types. Delete one first."
            )
        await queries.upsert_type(
            tx,
            name,
            fields.description,
            _encode_json_column(fields.schema),
            _encode_json_column(fields.example),
        )
        target = AuditTarget(resource=Resource("event_type", name))
        await write_audit_entries(tx, caller.actor, "operator.event_type_put", target)
    return EventType(name, fields.description, fields.schema, fields.example)


async def delete_event_type(caller: Caller, name: str) -> None:
    """Delete the event type `name`, without an access check. Endpoints keep their subscriptions."""
    async with transaction(caller.runtime.pool) as tx:
        if not await queries.delete_type(tx, name):
            raise NotFoundError("event type")
        target = AuditTarget(resource=Resource("event_type", name))
        await write_audit_entries(tx, caller.actor, "operator.event_type_remove", target)


async def list_event_types(
    caller: Caller, project_id: str | None, cursor: str | None, search_text: str | None = None
) -> Page[EventType]:
    """Authorize the caller, and list the types by name. All projects share one catalogue."""
    if project_id or not caller.allows_kind(MESSAGE_RULES.kind.name):
        await MESSAGE_RULES.authorize_scope(caller, project_id, "webhooks:read")
    caller.require_scope("webhooks:read")
    rows = await queries.list_types(caller.runtime.pool, cursor or "", search_text or "", PAGE_SIZE + 1)
    return build_page(rows, lambda row: row["name"], _build_event_type)


async def list_summaries(caller: Caller) -> list[EventTypeSummary]:
    """List every type by name, without an access check."""
    return [EventTypeSummary(*row) for row in await queries.list_summaries(caller.runtime.pool)]


async def send_test_event(
    caller: Caller, project_id: str | None, endpoint_id: str, request: TestEventRequest
) -> QueuedTestEvent:
    """Queue a test event for a message endpoint, with the catalogue's example for `request.type` as its data.

    If `request.type` is None, a `webhook.test` event is queued instead.
    """
    service = EndpointService(MESSAGE_RULES, caller, project_id)
    if (name := request.type) is None:
        return await service.send_test_event(endpoint_id)
    await service.authorize_scope()  # authorize first, because the errors below reveal which types exist
    row = await queries.get_type(caller.runtime.pool, name)
    if row and row["example"] is not None:
        data = Raw(row["example"])
        return await service.send_test_event(
            endpoint_id, lambda endpoint, _, now: build_example_event(endpoint, name, data, now)
        )
    if name == TEST_EVENT_TYPE:
        return await service.send_test_event(endpoint_id)
    if row is None:
        raise RequestError(
            "UNKNOWN_EVENT_TYPE", f"`type` is `{name}`, which is not in the event type catalogue."
        )
    raise RequestError("NO_EXAMPLE", f"`type` is `{name}`, which has no example. Choose another type.")
