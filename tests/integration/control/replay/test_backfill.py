"""A backfill sends the events from before an endpoint existed or subscribed."""

import asyncio
import json
from uuid import uuid4

from tests.support.audit_owners import create_enterprise_with_organization, get_received_operations
from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.outcomes import wait_for_complete_history
from tests.support.waiting import wait_until
from tidings.control.history.selection import SelectionScan
from tidings.control.replay import backfill
from tidings.control.replay.plan import ReplayPlan
from tidings.core import clock
from tidings.core.config import Config, Endpoint
from tidings.core.events import Event
from tidings.core.ids import make_delivery_id, make_time_ordered_id
from tidings.core.markers import Selection
from tidings.core.projection import DeliveryRow, HistoryBatch
from tidings.storage import history_writer
from tidings.storage.pool import transaction


async def wait_for_outcomes(engine, job):
    async def get_final_outcomes():
        status = await engine.operator.get(f"/admin/v1/replays/{job['jobId']}")
        return status["state"] == "done" and "waiting" not in status["outcomes"] and status["outcomes"]

    return await wait_until(get_final_outcomes, interval=0.1)


def get_record_names(mock_endpoint):
    return sorted(request.json["data"]["name"] for request in mock_endpoint.requests)


async def test_only_a_backfill_sends_events_from_before_a_subscription_or_an_endpoint(engine, receiver):
    tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    widened_mock, new_mock = receiver.create_endpoint(), receiver.create_endpoint()
    widened = await tenant.create_message_endpoint(widened_mock, types=["invoice.paid"])
    path, period = f"/v1/endpoints/{widened['id']}", {"since": clock.format_rfc3339(0)}
    names = "invoice.paid", "invoice.sent", "invoice.cancelled", "invoice.erased", "user.created"
    await engine.publish(
        "messages",
        other_tenant.build_message("invoice.sent"),
        *(tenant.build_message(name, {"name": name, "note": "x" * 500}, key=name) for name in names),
    )
    await tenant.wait_for_deliveries(widened, "delivered", 1)
    await wait_for_complete_history(engine)
    *_, new_endpoint = await asyncio.gather(
        engine.run_cli_json("cancel", "--project", tenant.project, "--type", "invoice.cancelled", "--yes"),
        engine.run_cli_json("erase", "--project", tenant.project, "--key", "invoice.erased", "--yes"),
        tenant.key.patch(path, {"types": ["invoice.*"]}),
        tenant.create_message_endpoint(new_mock),
    )

    selectors = {"project": tenant.project, "states": ["skipped", "cancelled"]}
    assert (await engine.operator.post("/admin/v1/replays", selectors))["matched"] == 0
    preview = await engine.operator.post("/admin/v1/replays", selectors | {"backfill": True})
    assert (preview["matched"], preview["backfilled"], preview["byState"]) == (4, 4, {"skipped": 4})
    assert preview["withheld"] == {"cancelled_by_operator": 2}

    tenant_job = await tenant.key.post(f"{path}/replay", period | {"backfill": True})
    command = "replay", "--endpoint", new_endpoint["id"], "--backfill", "--yes", "--wait"
    assert (await engine.run_cli_json(*command))["outcomes"] == {"delivered": 3}
    assert (tenant_job["matched"], await wait_for_outcomes(engine, tenant_job)) == (1, {"delivered": 1})
    assert get_record_names(widened_mock) == ["invoice.paid", "invoice.sent"]
    assert get_record_names(new_mock) == ["invoice.paid", "invoice.sent", "user.created"]
    assert widened_mock.requests[0].body in [request.body for request in new_mock.requests]
    assert len(await tenant.wait_for_deliveries(new_endpoint, "delivered", 3)) == 3
    assert (await engine.operator.post("/admin/v1/replays", selectors | {"backfill": True}))["matched"] == 0


async def test_a_backfill_keeps_scope_approval_plan_and_enabled_state(engine, receiver):
    tenant, (enterprise, organization) = await asyncio.gather(
        engine.create_tenant(), create_enterprise_with_organization(engine)
    )
    policy_key = await tenant.create_api_key("other")
    await engine.publish("payments", tenant.build_payment())
    await engine.publish("messages", tenant.build_message())
    await organization.publish("app.create")
    await wait_for_complete_history(engine)
    enterprise_mock = receiver.create_endpoint()
    disabled, enterprise_webhook, off_plan_webhook, *_ = await asyncio.gather(
        tenant.create_message_endpoint(receiver.create_endpoint()),
        enterprise.create_webhook(enterprise_mock),
        organization.create_webhook(receiver.create_endpoint()),
        tenant.create_payment_webhook(receiver.create_endpoint(), policy_key),
        tenant.create_payment_webhook(receiver.create_endpoint(own_origin=True)),
    )
    await tenant.key.patch(f"/v1/endpoints/{disabled['id']}", {"enabled": False})

    async def replay(**members):
        return await engine.operator.post("/admin/v1/replays", {"backfill": True, **members})

    preview = await replay(project=tenant.project)
    assert (preview["matched"], preview["withheld"]) == (
        0,
        {"awaiting_activation": 1, "endpoint_disabled": 1},
    )
    job = await replay(endpoint=enterprise_webhook["id"], yes=True)
    assert await wait_for_outcomes(engine, job) == {"delivered": 1}
    assert get_received_operations(enterprise_mock) == ["app.create"]
    await organization.register(plan="free")
    preview = await replay(endpoint=off_plan_webhook["id"])
    assert (preview["matched"], preview["withheld"]) == (0, {"plan_without_webhooks": 1})


async def test_the_dashboard_replay_forms_backfill_only_if_the_box_is_checked(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await engine.publish("messages", tenant.build_message(data={"name": "earlier"}))
    await wait_for_complete_history(engine)
    endpoint, client = await tenant.create_message_endpoint(mock_endpoint), DashboardClient(engine)
    async with client.http:
        await client.get(await create_sign_in_link(engine))
        operator_path = "/dashboard/operator/replays/new"
        tenant_path = f"{get_section_path(tenant, 'messages')}/endpoints/{endpoint['id']}/replay"
        for path in operator_path, tenant_path:
            assert "backfill" in [tag["name"] for tag in (await client.get(path)).find_all("input")]
        fields = {"project": tenant.project, "hours": "1", "states": "skipped"}
        assert "0 deliveries would be sent" in (await client.submit(operator_path, **fields)).text
        preview = await client.submit(operator_path, **fields, backfill="true")
        assert "1 delivery would be sent" in preview.text
        tenant_fields = {"hours": "1", "backfill": "true"}
        preview = await client.submit(tenant_path, **tenant_fields)
        assert not mock_endpoint.requests
        await client.request("POST", f"{tenant_path}?start=1", data=preview.hidden_fields | tenant_fields)
    await mock_endpoint.wait_for_requests(1)
    assert get_record_names(mock_endpoint) == ["earlier"]


async def test_a_scan_resumed_at_any_cursor_yields_each_candidate_once(new_engine, monkeypatch):
    monkeypatch.setattr(backfill, "WINDOW_SIZE", 7)
    db, config, now = (await new_engine(partitions=1)).db, Config(), clock.get_time_ms()
    for _ in range(3):
        members = {"kind": "messages", "owner": "project:p", "url": "", "origin": ""}
        config.add_endpoint(Endpoint(internal_id=str(uuid4()), id="e", encrypted_credentials=b"", **members))
    history, body, expected = HistoryBatch(), json.dumps({"note": "x" * 5000}).encode(), {}
    for index in range(60):
        # Groups of four events share an id prefix, so that their deliveries interleave.
        timestamp, owner = now - 1000 + index // 4, "project:other" if index % 5 == 0 else "project:p"
        event_id = make_time_ordered_id(timestamp)[:19] + str(uuid4())[19:]
        times = {"log_append_time": timestamp, "created_at": timestamp}
        event = Event(id=event_id, kind="messages", owner=owner, type="a", body=body, **times)
        history.add(event, config.markers)
        for number, endpoint in enumerate(config.get_owner_endpoints("messages", owner)):
            reason = [None, "not_subscribed", "endpoint_disabled"][(index + number) % 3]
            id_ = make_delivery_id(event_id, endpoint.internal_id)
            expected[id_] = reason != "endpoint_disabled"
            if reason:
                ids = id_, event_id, endpoint.internal_id
                history.deliveries[id_] = DeliveryRow(*ids, 0, "skipped", reason, 0)
    await history_writer.create_partitions(db, {(now - 1000) // clock.DAY_MS, now // clock.DAY_MS})
    async with transaction(db) as tx:
        await history_writer.LIVE_WRITER.write_batch(tx, history, config.markers)

    async def scan(is_backfill, internal_ids):
        search = SelectionScan(Selection(until=now), internal_ids)
        plan = ReplayPlan(search=search, states=("skipped",), rate=None, issued_at=now, backfill=is_backfill)
        cursor, scanned = search.start, []
        while cursor < search.end:
            candidates, cursor = await plan.scan_window(db, config, cursor, limit=3)
            if len(candidates) > 4:
                cursor = candidates[3].id
            scanned += candidates[:4]
        assert {candidate.size for candidate in scanned} == {len(body)}
        return [(candidate.id, candidate.is_backfill) for candidate in scanned]

    for internal_ids in None, list(config.endpoints):
        assert await scan(True, internal_ids) == sorted(expected.items())
        assert await scan(False, internal_ids) == sorted(item for item in expected.items() if not item[1])
