"""Erased data is in no table, and neither a rebuild nor a restored backup brings it back."""

import asyncio
from pathlib import Path

from tests.support.outcomes import find_tables_containing, wait_for_complete_history
from tests.support.receiver import HANG
from tests.support.servers import run_postgres_tool
from tests.support.tenants import make_unique_id
from tidings.control.erasure.plan import Target
from tidings.control.erasure.recovery import recover_markers
from tidings.control.erasure.service import erase_target
from tidings.core import clock
from tidings.runtime import Runtime


async def find_orphaned_rows(engine):
    return await engine.db.fetch(
        """select id from deliveries where event not in (select id from events)
        union all select id from retry_attempts where id not in (select id from deliveries)"""
    )


async def test_an_erasure_survives_a_rebuild_and_a_restore_and_versions_continue(new_engine, receiver):
    engine, sentinel = await new_engine(), make_unique_id("sentinel")
    await engine.start()
    erased_tenant, kept_tenant = await engine.create_tenant(), await engine.create_tenant()
    failing_inbox = receiver.create_endpoint(default_response=(503, {"Retry-After": "3600"}))
    healthy_inbox, paused_inbox = receiver.create_endpoint(), receiver.create_endpoint()
    payment, user_id = f"pay_{sentinel}", f"user_{sentinel}"
    *_, paused_endpoint = await asyncio.gather(
        erased_tenant.create_message_endpoint(
            failing_inbox, description=sentinel, url=f"{failing_inbox.url}/{sentinel}"
        ),
        erased_tenant.create_payment_webhook(failing_inbox),
        kept_tenant.create_payment_webhook(healthy_inbox),
        kept_tenant.create_payment_webhook(failing_inbox),
        engine.operator.put(
            f"/admin/v1/organizations/{kept_tenant.organization}/members/{user_id}", {"role": "viewer"}
        ),
        engine.sign_in(user_id),
        kept_tenant.create_message_endpoint(paused_inbox),
    )
    await kept_tenant.key.post(f"/v1/endpoints/{paused_endpoint['id']}/pause")
    await engine.produce(
        "payments",
        kept_tenant.build_payment(payment, data={"note": sentinel}),
        kept_tenant.build_payment(payment, id=sentinel),
        kept_tenant.build_payment(payment, sentinel),
        kept_tenant.build_payment("pay_kept"),
        erased_tenant.build_payment(data={"note": sentinel}),
    )
    await engine.publish(
        "messages", erased_tenant.build_message(data={"note": sentinel}), kept_tenant.build_message("bad")
    )
    await engine.publish(
        "audit",
        kept_tenant.build_audit_record(actor={"uid": user_id, "name": sentinel}),
        erased_tenant.build_audit_record(details={"a": sentinel}),
    )
    await asyncio.gather(failing_inbox.wait_for_requests(4), healthy_inbox.wait_for_requests(2))
    await wait_for_complete_history(engine)
    assert await find_tables_containing(engine, sentinel) >= {
        "events",
        "record_outcomes",
        "backlog",
        "endpoints",
        "members",
        "sessions",
    }
    backup = Path(engine.directory, "backup")
    await run_postgres_tool(engine, "pg_dump", "--format=custom", f"--file={backup}")
    # The stages read these records again after the restore.
    await engine.publish("payments", kept_tenant.build_payment(payment, "preparing", data={"note": sentinel}))
    await engine.publish("messages", erased_tenant.build_message(key=sentinel))
    await asyncio.gather(failing_inbox.wait_for_requests(6), healthy_inbox.wait_for_requests(3))
    await wait_for_complete_history(engine)

    assert (
        "Would erase the payment. Events: 2."
        in (await engine.run_cli("erase", "--project", kept_tenant.project, "--payment", payment)).stdout
    )
    assert (await engine.operator.get(f"/admin/v1/trace/{payment}"))["events"]
    result, *_ = await asyncio.gather(
        engine.run_cli_json("erase", "--project", kept_tenant.project, "--payment", payment, "--yes"),
        engine.run_cli_json("erase", "--organization", erased_tenant.organization, "--yes"),
        engine.run_cli_json("erase", "--actor", user_id, "--yes"),
        engine.run_cli_json("cancel", "--type", "bad", "--yes"),
    )
    assert result["kafkaExpiresAt"] > clock.format_rfc3339(clock.get_time_ms() + 30 * clock.DAY_MS)

    async def assert_erased():
        for text in sentinel, erased_tenant.organization, erased_tenant.project, erased_tenant.user_id:
            assert await find_tables_containing(engine, text) == set()
        await wait_for_complete_history(engine)
        assert (await find_tables_containing(engine, sentinel), await find_orphaned_rows(engine)) == (
            set(),
            [],
        )
        assert (await erased_tenant.key.call("GET", "/v1/webhooks")).status == 401
        assert (await engine.operator.get("/admin/v1/trace/pay_kept"))["events"]

    await assert_erased()
    assert (await engine.run_cli_json("rebuild", "--yes"))["events"]
    await assert_erased()

    await engine.stop()

    async def restore_backup():
        await engine.db.execute("drop schema public cascade; create schema public")
        await run_postgres_tool(engine, "pg_restore", "--single-transaction", backup)
        assert "events" in await find_tables_containing(engine, sentinel)

    await restore_backup()
    await recover_markers(Runtime(engine.settings, engine.db, 4))
    # An interrupted erasure leaves a recent heartbeat.
    await engine.db.execute("update erasure_jobs set heartbeat_at = now_ms()")
    await engine.run_cli_json("migrate")
    assert await find_tables_containing(engine, sentinel) == set()
    await restore_backup()
    await engine.run_cli_json("migrate")
    assert await find_tables_containing(engine, sentinel) == set()
    await restore_backup()  # start without `migrate` this time
    await engine.start()
    await assert_erased()
    await kept_tenant.wait_for_deliveries(paused_endpoint, "cancelled", 1)

    await engine.publish("payments", kept_tenant.build_payment(payment, "submitted"))
    [request] = await healthy_inbox.wait_for_requests(
        where=lambda request: request.json["type"] == "payment.submitted"
    )
    assert request.json["version"] == 3


async def test_an_erasure_covers_in_flight_and_uncommitted_records(engine, receiver):
    tenant, sentinel, hanging_inbox = (
        await engine.create_tenant(),
        make_unique_id("sentinel"),
        receiver.create_endpoint(default_response=HANG),
    )
    await asyncio.gather(
        tenant.create_message_endpoint(hanging_inbox),
        tenant.create_message_endpoint(receiver.create_endpoint(default_response=500)),
    )
    await engine.publish("messages", *[tenant.build_message(key=sentinel)] * 200)
    await hanging_inbox.wait_for_requests()
    await engine.publish("messages", *[tenant.build_message(key=sentinel)] * 200)
    # Erase in this process, so that it starts while those records are still in the pipeline.
    result = await erase_target(
        Runtime(engine.settings, engine.db, 4), Target(project=tenant.project), apply=True
    )
    assert result.endpoints == 2
    for text in sentinel, tenant.project:
        assert await find_tables_containing(engine, text) == set()
    request_count = len(hanging_inbox.requests)
    hanging_inbox.release()
    await wait_for_complete_history(engine)
    assert (await find_tables_containing(engine, sentinel), len(hanging_inbox.requests)) == (
        set(),
        request_count,
    )
    log = await tenant.user.get(f"/v1/organizations/{tenant.organization}/audit-log")
    assert [entry["api"]["operation"] for entry in log["items"]] == ["operator.erase"]


async def test_a_transfer_is_erased_with_its_parent_only_in_its_own_project(engine):
    tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    sentinel, parent = make_unique_id("sentinel"), make_unique_id("pay")
    legs = [
        tenant.build_payment(
            f"{parent}_{leg}",
            "submitted",
            data={"note": sentinel},
            parent={"paymentId": parent, "leg": leg, "legs": 2},
        )
        for leg in (1, 2)
    ]
    await engine.publish("payments", *legs, other_tenant.build_payment(parent))
    await wait_for_complete_history(engine)
    result = await engine.run_cli_json(
        "erase", "--project", tenant.project, "--payment", f"{parent}_1", "--yes"
    )
    assert result["payments"] == [parent, f"{parent}_1", f"{parent}_2"]
    assert await find_tables_containing(engine, sentinel) == set()
    [event] = (await engine.operator.get(f"/admin/v1/trace/{parent}"))["events"]
    assert event["owner"] == f"project:{other_tenant.project}"
