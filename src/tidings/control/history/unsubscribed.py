"""Infers which endpoints did not subscribe to an event.

The fan-out writes a delivery for every endpoint in scope, except for the endpoints whose `types` or
`filter` exclude the event.
"""

import asyncio
from collections.abc import Collection, Iterator
from dataclasses import replace

from tidings.control.history import trace_queries
from tidings.control.history.filtered import FilterHistory, FilterMismatch, load_filter_history
from tidings.core.activation import MAX_CLOCK_SKEW_MS, is_published_before
from tidings.core.config import Config, Endpoint, format_owner, split_owner
from tidings.core.events import Event
from tidings.core.ids import make_delivery_id
from tidings.core.routing import NOT_SUBSCRIBED
from tidings.kinds.messages.event_types import matches_type
from tidings.kinds.registry import KINDS
from tidings.storage.config_loader import decode_endpoint
from tidings.storage.pool import Db

# The assumed maximum delay between an event's log append time and the time its deliveries reach history.
MAX_TRANSIT_MS = 60_000


class SubscriptionHistory:
    """A set of endpoints, including deleted ones, with the `types_changed_at` and `deleted_at` of each."""

    def __init__(self, config: Config, filters: FilterHistory | None = None) -> None:
        self._filters = filters or FilterHistory()
        self._config = replace(config, endpoints={}, _by_owner={})
        self._types_changed_at: dict[str, int | None] = {}
        self._deleted_at: dict[str, int | None] = {}

    def add_endpoint(self, endpoint: Endpoint, types_changed_at: int | None, deleted_at: int | None) -> None:
        self._config.add_endpoint(endpoint)
        self._types_changed_at[endpoint.internal_id] = types_changed_at
        self._deleted_at[endpoint.internal_id] = deleted_at

    def has_delivery_id(self, event: Event, delivery_id: str) -> bool:
        """Return True if `delivery_id` belongs to `event` and to an endpoint that was in scope."""
        return any(
            make_delivery_id(event.id, endpoint.internal_id) == delivery_id
            for endpoint in self._find_existing_endpoints(event)
        )

    async def find_excluded_endpoints(
        self, event: Event, routed_ids: Collection[str], watermark: int
    ) -> list[tuple[Endpoint, FilterMismatch | None]]:
        """Return an (endpoint, mismatch) pair for each endpoint whose `filter` or `types` excluded `event`.

        The mismatch is None if `types` excluded the event.
        """
        filtered = []
        if self._filters.has_versions():  # slow filters must not block the event loop
            filtered = await asyncio.to_thread(self._find_filter_mismatches, event, routed_ids, watermark)
        explained_ids = {endpoint.internal_id for endpoint, _ in filtered}
        unsubscribed = self.find_unsubscribed_endpoints(event, routed_ids, watermark)
        return [
            *filtered,
            *((endpoint, None) for endpoint in unsubscribed if endpoint.internal_id not in explained_ids),
        ]

    def find_unsubscribed_endpoints(
        self, event: Event, routed_ids: Collection[str], watermark: int
    ) -> list[Endpoint]:
        """Return the endpoints in scope that have no delivery of `event` because they did not subscribe.

        `routed_ids` are the internal ids of the endpoints that have a delivery of `event` in history.
        """
        return [
            endpoint
            for endpoint in self._find_existing_endpoints(event)
            if endpoint.internal_id not in routed_ids
            and self._was_unsubscribed(event, endpoint, watermark, is_routed=bool(routed_ids))
        ]

    def _find_filter_mismatches(
        self, event: Event, routed_ids: Collection[str], watermark: int
    ) -> list[tuple[Endpoint, FilterMismatch]]:
        """Return the endpoints in scope that have no delivery of `event` because of their `filter`."""
        event_time, mismatches = event.log_append_time, []
        for endpoint in self._find_existing_endpoints(event):
            have_types_changed = (self._types_changed_at[endpoint.internal_id] or 0) >= event_time
            if endpoint.internal_id in routed_ids or not (
                have_types_changed or matches_type(endpoint.types, event.type)
            ):
                continue
            # If the fan-out lagged, it may have applied a filter that was saved after `event`. However, if
            # `types` also changed after `event`, the previous `types` are the more likely cause.
            mismatch = self._filters.find_mismatch(event, endpoint.internal_id, not have_types_changed)
            if mismatch and (watermark > event_time or (routed_ids and mismatch.is_unchanged)):
                mismatches.append((endpoint, mismatch))
        return mismatches

    def _find_existing_endpoints(self, event: Event) -> Iterator[Endpoint]:
        if event.endpoint is not None:  # a test event is addressed to one endpoint and is not fanned out
            return
        for endpoint in KINDS[event.kind].find_candidate_endpoints(event, self._config):
            deleted_at = self._deleted_at[endpoint.internal_id]
            if (deleted_at is None or deleted_at > event.log_append_time) and (
                endpoint.created_at <= event.log_append_time
                or not is_published_before(event, endpoint, endpoint.enabled_at)
            ):
                yield endpoint

    def _was_unsubscribed(self, event: Event, endpoint: Endpoint, watermark: int, *, is_routed: bool) -> bool:
        """Return True if `endpoint` did not subscribe to `event`.

        The caller has found no delivery of `event` to `endpoint` in history. Return False if that delivery
        may exist but has not been projected yet. `is_routed` is True if history has a delivery of `event` to
        another endpoint.
        """
        event_time, changed_at = event.log_append_time, self._types_changed_at[endpoint.internal_id]
        is_history_complete = watermark > event_time
        if changed_at is not None and changed_at >= event_time:
            return is_history_complete
        if not matches_type(endpoint.types, event.type):
            if KINDS[event.kind].get_filter_skip_reason(event, endpoint, self._config) == NOT_SUBSCRIBED:
                return is_history_complete or is_routed
            # Any other skip reason produces a row in `deliveries`. That row is appended after `event`, so it
            # can still be in transit when `watermark` passes `event_time`.
            return watermark > event_time + MAX_TRANSIT_MS
        # With clock skew, `types` may have changed after `event` even if `changed_at` is earlier.
        return (
            changed_at is not None
            and changed_at + MAX_CLOCK_SKEW_MS >= event_time
            and watermark > event_time + MAX_CLOCK_SKEW_MS
        )


async def load_subscription_history(db: Db, events: Collection[Event], config: Config) -> SubscriptionHistory:
    if not events:
        return SubscriptionHistory(config)
    owners = {event.owner for event in events}
    for owner_type, owner_id in map(split_owner, list(owners)):
        organization = config.organizations.get(owner_id) if owner_type == "organization" else None
        if organization and organization.enterprise_id:
            owners.add(format_owner("enterprise", organization.enterprise_id))
    since = min(event.log_append_time for event in events)
    rows = await trace_queries.list_owner_endpoints(db, owners, since)
    filters = await load_filter_history(db, [row["internal_id"] for row in rows], events)
    history = SubscriptionHistory(config, filters)
    for row in rows:
        history.add_endpoint(decode_endpoint(row), row["types_changed_at"], row["deleted_at"])
    return history
