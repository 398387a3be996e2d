"""Retries, automatic disabling, and the operational events that report it to the project."""

import time
from collections import Counter

from tests.support.outcomes import get_outcomes, parse_unix_seconds, wait_for_terminal_deliveries
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.core.endpoint_health import Health
from tidings.storage import endpoint_health

OPERATIONAL_TYPES = [f"tidings.endpoint.{transition}" for transition in ("failing", "recovered", "disabled")]


def get_transitions(mock_endpoint):
    """Return (endpoint id, transition) for each operational event, in publication order per endpoint."""
    bodies = {
        request.id: request.json
        for request in mock_endpoint.requests
        if request.json["type"] in OPERATIONAL_TYPES
    }
    return [
        (body["data"]["endpointId"], body["type"].rpartition(".")[2])
        for body in sorted(bodies.values(), key=lambda body: (body["key"], body["sequence"]))
    ]


async def wait_for_endpoint(tenant, endpoint, **expected):
    async def get_endpoint_if_matching():
        details = await tenant.key.get(f"/v1/endpoints/{endpoint['id']}")
        return expected.items() <= details.items() and details

    return await wait_until(get_endpoint_if_matching, interval=0.1)


async def test_every_failing_status_is_retried(engine, receiver):
    tenant, mock_endpoint = (
        await engine.create_tenant(),
        receiver.create_endpoint(default_response=lambda request: request.json["data"]),
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    attempt_counts = {202: 1, 302: 3, 400: 3, 401: 3, 404: 3, 500: 3}
    await engine.publish("messages", *(tenant.build_message(data=status) for status in attempt_counts))
    await wait_for_terminal_deliveries(engine, endpoint, len(attempt_counts))
    assert Counter(request.json["data"] for request in mock_endpoint.requests) == attempt_counts


async def test_retry_after_extends_the_retry_delay(engine, receiver):
    tenant, mock_endpoint = (
        await engine.create_tenant(),
        receiver.create_endpoint((500, {"Retry-After": "2"})),
    )
    await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message())
    first, second = await mock_endpoint.wait_for_requests(2)
    assert second.at - first.at >= 1.99


async def test_a_410_disables_the_endpoint_with_an_operational_event_and_an_audit_entry(engine, receiver):
    tenant, mock_endpoint, subscriber = (
        await engine.create_tenant(),
        receiver.create_endpoint(410),
        receiver.create_endpoint(),
    )
    await tenant.create_message_endpoint(subscriber, types=OPERATIONAL_TYPES)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message("first"))
    await wait_for_endpoint(tenant, endpoint, enabled=False, autoDisabled=True, lastStatus=410)
    [operational_event] = await subscriber.wait_for_requests()
    assert get_transitions(subscriber) == [(endpoint["id"], "disabled")]
    assert (operational_event.json["data"]["origin"], operational_event.json["data"]["lastStatus"]) == (
        mock_endpoint.origin,
        410,
    )

    async def list_audit_entries():
        path = f"/v1/organizations/{tenant.organization}/audit-log"
        return (await tenant.user.get(path, operation="webhook_endpoint.disable"))["items"]

    [entry] = await wait_until(list_audit_entries)
    assert (entry["resources"][0]["uid"], entry["actor"]["user"]["type"]) == (endpoint["id"], "System")

    await engine.publish("messages", tenant.build_message("while_off"))
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"enabled": True})
    await engine.publish("messages", tenant.build_message("again"))
    await wait_for_terminal_deliveries(engine, endpoint, 3)
    assert [request.json["type"] for request in mock_endpoint.requests] == ["first", "again"]


async def test_five_days_without_a_success_disable_an_endpoint_and_four_do_not(new_engine, receiver):
    engine, mock_endpoint, endpoints = await new_engine(), receiver.create_endpoint(default_response=500), {}
    await engine.start("api")
    tenant = await engine.create_tenant()
    for days in 4, 5:
        endpoints[days] = await tenant.create_message_endpoint(mock_endpoint)
        health = Health(failing_since=clock.get_time_ms() - days * clock.DAY_MS)
        await endpoint_health.save_health(engine.db, {endpoints[days]["id"]: health})
    await engine.start("sequencer", "fanout", "sender")
    await engine.publish("messages", tenant.build_message())
    await wait_for_endpoint(tenant, endpoints[5], enabled=False, disabledReason="failing_too_long")
    assert (await wait_for_endpoint(tenant, endpoints[4], consecutiveFailures=3))["enabled"]


async def test_failing_and_recovered_are_each_published_once_per_transition(engine, receiver):
    tenant, mock_endpoint, subscriber, started_at = (
        await engine.create_tenant(),
        receiver.create_endpoint(),
        receiver.create_endpoint(),
        time.time(),
    )
    await tenant.create_message_endpoint(subscriber, types=OPERATIONAL_TYPES)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    for round_number, status in enumerate([500, 200, 500, 200], 1):
        mock_endpoint.default_response = status
        await engine.publish("messages", *[tenant.build_message()] * 5)
        await wait_for_terminal_deliveries(engine, endpoint, 5 * round_number)
        await subscriber.wait_for_requests(round_number)
    assert {request.json["type"] for request in mock_endpoint.requests} == {"invoice.paid"}
    assert get_transitions(subscriber) == [
        (endpoint["id"], transition) for transition in ("failing", "recovered") * 2
    ]
    assert started_at < parse_unix_seconds(subscriber.requests[0].json["data"]["failingSince"]) < time.time()


async def test_two_flapping_endpoints_subscribed_to_each_other_cause_no_feedback_loop(engine, receiver):
    """Each endpoint accepts operational events while it rejects messages, and the reverse."""
    tenant, mock_endpoints = (
        await engine.create_tenant(),
        [receiver.create_endpoint(), receiver.create_endpoint()],
    )
    pair = [
        await tenant.create_message_endpoint(mock_endpoint, types=["invoice.*", *OPERATIONAL_TYPES])
        for mock_endpoint in mock_endpoints
    ]
    for round_number, status in enumerate([500, 200, 500, 200], 1):
        opposite_status = 700 - status
        for mock_endpoint in mock_endpoints:
            mock_endpoint.default_response = (
                lambda request, own_status=status, opposite_status=opposite_status: (
                    opposite_status if request.json["type"] in OPERATIONAL_TYPES else own_status
                )
            )
        await engine.publish("messages", tenant.build_message())
        for endpoint in pair:
            await wait_for_terminal_deliveries(
                engine, endpoint, 3 * round_number
            )  # the message and one operational event per endpoint

    # Any operational event caused by the rounds above would be published before these.
    for mock_endpoint in mock_endpoints:
        mock_endpoint.default_response = 410
    await engine.publish("messages", tenant.build_message())
    for endpoint, other, mock_endpoint in zip(pair, pair[::-1], mock_endpoints, strict=True):

        async def get_counts_if_complete(endpoint=endpoint):
            counts = Counter(name for name, _ in await get_outcomes(engine, endpoint, 15))
            return counts[OPERATIONAL_TYPES[2]] == 2 and counts

        assert await wait_until(get_counts_if_complete) == {
            "invoice.paid": 5,
            OPERATIONAL_TYPES[0]: 4,
            OPERATIONAL_TYPES[1]: 4,
            OPERATIONAL_TYPES[2]: 2,
        }
        assert get_transitions(mock_endpoint)[:4] == [
            (other["id"], transition) for transition in ("failing", "recovered") * 2
        ]
