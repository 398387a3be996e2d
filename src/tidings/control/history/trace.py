"""`tidings trace`: a record's outcome, its events, their deliveries and every attempt."""

from collections import defaultdict
from math import inf
from typing import Annotated

import asyncpg
from msgspec import UNSET, Meta, UnsetType

from tidings.control.endpoints.status import get_hold_reason
from tidings.control.history import trace_queries
from tidings.control.history.attempts import AttemptView, build_attempt_view, describe_attempts
from tidings.control.history.batches import find_batch_events
from tidings.control.history.bodies import BodyRenderer
from tidings.control.history.catch_up import get_history_watermark
from tidings.control.history.deliveries import get_lookup_ids
from tidings.control.history.filtered import FilterMismatch
from tidings.control.history.no_delivery import (
    NoDeliveryReason,
    describe_unknown_scope,
    get_no_delivery_reason,
)
from tidings.control.history.unsubscribed import load_subscription_history
from tidings.control.models import Response, format_time
from tidings.core import clock
from tidings.core.config import Config, Endpoint, format_owner
from tidings.core.events import Event, Outcome, State
from tidings.core.ids import get_id_timestamp, make_delivery_id, parse_uuid
from tidings.core.records import is_id
from tidings.core.routing import FILTERED_OUT, NOT_SUBSCRIBED
from tidings.runtime import Runtime
from tidings.storage import backlog_order, config_cache, history_reader

MAX_EVENTS = 500  # each lookup returns at most this many events or record outcomes
MAX_FILTER_CHARACTERS = 1000  # a longer filter is truncated, because a trace repeats it for each event


class TracedRecord(Response):
    id: Annotated[str | None, Meta(description="The producer's own id, if it gave one.")]
    outcome: Outcome
    reason: str | None
    message: str | None
    at: str
    topic: str
    position: Annotated[str, Meta(description="`partition:offset`")]
    owner: str | None


class TracedDelivery(Response, kw_only=True):
    id: str
    endpoint_id: str
    origin: str | None
    state: State
    reason: Annotated[str | None, Meta(description="Why the delivery ended or, if pending, why it waits.")]
    blocked_by: Annotated[str | None, Meta(description="The delivery that this one waits for.")] = None
    next_attempt_at: str | None
    attempts: list[AttemptView]
    body: Annotated[str | UnsetType, Meta(description="Only if `format` or `template` changes it.")] = UNSET
    filter: Annotated[str | UnsetType, Meta(description="The filter that excluded the event, as text.")] = (
        UNSET
    )
    failed_condition: Annotated[str | UnsetType, Meta(description="The path in `filter` that failed.")] = (
        UNSET
    )


class TracedEvent(Response, kw_only=True):
    id: str
    type: str
    at: str
    owner: str
    subject: str | None
    version: int | None
    position: Annotated[str | None, Meta(description="Its record's position. Null for a test event.")]
    reason: Annotated[NoDeliveryReason | None, Meta(description="Why it has no delivery at all.")]
    message: Annotated[
        str | None, Meta(description="Set if it has no delivery and its owner or policy does not exist.")
    ]
    deliveries: list[TracedDelivery]
    body: str | UnsetType = UNSET


class Trace(Response):
    as_of: Annotated[str | None, Meta(description="What happened after this time may not show yet.")]
    records: list[TracedRecord]
    events: list[TracedEvent]
    truncated: Annotated[bool, Meta(description="Whether some records or events were left out.")]

    @property
    def has_results(self) -> bool:
        return bool(self.records or self.events)


async def trace_by_id(
    runtime: Runtime,
    id_: str,
    *,
    project_id: str | None = None,
    body: bool = False,
    config: Config | None = None,
) -> Trace:
    """Return the trace of `id_`, with records and events oldest first. Include bodies only if `body` is true.

    `id_` is a payment id, a message key, a record, event or delivery id, or a `webhook-id` header. If
    `config` is None, it is loaded from the database. If `project_id` is set, only that project's records
    and events are returned.
    """
    watermark = await get_history_watermark(runtime)
    owner = format_owner("project", project_id) if project_id else None
    events: list[Event] = []
    outcome_rows: list[asyncpg.Record] = []
    for lookup_id in get_lookup_ids(id_):
        if is_id(lookup_id) and not events and not outcome_rows:
            events, outcome_rows = await trace_queries.find_by_id(
                runtime.pool, lookup_id, parse_uuid(lookup_id), owner, MAX_EVENTS
            )
    config = config or await config_cache.load_config(runtime.pool, runtime.settings.brand)
    if not events and not outcome_rows and (delivery_id := parse_uuid(id_)):
        # `id_` may identify a delivery that has no row, because the endpoint's types or filter excluded the
        # event. A trace infers such deliveries from the endpoint's configuration.
        events = await trace_queries.list_events_by_id_prefix(runtime.pool, delivery_id)
        events = [event for event in events if owner in (None, event.owner)]
        subscriptions = await load_subscription_history(runtime.pool, events, config)
        events = [event for event in events if subscriptions.has_delivery_id(event, delivery_id)]
    is_partial = False
    if not events and not outcome_rows:
        events, is_partial = await find_batch_events(runtime.pool, id_, owner, MAX_EVENTS)
    trace = await _build_trace(runtime, watermark, events, outcome_rows, body, config)
    trace.truncated |= is_partial
    return trace


async def trace_record(
    runtime: Runtime,
    topic: str,
    partition: int,
    offset: int,
    log_append_time: int,
    *,
    config: Config | None = None,
) -> Trace:
    """Trace one record by the metadata that the broker returned to the producer.

    `topic` is the topic name without the configured topic prefix.
    """
    watermark = await get_history_watermark(runtime)
    events, outcome_rows = await trace_queries.find_by_record_origin(
        runtime.pool, topic, f"{partition}:{offset}", log_append_time
    )
    return await _build_trace(runtime, watermark, events, outcome_rows, False, config)


async def _build_trace(
    runtime: Runtime,
    watermark: int | None,
    events: list[Event],
    outcome_rows: list[asyncpg.Record],
    include_bodies: bool,
    config: Config | None,
) -> Trace:
    pool = runtime.pool
    config = config or await config_cache.load_config(pool, runtime.settings.brand)
    rows = await trace_queries.list_event_deliveries(pool, [event.id for event in events])
    attempts, deliveries, routed_ids = defaultdict(list), defaultdict(list), defaultdict(set)
    endpoint_created_at = {row["id"]: row["created_at"] for row in rows}  # keyed by delivery id
    for attempt in await history_reader.list_attempts(pool, [row["id"] for row in rows]):
        attempts[attempt["id"]].append(attempt)
    events_by_id = {event.id: event for event in events}
    renderer, blockers = BodyRenderer(pool), await backlog_order.find_blockers(pool, rows, config)
    for row in rows:
        event, attempt_rows = events_by_id[row["event"]], attempts[row["id"]]
        endpoint = config.endpoints.get(row["endpoint"])
        body_format = endpoint.options.body_format if endpoint else None
        views, sent_body = (
            await describe_attempts(renderer, attempt_rows, event, row["endpoint"], body_format)
            if include_bodies
            else ([build_attempt_view(attempt_row, event) for attempt_row in attempt_rows], None)
        )
        routed_ids[event.id].add(row["endpoint"])
        deliveries[event.id].append(
            TracedDelivery(
                id=row["id"],
                endpoint_id=row["endpoint_id"],
                origin=row["origin"],
                state=row["state"],
                reason=_get_pending_reason(row, event, config, row["id"] in blockers)
                if row["state"] == "pending"
                else row["reason"],
                blocked_by=blockers.get(row["id"]),
                next_attempt_at=format_time(row["next_at"]),
                attempts=views,
                body=sent_body if sent_body and sent_body.encode() != bytes(event.body) else UNSET,
            )
        )
    subscriptions, reasons = await load_subscription_history(pool, events, config), {}
    for event in events:
        excluded = await subscriptions.find_excluded_endpoints(event, routed_ids[event.id], watermark or 0)
        if not deliveries[event.id]:
            reasons[event.id] = get_no_delivery_reason(
                event, config, watermark, [item[0] for item in excluded]
            )
            if reasons[event.id]:
                continue
        for endpoint, mismatch in excluded:
            delivery = _build_inferred_delivery(event, endpoint, mismatch)
            endpoint_created_at[delivery.id] = endpoint.created_at
            deliveries[event.id].append(delivery)
        deliveries[event.id].sort(key=lambda delivery: (endpoint_created_at[delivery.id] or inf, delivery.id))
    scopes = {(event.owner, event.policy) for event in events if not deliveries[event.id]}
    scope_errors = {scope: await describe_unknown_scope(runtime, *scope) for scope in scopes}
    traced_events = [
        TracedEvent(
            id=event.id,
            type=event.type,
            at=clock.format_rfc3339(event.log_append_time),
            owner=event.owner,
            subject=event.subject,
            version=event.version,
            position=event.record_origin,
            reason=reasons.get(event.id),
            message=None if deliveries[event.id] else scope_errors[event.owner, event.policy],
            deliveries=deliveries[event.id],
            body=bytes(event.body).decode() if include_bodies else UNSET,
        )
        for event in sorted(events, key=lambda event: (event.log_append_time, event.version or 0))
    ]
    return Trace(
        format_time(watermark),
        _build_records(events, outcome_rows),
        traced_events,
        max(len(events), len(outcome_rows)) >= MAX_EVENTS,
    )


def _build_inferred_delivery(
    event: Event, endpoint: Endpoint, mismatch: FilterMismatch | None
) -> TracedDelivery:
    return TracedDelivery(
        id=make_delivery_id(event.id, endpoint.internal_id),
        endpoint_id=endpoint.id,
        origin=endpoint.origin,
        state="skipped",
        reason=FILTERED_OUT if mismatch else NOT_SUBSCRIBED,
        next_attempt_at=None,
        attempts=[],
        filter=mismatch.source[:MAX_FILTER_CHARACTERS] if mismatch else UNSET,
        failed_condition=(mismatch.condition or UNSET) if mismatch else UNSET,
    )


def _build_records(events: list[Event], outcome_rows: list[asyncpg.Record]) -> list[TracedRecord]:
    accepted = {  # one record may yield several events
        (event.kind, event.record_origin, event.log_append_time): TracedRecord(
            event.record_id,
            "accepted",
            None,
            None,
            clock.format_rfc3339(event.log_append_time),
            event.kind,
            event.record_origin,
            event.owner,
        )
        for event in events
        if event.record_origin
    }
    records = [*accepted.values(), *map(_build_outcome_record, outcome_rows)]
    return sorted(records, key=lambda record: (record.at, *map(int, record.position.split(":"))))


def _build_outcome_record(row: asyncpg.Record) -> TracedRecord:
    at = clock.format_rfc3339(get_id_timestamp(row["id"]))
    return TracedRecord(
        row["record_id"],
        row["outcome"],
        row["reason"],
        row["message"],
        at,
        row["kind"],
        row["record_origin"],
        row["owner"],
    )


def _get_pending_reason(row: asyncpg.Record, event: Event, config: Config, is_blocked: bool) -> str:
    if endpoint := config.endpoints.get(row["endpoint"]):
        is_untried_test = event.endpoint is not None and not row["next_at"]
        if reason := get_hold_reason(endpoint, config, is_test_event=is_untried_test):
            return "paused" if reason == "paused_by_operator" else reason
        if is_blocked:
            return "blocked"
        if endpoint.options.rate_limit and not row["next_at"]:
            return "rate_limited"
    return "retry_scheduled" if row["next_at"] else "queued"
