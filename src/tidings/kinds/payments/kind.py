"""The `Kind` for payments: routing, signing and retry policy."""

from tidings.core.activation import MAX_PRODUCER_LAG_MS, is_published_before
from tidings.core.clock import DAY_MS
from tidings.core.config import Config, Endpoint
from tidings.core.events import Event
from tidings.core.kind import Kind
from tidings.kinds.payments.event_types import NAME
from tidings.kinds.payments.parser import apply_api_key_scope, parse_record
from tidings.kinds.payments.reducer import reduce_record
from tidings.kinds.payments.signing import build_signature_headers
from tidings.kinds.payments.test_event import build_test_event


def find_candidate_endpoints(event: Event, config: Config) -> list[Endpoint]:
    return [
        endpoint
        for endpoint in config.get_owner_endpoints(NAME, event.owner)
        if endpoint.policy_id in (None, event.policy)
    ]


def get_timing_skip_reason(event: Event, endpoint: Endpoint) -> str | None:
    if is_published_before(event, endpoint, endpoint.created_at):
        return "created_before_endpoint"
    # The endpoint existed at `log_append_time`, even if clock skew makes `endpoint.created_at` later.
    existed_at = min(endpoint.created_at, event.log_append_time)
    return "created_before_endpoint" if event.created_at + MAX_PRODUCER_LAG_MS < existed_at else None


PAYMENTS = Kind(
    name=NAME,
    parse_record=parse_record,
    reduce_record=reduce_record,
    apply_api_key_scope=apply_api_key_scope,
    build_test_event=build_test_event,
    allows_position_ids=False,
    find_candidate_endpoints=find_candidate_endpoints,
    get_timing_skip_reason=get_timing_skip_reason,
    has_policies=True,
    requires_origin_approval=True,
    sign_request=build_signature_headers,
    timeout_seconds=10,
    retry_delays=tuple(10 * 4**exponent for exponent in range(7)),
    honours_retry_after=lambda status: status in {429, 503},
    ttl_ms=DAY_MS,
    # Cap `created_at` at `log_append_time`, because the producer's clock may be ahead.
    get_ttl_start=lambda event: min(event.created_at, event.log_append_time),
)
