"""Failing deliveries and endpoints can be filtered and listed."""

import asyncio
from datetime import UTC, datetime

from tests.support.history import seed_history
from tests.support.outcomes import wait_for_terminal_deliveries
from tests.support.waiting import wait_until
from tidings.core.ids import get_id_timestamp
from tidings.storage.delivery_search import MAX_SCANNED_ROWS

RETRY_IN_AN_HOUR = 503, {"Retry-After": "3600"}


async def list_pages(api, path, **query):
    pages = [await api.get(path, **query)]
    while cursor := pages[-1]["nextCursor"]:
        pages.append(await api.get(path, **query, cursor=cursor))
    return [page["items"] for page in pages]


async def list_items(api, path, **query):
    return [item for page in await list_pages(api, path, **query) for item in page]


def format_id_time(delivery):
    return datetime.fromtimestamp(get_id_timestamp(delivery["id"]) / 1000, UTC).isoformat()


async def test_deliveries_are_filtered_by_result_type_key_and_time(engine, receiver):
    tenant = await engine.create_tenant()
    responses = {"invoice.paid": 200, "invoice.sent": RETRY_IN_AN_HOUR, "in_oice%": 500}
    mock_endpoint = receiver.create_endpoint(
        500, default_response=lambda request: responses[request.json["type"]]
    )
    endpoint, webhook = await asyncio.gather(
        tenant.create_message_endpoint(mock_endpoint),
        tenant.create_payment_webhook(receiver.create_endpoint()),
    )
    await engine.publish("messages", tenant.build_message("invoice.paid", key="same"))
    [recovered] = await wait_for_terminal_deliveries(engine, endpoint, 1)
    await engine.publish("payments", tenant.build_payment("same"))
    await engine.publish(
        "messages", tenant.build_message("invoice.sent", key="same"), tenant.build_message("in_oice%")
    )
    await tenant.wait_for_deliveries(endpoint, "dead", 1)
    await tenant.wait_for_deliveries(webhook, "delivered", 1)

    async def get_results(**query):
        deliveries = await list_items(tenant.key, "/v1/deliveries", **query, limit=1)
        return {delivery["type"]: (delivery["state"], delivery["lastStatus"]) for delivery in deliveries}

    async def has_failing_types(*expected_types):
        return (await get_results(failing="true")).keys() == set(expected_types)

    await wait_until(lambda: has_failing_types("invoice.sent", "in_oice%"))
    assert await get_results(failing="true") == {"invoice.sent": ("pending", 503), "in_oice%": ("dead", 500)}
    for query, expected_types in (
        ({"failing": "false"}, {"invoice.paid", "payment.created"}),
        ({"failing": "true", "state": "pending"}, {"invoice.sent"}),
        ({"type": "invoice.*"}, {"invoice.paid", "invoice.sent"}),
        ({"type": "in_oice*"}, {"in_oice%"}),
        ({"type": "in%"}, set()),
        ({"key": "same"}, {"invoice.paid", "invoice.sent"}),
        ({"key": "same", "failing": "true"}, {"invoice.sent"}),
        ({"paymentId": "same"}, {"payment.created"}),
        ({"until": format_id_time(recovered)}, {"invoice.paid"}),
        (
            {"until": format_id_time(recovered), "since": format_id_time(recovered), "key": "same"},
            {"invoice.paid"},
        ),
    ):
        assert (await get_results(**query)).keys() == expected_types, query
    other_tenant = await engine.create_tenant()
    assert await list_items(other_tenant.key, "/v1/deliveries", key="same") == []
    for query in (
        {"key": "a", "paymentId": "a"},
        {"since": "2026-01-02T00:00:00Z", "until": "2026-01-01T00:00:00Z"},
    ):
        response = await tenant.key.call("GET", "/v1/deliveries", **query)
        assert response.status_and_code == (400, "INVALID_REQUEST")

    # The delivery stays `delivered`, but its last attempt has failed.
    responses["invoice.paid"] = 500
    replay = {"event": recovered["eventId"], "states": ["delivered"], "yes": True}
    await engine.operator.post("/admin/v1/replays", replay)
    await wait_until(lambda: has_failing_types("invoice.paid", "invoice.sent", "in_oice%"))
    assert (await get_results(type="invoice.paid")) == {"invoice.paid": ("delivered", 500)}
    await mock_endpoint.wait_for_requests(5, lambda request: request.json["type"] == "invoice.paid")

    async def get_attempts_if_complete():
        attempts = (await tenant.key.get(f"/v1/deliveries/{recovered['id']}"))["attempts"]
        return len(attempts) == 5 and attempts

    triggers = [attempt["trigger"] for attempt in await wait_until(get_attempts_if_complete)]
    assert triggers == ["event", "retry", "replay", "retry", "retry"]


async def test_an_indexed_filter_reaches_old_rows_in_one_page_and_any_other_continues_by_cursor(
    engine, receiver
):
    tenant = await engine.create_tenant()
    webhook = await tenant.create_payment_webhook(receiver.create_endpoint())
    await seed_history(engine.db, webhook["id"], MAX_SCANNED_ROWS + 500, delivered="n > 3")
    for query, expected_page_sizes in (
        ({"failing": "true"}, [3]),
        ({"paymentId": "pay_1"}, [4]),
        ({"paymentId": "pay_1", "limit": 3}, [3, 1]),
        ({"type": "no.such.type"}, [0, 0]),
    ):
        pages = await list_pages(tenant.key, "/v1/deliveries", **query)
        assert list(map(len, pages)) == expected_page_sizes, query


async def test_the_operator_lists_failing_and_disabled_endpoints_of_all_tenants(engine, receiver):
    tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    healthy, failing, gone, webhook = await asyncio.gather(
        tenant.create_message_endpoint(receiver.create_endpoint(500)),
        tenant.create_message_endpoint(receiver.create_endpoint(default_response=503)),
        tenant.create_message_endpoint(receiver.create_endpoint(410)),
        other_tenant.create_payment_webhook(receiver.create_endpoint(RETRY_IN_AN_HOUR)),
    )
    await engine.publish("messages", tenant.build_message())
    await engine.publish("payments", other_tenant.build_payment())
    expected = {
        healthy["id"]: ("healthy", 0, 0, 200, None),
        failing["id"]: ("failing", 3, 3, 503, None),
        gone["id"]: ("disabled", 1, 1, 410, "gone"),
        webhook["id"]: ("failing", 0, 1, 503, None),  # a payment webhook's failures are its dead deliveries
    }
    members = "state", "consecutiveFailures", "consecutiveFailedAttempts", "lastStatus", "disabledReason"

    async def get_summaries(**query):
        items = await list_items(engine.operator, "/admin/v1/endpoints", **query)
        return {item["id"]: tuple(map(item.get, members)) for item in items if item["id"] in expected}

    async def has_expected_summaries():
        return await get_summaries() == expected

    await wait_until(has_expected_summaries, interval=0.2)
    assert (await get_summaries(state="failing", limit=1)).keys() == {failing["id"], webhook["id"]}
    assert (await get_summaries(state="disabled")).keys() == {gone["id"]}
    output = (await engine.run_cli("endpoints", "list", "--state", "disabled")).stdout
    assert (gone["id"] in output, failing["id"] in output) == (True, False)
    assert "gone: The receiver responded 410 Gone." in output

    enabled = await tenant.key.patch(f"/v1/endpoints/{gone['id']}", {"enabled": True})
    assert (enabled["consecutiveFailures"], enabled["failingSince"], enabled["disabledReason"]) == (
        0,
        None,
        None,
    )
    await tenant.key.delete(f"/v1/endpoints/{failing['id']}")
    assert (await get_summaries(state="failing")).keys() == {webhook["id"]}
