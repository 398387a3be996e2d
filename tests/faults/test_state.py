"""Changes to an endpoint that has queued deliveries, and slow receivers."""

import asyncio
import time

from tests.support.receiver import HANG
from tests.support.waiting import wait_until


async def queue_deliveries(engine, mock_endpoint, count=300):
    """Queue `count` deliveries: some in flight, some in memory and the rest in the backlog."""
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", *[tenant.build_message()] * count)
    await wait_until(lambda: mock_endpoint.hanging_count == 10)
    await wait_until(lambda: has_state_counts(engine, endpoint, pending=count))
    return tenant, endpoint


async def has_state_counts(engine, endpoint, **counts):
    query = "select state, count(*) from deliveries where endpoint = $1 group by state"
    return dict(map(tuple, await engine.db.fetch(query, endpoint["id"]))) == counts


async def is_backlog_empty(engine, endpoint):
    return not await engine.db.fetchval("select count(*) from backlog where endpoint = $1", endpoint["id"])


async def test_deleting_an_endpoint_cancels_its_queued_deliveries(engine, receiver):
    mock_endpoint = receiver.create_endpoint(default_response=HANG)
    tenant, endpoint = await queue_deliveries(engine, mock_endpoint)
    await tenant.key.delete(f"/v1/endpoints/{endpoint['id']}")
    request_count = len(mock_endpoint.requests)
    mock_endpoint.release()
    await wait_until(lambda: has_state_counts(engine, endpoint, delivered=10, cancelled=290))
    await wait_until(lambda: is_backlog_empty(engine, endpoint))
    assert len(mock_endpoint.requests) == request_count


async def test_queued_deliveries_use_an_endpoints_new_url(engine, receiver):
    old_mock, new_mock = receiver.create_endpoint(default_response=HANG), receiver.create_endpoint()
    tenant, endpoint = await queue_deliveries(engine, old_mock)
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"url": new_mock.url})
    old_mock.release()
    await wait_until(lambda: has_state_counts(engine, endpoint, delivered=300))
    assert len(new_mock.requests) == 290


async def test_a_retry_is_not_sent_if_its_endpoint_was_disabled_and_enabled_again(engine, receiver):
    tenant, mock_endpoint = (
        await engine.create_tenant(),
        receiver.create_endpoint((503, {"Retry-After": "30"})),
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message("early"))
    await mock_endpoint.wait_for_requests()
    for enabled in False, True:
        await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"enabled": enabled})
    await engine.publish("messages", tenant.build_message("late"))
    await wait_until(lambda: has_state_counts(engine, endpoint, disabled=1, delivered=1))
    await wait_until(lambda: is_backlog_empty(engine, endpoint))
    assert [request.json["type"] for request in mock_endpoint.requests] == ["early", "late"]


async def test_repeated_manual_retries_make_one_request_and_keep_the_delivered_state(engine, receiver):
    tenant, mock_endpoint = (
        await engine.create_tenant(),
        receiver.create_endpoint(500, 500, 500, HANG, default_response=500),
    )
    endpoint = await tenant.create_payment_webhook(mock_endpoint)
    await engine.publish("payments", tenant.build_payment())
    [delivery] = await tenant.wait_for_deliveries(endpoint, count=1)

    async def request_retry_twice():
        arguments = "POST", f"/v1/webhooks/{endpoint['id']}/retry", {"deliveryId": delivery["id"]}
        responses = await asyncio.gather(tenant.key.call(*arguments), tenant.key.call(*arguments))
        assert all(response.status < 500 for response in responses)
        return mock_endpoint.hanging_count

    await wait_until(request_retry_twice)  # during the scheduled retries, and as they are exhausted
    await request_retry_twice()
    mock_endpoint.release()
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await request_retry_twice()
    await wait_until(lambda: is_backlog_empty(engine, endpoint))
    assert await has_state_counts(engine, endpoint, delivered=1)
    assert len(mock_endpoint.requests) == 4


async def test_removing_a_rate_limit_takes_effect_immediately(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, rateLimit=0.001)
    await engine.publish("messages", *[tenant.build_message()] * 5)
    await mock_endpoint.wait_for_requests()
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"rateLimit": None})
    await mock_endpoint.wait_for_requests(5)


async def test_500_deliveries_to_a_one_second_receiver_all_succeed_on_the_first_attempt(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(own_origin=True)

    async def respond_after_one_second(request, respond=mock_endpoint.handle_request):
        await asyncio.sleep(1)
        return await respond(request)

    mock_endpoint.handle_request = respond_after_one_second
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", *[tenant.build_message()] * 500)
    await wait_until(lambda: has_state_counts(engine, endpoint, delivered=500), interval=0.25)
    query = "select count(*) from attempts join deliveries d using (id) where d.endpoint = $1"
    assert await engine.db.fetchval(query, endpoint["id"]) == len(mock_endpoint.requests) == 500


async def test_secrets_header_values_and_urls_reach_no_log_metric_topic_or_history(engine, receiver):
    tenant, sensitive_text = await engine.create_tenant(), f"sensitive{time.time_ns()}"
    mock_endpoints = [receiver.create_endpoint(default_response=response) for response in (500, 410, 302)]
    for mock_endpoint in mock_endpoints:
        mock_endpoint.url += f"/{sensitive_text}?token={sensitive_text}"
    headers = {"Authorization": f"Bearer {sensitive_text}"}
    endpoints = [
        await tenant.create_payment_webhook(mock_endpoints[0]),
        await tenant.create_message_endpoint(mock_endpoints[1], headers=headers),
        await tenant.create_audit_webhook(mock_endpoints[2], headers=headers),
    ]
    path = f"/v1/endpoints/{endpoints[1]['id']}"
    await tenant.key.patch(path, {"url": f"{mock_endpoints[1].url}2", "headers": {"X-Token": sensitive_text}})
    rotated = await tenant.key.post(f"{path}/rotate")
    for invalid_body in (
        {"url": f"https://{sensitive_text}:{sensitive_text}@example.com/{sensitive_text}"},
        {"headers": {"X": f"{sensitive_text}\n"}},
    ):
        response = await tenant.key.call("PATCH", path, invalid_body)
        assert (response.status, sensitive_text.encode() in response.body) == (400, False)
    for kind, record in (
        ("payments", tenant.build_payment()),
        ("messages", tenant.build_message()),
        ("audit", tenant.build_audit_record()),
    ):
        await engine.publish(kind, record)
    dead_deliveries = [(await tenant.wait_for_deliveries(endpoint, "dead", 1))[0] for endpoint in endpoints]

    async def get_complete_audit_log():
        log = await tenant.user.get(f"/v1/organizations/{tenant.organization}/audit-log")
        return len(log["items"]) >= 7 and log

    outputs = [await wait_until(get_complete_audit_log), engine.read_log()]
    outputs += [await engine.operator.get(f"/v1/deliveries/{delivery['id']}") for delivery in dead_deliveries]
    outputs += [(await engine.operator.call("GET", "/metrics")).body]
    topics = "payments", "messages", "audit", "rejects", "events", "deliveries", "attempts"
    outputs += await asyncio.gather(*map(engine.read_records, topics))
    assert (
        sensitive_text
        in mock_endpoints[1].requests[0].path + mock_endpoints[1].requests[0].headers["X-Token"]
    )
    combined_output = repr(outputs)
    assert endpoints[1]["id"] in combined_output
    for secret in (
        sensitive_text,
        *(endpoint["secret"].removeprefix("whsec_") for endpoint in (*endpoints, rotated)),
    ):
        assert secret not in combined_output
