"""Deliveries and their attempts, as a tenant sees them."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any
from uuid import UUID

import asyncpg
from msgspec import Meta

from tidings.control.auth.principals import Caller, KeyScope, Portal
from tidings.control.endpoints.status import DeliveryStatus, HoldReason, get_delivery_status, get_hold_reason
from tidings.control.history.attempts import AttemptView, describe_attempts, hide_exempt_responses
from tidings.control.history.bodies import BodyRenderer
from tidings.control.models import PAGE_SIZE, Name, Page, PageLimit, Query, Response, Time, format_time
from tidings.core import clock
from tidings.core.config import ApiKey, Config, Endpoint, InstallationKey, format_owner
from tidings.core.errors import NotFoundError, RequestError
from tidings.core.events import State
from tidings.core.ids import get_min_id, parse_uuid
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.payments.kind import PAYMENTS
from tidings.kinds.registry import KINDS
from tidings.storage import backlog_order, delivery_search, endpoints, history_reader
from tidings.storage.delivery_search import DeliverySelector, EventLookup

_WEBHOOK_ID_PREFIX = re.compile(r"^msg_(audit|ping)_")


class DeliveryBase(Response, kw_only=True):
    id: str
    endpoint_id: str
    event_id: str
    type: str
    subject: Annotated[str | None, Meta(description="The payment's id, or the message's key.")]
    state: State
    reason: str | None
    delivery_status: DeliveryStatus
    hold_reason: Annotated[
        HoldReason | None, Meta(description="Why a pending delivery cannot start, even if it is due.")
    ]
    blocked_by: Annotated[
        str | None, Meta(description="The first pending delivery of the same key, if earlier.")
    ]
    next_attempt_at: str | None
    last_attempt_at: str | None
    last_status: Annotated[int | None, Meta(description="The HTTP status of the last attempt.")]
    last_error: Annotated[str | None, Meta(description="The last attempt's error, if it got no status.")]
    created_at: str


class DeliveryView(DeliveryBase, kw_only=True):
    attempts: int


class DeliveryDetail(DeliveryBase, kw_only=True):
    attempts: list[AttemptView]
    body: Annotated[
        str, Meta(description="The body of the last attempt, or of the next attempt if none has been made.")
    ]


class DeliveryQuery(Query):
    project_id: Name | None = None
    endpoint_id: Name | None = None
    state: State | None = None
    since: Time | None = None
    until: Annotated[Time | None, Meta(description="Inclusive, as `since` is.")] = None
    type: Annotated[Name | None, Meta(description="An event type. `*` matches any text.")] = None
    key: Annotated[Name | None, Meta(description="Only the messages with this key.")] = None
    payment_id: Annotated[Name | None, Meta(description="Only this payment's events.")] = None
    failing: Annotated[bool | None, Meta(description="Whether the last attempt failed.")] = None
    cursor: UUID | None = None
    limit: PageLimit = PAGE_SIZE


def get_lookup_ids(text: str) -> list[str]:
    """Return `text`. If `text` has an audit `webhook-id` prefix, also return `text` without the prefix."""
    return list(dict.fromkeys((text, _WEBHOOK_ID_PREFIX.sub("", text))))


def _get_common_fields(
    row: asyncpg.Record, endpoint: Endpoint, config: Config, blockers: Mapping[str, str]
) -> dict[str, Any]:
    is_untried_test = row["is_test_event"] and not row["attempts"]
    is_waiting = row["state"] == "pending" and endpoint.enabled
    hold_reason = get_hold_reason(endpoint, config, is_test_event=is_untried_test) if is_waiting else None
    return {
        "id": row["id"],
        "endpoint_id": endpoint.id,
        "event_id": row["event"],
        "type": row["type"],
        "subject": row["subject"],
        "state": row["state"],
        "reason": row["reason"],
        "delivery_status": get_delivery_status(endpoint, config),
        "hold_reason": hold_reason,
        "blocked_by": blockers.get(row["id"]),
        "next_attempt_at": format_time(row["next_at"]),
        "last_attempt_at": format_time(row["last_attempt_at"]),
        "last_status": row["last_status"],
        "last_error": row["last_error"],
        "created_at": format_time(row["created_at"]),
    }


async def find_deliveries(
    caller: Caller, selected_endpoints: Iterable[Endpoint], selector: DeliverySelector, limit: int
) -> Page[DeliveryView]:
    """Return a page of the deliveries that `selector` selects, newest first, without an access check.

    `selected_endpoints` must include `selector.endpoints`. A page with fewer than `limit` items may still
    have a `next_cursor`.
    """
    pool, config = caller.runtime.pool, await caller.get_config()
    by_internal_id = {endpoint.internal_id: endpoint for endpoint in selected_endpoints}
    ids, next_cursor = await delivery_search.find_delivery_ids(pool, selector, limit)
    rows = await history_reader.list_deliveries(pool, ids)
    blockers = await backlog_order.find_blockers(pool, rows, config)
    fields = [_get_common_fields(row, by_internal_id[row["endpoint"]], config, blockers) for row in rows]
    views = [
        DeliveryView(**members, attempts=row["attempts"]) for members, row in zip(fields, rows, strict=True)
    ]
    return Page(views, next_cursor)


async def list_endpoint_deliveries(
    caller: Caller, selected_endpoints: Collection[Endpoint], query: DeliveryQuery
) -> Page[DeliveryView]:
    """List the deliveries of `selected_endpoints` that match `query`, without an access check."""
    return await find_deliveries(
        caller, selected_endpoints, _build_selector(selected_endpoints, query), query.limit
    )


def _build_selector(selected_endpoints: Collection[Endpoint], query: DeliveryQuery) -> DeliverySelector:
    if query.key and query.payment_id:
        raise RequestError(
            "INVALID_REQUEST", "Give `key` for messages or `paymentId` for payments, not both."
        )
    if query.since and query.until and query.since > query.until:
        raise RequestError(
            "INVALID_REQUEST",
            f"`since` ({query.since.isoformat()}) must not be later than"
            f" `until` ({query.until.isoformat()}).",
        )
    lookup = None
    if subject := query.key or query.payment_id:
        kind = MESSAGES if query.key else PAYMENTS
        selected_endpoints = [endpoint for endpoint in selected_endpoints if endpoint.kind == kind.name]
        lookup = EventLookup(owners={endpoint.owner for endpoint in selected_endpoints}, subjects=[subject])
    until_id = get_min_id(clock.from_datetime(query.until) + 1) if query.until else history_reader.MAX_ID
    return DeliverySelector(
        endpoints=[endpoint.internal_id for endpoint in selected_endpoints],
        since_id=get_min_id(clock.from_datetime(query.since) if query.since else 0),
        before_id=min(until_id, str(query.cursor or until_id)),
        state=query.state,
        type_pattern=query.type,
        failing=query.failing,
        lookup=lookup,
    )


async def list_deliveries(caller: Caller, query: DeliveryQuery) -> Page[DeliveryView]:
    """Authorize the caller, and list the deliveries that match `query`, newest first.

    If `query` names no endpoint or project, the result covers every endpoint that the caller may read.
    """
    owners: list[str] | None
    principal = caller.principal
    needs_project = isinstance(principal, ApiKey | Portal) or (
        isinstance(principal, InstallationKey) and not query.endpoint_id
    )
    if query.project_id or needs_project:
        # For a portal session, `require_project` needs one endpoint kind that the session allows, so pass the
        # first. The endpoints are filtered by kind below.
        kind = principal.kinds[0] if isinstance(principal, Portal) else None
        owners = [await caller.require_project(query.project_id, "webhooks:read", kind)]
    else:
        owners = None if query.endpoint_id else await _list_managed_owners(caller)
    candidates = await endpoints.find_endpoints(
        caller.runtime.pool, owners=owners, endpoint_id=query.endpoint_id
    )
    visible_endpoints = (
        await filter_authorized_endpoints(caller, candidates)
        if query.endpoint_id
        else _filter_by_policy_and_kind(caller, candidates)
    )
    if query.endpoint_id and not visible_endpoints:
        raise NotFoundError("endpoint")
    if query.endpoint_id and len(visible_endpoints) > 1:
        raise RequestError("PROJECT_REQUIRED", "Several endpoints have that id. Add `?projectId=`.")
    return await list_endpoint_deliveries(caller, visible_endpoints, query)


async def find_delivery(caller: Caller, delivery_id: str) -> tuple[asyncpg.Record, Endpoint]:
    """Return a delivery's row and its endpoint, without an access check."""
    row = (
        await history_reader.get_delivery(caller.runtime.pool, uuid)
        if (uuid := parse_uuid(delivery_id))
        else None
    )
    if row is None or not (
        matches := await endpoints.find_endpoints(caller.runtime.pool, internal_id=row["endpoint"])
    ):
        raise NotFoundError("delivery")
    return row, matches[0]


async def get_delivery(caller: Caller, delivery_id: str) -> DeliveryDetail:
    """Authorize the caller, and return the delivery with its body and attempts."""
    row, endpoint = await find_delivery(caller, delivery_id)
    if not await filter_authorized_endpoints(caller, [endpoint]) or not (
        event := await history_reader.get_event(caller.runtime.pool, row["event"])
    ):
        raise NotFoundError("delivery")
    attempt_rows = await history_reader.list_attempts(caller.runtime.pool, [row["id"]])
    attempts, body = await describe_attempts(
        BodyRenderer(caller.runtime.pool),
        attempt_rows,
        event,
        endpoint.internal_id,
        endpoint.options.body_format,
    )
    hide_exempt_responses(caller, attempts, attempt_rows)
    config = await caller.get_config()
    fields = _get_common_fields(
        row, endpoint, config, await backlog_order.find_blockers(caller.runtime.pool, [row], config)
    )
    return DeliveryDetail(**fields, attempts=attempts, body=body)


async def _list_managed_owners(caller: Caller) -> list[str] | None:
    """Return the owners whose webhooks the caller manages, or None (all owners) for the operator."""
    if (accounts := await caller.list_managed_accounts()) is None:
        return None
    projects = (await caller.get_config()).projects.values()
    return accounts + [
        format_owner("project", project.id)
        for project in projects
        if format_owner("organization", project.organization_id) in accounts
    ]


def _filter_by_policy_and_kind(caller: Caller, candidates: Iterable[Endpoint]) -> list[Endpoint]:
    """Return the `candidates` whose policy and kind the caller may access.

    An API key can access only the endpoints of its own policy, unless the endpoint's kind has no policies. A
    portal session can access only the endpoint kinds that it was issued for.
    """
    policy_id = caller.policy_id
    return [
        endpoint
        for endpoint in candidates
        if caller.allows_kind(endpoint.kind)
        and (policy_id in (None, endpoint.policy_id) or not KINDS[endpoint.kind].has_policies)
    ]


async def filter_authorized_endpoints(
    caller: Caller, candidates: list[Endpoint], scope: KeyScope = "webhooks:read"
) -> list[Endpoint]:
    """Return the `candidates` that pass both the policy filter and the owner access check."""
    visible = []
    for endpoint in _filter_by_policy_and_kind(caller, candidates):
        try:
            await caller.require_owner(endpoint.owner, scope, kind=endpoint.kind)
        except NotFoundError:
            continue
        visible.append(endpoint)
    return visible
