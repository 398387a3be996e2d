"""A tenant previews, starts, follows and cancels its own replays, and resends single deliveries."""

import asyncio
from collections import Counter

from tests.support.replays import (
    ALL_TIME,
    RETRY_MUCH_LATER,
    create_dead_deliveries,
    wait_for_job,
    wait_for_scheduled_retries,
)
from tests.support.tenants import make_idempotency_header
from tests.support.waiting import wait_until
from tidings.control.cancellation.cancel import cancel_deliveries
from tidings.control.erasure import queries as erasure_queries
from tidings.control.history.selection import Selectors
from tidings.control.replay import preview_queries
from tidings.core import clock
from tidings.runtime import open_runtime


async def create_waiting_retries(tenant, receiver, count):
    mock_endpoint = receiver.create_endpoint(default_response=RETRY_MUCH_LATER)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await tenant.engine.publish("messages", *[tenant.build_message()] * count)
    await wait_for_scheduled_retries(tenant.engine, endpoint, count)
    mock_endpoint.requests.clear()
    return endpoint, mock_endpoint


async def wait_for_empty_backlog(engine, endpoint):
    query = "select not exists (select from backlog where endpoint = $1)"
    await wait_until(lambda: engine.db.fetchval(query, endpoint["id"]))


async def test_waiting_retries_are_sent_once_although_the_recovery_expedites_them_too(engine, receiver):
    tenant, count = await engine.create_tenant(), 120  # more than one step, while there is live traffic
    mock_endpoint = receiver.create_endpoint(default_response=500)
    endpoint = await tenant.create_message_endpoint(mock_endpoint, retryDelays=[3600])
    await engine.publish("messages", *[tenant.build_message()] * count)
    await wait_for_scheduled_retries(engine, endpoint, count)
    mock_endpoint.default_response = 200
    mock_endpoint.requests.clear()

    job = await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/replay", ALL_TIME)
    assert (job["matched"], job["byState"]) == (count, {"pending": count})
    status = await wait_for_job(tenant.key, job, {"delivered": count})
    assert (status["queued"], status["notSent"]) == (count, {})
    await wait_for_empty_backlog(engine, endpoint)
    assert list(Counter(request.id for request in mock_endpoint.requests).values()) == [1] * count


async def test_cancelling_a_replay_leaves_a_brought_forward_retry_pending(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint, mock_endpoint = await create_waiting_retries(tenant, receiver, 2)
    path = f"/v1/endpoints/{endpoint['id']}"
    first_job = await tenant.key.post(f"{path}/replay", ALL_TIME)
    await wait_for_job(tenant.key, first_job, {"pending": 2})
    await wait_for_scheduled_retries(engine, endpoint, 2)
    assert (await tenant.key.post(f"/v1/replays/{first_job['jobId']}/cancel"))["state"] == "cancelled"

    mock_endpoint.default_response = 200
    second_job = await tenant.key.post(f"{path}/replay", ALL_TIME)
    assert second_job["byState"] == {"pending": 2}
    await wait_for_job(tenant.key, second_job, {"delivered": 2})
    await wait_for_job(tenant.key, first_job, {"superseded": 2})
    assert len(mock_endpoint.requests) == 4

    async def is_cancellation_logged():
        log = await tenant.user.get(f"/v1/organizations/{tenant.organization}/audit-log")
        return "webhook_endpoint.replay_cancel" in [entry["api"]["operation"] for entry in log["items"]]

    await wait_until(is_cancellation_logged, interval=0.1)


async def test_a_job_reports_its_own_runs_whatever_earlier_and_later_runs_did(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint, mock_endpoint = await create_dead_deliveries(tenant, receiver, 5)
    path = f"/v1/endpoints/{endpoint['id']}"
    mock_endpoint.default_response = 500
    failed_job = await tenant.key.post(f"{path}/replay", ALL_TIME)
    await wait_for_job(tenant.key, failed_job, {"dead": 5})
    mock_endpoint.default_response = 200
    successful_job = await tenant.user.post(f"{path}/replay", ALL_TIME, projectId=tenant.project)
    await wait_for_job(tenant.user, successful_job, {"delivered": 5})

    mock_endpoint.default_response = 500
    request = {"endpoint": endpoint["id"], "states": ["delivered"], "yes": True}
    operator_job = await engine.operator.post("/admin/v1/replays", request)

    async def has_failed():
        status = await engine.operator.get(f"/admin/v1/replays/{operator_job['jobId']}")
        assert "delivered" not in status["outcomes"]
        return status["outcomes"] == {"dead": 5}

    await wait_until(has_failed, interval=0.1)
    await wait_for_job(tenant.key, failed_job, {"dead": 5})
    await wait_for_job(tenant.key, successful_job, {"delivered": 5})

    for method, suffix in ("GET", ""), ("POST", "/cancel"):
        assert (await tenant.key.call(method, f"/v1/replays/{operator_job['jobId']}{suffix}")).status == 404
    jobs = (await tenant.key.get(f"{path}/replays"))["items"]
    assert [job["author"] for job in jobs] == [
        {"type": "user", "name": tenant.user_id},
        {"type": "key", "name": tenant.key.id},
    ]
    assert jobs[0]["scope"] == {"project": tenant.project, "endpoint": endpoint["id"]}
    await erasure_queries.delete_users(engine.db, [tenant.user_id])
    assert (await tenant.key.get(f"{path}/replays"))["items"][0]["author"] == {"type": "user", "name": None}


async def test_a_preview_token_starts_what_was_counted_and_starts_once(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint, mock_endpoint = await create_dead_deliveries(tenant, receiver, 2)
    path, period = f"/v1/endpoints/{endpoint['id']}/replay", ALL_TIME | {"until": "9999-01-01T00:00:00Z"}
    preview = await tenant.key.post(path, period | {"preview": True})
    assert (preview["jobId"], preview["matched"], preview["byState"]) == (None, 2, {"dead": 2})
    mock_endpoint.default_response = 500
    await engine.publish("messages", *[tenant.build_message(data={"n": "later"})] * 20)
    await tenant.wait_for_deliveries(endpoint, "dead", 22)
    mock_endpoint.default_response = 200
    mock_endpoint.requests.clear()

    start = period | {"previewToken": preview["previewToken"]}
    other_endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())
    for api, other_path, body in (
        (tenant.key, f"/v1/endpoints/{other_endpoint['id']}/replay", start),
        (engine.operator, "/admin/v1/replays", start | {"yes": True}),
        (tenant.key, path, start | {"previewToken": "unknown"}),
    ):
        assert (await api.call("POST", other_path, body)).status_and_code == (409, "PREVIEW_EXPIRED")
    jobs = await asyncio.gather(tenant.key.post(path, start), tenant.key.post(path, start))
    await wait_for_job(tenant.key, jobs[0], {"delivered": 2})
    jobs.append(await tenant.key.post(path, start))
    assert {(job["jobId"], job["matched"]) for job in jobs} == {(jobs[0]["jobId"], 2)}
    assert sorted(request.json["data"]["n"] for request in mock_endpoint.requests) == [0, 1]


async def test_a_preview_expires_and_an_endpoint_keeps_only_its_latest_previews(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint, _ = await create_dead_deliveries(tenant, receiver, 1)
    path = f"/v1/endpoints/{endpoint['id']}/replay"
    evicted, expired, *valid = [
        (await tenant.key.post(path, ALL_TIME | {"preview": True}))["previewToken"]
        for _ in range(preview_queries.MAX_ENDPOINT_PREVIEWS + 1)
    ]
    for table, column in ("replay_previews", "id"), ("replay_matches", "match_set"):
        query = f"update {table} set created_at = created_at - $2 where {column} = $1"
        await engine.db.execute(query, expired, preview_queries.PREVIEW_TTL_MS)
    for token in evicted, expired:
        response = await tenant.key.call("POST", path, ALL_TIME | {"previewToken": token})
        assert response.status_and_code == (409, "PREVIEW_EXPIRED")
    await preview_queries.delete_expired(engine.db, clock.get_time_ms())
    query = "select match_set from replay_matches where match_set = any($1::text[]::uuid[])"
    assert {row[0] for row in await engine.db.fetch(query, [evicted, expired, *valid])} == set(valid)


async def test_a_job_says_what_it_did_not_send_and_why(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint, mock_endpoint = await create_dead_deliveries(tenant, receiver, 8)
    path = f"/v1/endpoints/{endpoint['id']}"
    await tenant.key.post(f"{path}/pause")
    cancelled_job = await tenant.key.post(f"{path}/replay", ALL_TIME)
    assert (await wait_for_job(tenant.key, cancelled_job, {"waiting": 8}))["paused"]
    await tenant.key.post(f"/v1/replays/{cancelled_job['jobId']}/cancel")
    status = await wait_for_job(tenant.key, cancelled_job, {"skipped": 8})
    assert status["notSent"] == {"replay_cancelled": 8}

    # With a rate, a job queues nothing for a paused endpoint.
    request = {"endpoint": endpoint["id"], "rate": 100, "yes": True}
    job_path = f"/admin/v1/replays/{(await engine.operator.post('/admin/v1/replays', request))['jobId']}"
    await tenant.key.patch(path, {"enabled": False})

    async def get_final_status():
        status = await engine.operator.get(job_path)
        return status["state"] == "done" and status

    status = await wait_until(get_final_status, interval=0.1)
    assert (status["matched"], status["queued"], status["notSent"]) == (8, 0, {"endpoint_disabled": 8})
    assert not mock_endpoint.requests


async def test_a_resend_sends_a_delivery_in_any_state_once_more(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint, mock_endpoint = await create_waiting_retries(tenant, receiver, 1)
    [delivery] = await tenant.wait_for_deliveries(endpoint, "pending", 1)
    path, headers = f"/v1/deliveries/{delivery['id']}", make_idempotency_header()
    mock_endpoint.default_response = 200
    for _ in range(2):
        response = await tenant.key.call("POST", f"{path}/resend", headers=headers)
        assert (response.status, response.json["deliveryId"]) == (202, delivery["id"])
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await wait_for_empty_backlog(engine, endpoint)
    await tenant.user.post(f"{path}/resend")

    async def get_triggers():
        attempts = (await tenant.key.get(path))["attempts"]
        return len(attempts) >= 3 and [attempt["trigger"] for attempt in attempts]

    assert await wait_until(get_triggers, interval=0.1) == ["event", "manual", "manual"]
    assert [request.id for request in mock_endpoint.requests] == [delivery["eventId"]] * 2

    async with open_runtime(engine.settings) as runtime:
        await cancel_deliveries(runtime, Selectors(event=delivery["eventId"]), apply=True)
    assert (await tenant.key.call("POST", f"{path}/resend")).status_and_code == (
        409,
        "DELIVERY_NOT_RETRYABLE",
    )
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"enabled": False})
    assert (await tenant.key.call("POST", f"{path}/resend")).status_and_code == (409, "WEBHOOK_NOT_ACTIVE")


async def test_a_tenant_cannot_resend_a_payment_or_an_audit_event(engine, receiver):
    tenant = await engine.create_tenant()
    endpoints = await asyncio.gather(
        tenant.create_payment_webhook(receiver.create_endpoint()),
        tenant.create_audit_webhook(receiver.create_endpoint()),
    )
    await engine.publish("payments", tenant.build_payment())
    await engine.publish("audit", tenant.build_audit_record())
    for endpoint in endpoints:
        [delivery] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
        assert (await tenant.user.call("POST", f"/v1/deliveries/{delivery['id']}/resend")).status == 404
