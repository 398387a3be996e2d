"""Managing payment endpoints: secrets, versions, scope, and who may do it."""

import asyncio
import json
from collections import Counter

import pytest

from tests.support.payment_webhooks import format_time_ago, is_signed_with, wait_for_audit_entries
from tests.support.tenants import make_idempotency_header, make_unique_id
from tidings.core.clock import MINUTE_MS


@pytest.fixture
def create_body(receiver):
    return {"name": "Payments backend", "url": receiver.create_endpoint().url}


async def list_endpoint_ids(api, **query):
    return [endpoint["id"] for endpoint in (await api.get("/v1/webhooks", **query))["endpoints"]]


async def test_the_secret_is_shown_once_and_never_again(engine, tenant, webhook):
    assert webhook["secret"].startswith("whsec_")
    assert (webhook["name"], webhook["url"], webhook["enabled"], webhook["version"]) == (
        "Payments",
        webhook.mock_endpoint.url,
        True,
        1,
    )
    assert (webhook["policy_id"], webhook["scope_review_required"]) == ("default", False)
    await engine.publish("payments", tenant.build_payment())
    delivery = await webhook.wait_for_delivery("delivered")
    later_responses = [
        await tenant.key.get("/v1/webhooks"),
        await tenant.key.get(f"/v1/webhooks/{webhook['id']}"),
        await tenant.key.get(f"/v1/deliveries/{delivery['id']}"),
        await tenant.key.put(f"/v1/webhooks/{webhook['id']}", {"enabled": True, "version": 1}),
    ]
    for forbidden_text in webhook["secret"][6:], "whsec_", "secret", "encrypted_credentials":
        assert forbidden_text not in json.dumps(later_responses)


async def test_reading_and_writing_each_need_their_scope(tenant, webhook, create_body):
    reader, writer = await asyncio.gather(
        tenant.create_api_key(scopes=["webhooks:read"]), tenant.create_api_key(scopes=["webhooks:write"])
    )
    assert await list_endpoint_ids(reader) == [webhook["id"]]
    rejected = [
        await writer.call("GET", "/v1/webhooks"),
        await writer.call("GET", "/v1/deliveries", endpointId=webhook["id"]),
        await writer.call("GET", "/v1/payments/pay_1/events"),
        await reader.call("POST", "/v1/webhooks", create_body, headers=make_idempotency_header()),
        await webhook.call("PUT", "", {"enabled": False, "version": 1}, reader),
        await webhook.call("POST", "/rotate", {"version": 1}, reader, headers=make_idempotency_header()),
        await webhook.call("POST", "/test", {}, reader),
        await webhook.call("POST", "/retry", {"deliveryId": "any"}, reader),
        await webhook.call("DELETE", api=reader),
    ]
    assert [response.status_and_code for response in rejected] == [(403, "SCOPE_REQUIRED")] * len(rejected)
    await writer.post("/v1/webhooks", create_body, headers=make_idempotency_header())


async def test_without_a_uuid_idempotency_key_no_secret_is_issued(tenant, webhook, create_body):
    for headers in {}, {"Idempotency-Key": ""}, {"Idempotency-Key": "order-7"}:
        created = await tenant.key.call("POST", "/v1/webhooks", create_body, headers=headers)
        rotated = await webhook.call("POST", "/rotate", {"version": 1}, headers=headers)
        assert created.status_and_code == rotated.status_and_code == (400, "IDEMPOTENCY_REQUIRED")
    assert [endpoint["version"] for endpoint in (await tenant.key.get("/v1/webhooks"))["endpoints"]] == [1]


async def test_creations_that_race_with_one_idempotency_key_issue_one_secret(tenant, create_body):
    headers = make_idempotency_header()
    responses = await asyncio.gather(
        *(tenant.key.call("POST", "/v1/webhooks", create_body, headers=headers) for _ in range(8))
    )
    assert Counter(response.status_and_code for response in responses) == {
        (201, None): 1,
        (409, "SECRET_ALREADY_ISSUED"): 7,
    }
    assert len(await list_endpoint_ids(tenant.key)) == 1
    uppercase_headers = {"Idempotency-Key": headers["Idempotency-Key"].upper()}
    repeated = await tenant.key.call("POST", "/v1/webhooks", create_body, headers=uppercase_headers)
    assert repeated.status_and_code == (409, "SECRET_ALREADY_ISSUED")


async def test_rotations_that_race_with_one_idempotency_key_issue_the_one_secret_that_signs(webhook):
    headers = make_idempotency_header()
    responses = await asyncio.gather(
        *(webhook.call("POST", "/rotate", {"version": 1}, headers=headers) for _ in range(8))
    )
    assert Counter(response.status_and_code for response in responses) == {
        (200, None): 1,
        (409, "SECRET_ALREADY_ISSUED"): 7,
    }
    [rotated] = [response.json for response in responses if response.status == 200]
    await webhook.call("POST", "/test", {})
    [request] = await webhook.mock_endpoint.wait_for_requests()
    assert rotated["version"] == 2
    assert is_signed_with(rotated["secret"], request)
    assert not is_signed_with(webhook["secret"], request)


async def test_a_rejected_request_does_not_consume_its_idempotency_key(tenant, create_body):
    headers = make_idempotency_header()
    rejected = await tenant.key.call(
        "POST", "/v1/webhooks", create_body | {"url": "nowhere"}, headers=headers
    )
    assert rejected.status_and_code == (400, "INVALID_URL")
    await tenant.key.post("/v1/webhooks", create_body, headers=headers)


async def test_one_idempotency_key_serves_each_project_once(engine, tenant, create_body):
    other, headers = await engine.create_tenant(), make_idempotency_header()
    first, second = [
        await owner.key.post("/v1/webhooks", create_body, headers=headers) for owner in (tenant, other)
    ]
    assert first["secret"] != second["secret"]


async def test_of_changes_that_race_from_one_version_only_one_is_made(webhook):
    updates = [webhook.call("PUT", "", {"enabled": False, "version": 1}) for _ in range(4)]
    rotations = [
        webhook.call("POST", "/rotate", {"version": 1}, headers=make_idempotency_header()) for _ in range(4)
    ]
    responses = await asyncio.gather(*updates, *rotations)
    assert Counter(response.status_and_code for response in responses) == {
        (200, None): 1,
        (409, "VERSION_CONFLICT"): 7,
    }
    assert (await webhook.call("GET")).json["version"] == 2


async def test_each_change_is_in_the_audit_log_without_the_secret_or_the_path(tenant, webhook):
    await webhook.set_enabled(False)
    await webhook.rotate_secret()
    assert (await webhook.call("DELETE")).status == 204
    for verb in "create", "update", "secret_rotate", "delete":
        [entry] = await wait_for_audit_entries(tenant, f"webhook_endpoint.{verb}", 1)
        assert (entry["actor"]["user"]["uid"], entry["resources"][0]["uid"]) == (tenant.key.id, webhook["id"])
        assert "whsec_" not in json.dumps(entry)
        assert webhook.mock_endpoint.url not in json.dumps(entry)


async def test_only_public_https_names_on_the_default_port_are_accepted(tenant):
    for url in [
        "http://hooks.example.com/",
        "https://user:password@hooks.example.com/",
        "https://hooks.example.com/#fragment",
        "https://203.0.113.9/",
        "https://[2001:db8::1]/",
        "https://localhost/",
        "https://printer.local/",
        "https://billing.internal/",
        "https://your-app-domain.com:8443/",
    ]:
        response = await tenant.key.call(
            "POST", "/v1/webhooks", {"name": "n", "url": url}, headers=make_idempotency_header()
        )
        assert response.status_and_code == (400, "INVALID_URL"), url
    assert await list_endpoint_ids(tenant.key) == []


async def test_an_api_key_is_limited_to_its_policy_and_a_dashboard_user_to_the_project(
    engine, tenant, create_webhook
):
    payroll_key = await tenant.create_api_key("payroll")
    default, payroll, project_wide = await asyncio.gather(
        create_webhook(), create_webhook(api=payroll_key), create_webhook(api=tenant.user)
    )
    assert [endpoint["policy_id"] for endpoint in (default, payroll, project_wide)] == [
        "default",
        "payroll",
        None,
    ]
    await engine.publish(
        "payments", tenant.build_payment("plain"), tenant.build_payment("wages", policyId="payroll")
    )
    await tenant.wait_for_deliveries(project_wide, "delivered", 2)
    for webhook, subjects in (default, ["plain"]), (payroll, ["wages"]):
        await webhook.wait_for_delivery("delivered")
        overview = await webhook.api.get("/v1/webhooks")
        assert [endpoint["id"] for endpoint in overview["endpoints"]] == [webhook["id"]]
        assert [delivery["subject"] for delivery in overview["deliveries"]] == subjects
        assert [
            delivery["subject"] for delivery in (await webhook.api.get("/v1/deliveries"))["items"]
        ] == subjects
        assert [request.json["data"]["paymentId"] for request in webhook.mock_endpoint.requests] == subjects
    assert len(await list_endpoint_ids(tenant.user, projectId=tenant.project)) == 3


async def test_scope_can_be_neither_chosen_nor_changed(tenant, webhook, create_body):
    for name in "policy_id", "policyId":
        created = await tenant.key.call(
            "POST", "/v1/webhooks", create_body | {name: None}, headers=make_idempotency_header()
        )
        changed = await webhook.call("PUT", "", {"enabled": True, "version": 1, name: None})
        assert created.status_and_code == changed.status_and_code == (400, "INVALID_REQUEST")
    updated = await webhook.call("PUT", "", {"enabled": False, "version": 1}, tenant.user)
    assert updated.json["policy_id"] == "default"


async def test_a_revoked_key_fails_on_its_next_request(engine, tenant):
    await tenant.key.get("/v1/webhooks")
    await engine.operator.delete(f"/admin/v1/keys/{tenant.key.id}")
    assert (await tenant.key.call("GET", "/v1/webhooks")).status_and_code == (401, "UNAUTHENTICATED")
    assert (await tenant.key.call("POST", "/v1/publish/payments", tenant.build_payment())).status == 401


async def test_a_role_change_or_removal_applies_from_the_next_request(engine, tenant):
    member = f"/admin/v1/organizations/{tenant.organization}/members/{tenant.user_id}"
    for role, expected in ("developer", (403, "ROLE_REQUIRED")), ("Admin", (200, None)):
        await engine.operator.put(member, {"role": role})
        assert (
            await tenant.user.call("GET", "/v1/webhooks", projectId=tenant.project)
        ).status_and_code == expected
    await engine.operator.delete(member)
    assert (await tenant.user.call("GET", "/v1/webhooks", projectId=tenant.project)).status == 404


async def test_a_user_gets_a_secret_only_within_15_minutes_of_signing_in(
    engine, tenant, create_webhook, create_body
):
    recent, stale = [
        await engine.sign_in(tenant.user_id, authenticatedAt=format_time_ago(minutes * MINUTE_MS))
        for minutes in (13, 15)
    ]
    webhook = await create_webhook(api=recent)
    created = await stale.call(
        "POST", "/v1/webhooks", create_body, headers=make_idempotency_header(), projectId=tenant.project
    )
    rotated = await webhook.call("POST", "/rotate", {"version": 1}, stale, headers=make_idempotency_header())
    assert created.status_and_code == rotated.status_and_code == (403, "RECENT_SIGN_IN_REQUIRED")
    await webhook.rotate_secret()
    assert (await webhook.call("PUT", "", {"enabled": False, "version": 2}, stale)).status == 200


async def test_a_session_must_name_its_project_and_ends_when_it_expires(engine, tenant):
    assert (await tenant.user.call("GET", "/v1/webhooks")).status_and_code == (400, "PROJECT_REQUIRED")
    await engine.db.execute("update sessions set expires_at = now_ms() where user_id = $1", tenant.user_id)
    assert (await tenant.user.call("GET", "/v1/webhooks", projectId=tenant.project)).status == 401


async def test_an_invalid_request_is_rejected_with_its_cause(tenant, create_body):
    for body, status, expected_text in [
        (b"{", 400, "truncated"),
        (b'{"name": "\xff"}', 400, "utf-8"),
        (b"[" * 100, 400, "nests too deeply"),
        ({"url": create_body["url"]}, 400, "`name`"),
        (create_body | {"name": "a\x00b"}, 400, "$.name"),
        (create_body | {"name": "x" * 70_000}, 413, "64 KiB"),
    ]:
        response = await tenant.key.call("POST", "/v1/webhooks", body, headers=make_idempotency_header())
        assert response.status == status
        assert expected_text in response.json["error"]["message"]
    assert (await tenant.key.call("GET", f"/v1/{make_unique_id('nothing')}")).status_and_code == (
        404,
        "NOT_FOUND",
    )
    assert (await tenant.key.call("PATCH", "/v1/webhooks")).status_and_code == (405, "METHOD_NOT_ALLOWED")
