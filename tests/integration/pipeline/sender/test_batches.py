"""The `batch` option, on the shared engine."""

import asyncio
import random
from itertools import pairwise

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.order_checker import OrderChecker
from tests.support.waiting import wait_until
from tidings.pipeline.sender.scheduler.batching import MAX_BATCH_BYTES

LONGEST_WAIT_MS = 60_000


def build_option(max_events, max_wait_ms=LONGEST_WAIT_MS):
    return {"maxEvents": max_events, "maxWaitMs": max_wait_ms}


def get_ids(events):
    return sorted(event["id"] for event in events)


def count_items(requests):
    return [len(request.json) for request in requests]


async def publish_messages(tenant, count, **members):
    await tenant.engine.publish("messages", *(tenant.build_message(**members) for _ in range(count)))


async def list_attempt_statuses(tenant, deliveries):
    details = [await tenant.key.get(f"/v1/deliveries/{delivery['id']}") for delivery in deliveries]
    return sorted([attempt["status"] for attempt in detail["attempts"]] for detail in details)


async def test_a_batch_starts_when_it_is_full_or_has_waited_and_a_test_event_does_not_wait(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, batch=build_option(5))
    path = f"/v1/endpoints/{endpoint['id']}"
    assert endpoint["batch"] == build_option(5)
    await publish_messages(tenant, 12)
    await tenant.wait_for_deliveries(endpoint, "delivered", 10)
    assert count_items(mock_endpoint.requests) == [5, 5]

    await tenant.key.post(f"{path}/test")
    await mock_endpoint.wait_for_requests(3)
    await tenant.key.patch(path, {"batch": build_option(5, 300)})
    await publish_messages(tenant, 1)
    requests = await mock_endpoint.wait_for_requests(4)
    assert count_items(requests) == [5, 5, 3, 1]
    item_ids = {item["id"] for request in requests for item in request.json}
    assert len(item_ids) == 14 and len(item_ids | {request.id for request in requests}) == 18

    await tenant.wait_for_deliveries(endpoint, "delivered", 14)
    trace = await engine.operator.get(f"/admin/v1/trace/{requests[2].id}")
    assert get_ids(trace["events"]) == get_ids(requests[2].json)

    await tenant.key.patch(path, {"batch": None})
    await publish_messages(tenant, 1, data="alone")
    assert (await mock_endpoint.wait_for_requests(5))[-1].json["data"] == "alone"


async def test_each_delivery_spends_its_own_attempts_and_a_failed_batch_counts_once(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(default_response=500)
    endpoint = await tenant.create_message_endpoint(mock_endpoint, batch=build_option(2), retryDelays=[3600])
    await publish_messages(tenant, 2)
    await wait_until(
        lambda: engine.db.fetchval(
            "select count(*) = 2 from backlog where endpoint = $1 and attempts = 1", endpoint["id"]
        )
    )
    path = f"/v1/endpoints/{endpoint['id']}"
    await tenant.key.patch(path, {"batch": build_option(3)})
    await tenant.key.post(f"{path}/pause")
    await publish_messages(tenant, 1)
    await wait_until(
        lambda: engine.db.fetchval("select count(*) = 3 from backlog where endpoint = $1", endpoint["id"])
    )
    await engine.db.execute("update backlog set due_at = 1 where endpoint = $1", endpoint["id"])
    await tenant.key.post(f"{path}/resume")

    dead = await tenant.wait_for_deliveries(endpoint, "dead", 2)
    assert count_items(mock_endpoint.requests) == [2, 3]
    pending = await tenant.wait_for_deliveries(endpoint, "pending", 1)
    assert await list_attempt_statuses(tenant, dead + pending) == [[500], [500, 500], [500, 500]]

    async def get_failure_count():
        view = await tenant.key.get(path)
        return view["lastAttemptAt"] == dead[0]["lastAttemptAt"] and view["consecutiveFailures"]

    assert await wait_until(get_failure_count) == 2

    # The first event is in both batches, and the `webhook-id` selects one.
    for request in mock_endpoint.requests:
        trace = await engine.operator.get(f"/admin/v1/trace/{request.id}")
        assert (get_ids(trace["events"]), trace["truncated"]) == (get_ids(request.json), False)
    unconfirmed = await engine.operator.get(f"/admin/v1/trace/{request.id[:-16]}{'0' * 16}")
    assert (get_ids(unconfirmed["events"]), unconfirmed["truncated"]) == (get_ids(request.json)[:1], True)


async def test_a_failed_audit_batch_is_one_failure(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(default_response=400)
    webhook = await tenant.create_audit_webhook(mock_endpoint, batch=build_option(30))
    await engine.publish("audit", *(tenant.build_audit_record() for _ in range(30)))
    await tenant.wait_for_deliveries(webhook, "dead", 30)

    async def get_failed_view():
        view = await tenant.user.get(f"/v1/organizations/{tenant.organization}/webhooks/{webhook['id']}")
        return view["consecutiveFailures"] and view

    view = await wait_until(get_failed_view)
    assert (view["consecutiveFailures"], view["enabled"]) == (1, True)
    [request] = mock_endpoint.requests
    assert len({item["metadata"]["uid"] for item in request.json}) == 30


async def test_a_413_halves_the_batch_and_spends_an_attempt_only_for_a_single_event(engine, receiver):
    tenant = await engine.create_tenant()
    mock_endpoint = receiver.create_endpoint(
        default_response=lambda request: 413 if len(request.json) > 2 or b"huge" in request.body else 200
    )
    endpoint = await tenant.create_message_endpoint(
        mock_endpoint, batch=build_option(8, 1000), retryDelays=[]
    )
    await engine.publish("messages", *(tenant.build_message(data=data) for data in [*range(7), "huge"]))
    delivered = await tenant.wait_for_deliveries(endpoint, "delivered", 7)
    dead = await tenant.wait_for_deliveries(endpoint, "dead", 1)
    assert await list_attempt_statuses(tenant, delivered + dead) == [[200]] * 7 + [[413]]
    assert count_items(mock_endpoint.requests)[:2] == [8, 4]


async def test_a_batch_is_at_most_1_mib_after_rendering_and_the_rate_limit_counts_requests(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(
        mock_endpoint,
        batch=build_option(12, 500),
        format="cloudevents",
        template=["{{data}}"] * 2,
        rateLimit=5,
    )
    await publish_messages(tenant, 12, data="x" * 100_000)
    await tenant.wait_for_deliveries(endpoint, "delivered", 12)
    requests = mock_endpoint.requests
    assert (sum(count_items(requests)), max(count_items(requests))) == (12, 5)
    assert max(len(request.body) for request in requests) <= MAX_BATCH_BYTES
    assert {request.headers["Content-Type"] for request in requests} == {"application/cloudevents-batch+json"}
    starts = await engine.db.fetch(
        "select distinct at from deliveries where endpoint = $1 order by at", endpoint["id"]
    )
    assert len(starts) == len(requests)
    assert starts[-1][0] - starts[0][0] >= 100 * (len(starts) - 1)


async def test_an_ordered_batch_keeps_each_key_in_order_through_failures_and_413s(engine, receiver):
    tenant, checker, generator = await engine.create_tenant(), OrderChecker(), random.Random(1)
    mock_endpoint = receiver.create_endpoint(
        default_response=checker.wrap_response(
            lambda request: 413 if len(request.json) > 30 else 500 if generator.random() < 0.1 else 200
        )
    )
    await tenant.create_message_endpoint(
        mock_endpoint, ordered=True, batch=build_option(50, 50), retryDelays=[1] * 20
    )
    await engine.publish(
        "messages", *(tenant.build_message(key=key) for _ in range(60) for key in "abcdefghij")
    )
    await wait_until(lambda: checker.violations or checker.acknowledged_count == 600)
    assert checker.violations == []
    assert any(a["key"] == b["key"] for request in mock_endpoint.requests for a, b in pairwise(request.json))


async def test_an_unusable_option_is_refused_and_the_dashboard_saves_a_usable_one(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    option = build_option(10, 0)
    for members, named_member in (
        ({"batch": build_option(0)}, "maxEvents"),
        ({"batch": build_option(1001)}, "maxEvents"),
        ({"batch": build_option(1, 60_001)}, "maxWaitMs"),
        ({"batch": {"maxEvents": 1}}, "maxWaitMs"),
        ({"batch": option | {"maxBytes": 1}}, "maxBytes"),
        ({"batch": option, "format": "svix"}, "batch"),
        ({"batch": option, "template": {"text": "{{data}}"}}, "batch"),
    ):
        response = await tenant.key.call("POST", "/v1/endpoints", {"url": mock_endpoint.url, **members})
        assert response.status == 400 and named_member in response.json["error"]["message"], members
    endpoint, _ = await asyncio.gather(
        tenant.create_message_endpoint(mock_endpoint),
        tenant.create_message_endpoint(mock_endpoint, batch=option, format="svix", template={"id": "{{id}}"}),
    )

    path, page_path = (
        f"/v1/endpoints/{endpoint['id']}",
        f"{get_section_path(tenant, 'messages')}/endpoints/{endpoint['id']}",
    )
    dashboard = DashboardClient(engine)
    async with dashboard.http:
        await dashboard.submit(await create_sign_in_link(engine, tenant.user_id))
        fields = {
            "url": mock_endpoint.url,
            "ordered": "true",
            "batch.max_events": "10",
            "batch.max_wait_ms": "0",
        }
        page = await dashboard.submit(f"{page_path}/edit", **fields)
        assert "Up to 10 events, within 0 ms" in page.text
        values = {
            tag.get("name"): tag.get("value")
            for tag in (await dashboard.get(f"{page_path}/edit")).find_all("input")
        }
    assert (values["batch.max_events"], values["batch.max_wait_ms"]) == ("10", "0")
    saved = await tenant.key.get(path)
    assert (saved["batch"], saved["ordered"]) == (option, True)
    assert (await tenant.key.call("PATCH", path, {"format": "outpost"})).status == 400
