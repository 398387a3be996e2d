"""Routes an event: builds one delivery group for each partition that has a recipient of the event."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from tidings.core.activation import MAX_CLOCK_SKEW_MS
from tidings.core.cache import TwoGenerationCache
from tidings.core.config import Config, Endpoint
from tidings.core.events import DeliveryGroup, Event, Recipient
from tidings.core.routing import FILTERED_OUT, FilterResult, find_recipients
from tidings.kafka.topology import get_partition
from tidings.kinds.registry import KINDS

MAX_CACHED_RECIPIENTS = 100_000

_NO_BODY = Raw(b"null")


class _Route(NamedTuple):
    """The endpoints on one partition that are in scope for an event and subscribe to it."""

    partition: int
    endpoints: list[Endpoint]
    # One recipient for each of `endpoints`. `route_event` later adds the skip reasons that depend on the
    # event's timestamps, such as an event that is older than the endpoint.
    recipients: list[Recipient]
    timing_checks_until: int  # `route_event` checks the timestamps only of events at or before this time


class RoutePlan(NamedTuple):
    """An event's routes before filters are evaluated. Events with the same cache key share one plan."""

    routes: list[_Route]
    filtered_endpoints: list[Endpoint]  # the endpoints of `routes` whose `filter` must be evaluated


def _apply_filter_results(routes: list[_Route], results: Iterable[FilterResult]) -> Iterator[_Route]:
    """Yield `routes` without the endpoints whose filter excludes the event. Omit each route left empty."""
    if not (reasons := {internal_id: reason for internal_id, reason in results if reason}):
        yield from routes
        return
    for route in routes:
        endpoints, recipients = [], []
        for endpoint, recipient in zip(route.endpoints, route.recipients, strict=True):
            if (reason := reasons.get(recipient.endpoint)) != FILTERED_OUT:
                endpoints.append(endpoint)
                recipients.append(replace(recipient, skipped=reason) if reason else recipient)
        if recipients:
            yield _Route(route.partition, endpoints, recipients, route.timing_checks_until)


class Router:
    """Caches route plans, to avoid an endpoint lookup for every event. Filter results are not cached.

    Call `clear_cache` after every configuration change, because the cached routes become stale.
    """

    def __init__(self, partition_count: int) -> None:
        self._partition_count = partition_count
        self.clear_cache()

    def clear_cache(self) -> None:
        self._plans: TwoGenerationCache[object, RoutePlan] = TwoGenerationCache(MAX_CACHED_RECIPIENTS)

    def route_event(
        self, event: Event, plan: RoutePlan, filter_results: Iterable[FilterResult]
    ) -> Iterator[tuple[int, DeliveryGroup]]:
        """Yield (partition, group) pairs. A group's event body is `null` if all recipients are skipped.

        `filter_results` must have the result for each of `plan.filtered_endpoints`.
        """
        kind = KINDS[event.kind]
        for route in _apply_filter_results(plan.routes, filter_results) if filter_results else plan.routes:
            recipients = route.recipients
            if (
                event.endpoint is None
                and min(event.log_append_time, event.created_at) <= route.timing_checks_until
            ):
                recipients = [
                    replace(recipient, skipped=reason)
                    if not recipient.skipped and (reason := kind.get_timing_skip_reason(event, endpoint))
                    else recipient
                    for recipient, endpoint in zip(recipients, route.endpoints, strict=True)
                ]
            is_skipped = recipients[0].skipped and all(recipient.skipped for recipient in recipients)
            group = DeliveryGroup(
                event=replace(event, body=_NO_BODY) if is_skipped else event,
                expires_at=kind.get_expiry_time(event),
                endpoints=recipients,
                trigger="ping" if event.endpoint else "event",
            )
            yield route.partition, group

    def get_plan(self, event: Event, config: Config) -> RoutePlan:
        # Do not cache the plans of test or operational events. These events are rare, and their routes depend
        # on fields that are not in the cache key.
        if event.endpoint or event.is_operational:
            return self._build_plan(event, config)
        key = event.kind, event.owner, event.type, event.policy, event.scheduled
        if (plan := self._plans.get(key)) is None:
            plan = self._build_plan(event, config)
            self._plans.put(key, plan, 1 + sum(len(route.endpoints) for route in plan.routes))
        return plan

    def _build_plan(self, event: Event, config: Config) -> RoutePlan:
        routes = self._build_routes(event, config)
        if event.endpoint:  # a test event bypasses the filter
            return RoutePlan(routes, [])
        endpoints = (endpoint for route in routes for endpoint in route.endpoints)
        return RoutePlan(routes, [endpoint for endpoint in endpoints if endpoint.options.filter])

    def _build_routes(self, event: Event, config: Config) -> list[_Route]:
        by_partition: dict[int, list[tuple[Endpoint, str | None]]] = {}
        for endpoint, skip_reason in find_recipients(KINDS[event.kind], event, config):
            partition = get_partition(endpoint.internal_id, self._partition_count)
            by_partition.setdefault(partition, []).append((endpoint, skip_reason))
        return [
            _Route(
                partition,
                [endpoint for endpoint, _ in pairs],
                [Recipient(endpoint.internal_id, endpoint.generation, reason) for endpoint, reason in pairs],
                max(max(endpoint.created_at, endpoint.enabled_at) for endpoint, _ in pairs)
                + MAX_CLOCK_SKEW_MS,
            )
            for partition, pairs in by_partition.items()
        ]
