"""The `ordered` option, on the shared engine."""

import asyncio
import random

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.operations_log import wait_for_log_entries
from tests.support.order_checker import OrderChecker, get_position
from tests.support.receiver import HANG
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.storage.backlog_queues import HEAD_OFFSET


def build_messages(tenant, keys, count):
    return [tenant.build_message(key=key) for _ in range(count) for key in keys]


def fail_first_attempts(share, seed=1):
    """Return a response function that fails a random `share` of the events, once each."""
    generator, seen_ids = random.Random(seed), set()

    def respond(request):
        is_first_attempt = request.id not in seen_ids
        seen_ids.add(request.id)
        return 500 if is_first_attempt and generator.random() < share else 200

    return respond


async def wait_for_rows(engine, endpoint, count, condition="true"):
    query = f"select count(*) = $2 from backlog where endpoint = $1 and {condition}"
    await wait_until(lambda: engine.db.fetchval(query, endpoint["id"], count))


async def test_each_key_is_in_order_through_retries_a_spill_and_a_pause(engine, receiver):
    tenant, checker = await engine.create_tenant(), OrderChecker()
    mock_endpoint = receiver.create_endpoint(
        default_response=checker.wrap_response(fail_first_attempts(0.02))
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint, ordered=True)
    assert endpoint["ordered"] is True
    keys = [f"key-{index}" for index in range(100)]

    await engine.publish("messages", *build_messages(tenant, keys, 12))  # more than fit in memory
    await mock_endpoint.wait_for_requests(100)
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/pause")
    await engine.publish("messages", *build_messages(tenant, keys, 2))
    await wait_until(
        lambda: engine.db.fetchval("select count(*) >= 200 from backlog where endpoint = $1", endpoint["id"])
    )
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/resume")
    await engine.publish("messages", *build_messages(tenant, keys, 2))

    await wait_until(lambda: checker.violations or checker.acknowledged_count == 1600)
    assert checker.violations == []
    await wait_for_rows(engine, endpoint, 0)
    assert len(mock_endpoint.requests) > 1600


async def test_a_stuck_key_holds_only_itself_until_the_tenant_cancels_its_delivery(engine, receiver):
    tenant = await engine.create_tenant()
    mock_endpoint = receiver.create_endpoint(
        default_response=lambda request: 500 if request.json["data"] == "poison" else 200
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint, ordered=True, retryDelays=[3600])
    poison = tenant.build_message(key="stuck", data="poison")
    await engine.publish("messages", poison, poison, *build_messages(tenant, ["stuck"], 2))
    await wait_for_rows(engine, endpoint, 4)
    await engine.publish("messages", tenant.build_message(key="other"), tenant.build_message())
    await tenant.wait_for_deliveries(endpoint, "delivered", 2)
    pending = await tenant.wait_for_deliveries(endpoint, "pending", 4)
    assert [request.json.get("key") for request in mock_endpoint.requests].count("stuck") == 1

    [first] = [delivery for delivery in pending if delivery["blockedBy"] is None]
    blocked = [delivery for delivery in pending if delivery["blockedBy"] == first["id"]]
    assert (first["lastStatus"], len(blocked)) == (500, 3)
    trace = await engine.operator.get(f"/admin/v1/trace/{blocked[0]['id']}")
    [traced] = trace["events"][0]["deliveries"]
    assert (traced["reason"], traced["blockedBy"]) == ("blocked", first["id"])

    # A resend keeps its position, and the cancellation unblocks the second delivery, which also fails.
    await tenant.key.post(f"/v1/deliveries/{blocked[0]['id']}/resend")
    await wait_for_rows(engine, endpoint, 1, "run = 1")
    response = await tenant.key.post(f"/v1/deliveries/{first['id']}/cancel")
    assert response == {"deliveryId": first["id"], "eventId": first["eventId"]}
    [cancelled] = await tenant.wait_for_deliveries(endpoint, "cancelled", 1)
    assert (cancelled["id"], cancelled["reason"]) == (first["id"], "cancelled_by_tenant")
    assert await tenant.key.post(f"/v1/deliveries/{first['id']}/cancel") == response
    [entry] = await wait_for_log_entries(
        engine, operation="webhook_endpoint.delivery_cancel", target=endpoint["id"]
    )
    assert (entry["actor"]["id"], entry["details"]) == (tenant.key.id, {"delivery_id": first["id"]})

    async def is_in_audit_log():
        log = await tenant.user.get(f"/v1/organizations/{tenant.organization}/audit-log")
        return "webhook_endpoint.delivery_cancel" in [item["api"]["operation"] for item in log["items"]]

    await wait_until(is_in_audit_log, interval=0.1)
    await wait_for_rows(engine, endpoint, 1, "attempts = 1 and sequence = 2")

    pending = await tenant.wait_for_deliveries(endpoint, "pending", 3)
    blocked = next(delivery for delivery in pending if delivery["blockedBy"])
    dashboard, path = DashboardClient(engine), f"{get_section_path(tenant, 'messages')}/deliveries"
    async with dashboard.http:
        await dashboard.submit(await create_sign_in_link(engine, tenant.user_id))
        page = await dashboard.get(f"{path}/{blocked['id']}")
        assert f"{path}/{blocked['blockedBy']}" in [link["href"] for link in page.find_all("a")]
        action = f"{path}/{blocked['blockedBy']}/cancel"
        assert action in [form["action"] for form in page.find_all("form")]
        assert (await dashboard.request("POST", action, data=page.hidden_fields)).status == 200
    delivered = await tenant.wait_for_deliveries(endpoint, "delivered", 4)
    stuck_requests = [request for request in mock_endpoint.requests if request.json.get("key") == "stuck"]
    assert [request.json["sequence"] for request in stuck_requests] == [1, 2, 3, 4]
    response = await tenant.key.call("POST", f"/v1/deliveries/{delivered[0]['id']}/cancel")
    assert response.status_and_code == (409, "DELIVERY_NOT_PENDING")

    mock_endpoint.default_response = 200
    await tenant.key.post(f"/v1/deliveries/{first['id']}/resend")
    await tenant.wait_for_deliveries(endpoint, "delivered", 5)


async def test_turning_the_option_on_and_off_while_deliveries_wait(engine, receiver):
    tenant, checker = await engine.create_tenant(), OrderChecker()
    mock_endpoint = receiver.create_endpoint(
        default_response=checker.wrap_response(
            lambda request: HANG if get_position(request.json)[0] == "slow" else 200
        )
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    path, keys = f"/v1/endpoints/{endpoint['id']}", ["a", "b", "c"]
    await engine.publish("messages", tenant.build_message(key="slow"))
    await wait_until(lambda: mock_endpoint.hanging_count)
    await tenant.key.post(f"{path}/pause")
    await engine.publish("messages", *build_messages(tenant, [*keys, "slow"], 30))
    await wait_for_rows(engine, endpoint, 121)

    await tenant.key.patch(path, {"ordered": True})
    await tenant.key.post(f"{path}/resume")
    await engine.publish("messages", *build_messages(tenant, keys, 10))
    await wait_until(lambda: checker.violations or checker.acknowledged_count == 120)
    assert (checker.violations, mock_endpoint.hanging_count) == ([], 1)
    await wait_for_rows(engine, endpoint, 31, f"queue >= {HEAD_OFFSET}")

    await tenant.key.patch(path, {"ordered": False})
    await wait_until(lambda: mock_endpoint.hanging_count > 1)
    mock_endpoint.default_response = 200
    mock_endpoint.release()
    await wait_for_rows(engine, endpoint, 0)
    assert len({request.id for request in mock_endpoint.requests}) == 151


async def test_a_dead_delivery_unblocks_its_key_and_a_replay_is_in_order(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(default_response=500)
    since = clock.format_rfc3339(clock.get_time_ms() - clock.HOUR_MS)
    endpoint = await tenant.create_message_endpoint(mock_endpoint, ordered=True, retryDelays=[])
    await engine.publish("messages", *build_messages(tenant, ["a", "b"], 20))
    await tenant.wait_for_deliveries(endpoint, "dead", 40)
    for key in "ab":
        sequences = [
            request.json["sequence"] for request in mock_endpoint.requests if request.json["key"] == key
        ]
        assert sequences == list(range(1, 21))

    mock_endpoint.default_response = (checker := OrderChecker()).wrap_response()
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/replay", {"since": since})
    await wait_until(lambda: checker.violations or checker.acknowledged_count == 40)
    assert checker.violations == []


async def test_a_replay_follows_the_versions_of_a_key_whose_timestamps_are_in_reverse_order(engine, receiver):
    tenant, mock_endpoint, count = await engine.create_tenant(), receiver.create_endpoint(), 6
    endpoint = await tenant.create_message_endpoint(mock_endpoint, ordered=True)
    for _ in range(count):
        await engine.publish("messages", tenant.build_message(key="a"))
    deliveries = await tenant.wait_for_deliveries(endpoint, "delivered", count)
    assert len({delivery["id"][:13] for delivery in deliveries}) > 2  # ids differ in their timestamp
    # Forwarding from several partitions can cause this order. The bodies keep their `sequence`.
    query = "update events set version = $2 - version where id = any($1::text[]::uuid[]) returning id"
    event_ids = [request.id for request in mock_endpoint.requests]
    assert len(await engine.db.fetch(query, event_ids, count + 1)) == count

    request = {"endpoint": endpoint["id"], "states": ["delivered"], "rate": 10, "yes": True}
    await engine.operator.post("/admin/v1/replays", request)
    requests = await mock_endpoint.wait_for_requests(2 * count)
    assert [request.id for request in requests[count:]] == event_ids[::-1]


async def test_a_payment_webhook_can_be_ordered_and_an_audit_webhook_cannot(engine, receiver):
    tenant, checker = await engine.create_tenant(), OrderChecker()
    mock_endpoint = receiver.create_endpoint(default_response=checker.wrap_response(fail_first_attempts(0.5)))
    _, response = await asyncio.gather(
        tenant.create_payment_webhook(mock_endpoint, ordered=True),
        tenant.user.call(
            "POST",
            f"/v1/organizations/{tenant.organization}/webhooks",
            {"url": mock_endpoint.url, "events": "all", "ordered": True},
        ),
    )
    assert response.status == 400 and "ordered" in response.json["error"]["message"]
    types = "created", "submitted", "completed"
    await engine.publish(
        "payments", *(tenant.build_payment(f"pay_{index}", type_) for type_ in types for index in range(10))
    )
    await wait_until(lambda: checker.violations or checker.acknowledged_count == 30)
    assert checker.violations == []
