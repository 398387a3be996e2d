"""Retraction over HTTP, for composed payments and audit, and after a crash, a restore and a rebuild."""

import asyncio

import pytest

from tests.support.outcomes import get_outcomes, wait_for_complete_history
from tests.support.payment_webhooks import wait_for_polled_events, wait_for_record_outcomes
from tests.support.servers import run_postgres_tool
from tests.support.tenants import make_idempotency_header
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.storage.event_bodies import decode_body

PATH = "/admin/v1/cancellations"


def build_transfer(tenant, leg, type, parent="parent", **members):
    route = {"paymentId": parent, "leg": leg, "legs": 2}
    return tenant.build_payment(f"leg{leg}", type, parent=route, **members)


async def test_a_composed_payment_stays_ended_after_a_cancel_and_is_reopened_by_a_retraction(
    engine, receiver
):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    webhook = await tenant.create_payment_webhook(mock_endpoint)
    await engine.publish(
        "payments",
        build_transfer(tenant, 1, "submitted"),
        build_transfer(tenant, 1, "completed", id="wrong"),
        build_transfer(tenant, 2, "completed"),
        build_transfer(tenant, 1, "failed", id="suppressed"),
    )
    await tenant.wait_for_deliveries(webhook, "delivered", 6)
    await wait_for_record_outcomes(tenant, 1)
    wrong = (await tenant.key.get("/v1/payments/leg1/events"))[-1]
    selection = {"project": tenant.project, "event": wrong["id"]}

    output = (await engine.run_cli("cancel", "--event", wrong["id"], "--yes")).stdout
    assert "leaves ended: 1." in output
    assert "add --retract" in output
    assert await tenant.key.get("/v1/payments/leg1/events", afterVersion=1) == []
    assert (await engine.operator.post(PATH, {"project": tenant.project}))["endedPayments"] == 3

    preview = await engine.operator.post(PATH, selection | {"retract": True})
    request, headers = selection | {"retract": True, "yes": True}, make_idempotency_header()
    result = await engine.operator.post(PATH, request, headers=headers)
    retraction = result["retraction"]
    assert preview["retraction"] == retraction
    assert (retraction["events"], retraction["dependentEvents"], retraction["unresolved"]) == (1, 2, [])
    assert [payment["paymentId"] for payment in retraction["payments"]] == ["parent", "leg1"]
    assert [(r["id"], r["reason"]) for r in retraction["suppressed"]] == [("suppressed", "payment_ended")]
    repeat = await engine.operator.post(PATH, request, headers=headers)
    assert repeat == result | {"retraction": retraction | {"payments": [], "suppressed": []}}

    await engine.publish(
        "payments",
        build_transfer(tenant, 1, "submitted"),  # still its latest type
        build_transfer(tenant, 1, "failed", id="suppressed"),
        build_transfer(tenant, 1, "completed", id="wrong"),
    )
    assert await wait_for_polled_events(tenant.key, "parent", 4) == [
        (1, "submitted"),
        (4, "failed"),
        (5, "intermediate_received"),
        (6, "completed"),
    ]
    assert await wait_for_polled_events(tenant.key, "leg2", 1) == [(1, "completed")]


async def test_a_payment_with_no_event_left_can_move_to_another_policy_and_parent(engine):
    tenant = await engine.create_tenant()
    other_key = await tenant.create_api_key("eu")
    # On one partition, so that some are forwarded. Only the record names the parent of `leg1`.
    wrong_records = build_transfer(tenant, 1, "created", "wrong_parent", id="1"), tenant.build_payment(id="1")
    await engine.produce("payments", *wrong_records)
    result = await engine.operator.post(PATH, {"project": tenant.project, "retract": True, "yes": True})
    assert {(p["paymentId"], p["released"]) for p in result["retraction"]["payments"]} == {
        ("leg1", True),
        ("pay_1", True),
    }
    members = {"id": "1", "policyId": "eu", "network": "testnet"}
    corrected_records = build_transfer(tenant, 1, "created", **members), tenant.build_payment(**members)
    await engine.produce("payments", *corrected_records, partition=1)
    for payment_id in "leg1", "pay_1":
        assert await wait_for_polled_events(other_key, payment_id, 1) == [(2, "created")]
        assert await tenant.key.get(f"/v1/payments/{payment_id}/events") == []


async def test_retracted_ids_are_free_once_and_no_replay_or_backfill_sends_the_events(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    webhook = await tenant.create_audit_webhook(mock_endpoint)
    since = clock.format_rfc3339(clock.get_time_ms())

    async def publish_records(note, partition):
        await asyncio.gather(
            engine.produce("messages", tenant.build_message(id="1", data=note), partition=partition),
            engine.produce(
                "audit", tenant.build_audit_record(uid="1", details={"n": note}), partition=partition
            ),
        )

    await publish_records("wrong", 0)
    await mock_endpoint.wait_for_requests()
    request = {"organization": tenant.organization, "since": since, "retract": True, "yes": True}
    result = await engine.operator.post(PATH, request)
    await publish_records("right", 1)
    await tenant.wait_for_deliveries(webhook, "delivered", 2)
    await engine.operator.post(PATH, request | {"until": result["until"]})
    await publish_records("duplicate", 2)

    async def has_both_duplicates():
        query = "select count(*) from record_outcomes where owner = any($1) and outcome = 'duplicate'"
        owners = [f"project:{tenant.project}", f"organization:{tenant.organization}"]
        return await engine.db.fetchval(query, owners) == 2

    await wait_until(has_both_duplicates, interval=0.1)
    assert [b"right" in request.body for request in mock_endpoint.requests] == [False, True]
    replay = {"organization": tenant.organization, "since": since, "states": ["delivered", "cancelled"]}
    assert (await engine.operator.post("/admin/v1/replays", replay))["withheld"] == {
        "cancelled_by_operator": 1
    }

    new_mock_endpoint = receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(new_mock_endpoint)
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/replay", {"since": since, "backfill": True})
    assert await get_outcomes(engine, endpoint, 1) == [("invoice.paid", "delivered")]
    assert [request.json["data"] for request in new_mock_endpoint.requests] == ["right"]

    future = clock.format_rfc3339(clock.get_time_ms() + clock.HOUR_MS)
    for name, value in ("endpoint", endpoint["id"]), ("until", future):
        response = await engine.operator.call("POST", PATH, request | {name: value})
        assert response.status == 400
        assert f"`{name}`" in response.json["error"]["message"]


@pytest.mark.slow
async def test_a_crash_a_restore_and_a_rebuild_give_the_same_events(new_engine, tmp_path):
    engine, backup = await new_engine(), tmp_path / "backup.dump"
    await engine.start()
    tenant = await engine.create_tenant()
    await run_postgres_tool(engine, "pg_dump", "--format=custom", f"--file={backup}")

    async def publish_round(index):
        """Each round uses the same ids, on another partition and with another parent."""
        payments = [tenant.build_payment(f"pay_{n}", "completed", id="outcome") for n in range(50)]
        transfers = [build_transfer(tenant, leg, "completed", f"parent{index}", id="1") for leg in (1, 2)]
        messages = [tenant.build_message(id=n, key=n % 5, data=index) for n in range(50)]
        await engine.produce("payments", *payments, *transfers, partition=index)
        await engine.produce("messages", *messages, partition=index)

    async def read_events():
        await wait_for_complete_history(engine)
        await wait_for_complete_history(engine)  # forwarded records
        rows = await engine.db.fetch("select * from events where owner = $1", f"project:{tenant.project}")
        return sorted((row["subject"], row["version"], decode_body(row["body"])) for row in rows)

    for index in 3, 2:
        await publish_round(index)
        await engine.run_cli_json("cancel", "--project", tenant.project, "--retract", "--yes")
    await publish_round(1)
    engine.kill()
    await engine.start()
    events = await read_events()
    assert len({event[:2] for event in events}) == len(events) == 3 * (50 + 4 + 50)
    assert [version for subject, version, _ in events if subject == "leg1"] == [1, 2, 3]

    await engine.stop()
    await engine.db.expire_connections()
    await engine.db.execute("drop schema public cascade; create schema public")
    await run_postgres_tool(engine, "pg_restore", "--single-transaction", backup)
    await engine.run_migrations()
    await engine.start()
    assert await read_events() == events
    assert await wait_for_polled_events(tenant.key, "pay_0", 1) == [(3, "completed")]
    await engine.db.execute("delete from events where kind = 'payments' and version = 2")
    await engine.run_cli_json("rebuild", "--yes")
    assert await read_events() == events


async def test_a_suppressed_closure_is_found_although_no_event_of_the_parent_names_its_transfer(engine):
    tenant = await engine.create_tenant()
    closure = build_transfer(tenant, 1, "cancelled", id="closure", data={"cancellationHash": "0x1"})
    await engine.publish(
        "payments", build_transfer(tenant, 1, "cancelled"), build_transfer(tenant, 2, "refunded"), closure
    )
    await wait_for_record_outcomes(tenant, 1)
    request = {"project": tenant.project, "type": "payment.refunded", "retract": True}
    preview = (await engine.operator.post(PATH, request))["retraction"]
    retraction = (await engine.operator.post(PATH, request | {"yes": True}))["retraction"]
    assert preview == retraction
    assert [(r["paymentId"], r["id"]) for r in retraction["suppressed"]] == [("leg1", "closure")]
    await engine.publish("payments", closure)
    assert await wait_for_polled_events(tenant.key, "parent", 1) == [(2, "cancelled")]
