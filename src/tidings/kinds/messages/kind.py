"""The `Kind` for messages: routing, signing and retry policy."""

from http import HTTPStatus

from tidings.core.activation import is_published_before
from tidings.core.clock import DAY_MS
from tidings.core.config import Config, Endpoint
from tidings.core.endpoint_health import DisableRule
from tidings.core.events import Event
from tidings.core.kind import Kind
from tidings.core.signing import sign_standard_webhooks
from tidings.kinds.messages import operational_events, record, reducer, test_event
from tidings.kinds.messages.event_types import matches_type
from tidings.kinds.messages.formats import FORMATS


def get_timing_skip_reason(event: Event, endpoint: Endpoint) -> str | None:
    return "before_enabled" if is_published_before(event, endpoint, endpoint.enabled_at) else None


def get_filter_skip_reason(event: Event, endpoint: Endpoint, config: Config) -> str | None:
    if event.endpoint is not None:  # a test event needs no subscription
        return None
    if not matches_type(endpoint.types, event.type):
        return "not_subscribed"
    if event.is_operational and event.subject == operational_events.get_message_key(endpoint):
        return "about_itself"
    return None


MESSAGES = Kind(
    name=record.NAME,
    parse_record=record.parse_record,
    reduce_record=reducer.reduce_record,
    apply_api_key_scope=record.apply_api_key_scope,
    build_test_event=test_event.build_test_event,
    find_candidate_endpoints=lambda event, config: config.get_owner_endpoints(record.NAME, event.owner),
    get_timing_skip_reason=get_timing_skip_reason,
    get_filter_skip_reason=get_filter_skip_reason,
    allows_any_port=True,
    sign_request=sign_standard_webhooks,
    formats=FORMATS,
    timeout_seconds=15,
    retry_delays=(5, 60, 300, 1800, *(hours * 3600 for hours in (2, 5, 10, 14, 18, 20))),
    is_retryable_status=lambda status: status != HTTPStatus.GONE,
    honours_retry_after=lambda status: True,
    has_fixed_schedule=False,
    stores_response_bodies=True,
    ttl_ms=7 * DAY_MS,
    disable_rule=DisableRule(max_failure_duration_ms=5 * DAY_MS, status_codes={HTTPStatus.GONE}),
    build_health_events=operational_events.build_health_events,
)
