"""Operator keys, the operations log, and pausing, cancelling and erasing over HTTP."""

import asyncio
import getpass
import json

import pytest

from tests.support.dashboard import DashboardClient
from tests.support.operations_log import create_operator_key, get_target_ids, wait_for_log_entries
from tests.support.outcomes import find_tables_containing, wait_for_complete_history
from tests.support.tenants import make_idempotency_header, make_unique_id
from tests.support.waiting import wait_until


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


@pytest.mark.parametrize(
    ("body", "member"),
    [
        ({"scopes": ["operator"]}, "name"),
        ({"scopes": ["operator"], "name": " "}, "name"),
        ({"scopes": ["operator"], "name": "a", "projectId": "prj"}, "projectId"),
        ({"scopes": ["operator", "events:write"], "name": "a"}, "scopes"),
        ({"scopes": ["events:write"]}, "projectId"),
    ],
)
async def test_a_contradictory_key_request_is_rejected_by_member(engine, body, member):
    response = await engine.operator.call("POST", "/admin/v1/keys", body)
    assert response.status_and_code == (400, "INVALID_REQUEST")
    assert f"`{member}`" in response.json["error"]["message"]


async def test_a_key_names_its_dashboard_actions_and_revoking_it_ends_its_sessions(engine, tenant, receiver):
    name, siem = make_unique_id("alice"), receiver.create_endpoint()
    log_path = "/v1/organizations/tidings.operations/webhooks"
    await engine.operator.put(
        "/admin/v1/organizations/tidings.operations", {"name": "Operations", "plan": "enterprise"}
    )
    webhook = await engine.operator.post(log_path, {"url": siem.url, "events": ["operator.key_revoke"]})
    key, endpoint = await asyncio.gather(
        create_operator_key(engine, name), tenant.create_message_endpoint(receiver.create_endpoint())
    )
    session, user_session = (
        await key.post("/admin/v1/operator-sign-ins"),
        await key.post("/admin/v1/sign-ins", {"userId": tenant.user_id}),
    )
    client = DashboardClient(engine)
    async with client.http:
        await client.get(session["url"])
        await client.submit(
            f"/dashboard/projects/{tenant.project}/messages/endpoints/{endpoint['id']}/delete"
        )
        *_, entry = await wait_for_log_entries(engine, 3, actor=key.id)
        assert (entry["operation"], entry["actor"]["name"], get_target_ids(entry)) == (
            "webhook_endpoint.delete",
            name,
            [endpoint["id"], tenant.project],
        )
        page = await client.get("/dashboard/operator/log", target=endpoint["id"])
        assert f"by {name}" in page.text

        await engine.operator.delete(f"/admin/v1/keys/{key.id}")
        assert (await client.get("/dashboard/operator")).status == 401
    for token in key.token, session["token"], user_session["token"]:
        assert (await engine.create_api_client(token).call("GET", "/v1/deliveries")).status == 401

    await siem.wait_for_requests(where=lambda request: request.json["resources"][0].get("name") == name)
    await engine.operator.delete(f"{log_path}/{webhook['id']}")
    tenant_log = await tenant.user.get(f"/v1/organizations/{tenant.organization}/audit-log")
    assert tenant_log["items"][0]["actor"]["user"]["name"] == "Tidings staff"
    assert name not in json.dumps(tenant_log)

    pages, cursor = [], ""
    while cursor is not None:
        pages.append(await engine.operator.get("/admin/v1/log", actor=name, limit=2, cursor=cursor))
        cursor = pages[-1]["nextCursor"]
    assert [[entry["operation"] for entry in page["items"]] for page in pages] == [
        ["webhook_endpoint.delete", "operator.sign_in"],
        ["operator.sign_in"],
    ]


async def test_a_command_is_logged_under_the_login_name_or_the_configured_name(engine, tenant):
    await asyncio.gather(
        engine.run_cli_json("pause", "--project", tenant.project),
        engine.run_cli_json("dashboard", "--user", tenant.user_id, operator_name=tenant.project),
    )
    [pause] = await wait_for_log_entries(engine, operation="operator.pause", target=tenant.project)
    assert pause["actor"]["name"].startswith(f"{getpass.getuser()}@")
    [sign_in] = await wait_for_log_entries(engine, actor=tenant.project)
    assert (sign_in["operation"], get_target_ids(sign_in)) == ("operator.sign_in", [tenant.user_id])


async def test_pause_cancel_and_resume_over_http(engine, tenant, receiver):
    admin, mock_endpoint, scope = engine.operator, receiver.create_endpoint(), {"project": tenant.project}
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    for body in {}, {"all": True, **scope}:
        assert (await admin.call("POST", "/admin/v1/pauses", body)).status == 400
    assert (await admin.call("DELETE", "/admin/v1/pauses", project="")).status == 400
    assert (await admin.call("POST", "/admin/v1/cancellations", {"yes": True})).status == 400
    await asyncio.gather(
        admin.post("/admin/v1/pauses", scope), admin.post("/admin/v1/pauses", {"endpoint": endpoint["id"]})
    )

    async def list_paused_endpoints():
        pauses = (await admin.get("/admin/v1/pauses"))["items"]
        return {pause["endpoint"] for pause in pauses if pause["project"] == tenant.project}

    assert await list_paused_endpoints() == {None, endpoint["id"]}
    await engine.publish("messages", tenant.build_message("wrong"), tenant.build_message("right"))
    await tenant.wait_for_deliveries(endpoint, "pending", 2)
    preview = await admin.post("/admin/v1/cancellations", scope)
    assert (preview["id"], preview["matched"]) == (None, 2)
    result = await admin.post("/admin/v1/cancellations", scope | {"type": "wrong", "yes": True})
    assert result["matched"] == 1
    resumed = await admin.delete("/admin/v1/pauses", **scope)
    assert f"endpoint:{endpoint['id']}" in resumed["stillPaused"]
    await admin.delete("/admin/v1/pauses", endpoint=endpoint["id"])
    assert await list_paused_endpoints() == set()
    await asyncio.gather(
        *(tenant.wait_for_deliveries(endpoint, state, 1) for state in ("cancelled", "delivered"))
    )
    assert [request.json["type"] for request in mock_endpoint.requests] == ["right"]


async def test_an_erasure_over_http_removes_the_log_entries_about_its_target_and_is_logged(engine, receiver):
    tenant, new_tenant = await engine.create_tenant(), await engine.create_tenant()
    name, payment = make_unique_id("eraser"), make_unique_id("pay")
    admin = await create_operator_key(engine, name)
    await asyncio.gather(
        admin.post("/admin/v1/pauses", {"project": tenant.project}, headers=make_idempotency_header()),
        tenant.create_payment_webhook(receiver.create_endpoint(), admin),
        engine.publish("payments", tenant.build_payment(payment)),
    )
    await admin.put(f"/admin/v1/projects/{tenant.project}", {"organizationId": new_tenant.organization})
    await wait_for_log_entries(engine, 5, actor=name)

    async def erase(**target):
        body, headers = target | {"yes": True}, make_idempotency_header()
        return await admin.post("/admin/v1/erasures", body, headers=headers)

    preview = await admin.post("/admin/v1/erasures", {"project": tenant.project, "payment": payment})
    assert (preview["id"], preview["events"]) == (None, 1)
    result, _ = await asyncio.gather(
        erase(project=tenant.project, payment=payment), erase(organization=tenant.organization)
    )
    assert (result["events"], result["payments"]) == (1, [payment])
    for erased_id in payment, tenant.organization, tenant.user_id:
        assert await find_tables_containing(engine, erased_id) == set(), erased_id
    assert await wait_for_log_entries(engine, operation="operator.pause", target=tenant.project)

    await asyncio.gather(erase(project=tenant.project), erase(actor=new_tenant.user_id))
    await wait_until(lambda: engine.db.fetchval("select not exists (select from outbox)"))
    await wait_for_complete_history(engine)
    for erased_id in tenant.project, new_tenant.user_id:
        assert await find_tables_containing(engine, erased_id) == set(), erased_id
    entries = await wait_for_log_entries(engine, actor=name)
    assert [entry["operation"] for entry in entries] == ["operator.project_move_in", *["operator.erase"] * 4]
    [entry] = await wait_for_log_entries(engine, target=payment)
    assert (entry["actor"]["name"], get_target_ids(entry)) == (name, [result["id"]])

    for target, status in ({"organization": "tidings.operations"}, 400), ({"project": "prj_typo"}, 404):
        assert (await admin.call("POST", "/admin/v1/erasures", target | {"yes": True})).status == status
