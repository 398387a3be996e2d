"""`Idempotency-Key` on every POST that creates something."""

import asyncio
import uuid
from collections import Counter

import pytest

from tests.support.tenants import make_idempotency_header, make_unique_id
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.storage.retention import delete_expired_rows

SECRET_ALREADY_ISSUED = 409, "SECRET_ALREADY_ISSUED"
KEY_REUSED = 409, "IDEMPOTENCY_KEY_REUSED"


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


def make_key_header():
    return {"Idempotency-Key": make_unique_id("order 7/é")}


async def post_repeatedly(api, path, body):
    """Send three concurrent requests and then a fourth, all with one key."""
    headers = make_key_header()
    responses = await asyncio.gather(*(api.call("POST", path, body, headers=headers) for _ in range(3)))
    return [*responses, await api.call("POST", path, body, headers=headers)]


async def assert_issues_one_secret(api, path, body):
    responses = await post_repeatedly(api, path, body)
    errors = [response.status_and_code for response in responses if response.status >= 300]
    assert errors == [SECRET_ALREADY_ISSUED] * 3, path
    return next(response.json for response in responses if response.status < 300)


async def assert_responses_are_identical(api, path, body, expected_status):
    responses = await post_repeatedly(api, path, body)
    assert [(response.status, response.json) for response in responses] == [
        (expected_status, responses[0].json)
    ] * 4, path
    return responses[0].json


async def test_repeated_creation_and_rotation_of_an_endpoint_issue_one_secret(tenant, receiver):
    async def check_routes(api, path, body):
        endpoint = await assert_issues_one_secret(api, path, body)
        await assert_issues_one_secret(api, f"{path}/{endpoint['id']}/rotate", {})
        assert [listed["version"] for listed in (await api.get(path))["endpoints"]] == [2]

    url = receiver.create_endpoint().url
    await asyncio.gather(
        check_routes(tenant.key, "/v1/endpoints", {"url": url}),
        check_routes(
            tenant.user, f"/v1/organizations/{tenant.organization}/webhooks", {"url": url, "events": "all"}
        ),
    )


async def test_repeated_key_and_sign_in_requests_issue_one_secret(engine, tenant):
    user_id = make_unique_id("usr")
    await asyncio.gather(
        assert_issues_one_secret(
            engine.operator, "/admin/v1/keys", {"projectId": tenant.project, "scopes": []}
        ),
        assert_issues_one_secret(engine.operator, "/admin/v1/sign-ins", {"userId": user_id}),
        assert_issues_one_secret(engine.operator, "/admin/v1/operator-sign-ins", {}),
    )
    assert await engine.db.fetchval("select count(*) from sessions where user_id = $1", user_id) == 1
    assert (
        await engine.db.fetchval("select count(*) from api_keys where project_id = $1", tenant.project) == 2
    )


async def test_repeated_test_request_sends_one_event(tenant, receiver):
    mock_endpoint = receiver.create_endpoint()
    path = f"/v1/endpoints/{(await tenant.create_message_endpoint(mock_endpoint))['id']}/test"
    first = await assert_responses_are_identical(tenant.key, path, {}, 202)
    last = await tenant.key.post(path)
    await mock_endpoint.wait_for_requests(where=lambda request: request.json["id"] == last["eventId"])
    assert {request.json["id"] for request in await mock_endpoint.wait_for_requests(2)} == {
        first["eventId"],
        last["eventId"],
    }


async def test_repeated_retry_returns_the_first_response(engine, tenant, receiver):
    webhook = await tenant.create_payment_webhook(receiver.create_endpoint(500, 500, 500))
    await engine.publish("payments", tenant.build_payment())
    [delivery] = await tenant.wait_for_deliveries(webhook, "dead", 1)
    path, body = f"/v1/webhooks/{webhook['id']}/retry", {"deliveryId": delivery["id"]}
    await assert_responses_are_identical(tenant.key, path, body, 202)
    assert await engine.db.fetchval("select count(*) from runs where delivery = $1", delivery["id"]) == 1


async def test_repeated_replay_request_starts_one_job(engine, tenant, receiver):
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())
    period = {"since": clock.format_rfc3339(clock.get_time_ms() - clock.MINUTE_MS)}
    await assert_responses_are_identical(tenant.key, f"/v1/endpoints/{endpoint['id']}/replay", period, 202)
    selectors = period | {"endpoint": endpoint["id"], "yes": True}
    await assert_responses_are_identical(engine.operator, "/admin/v1/replays", selectors, 200)
    query = "select count(*) from replay_jobs where position($1::bytea in plan) > 0"
    assert await engine.db.fetchval(query, endpoint["id"].encode()) == 2


async def test_repeated_origin_approval_does_not_undo_a_later_withdrawal(engine):
    body, headers = {"origin": f"https://{uuid.uuid4().hex}.your-app-domain.com"}, make_key_header()
    first = await engine.operator.post("/admin/v1/origins", body, headers=headers)
    await engine.operator.delete("/admin/v1/origins", **body)
    assert await engine.operator.post("/admin/v1/origins", body, headers=headers) == first
    assert (await engine.operator.call("DELETE", "/admin/v1/origins", **body)).status == 404


async def test_key_is_used_only_by_a_successful_request_and_only_for_its_tenant(engine, tenant, receiver):
    other_tenant, headers, body = (
        await engine.create_tenant(),
        make_key_header(),
        {"url": receiver.create_endpoint().url},
    )
    invalid = await tenant.key.call("POST", "/v1/endpoints", {"url": "invalid"}, headers=headers)
    assert invalid.status_and_code == (400, "INVALID_URL")
    await asyncio.gather(
        *(owner.key.post("/v1/endpoints", body, headers=headers) for owner in (tenant, other_tenant))
    )
    same_project = await tenant.user.call(
        "POST", "/v1/endpoints", body, headers=headers, projectId=tenant.project
    )
    assert same_project.status_and_code == SECRET_ALREADY_ISSUED


async def test_key_reused_for_a_different_request_or_by_another_policy_is_an_error(tenant, receiver):
    first, second, other_policy = await asyncio.gather(
        *(tenant.create_payment_webhook(receiver.create_endpoint()) for _ in range(2)),
        tenant.create_api_key("payroll"),
    )
    headers = make_key_header()
    await tenant.key.post(f"/v1/webhooks/{first['id']}/test", headers=headers)
    for api, webhook in (tenant.key, second), (other_policy, first):
        response = await api.call("POST", f"/v1/webhooks/{webhook['id']}/test", headers=headers)
        assert response.status_and_code == KEY_REUSED


async def test_overlong_key_is_rejected_by_name(tenant):
    headers = {"Idempotency-Key": "k" * 256}
    response = await tenant.key.call("POST", "/v1/publish/messages", tenant.build_message(), headers=headers)
    assert response.status_and_code == (400, "INVALID_REQUEST")
    assert "`Idempotency-Key`" in response.json["error"]["message"]


async def test_repeated_publish_without_ids_yields_each_event_once(engine, tenant):
    batches = {
        "messages": [
            tenant.build_message(),
            tenant.build_message(),
            tenant.build_message(key="k"),
            tenant.build_message(id="own"),
        ],
        "payments": [tenant.build_payment(type="created"), tenant.build_payment(type="preparing")],
        "audit": [tenant.build_audit_record(), tenant.build_audit_record()],
    }
    for kind, records in batches.items():
        await assert_responses_are_identical(engine.operator, f"/v1/publish/{kind}", records, 202)
    owners = [f"project:{tenant.project}", f"organization:{tenant.organization}"]

    async def get_outcomes():
        query = """select kind, record_id, 'accepted' from events where owner = any($1)
            union all select kind, record_id, outcome from record_outcomes where owner = any($1)"""
        rows = await engine.db.fetch(query, owners)
        return len(rows) >= 4 * 8 and rows

    rows = await wait_until(get_outcomes)
    accepted = Counter(kind for kind, _, outcome in rows if outcome == "accepted")
    assert accepted == {kind: len(records) for kind, records in batches.items()}
    assert ("messages", "own", "accepted") in map(tuple, rows)


async def test_publish_key_reused_for_other_records_is_an_error_for_that_tenant_only(engine, tenant):
    path, headers, other_tenant = "/v1/publish/messages", make_key_header(), await engine.create_tenant()
    assert (await tenant.key.call("POST", path, {"data": 0}, headers=headers)).status == 400
    await tenant.key.post(path, {"type": "a", "data": 1}, headers=headers)
    reused = await tenant.key.call("POST", path, {"type": "a", "data": 2}, headers=headers)
    assert reused.status_and_code == KEY_REUSED
    await other_tenant.key.post(path, {"type": "a", "data": 2}, headers=headers)


async def test_pruning_deletes_expired_keys_but_never_one_that_issued_a_secret(engine, tenant, receiver):
    secret_key, expired_key, recent_key, body = (
        make_idempotency_header(),
        make_idempotency_header(),
        make_idempotency_header(),
        {"url": receiver.create_endpoint().url},
    )
    path = f"/v1/endpoints/{(await tenant.key.post('/v1/endpoints', body, headers=secret_key))['id']}/test"
    expired_response = await tenant.key.post(path, headers=expired_key)
    await engine.db.execute(
        "update idempotency_keys set created_at = created_at - $2 where owner = $1",
        f"project:{tenant.project}",
        25 * clock.HOUR_MS,
    )
    recent_response = await tenant.key.post(path, headers=recent_key)
    await delete_expired_rows(engine.db)
    assert await tenant.key.post(path, headers=expired_key) != expired_response
    assert await tenant.key.post(path, headers=recent_key) == recent_response
    assert (
        await tenant.key.call("POST", "/v1/endpoints", body, headers=secret_key)
    ).status_and_code == SECRET_ALREADY_ISSUED
