"""The `Kind` for audit events: routing, signing and retry policy."""

from tidings.core.clock import DAY_MS
from tidings.core.config import ApiKey
from tidings.core.endpoint_health import DisableRule
from tidings.core.errors import ForbiddenError
from tidings.core.kind import Kind
from tidings.core.signing import sign_standard_webhooks
from tidings.kinds.audit import record, reducer, routing, test_event


def _reject_api_key(value: bytes, api_key: ApiKey) -> bytes:
    raise ForbiddenError("FORBIDDEN", "An API key cannot publish audit records; the operator token can.")


AUDIT = Kind(
    name=record.NAME,
    parse_record=record.parse_record,
    reduce_record=reducer.reduce_record,
    apply_api_key_scope=_reject_api_key,
    build_test_event=test_event.build_test_event,
    find_candidate_endpoints=routing.find_candidate_endpoints,
    get_timing_skip_reason=routing.get_timing_skip_reason,
    get_filter_skip_reason=routing.get_filter_skip_reason,
    sign_request=sign_standard_webhooks,
    id_path=("metadata", "uid"),
    timeout_seconds=5,
    retry_delays=(10, 20, 40, 80, 160),
    is_retryable_status=lambda status: status in {408, 429} or 500 <= status <= 599,
    retries_test_events=False,
    retries_private_addresses=False,
    ttl_ms=7 * DAY_MS,
    disable_rule=DisableRule(max_dead_deliveries=25),
)
