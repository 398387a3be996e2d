"""From published records to the events that arrive, and that polling and history show."""

import json

from tests.support.payment_producer import BOTH_RECEIPTS
from tests.support.payment_webhooks import format_time_ago, get_event_names, wait_for_record_outcomes
from tests.support.waiting import wait_until
from tidings.core.clock import HOUR_MS


def build_fact_record(tenant, name, payment_id="pay_1", **members):
    return {"projectId": tenant.project, "paymentId": payment_id, "fact": name, **members}


def build_parent(number, legs):
    return {"paymentId": "route", "leg": number, "legs": legs, "intermediateWallet": "0xabc"}


async def test_a_trackers_facts_become_events_and_every_record_has_an_outcome(engine, tenant, webhook):
    await engine.produce(
        "payments",
        tenant.build_payment(id="created"),
        tenant.build_payment(id="again"),
        build_fact_record(tenant, "signature_saved", id="signed"),
        build_fact_record(tenant, "send_uncertain", approval=True, actionId="approval"),
        build_fact_record(tenant, "broadcast_acknowledged", actionId="approval", id="proved"),
        build_fact_record(tenant, "action_saved", actionId="funding"),
        build_fact_record(
            tenant, "broadcast_acknowledged", actionId="funding", submissionState="acknowledged"
        ),
        build_fact_record(tenant, "tracking_outage", id="outage"),
        build_fact_record(tenant, "relay_expired"),
        build_fact_record(tenant, "remint_submitted"),
        tenant.build_payment(id="created"),
        tenant.build_payment(network="testnet", id="contradiction"),
        tenant.build_payment(type="vanished", id="unknown"),
        build_fact_record(tenant, "settlement_verified", receipts={"source": True}, id="half"),
        build_fact_record(tenant, "settlement_verified", receipts=BOTH_RECEIPTS),
        build_fact_record(tenant, "wallet_change_detected", id="late"),
    )
    stream = await webhook.wait_for_stream("pay_1", 7)
    assert [(body["version"], body["data"]["status"]) for body in stream] == [
        (1, "DRAFT"),
        (2, "REQUIRES_ATTENTION"),
        (3, "AWAITING_ACTION"),
        (4, "SUBMITTED"),
        (5, "REQUIRES_ATTENTION"),
        (6, "SOURCE_CONFIRMED"),
        (7, "COMPLETED"),
    ]
    assert set(stream[3]) == {"id", "type", "version", "createdAt", "projectId", "data"}
    assert (stream[3]["data"]["actionId"], stream[3]["data"]["submissionState"]) == (
        "funding",
        "acknowledged",
    )
    assert await wait_for_record_outcomes(tenant, 9) == {
        "again": ("suppressed", "repeated_type"),
        "signed": ("accepted", "nothing_to_report"),
        "proved": ("suppressed", "approval_uncertain"),
        "outage": ("accepted", "nothing_to_report"),
        "created": ("duplicate", "repeated_id"),
        "contradiction": ("rejected", "NETWORK_MISMATCH"),
        "unknown": ("rejected", "INVALID_RECORD"),
        "half": ("suppressed", "receipts_missing"),
        "late": ("suppressed", "payment_ended"),
    }


async def test_a_testnet_payment_renews_its_mint_twice_and_is_closed_with_proof(engine, tenant, webhook):
    await engine.produce(
        "payments",
        tenant.build_payment(network="testnet"),
        tenant.build_payment(type="mint_renewed", data={"authorizationId": "b", "renewedFrom": "a"}),
        tenant.build_payment(type="mint_renewed", data={"authorizationId": "c", "renewedFrom": "b"}),
        tenant.build_payment(type="submitted", id="mainnet's"),
        tenant.build_payment(type="cancelled", data={"cancellationHash": "0x1"}),
    )
    common_members = {"paymentId": "pay_1", "network": "testnet"}
    assert [body["data"] for body in await webhook.wait_for_stream("pay_1", 4)] == [
        {**common_members, "version": 1, "status": "draft"},
        {**common_members, "version": 2, "authorizationId": "b", "renewedFrom": "a"},
        {**common_members, "version": 3, "authorizationId": "c", "renewedFrom": "b"},
        {"paymentId": "pay_1", "version": 4, "status": "cancelled", "cancellationHash": "0x1"},
    ]
    assert await wait_for_record_outcomes(tenant, 1) == {"mainnet's": ("rejected", "NOT_ON_NETWORK")}


async def test_a_parents_stream_is_derived_from_transfers_published_to_any_partition(engine, tenant, webhook):
    await engine.produce("payments", tenant.build_payment("route"))
    await webhook.wait_for_stream("route", 1)
    for number in 1, 2, 3:
        steps = [
            tenant.build_payment(f"leg_{number}", step, parent=build_parent(number, 3))
            for step in ("submitted", "completed")
        ]
        await engine.produce("payments", *steps, partition=number)
        assert [body["version"] for body in await webhook.wait_for_stream(f"leg_{number}", 2)] == [1, 2]
    parent = await webhook.wait_for_stream("route", 7)
    assert get_event_names(parent) == [
        "created",
        "submitted",
        "intermediate_received",
        "second_leg_submitted",
        "second_intermediate_received",
        "third_leg_submitted",
        "completed",
    ]
    assert parent[3]["data"] == {
        "paymentId": "route",
        "status": "SECOND_LEG_SUBMITTED",
        "version": 4,
        "legPaymentId": "leg_2",
        "leg": 2,
        "intermediateWallet": "0xabc",
    }


async def test_closing_the_first_of_two_transfers_ends_the_parent(engine, tenant, webhook):
    await engine.publish(
        "payments",
        tenant.build_payment("route"),
        build_fact_record(tenant, "closure_proven", "leg_1", parent=build_parent(1, 2)),
        tenant.build_payment("route", "preparing", id="late"),
    )
    assert get_event_names(await webhook.wait_for_stream("leg_1", 2)) == ["requires_attention", "cancelled"]
    assert get_event_names(await webhook.wait_for_stream("route", 2)) == ["created", "cancelled"]
    assert await wait_for_record_outcomes(tenant, 1) == {"late": ("suppressed", "payment_ended")}


async def test_a_record_that_omits_its_parent_is_rejected_on_every_partition(engine, tenant, webhook):
    await engine.produce("payments", tenant.build_payment("leg_1", parent=build_parent(1, 2)))
    await webhook.wait_for_stream("leg_1", 1)
    for partition in range(4):
        orphan = tenant.build_payment("leg_1", "failed", id=f"on {partition}")
        await engine.produce("payments", orphan, partition=partition)
    assert await wait_for_record_outcomes(tenant, 4) == {
        f"on {partition}": ("rejected", "PARENT_MISMATCH") for partition in range(4)
    }
    await engine.produce("payments", tenant.build_payment("leg_1", "preparing", parent=build_parent(1, 2)))
    stream = await webhook.wait_for_stream("leg_1", 2)
    assert (get_event_names(stream), stream[1]["version"]) == (["created", "preparing"], 2)


async def test_a_kafka_connect_outbox_record_is_accepted_unchanged(engine, tenant, webhook):
    wrapped = {"schema": {"type": "string"}, "payload": json.dumps(tenant.build_payment())}
    await engine.produce("payments", wrapped, None, wrapped, headers=[("id", b"row-1")])
    assert get_event_names(await webhook.wait_for_stream("pay_1", 1)) == ["created"]
    assert await wait_for_record_outcomes(tenant, 1) == {"row-1": ("duplicate", "repeated_id")}


async def poll_events(api, count, **query):
    async def get_if_complete():
        response = await api.call("GET", "/v1/payments/pay_1/events", **query)
        return response.status == 200 and len(response.json) >= count and response

    return await wait_until(get_if_complete, interval=0.1)


async def test_polling_needs_no_endpoint_and_resumes_after_a_version(engine, tenant):
    assert (await tenant.key.call("GET", "/v1/payments/pay_1/events")).status == 404
    await engine.publish(
        "payments", *(tenant.build_payment(type=step) for step in ("created", "preparing", "failed"))
    )
    assert get_event_names((await poll_events(tenant.key, 3)).json) == ["created", "preparing", "failed"]
    assert get_event_names(await tenant.key.get("/v1/payments/pay_1/events", afterVersion=2)) == ["failed"]
    assert await tenant.key.get("/v1/payments/pay_1/events", afterVersion=3) == []
    assert (await tenant.key.call("GET", "/v1/payments/pay_1/events", afterVersion="x")).status == 400


async def test_polling_gives_the_bytes_that_were_sent(engine, tenant, webhook):
    await engine.produce(
        "payments", json.dumps(tenant.build_payment(data={"amount": 1})).replace("1}", "10.10}").encode()
    )
    [request] = await webhook.mock_endpoint.wait_for_requests()
    assert b"10.10" in request.body
    assert (await poll_events(tenant.user, 1, projectId=tenant.project)).body == b"[" + request.body + b"]"


async def test_the_overview_has_the_latest_100_deliveries_and_paging_has_them_all(engine, tenant, webhook):
    await engine.publish("payments", *(tenant.build_payment(f"pay_{index}") for index in range(130)))

    async def get_both_pages():
        first = await tenant.key.get("/v1/deliveries", state="delivered")
        second = await tenant.key.get("/v1/deliveries", state="delivered", cursor=first["nextCursor"] or "")
        return len(first["items"] + second["items"]) == 130 and first["nextCursor"] and (first, second)

    first, second = await wait_until(get_both_pages, interval=0.1)
    ids = [delivery["id"] for delivery in first["items"] + second["items"]]
    assert (ids, second["nextCursor"]) == (sorted(set(ids), reverse=True), None)
    assert (await tenant.key.get("/v1/webhooks"))["deliveries"] == first["items"]
    assert {delivery["eventId"] for delivery in first["items"] + second["items"]} == {
        request.id for request in webhook.mock_endpoint.requests
    }
    assert (await tenant.key.get("/v1/deliveries", since=format_time_ago(HOUR_MS)))["items"] == first["items"]
    assert (await tenant.key.get("/v1/deliveries", since=format_time_ago(-HOUR_MS)))["items"] == []
    assert (await tenant.key.get("/v1/deliveries", state="pending"))["items"] == []
