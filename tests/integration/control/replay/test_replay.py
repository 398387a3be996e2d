"""`replay` resends the deliveries that failed in an outage, and `cancel` stops those of a bad publish."""

import asyncio
import shlex
from collections import Counter

from standardwebhooks import Webhook

from tests.support.receiver import HANG
from tests.support.replays import create_dead_deliveries
from tests.support.waiting import wait_until
from tidings.control.cancellation.cancel import cancel_deliveries
from tidings.control.cancellation.pause import pause_deliveries, resume_deliveries
from tidings.control.history.selection import Selectors
from tidings.core import clock
from tidings.runtime import open_runtime
from tidings.storage.pool import transaction


async def wait_for_audit_entries(tenant, operation):
    async def get_entries():
        log = await tenant.user.get(f"/v1/organizations/{tenant.organization}/audit-log")
        return [entry for entry in log["items"] if entry["api"]["operation"] == operation]

    return await wait_until(get_entries, interval=0.1)


async def test_a_replay_previews_and_resends_dead_expired_and_skipped_deliveries(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(200, default_response=500)
    endpoint = await tenant.create_payment_webhook(mock_endpoint)
    path = f"/v1/webhooks/{endpoint['id']}"
    await engine.publish("payments", tenant.build_payment("delivered"))
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await engine.publish("payments", tenant.build_payment("dead"))
    await tenant.wait_for_deliveries(endpoint, "dead", 1)
    # An endpoint gets only events that were created after it was.
    await engine.db.execute("update endpoints set created_at = 0 where id = $1", endpoint["id"])
    await engine.run_cli_json("pause", "--endpoint", endpoint["id"])
    yesterday = clock.format_rfc3339(clock.get_time_ms() - clock.DAY_MS + clock.SECOND_MS)
    await engine.publish("payments", tenant.build_payment("expired", createdAt=yesterday))
    await tenant.wait_for_deliveries(endpoint, "expired", 1)
    resumed = await engine.run_cli_json("resume", "--endpoint", endpoint["id"])
    assert resumed["expired"] == 1
    assert (await engine.run_cli_json(*shlex.split(resumed["replay"])[1:-1]))["byState"] == {"expired": 1}

    disabled = await tenant.key.put(path, {"enabled": False, "version": endpoint["version"]})
    await engine.publish("payments", tenant.build_payment("skipped"))
    await tenant.wait_for_deliveries(endpoint, "skipped", 1)
    withheld_preview = await engine.operator.post("/admin/v1/replays", {"project": tenant.project})
    assert (withheld_preview["matched"], withheld_preview["withheld"]) == (0, {"endpoint_disabled": 3})
    await tenant.key.put(path, {"enabled": True, "version": disabled["version"]})

    command = "replay", "--project", tenant.project, "--since", "6h"
    preview = await engine.run_cli_json(*command)
    assert (preview["jobId"], preview["matched"]) == (None, 3)
    assert preview["byState"] == {"dead": 1, "expired": 1, "skipped": 1}
    earlier_requests, mock_endpoint.default_response = list(mock_endpoint.requests), 200
    result = await engine.run_cli_json(*command, "--yes", "--wait")
    assert (result["state"], result["outcomes"]) == ("done", {"delivered": 3})
    resent = {
        request.json["data"]["paymentId"]: request
        for request in mock_endpoint.requests[len(earlier_requests) :]
    }
    assert (sorted(resent), len(mock_endpoint.requests)) == (
        ["dead", "expired", "skipped"],
        len(earlier_requests) + 3,
    )
    assert (resent["dead"].id, resent["dead"].body) == (earlier_requests[-1].id, earlier_requests[-1].body)
    [entry] = await wait_for_audit_entries(tenant, "operator.replay")
    assert entry["unmapped"]["job_id"] == result["jobId"]


async def test_a_replay_uses_the_current_url_and_secret_and_resends_a_success_only_on_request(
    engine, receiver
):
    tenant, other_tenant, new_inbox = (
        await engine.create_tenant(),
        await engine.create_tenant(),
        receiver.create_endpoint(),
    )
    endpoint, _ = await create_dead_deliveries(tenant, receiver, 2)
    path, period = (
        f"/v1/endpoints/{endpoint['id']}",
        {"since": clock.format_rfc3339(clock.get_time_ms() - clock.HOUR_MS)},
    )
    await tenant.key.patch(path, {"url": new_inbox.url})
    secret = (await tenant.key.post(f"{path}/rotate", {"overlapSeconds": 0}))["secret"]
    assert (await other_tenant.key.call("POST", f"{path}/replay", period)).status == 404
    assert (await tenant.key.post(f"{path}/replay", period))["matched"] == 2
    assert {
        Webhook(secret).verify(request.body, dict(request.headers))["data"]["n"]
        for request in await new_inbox.wait_for_requests(2)
    } == {
        0,
        1,
    }
    await tenant.wait_for_deliveries(endpoint, "delivered", 2)
    assert (await tenant.key.post(f"{path}/replay", period))["matched"] == 0
    for count in 3, 4:
        repeated = {"event": new_inbox.requests[0].id, "states": ["delivered"], "yes": True}
        assert (await engine.operator.post("/admin/v1/replays", repeated))["matched"] == 1
        assert (await new_inbox.wait_for_requests(count))[-1].body == new_inbox.requests[0].body


async def test_only_one_of_concurrent_tenant_replays_to_an_endpoint_starts(new_engine, receiver):
    engine = await new_engine()
    await engine.start("api")  # with no housekeeper, a job stays running
    tenant, period = (
        await engine.create_tenant(),
        {"since": clock.format_rfc3339(clock.get_time_ms() - clock.HOUR_MS)},
    )
    first_id, second_id = [
        (await tenant.create_message_endpoint(receiver.create_endpoint()))["id"] for _ in range(2)
    ]
    lock_wait_query = """select count(*) from pg_stat_activity
        where datname = current_database() and wait_event_type = 'Lock' having count(*) = 3"""
    async with transaction(engine.db) as tx:
        # Lets each request read the jobs, but blocks its insert.
        await tx.execute("lock replay_jobs in share mode")
        # A tenant's requests hold at most two database connections, so the operator sends the third.
        calls = asyncio.gather(
            *(tenant.key.call("POST", f"/v1/endpoints/{first_id}/replay", period) for _ in range(2)),
            engine.operator.call(
                "POST", f"/v1/endpoints/{second_id}/replay", period, projectId=tenant.project
            ),
        )
        await wait_until(lambda: engine.db.fetchval(lock_wait_query))
    *concurrent, independent = (response.status_and_code for response in await calls)
    assert set(concurrent) == {(202, None), (409, "REPLAY_RUNNING")}
    assert independent == (202, None)
    assert await engine.db.fetchval("select count(*) from replay_jobs") == 2


async def test_a_replay_respects_its_rate_and_survives_a_crash(new_engine, receiver):
    engine = await new_engine()
    run = await engine.start()
    endpoint, mock_endpoint = await create_dead_deliveries(await engine.create_tenant(), receiver, 40)
    job = await engine.run_cli_json("replay", "--endpoint", endpoint["id"], "--rate", 10, "--yes")
    await mock_endpoint.wait_for_requests(5)
    run.get_workers("housekeeper")[0].kill()
    await mock_endpoint.wait_for_requests(40)
    assert set(Counter(request.id for request in mock_endpoint.requests).values()) == {1}
    queued_at = [row[0] for row in await engine.db.fetch("select created_at from runs order by 1")]
    assert all(later - earlier >= 1500 for earlier, later in zip(queued_at, queued_at[20:], strict=False))
    assert (await engine.run_cli_json("replay", "status", job["jobId"]))["queued"] == 40


async def test_a_rate_limited_replay_defers_paused_and_slow_endpoints_and_serves_the_others(engine, receiver):
    tenant, count = await engine.create_tenant(), 30
    mock_endpoints = _, slow_inbox, healthy_inbox = [
        receiver.create_endpoint(default_response=500) for _ in range(3)
    ]
    endpoints = await asyncio.gather(*map(tenant.create_message_endpoint, mock_endpoints))
    await engine.publish("messages", *[tenant.build_message()] * count)
    for endpoint, mock_endpoint in zip(endpoints, mock_endpoints, strict=True):
        await tenant.wait_for_deliveries(endpoint, "dead", count)
        mock_endpoint.default_response = HANG if mock_endpoint is slow_inbox else 200
        mock_endpoint.requests.clear()
    await tenant.key.post(f"/v1/endpoints/{endpoints[0]['id']}/pause")
    request = {"project": tenant.project, "rate": 10, "yes": True}
    status = f"/admin/v1/replays/{(await engine.operator.post('/admin/v1/replays', request))['jobId']}"

    await healthy_inbox.wait_for_requests(count)
    assert not await tenant.wait_for_deliveries(endpoints[0], "pending")
    assert len(await tenant.wait_for_deliveries(endpoints[1], "pending")) < count

    slow_inbox.default_response = 200
    slow_inbox.release()
    await tenant.key.post(f"/v1/endpoints/{endpoints[0]['id']}/resume")
    for endpoint in endpoints:
        await tenant.wait_for_deliveries(endpoint, "delivered", count)
    assert (await engine.operator.get(status))["queued"] == 3 * count


async def test_disabled_deliveries_are_replayed_once_the_endpoint_is_enabled(engine, receiver):
    tenant, mock_endpoint = (
        await engine.create_tenant(),
        receiver.create_endpoint((503, {"Retry-After": "600"})),
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message())
    await mock_endpoint.wait_for_requests()
    await tenant.key.patch(path := f"/v1/endpoints/{endpoint['id']}", {"enabled": False})
    await tenant.wait_for_deliveries(endpoint, "disabled", 1)
    await tenant.key.patch(path, {"enabled": True})
    job = await engine.operator.post("/admin/v1/replays", {"endpoint": endpoint["id"], "yes": True})
    assert job["byState"] == {"disabled": 1}
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    first, repeated = mock_endpoint.requests
    assert (repeated.id, repeated.body) == (first.id, first.body)


async def test_a_replay_yields_to_live_traffic_and_cancelling_it_skips_its_queued_runs(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint, mock_endpoint = await create_dead_deliveries(tenant, receiver, 60)
    await tenant.key.patch(path := f"/v1/endpoints/{endpoint['id']}", {"rateLimit": 2})
    job = await engine.operator.post("/admin/v1/replays", {"endpoint": endpoint["id"], "yes": True})
    await mock_endpoint.wait_for_requests()
    await engine.publish("messages", tenant.build_message("live"))
    await mock_endpoint.wait_for_requests(where=lambda request: request.json["type"] == "live")
    assert (await engine.run_cli_json("replay", "cancel", job["jobId"]))["state"] == "cancelled"
    await tenant.key.patch(path, {"rateLimit": None})

    async def get_final_outcomes():
        counts = (await engine.operator.get(f"/admin/v1/replays/{job['jobId']}"))["outcomes"]
        return "waiting" not in counts and counts

    outcome_counts = await wait_until(get_final_outcomes, interval=0.1)
    assert outcome_counts["skipped"] == 60 - outcome_counts["delivered"] > 0
    assert len(mock_endpoint.requests) == outcome_counts["delivered"] + 1
    assert job["jobId"] in (await engine.run_cli("replay", "status")).stdout
    await engine.operator.post("/admin/v1/replays", {"endpoint": endpoint["id"], "yes": True})
    assert len({request.id for request in await mock_endpoint.wait_for_requests(61)}) == 61


async def test_a_cancellation_covers_queued_and_unread_events(new_engine, receiver):
    engine, mock_endpoint = await new_engine(), receiver.create_endpoint()
    _, fanout = await asyncio.gather(
        engine.start("api", "sequencer", "sender", "projector", "housekeeper"), engine.start("fanout")
    )
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.run_cli_json("pause", "--all")
    await engine.publish("messages", *[tenant.build_message("bad.queued"), tenant.build_message("good")] * 3)
    await tenant.wait_for_deliveries(endpoint, "pending", 6)
    await fanout.stop()
    await engine.publish(
        "messages", tenant.build_message("bad.unread", id="unread"), tenant.build_message("good")
    )

    async def get_unread_events():
        return (await engine.operator.call("GET", "/admin/v1/trace/unread")).json.get("events")

    assert (await wait_until(get_unread_events))[0]["reason"] == "awaiting_fanout"
    command = "cancel", "--type", "bad.*", "--since", "10m"
    assert "Would cancel 3 pending" in (await engine.run_cli(*command)).stdout
    assert not await engine.db.fetch("select from markers")
    assert (await engine.run_cli_json(*command, "--yes"))["matched"] == 3
    assert not mock_endpoint.requests
    await asyncio.gather(engine.start("fanout"), engine.run_cli_json("resume", "--all"))
    await engine.publish("messages", tenant.build_message("bad.fixed"))
    await tenant.wait_for_deliveries(endpoint, "delivered", 5)
    cancelled = await tenant.wait_for_deliveries(endpoint, "cancelled", 4)
    assert {(delivery["reason"], delivery["attempts"]) for delivery in cancelled} == {
        ("cancelled_by_operator", 0)
    }
    assert Counter(request.json["type"] for request in mock_endpoint.requests) == {"good": 4, "bad.fixed": 1}
    await wait_for_audit_entries(tenant, "operator.cancel")


async def test_a_cancelled_event_that_was_already_dead_is_replayed_only_if_asked_for(engine, receiver):
    tenant = await engine.create_tenant()
    _, mock_endpoint = await create_dead_deliveries(tenant, receiver, 1)
    await engine.run_cli_json("cancel", "--organization", tenant.organization, "--yes")
    request = {"project": tenant.project, "type": "invoice.*", "yes": True}
    assert (await engine.operator.post("/admin/v1/replays", request))["withheld"] == {
        "cancelled_by_operator": 1
    }
    await engine.operator.post("/admin/v1/replays", request | {"states": ["dead", "cancelled"]})
    await mock_endpoint.wait_for_requests()


async def test_a_tenants_retry_cannot_send_a_payment_event_that_the_operator_cancelled(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_payment_webhook(receiver.create_endpoint(default_response=500))
    await engine.publish("payments", tenant.build_payment())
    [dead] = await tenant.wait_for_deliveries(endpoint, "dead", 1)
    async with open_runtime(engine.settings) as runtime:
        await cancel_deliveries(runtime, Selectors(event=dead["eventId"]), apply=True)
    retry = await tenant.key.call("POST", f"/v1/webhooks/{endpoint['id']}/retry", {"deliveryId": dead["id"]})
    assert retry.status_and_code == (409, "DELIVERY_NOT_RETRYABLE")


async def test_operator_actions_are_in_the_operations_audit_log(engine):
    job = await engine.operator.post("/admin/v1/replays", {"type": "no.such.type", "yes": True})
    await engine.operator.put("/admin/v1/organizations/tidings.operations", {"name": "Us", "plan": "free"})

    async def is_logged():
        log = await engine.operator.get("/v1/organizations/tidings.operations/audit-log")
        return job["jobId"] in [entry["unmapped"].get("job_id") for entry in log["items"]]

    await wait_until(is_logged, interval=0.1)


async def test_an_audit_webhook_receives_each_pause_replay_and_cancellation(engine, receiver):
    tenant, siem = await engine.create_tenant(), receiver.create_endpoint()
    endpoint, mock_endpoint = await create_dead_deliveries(tenant, receiver, 1)
    expected = {"webhook_endpoint.replay", "operator.pause", "operator.resume", "operator.cancel"}
    await tenant.create_audit_webhook(siem, sorted(expected))
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/replay", {"since": clock.format_rfc3339(0)})
    await mock_endpoint.wait_for_requests()
    async with open_runtime(engine.settings) as runtime:
        await pause_deliveries(runtime, project=tenant.project)
        await cancel_deliveries(runtime, Selectors(project=tenant.project), apply=True)
        await resume_deliveries(runtime, project=tenant.project)
    assert {request.json["api"]["operation"] for request in await siem.wait_for_requests(4)} == expected


async def test_an_unknown_selector_is_rejected(engine):
    for name in "project", "organization", "endpoint":
        assert (await engine.operator.call("POST", "/admin/v1/replays", {name: "typo"})).status == 404
    assert (await engine.operator.call("POST", "/admin/v1/replays", {"event": "typo"})).status == 400
    assert (await engine.operator.call("GET", "/admin/v1/replays/typo")).status == 404


async def test_a_period_may_span_the_minimum_and_maximum_timestamps(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint, _ = await create_dead_deliveries(tenant, receiver, 1)
    period = {"since": "0001-01-01T00:00:00+14:00", "until": "9999-12-31T23:59:59-12:00"}
    assert (await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/replay", period))["matched"] == 1


async def test_resume_reports_a_remaining_tenant_pause(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint_id = (await tenant.create_message_endpoint(receiver.create_endpoint()))["id"]
    await tenant.key.post(f"/v1/endpoints/{endpoint_id}/pause")
    async with open_runtime(engine.settings) as runtime:
        resumed = await resume_deliveries(runtime, project=tenant.project)
    assert f"endpoint:{endpoint_id} (by its tenant)" in resumed.still_paused
