"""Selects the endpoints that receive an event, and checks whether a delivery may still be sent."""

from collections.abc import Iterable, Iterator

from tidings.core.config import Config, Endpoint
from tidings.core.events import Delivery, Event, State
from tidings.core.filter_operators import StepLimitError
from tidings.core.filters import Document
from tidings.core.kind import Kind

# The fan-out writes no delivery for these two skip reasons. It writes a skipped delivery for all others.
NOT_SUBSCRIBED = "not_subscribed"
FILTERED_OUT = "filtered_out"

type FilterResult = tuple[str, str | None]  # an endpoint's `internal_id`, and its skip reason if it has one


def find_recipients(kind: Kind, event: Event, config: Config) -> Iterator[tuple[Endpoint, str | None]]:
    """Yield each endpoint in scope that subscribes to `event`, with its result from `get_skip_reason`.

    For a test event, the only endpoint in scope is `event.endpoint`.
    """
    if event.endpoint is None:
        endpoints = kind.find_candidate_endpoints(event, config)
    else:
        endpoints = [config.endpoints[event.endpoint]] if event.endpoint in config.endpoints else []
    for endpoint in endpoints:
        if (skip_reason := get_skip_reason(kind, event, endpoint, config)) != NOT_SUBSCRIBED:
            yield endpoint, skip_reason


def get_skip_reason(kind: Kind, event: Event, endpoint: Endpoint, config: Config) -> str | None:
    """Return the reason not to queue `event` for `endpoint`, or None. The reason also applies to replays."""
    if reason := kind.get_filter_skip_reason(event, endpoint, config):
        return reason
    if not endpoint.enabled:
        return "endpoint_disabled"
    return None if kind.is_approved(endpoint, config) else "awaiting_activation"


def evaluate_filters(event: Event, endpoints: Iterable[Endpoint]) -> Iterator[FilterResult]:
    """Lazily yield the result of each endpoint's `filter` option. The body of `event` is parsed only once."""
    document = None
    for endpoint in endpoints:
        try:
            document = document or Document(event.body)
            reason = None if endpoint.options.compiled_filter.matches(document) else FILTERED_OUT
        except StepLimitError:
            reason = "filter_limit_exceeded"
        except ValueError, RecursionError:  # a malformed item in the `events` topic
            reason = "invalid_event"
        yield endpoint.internal_id, reason


def get_terminal_state(kind: Kind, delivery: Delivery, config: Config, now: int) -> tuple[State, str] | None:
    """Return the terminal state and reason if the pending `delivery` must not be sent, otherwise None."""
    if marker := config.markers.find_terminating_marker(delivery):
        return marker.outcome
    if (endpoint := config.endpoints.get(delivery.endpoint)) is None:
        return "cancelled", "endpoint_deleted"
    if not endpoint.enabled or delivery.generation < endpoint.generation:
        return "disabled", "endpoint_disabled"
    if now >= delivery.expires_at:
        return "expired", "too_old"
    if reason := kind.get_filter_skip_reason(delivery.event, endpoint, config):
        return "skipped", reason
    return None
