"""Endpoint selection for an event, and the checks before a delivery is sent."""

import pytest
from msgspec.structs import replace

from tests.support.factories import NOW, make_endpoint, reduce_to_event
from tidings.core import routing
from tidings.core.clock import DAY_MS
from tidings.core.config import Config
from tidings.core.endpoint_options import EndpointOptions
from tidings.core.filters import Document
from tidings.core.markers import Marker
from tidings.core.routing import evaluate_filters, get_skip_reason, get_terminal_state
from tidings.kafka.topology import ENDPOINTS_PER_PARTITION, generate_endpoint_id, get_partition
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.payments.kind import PAYMENTS
from tidings.pipeline.fanout.router import Router

EVENT = reduce_to_event(PAYMENTS, {"projectId": "p", "paymentId": "pay_1", "type": "payment.created"})
ACTIVE_ENDPOINT = make_endpoint(PAYMENTS, "project:p")


def make_config(*endpoints):
    config = Config(origins={ACTIVE_ENDPOINT.origin})
    for target in endpoints:
        config.add_endpoint(target)
    return config


def build_groups(router, event, config):
    plan = router.get_plan(event, config)
    return router.route_event(event, plan, list(evaluate_filters(event, plan.filtered_endpoints)))


def route_event(event, config, router=None):
    groups = build_groups(router or Router(1), event, config)
    return [delivery for _, group in groups for delivery in group.build_deliveries()]


def test_each_endpoint_in_scope_gets_a_distinct_deterministic_delivery():
    config = make_config(
        ACTIVE_ENDPOINT,
        replace(ACTIVE_ENDPOINT, internal_id="policy", policy_id="default", generation=3),
        replace(ACTIVE_ENDPOINT, internal_id="other policy", policy_id="payroll"),
        replace(ACTIVE_ENDPOINT, internal_id="other project", owner="project:q"),
        replace(ACTIVE_ENDPOINT, internal_id="other kind", kind=MESSAGES.name),
    )
    first, second = deliveries = route_event(EVENT, config)
    assert [(delivery.endpoint, delivery.generation) for delivery in deliveries] == [("e1", 0), ("policy", 3)]
    assert (first.event, first.skipped, first.trigger, first.expires_at) == (
        EVENT,
        None,
        "event",
        NOW + DAY_MS,
    )
    assert first.id != second.id
    assert route_event(EVENT, config) == deliveries


@pytest.mark.parametrize(
    ("fields", "reason", "blocks_replay"),
    [
        ({"enabled": False}, "endpoint_disabled", True),
        ({"origin": "https://new.example.com"}, "awaiting_activation", True),
        ({"created_at": NOW + 1}, "created_before_endpoint", False),
    ],
)
def test_a_skipped_delivery_has_a_reason_and_no_body(fields, reason, blocks_replay):
    config = make_config(target := replace(ACTIVE_ENDPOINT, **fields))
    [delivery] = route_event(EVENT, config)
    assert (delivery.skipped, bytes(delivery.event.body)) == (reason, b"null")
    assert get_skip_reason(PAYMENTS, EVENT, target, config) == (reason if blocks_replay else None)


def test_a_test_event_ignores_timestamps_and_is_routed_only_to_its_endpoint():
    other = replace(ACTIVE_ENDPOINT, internal_id="other")
    config = make_config(replace(ACTIVE_ENDPOINT, created_at=NOW + 1), other)
    test_event = PAYMENTS.build_test_event(ACTIVE_ENDPOINT, config, NOW)
    assert [
        (delivery.endpoint, delivery.trigger, delivery.skipped)
        for delivery in route_event(test_event, config)
    ] == [("e1", "ping", None)]
    assert route_event(test_event, make_config(other)) == []


@pytest.mark.parametrize(
    ("endpoints", "now", "expected"),
    [
        ([ACTIVE_ENDPOINT], NOW + DAY_MS - 1, None),
        ([ACTIVE_ENDPOINT], NOW + DAY_MS, ("expired", "too_old")),
        ([], NOW, ("cancelled", "endpoint_deleted")),
        ([replace(ACTIVE_ENDPOINT, enabled=False, generation=1)], NOW, ("disabled", "endpoint_disabled")),
        ([replace(ACTIVE_ENDPOINT, generation=1)], NOW, ("disabled", "endpoint_disabled")),
        ([replace(ACTIVE_ENDPOINT, paused=True, origin="https://withdrawn.example.com")], NOW, None),
    ],
    ids=["unexpired", "expired", "deleted", "disabled", "re-enabled", "paused"],
)
def test_the_terminal_state_of_a_pending_delivery(endpoints, now, expected):
    [delivery] = route_event(EVENT, make_config(ACTIVE_ENDPOINT))
    assert get_terminal_state(PAYMENTS, delivery, make_config(*endpoints), now) == expected


def test_a_cancellation_terminates_a_delivery_but_not_a_later_replay():
    config = make_config(ACTIVE_ENDPOINT)
    [delivery] = route_event(EVENT, config)
    config.markers.add(Marker(id="m", action="cancel", issued_at=NOW + 5, until=NOW + 5))
    assert get_terminal_state(PAYMENTS, delivery, config, NOW + 9) == ("cancelled", "cancelled_by_operator")
    assert get_terminal_state(PAYMENTS, replace(delivery, issued_at=NOW + 6), config, NOW + 9) is None


def test_the_event_type_filter_is_checked_again_before_sending():
    event = reduce_to_event(MESSAGES, {"projectId": "p", "type": "invoice.paid", "data": 1})
    before, after = (
        make_config(make_endpoint(MESSAGES, "project:p", types=[name])) for name in ("invoice.*", "user.*")
    )
    [delivery] = route_event(event, before)
    assert get_terminal_state(MESSAGES, delivery, before, NOW) is None
    assert get_terminal_state(MESSAGES, delivery, after, NOW) == ("skipped", "not_subscribed")


def test_an_event_has_one_group_for_each_partition_and_none_for_an_unsubscribed_endpoint():
    event = reduce_to_event(MESSAGES, {"projectId": "p", "type": "invoice.paid", "data": 1})
    endpoints = [
        make_endpoint(MESSAGES, "project:p", types=["user.*" if index % 4 else "invoice.*"])
        for index in range(2 * ENDPOINTS_PER_PARTITION)
    ]
    for index, endpoint in enumerate(endpoints):
        endpoints[index] = replace(endpoint, internal_id=generate_endpoint_id("project:p", index, 12))
    groups = dict(build_groups(Router(12), event, make_config(*endpoints)))
    assert len(groups) == 2
    assert {
        (partition, recipient.endpoint) for partition in groups for recipient in groups[partition].endpoints
    } == {(get_partition(endpoint.internal_id, 12), endpoint.internal_id) for endpoint in endpoints[::4]}


def test_a_cached_route_is_checked_against_each_events_time():
    config, router = make_config(replace(ACTIVE_ENDPOINT, created_at=NOW + 1)), Router(1)
    later_event = replace(EVENT, log_append_time=NOW + DAY_MS, created_at=NOW + DAY_MS)
    reasons = [route_event(event, config, router)[0].skipped for event in (later_event, EVENT, later_event)]
    assert reasons == [None, "created_before_endpoint", None]


def test_100_filters_parse_an_event_once_and_an_excluded_endpoint_gets_no_delivery(monkeypatch):
    parsed_bodies = []
    monkeypatch.setattr(routing, "Document", lambda body: parsed_bodies.append(body) or Document(body))
    plain = make_endpoint(MESSAGES, "project:p")
    filtered = [
        replace(
            plain, internal_id=str(limit), options=EndpointOptions(filter=f'{{"data":{{"$gt":{limit}}}}}')
        )
        for limit in range(100)
    ]

    def list_recipients(data, *endpoints):
        event = reduce_to_event(MESSAGES, {"projectId": "p", "type": "t", "data": data})
        return [delivery.endpoint for delivery in route_event(event, make_config(*endpoints))]

    assert list_recipients(2, plain) == [plain.internal_id]
    assert not parsed_bodies
    assert list_recipients(2, plain, *filtered) == [plain.internal_id, "0", "1"]
    assert len(parsed_bodies) == 1
    event = reduce_to_event(MESSAGES, {"projectId": "p", "type": "t", "data": 0})
    assert not list(build_groups(Router(1), event, make_config(*filtered)))
