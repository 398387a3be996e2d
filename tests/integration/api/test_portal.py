"""Standalone projects, portal links and service keys."""

import asyncio

import pytest

from tests.support.dashboard import DashboardClient, create_sign_in_link
from tests.support.operations_log import get_target_ids, wait_for_log_entries
from tests.support.outcomes import find_tables_containing, has_valid_signature
from tests.support.portal import create_portal, create_service_key
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings import settings
from tidings.core.errors import ConfigurationError


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


async def test_two_calls_give_a_customer_a_portal_and_an_erasure_removes_all_of_it(engine, receiver):
    project, mock_endpoint = make_unique_id("cus"), receiver.create_endpoint()
    backend = await create_service_key(engine, "tenants:write", "events:write", name="backend")
    responses = await asyncio.gather(*(backend.put(f"/admin/v1/projects/{project}", {}) for _ in range(3)))
    assert responses == [await engine.operator.get(f"/admin/v1/projects/{project}")] * 3
    portal = await create_portal(engine, project, backend)
    endpoint = await portal.post("/v1/endpoints", {"url": mock_endpoint.url})
    await backend.post("/v1/publish/messages", {"projectId": project, "type": "invoice.paid", "data": 1})
    [request] = await mock_endpoint.wait_for_requests()
    assert has_valid_signature(endpoint["secret"], request)

    created, linked = await wait_for_log_entries(engine, 2, target=project)
    assert [(entry["operation"], entry["actor"]["name"]) for entry in (created, linked)] == [
        ("operator.project_put", "backend"),
        ("operator.portal_link_create", "backend"),
    ]

    async def list_audit_actors():
        log = await engine.operator.get(f"/v1/organizations/{responses[0]['organizationId']}/audit-log")
        return [entry["actor"]["user"]["uid"] for entry in log["items"]]

    assert await wait_until(list_audit_actors) == get_target_ids(linked)[:1]

    await engine.operator.post("/admin/v1/erasures", {"project": project, "yes": True})
    assert await find_tables_containing(engine, project) == set()
    await backend.put(f"/admin/v1/projects/{project}", {})
    assert (await portal.call("GET", "/v1/endpoints")).status == 401


async def test_a_service_key_moves_no_project_joins_no_organization_and_publishes_no_audit_record(
    engine, tenant
):
    other_tenant, path = await engine.create_tenant(), f"/admin/v1/projects/{tenant.project}"
    backend = await create_service_key(engine, "tenants:write", "events:write", "webhooks:read")
    moved = await backend.call("PUT", path, {"organizationId": other_tenant.organization})
    assert moved.status_and_code == (403, "OPERATOR_ONLY")
    for api in backend, engine.operator:
        assert (await api.put(path, {}))["organizationId"] == tenant.organization
    namesake = await backend.put(f"/admin/v1/projects/{tenant.organization}", {})
    assert namesake["organizationId"] != tenant.organization
    assert (await backend.call("POST", "/v1/publish/audit", tenant.build_audit_record())).status == 403
    assert (await backend.call("GET", "/v1/deliveries")).status_and_code == (400, "PROJECT_REQUIRED")

    portal = await create_portal(engine, tenant.project, backend)
    await engine.operator.delete(f"/admin/v1/keys/{backend.id}")
    assert (await portal.call("GET", "/v1/endpoints")).status == 401


async def test_a_service_key_manages_only_the_default_policy_and_is_logged(engine, tenant, receiver):
    backend, own, _ = await asyncio.gather(
        create_service_key(engine, "webhooks:read", "webhooks:write"),
        tenant.create_payment_webhook(receiver.create_endpoint()),
        tenant.create_payment_webhook(receiver.create_endpoint(), tenant.user),
    )
    listed = await backend.get("/v1/webhooks", projectId=tenant.project)
    assert [webhook["id"] for webhook in listed["endpoints"]] == [own["id"]]
    await backend.post(f"/v1/webhooks/{own['id']}/test", projectId=tenant.project)
    [entry] = await wait_for_log_entries(engine, actor=backend.id)
    assert get_target_ids(entry) == [own["id"], tenant.project]


@pytest.mark.parametrize(
    ("path", "body", "member"),
    [
        ("portal-links", {"projectId": "prj", "kinds": []}, "kinds"),
        ("portal-links", {"projectId": "prj", "kinds": ["audit"]}, "kinds"),
        ("keys", {"projectId": "prj", "scopes": ["tenants:write"]}, "allProjects"),
        ("keys", {"projectId": "prj", "scopes": [], "allProjects": True}, "projectId"),
    ],
)
async def test_an_invalid_request_is_rejected_by_member(engine, path, body, member):
    response = await engine.operator.call("POST", f"/admin/v1/{path}", body)
    assert (response.status, member in response.json["error"]["message"]) == (400, True)


async def test_a_link_needs_a_project_and_a_secret_needs_a_recent_link(engine, tenant, receiver):
    response = await engine.operator.call("POST", "/admin/v1/portal-links", {"projectId": "prj_typo"})
    assert response.status_and_code == (404, "NOT_FOUND")
    portal = await create_portal(engine, tenant.project)
    query = "update sessions set authenticated_at = now_ms() - 16 * 60000 where project_id = $1"
    await engine.db.execute(query, tenant.project)
    response = await portal.call("POST", "/v1/endpoints", {"url": receiver.create_endpoint().url})
    assert response.status_and_code == (403, "RECENT_SIGN_IN_REQUIRED")


async def test_a_replaced_session_ends_but_an_invalid_link_ends_none(engine, tenant):
    client, portal = DashboardClient(engine), await create_portal(engine, tenant.project, readOnly=True)
    async with client.http:
        for link in (
            await create_sign_in_link(engine),
            await create_sign_in_link(engine, tenant.user_id),
            portal.url,
        ):
            old_cookies = {cookie.key: cookie.value for cookie in client.http.cookie_jar}
            assert (await client.get(link)).status == 200
            assert (
                await client.request("GET", "/dashboard", cookies=old_cookies or {"tidings_session": "x"})
            ).status == 401
            assert (await client.get(link)).status == 401
            page = await client.get("/dashboard")
            assert page.status == 200
        assert "frame-ancestors 'none'" in page.response.headers["Content-Security-Policy"]
        await client.request("POST", "/dashboard/sign-out", data=page.hidden_fields)
    assert (await portal.call("GET", "/v1/endpoints")).status == 401


@pytest.mark.parametrize(
    "origin", ["*", "app.example.com", "https://a.example/path", "https://a.example; script-src *", "'self'"]
)
async def test_a_frame_ancestor_must_be_an_origin(engine, origin):
    with pytest.raises(ConfigurationError, match="TIDINGS_FRAME_ANCESTORS"):
        settings.read_settings(engine.build_environ(frame_ancestors=f"https://*.example.com:8443,{origin}"))
