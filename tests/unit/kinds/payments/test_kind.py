import pytest
from msgspec.structs import replace

from tests.support.factories import decode_body
from tests.support.payment_producer import NOW, PaymentProducer
from tidings.core.clock import DAY_MS, HOUR_MS
from tidings.core.config import Config, Endpoint
from tidings.kinds.payments.attribution import Attribution, Evidence, infer_scope
from tidings.kinds.payments.kind import PAYMENTS

ENDPOINT = Endpoint(
    internal_id="wide",
    id="wh_1",
    kind="payments",
    owner="project:prj",
    url="https://shop.example/hook",
    origin="https://shop.example",
    encrypted_credentials=b"",
    created_at=NOW,
)
(EVENT,) = PaymentProducer().send("created").events


@pytest.mark.parametrize(
    ("policy", "expected_ids"), [("default", {"wide", "default"}), ("eu", {"wide", "eu"}), ("us", {"wide"})]
)
def test_an_event_is_for_its_policys_endpoints_and_the_project_wide_ones(policy, expected_ids):
    config = Config()
    config.add_endpoint(ENDPOINT)
    config.add_endpoint(replace(ENDPOINT, internal_id="default", policy_id="default"))
    config.add_endpoint(replace(ENDPOINT, internal_id="eu", policy_id="eu", enabled=False))
    config.add_endpoint(replace(ENDPOINT, internal_id="other project", owner="project:other"))
    config.add_endpoint(replace(ENDPOINT, internal_id="other kind", kind="messages"))
    assert {
        candidate.internal_id
        for candidate in PAYMENTS.find_candidate_endpoints(replace(EVENT, policy=policy), config)
    } == expected_ids


@pytest.mark.parametrize(
    ("created_offset_ms", "append_offset_ms", "is_skipped"),
    [
        (0, 0, False),
        (-5000, 1, False),
        (-5001, 1, True),
        (-1, -1, True),
        (HOUR_MS, -1, True),
        (HOUR_MS, 1, False),
    ],
)
def test_an_endpoint_must_have_existed_when_the_event_was_created(
    created_offset_ms, append_offset_ms, is_skipped
):
    event = replace(EVENT, created_at=NOW + created_offset_ms, log_append_time=NOW + append_offset_ms)
    assert PAYMENTS.get_timing_skip_reason(event, ENDPOINT) == (
        "created_before_endpoint" if is_skipped else None
    )


def test_an_event_still_queued_when_its_endpoint_is_activated_is_not_skipped():
    assert PAYMENTS.get_timing_skip_reason(EVENT, replace(ENDPOINT, enabled_at=NOW + HOUR_MS)) is None


def test_an_origin_needs_approval():
    assert not PAYMENTS.is_approved(ENDPOINT, Config())
    assert PAYMENTS.is_approved(ENDPOINT, Config(origins={ENDPOINT.origin}))


@pytest.mark.parametrize(
    ("created_offset_ms", "expiry_offset_ms"),
    [(0, DAY_MS), (-23 * HOUR_MS, HOUR_MS), (3650 * DAY_MS, DAY_MS)],
)
def test_a_delivery_expires_a_day_after_its_event_even_if_the_event_is_dated_in_the_future(
    created_offset_ms, expiry_offset_ms
):
    assert (
        PAYMENTS.get_ttl_start(replace(EVENT, created_at=NOW + created_offset_ms)) + PAYMENTS.ttl_ms
        == NOW + expiry_offset_ms
    )


def test_every_failure_is_retried_for_eight_attempts_that_fit_in_a_day():
    assert all(PAYMENTS.is_retryable_status(status) for status in range(300, 600))
    assert PAYMENTS.retry_delays == (10, 40, 160, 640, 2560, 10240, 40960)
    assert sum(PAYMENTS.retry_delays) * 1.2 + 8 * PAYMENTS.timeout_seconds < DAY_MS / 1000


def test_retry_after_applies_only_to_429_and_503():
    assert set(filter(PAYMENTS.honours_retry_after, range(100, 600))) == {429, 503}


def test_a_test_event_is_clearly_marked_has_version_1_and_is_for_one_endpoint():
    event = PAYMENTS.build_test_event(ENDPOINT, Config(), NOW)
    assert (event.endpoint, event.owner, event.version) == ("wide", "project:prj", 1)
    assert decode_body(event) == {
        "id": event.id,
        "type": "webhook.test",
        "version": 1,
        "createdAt": "2027-01-15T08:00:00.000Z",
        "projectId": "prj",
        "data": {"test": True, "endpointId": "wh_1", "version": 1},
    }


def test_two_test_events_of_one_millisecond_differ():
    assert (
        PAYMENTS.build_test_event(ENDPOINT, Config(), NOW).id
        != PAYMENTS.build_test_event(ENDPOINT, Config(), NOW).id
    )


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("signed_in", [True, False])
def test_an_endpoint_that_no_key_could_have_created_stays_project_wide(enabled, signed_in):
    evidence = Evidence(frozenset(), signed_in)
    assert infer_scope(evidence, enabled=enabled, version=4) == Attribution(enabled=enabled, version=4)


@pytest.mark.parametrize("enabled", [True, False])
def test_an_endpoint_that_only_one_policys_keys_could_have_created_takes_that_policy(enabled):
    assert infer_scope(Evidence(frozenset({"eu"}), False), enabled=enabled, version=4) == Attribution(
        enabled=enabled, version=4, policy_id="eu", operation="webhook.policy_scope_assigned"
    )


@pytest.mark.parametrize(
    "evidence", [Evidence(frozenset({"eu"}), True), Evidence(frozenset({"eu", "us"}), False), None]
)
def test_an_endpoint_with_ambiguous_evidence_is_disabled_for_review(evidence):
    assert infer_scope(evidence, enabled=True, version=4) == Attribution(
        enabled=False, version=5, scope_review_required=True, operation="webhook.scope_review_required"
    )
