"""The routes by which the host platform mirrors its tenants."""

import asyncio
from urllib.parse import quote

import pytest

from tests.support.tenants import make_unique_id


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


async def list_all_items(engine, path):
    items, page = [], {"nextCursor": ""}
    while page["nextCursor"] is not None:
        page = await engine.operator.get(path, cursor=page["nextCursor"])
        items += page["items"]
    return items


async def test_put_creates_or_updates_a_resource_that_get_and_list_return(engine, tenant):
    enterprise, organization, project = (
        make_unique_id("ent"),
        make_unique_id("org: ü/"),
        make_unique_id("prj"),
    )
    for path, id_, create_body, update_body in [
        ("enterprises", enterprise, {"name": "Old"}, {"name": "New"}),
        (
            "organizations",
            organization,
            {"name": "O", "plan": "free"},
            {"name": "O", "plan": "pro", "enterpriseId": enterprise},
        ),
        ("projects", project, {"organizationId": tenant.organization}, {"organizationId": organization}),
        (f"projects/{project}/policies", "payroll", {}, {}),
        (f"enterprises/{enterprise}/members", "kim", {"role": "viewer"}, {"role": "admin"}),
        ("audit-operations", make_unique_id("thing.do"), {}, {"business": False, "activityId": 3}),
    ]:
        item_path = f"/admin/v1/{path}/{quote(id_, safe='')}"
        assert (await engine.operator.call("GET", item_path)).status_and_code == (404, "NOT_FOUND")
        await engine.operator.put(item_path, create_body)
        saved = await engine.operator.put(item_path, update_body)
        assert saved.items() >= update_body.items()
        assert id_ in saved.values()
        assert await engine.operator.get(item_path) == saved
        assert (await list_all_items(engine, f"/admin/v1/{path}")).count(saved) == 1
    policies = await list_all_items(engine, f"/admin/v1/projects/{project}/policies")
    assert [policy["id"] for policy in policies] == ["default", "payroll"]


async def test_long_list_is_paginated(engine, tenant):
    query = "insert into members select $1, 'user ' || n, 'viewer' from generate_series(1, 199) n"
    await engine.db.execute(query, f"organization:{tenant.organization}")
    path = f"/admin/v1/organizations/{tenant.organization}/members"
    assert len((await engine.operator.get(path))["items"]) == 100
    members = [member["userId"] for member in await list_all_items(engine, path)]
    assert len(members) == len(set(members)) == 200


async def test_missing_reference_returns_404_with_the_resource_name(engine, tenant):
    for method, path, body, missing_resource in [
        ("PUT", "organizations/new", {"name": "O", "plan": "free", "enterpriseId": "none"}, "enterprise"),
        ("PUT", "organizations/none/members/kim", {"role": "owner"}, "organization"),
        ("PUT", "projects/new", {"organizationId": "none"}, "organization"),
        ("PUT", "projects/none/policies/new", {}, "project"),
        (
            "POST",
            "keys",
            {"projectId": tenant.project, "policyId": "none", "scopes": []},
            "project or policy",
        ),
        ("DELETE", "keys/none", None, "key"),
        ("DELETE", f"organizations/{tenant.organization}/members/none", None, "member"),
    ]:
        response = await engine.operator.call(method, f"/admin/v1/{path}", body)
        assert (response.status, response.json["error"]["message"]) == (404, f"No such {missing_resource}.")


async def test_invalid_member_or_id_returns_400(engine, tenant):
    for method, path, body in [
        ("PUT", "organizations/new", {"name": "O", "plan": "gold"}),
        ("PUT", "organizations/new", {"name": "O", "plan": "free", "enterprise": "e"}),
        ("PUT", "enterprises/a%00b", {"name": "E"}),
        ("PUT", f"enterprises/{'é' * 128}", {"name": "E"}),
        ("POST", "keys", {"projectId": tenant.project, "scopes": ["webhooks:all"]}),
        ("POST", "sign-ins", {"userId": "kim", "authenticatedAt": "2027-01-01T00:00:00"}),
    ]:
        assert (await engine.operator.call(method, f"/admin/v1/{path}", body)).status_and_code == (
            400,
            "INVALID_REQUEST",
        )


async def test_a_token_is_shown_once_and_never_stored(engine, tenant):
    api_key = await engine.operator.get(f"/admin/v1/keys/{tenant.key.id}")
    assert set(api_key) == {"id", "name", "projectId", "policyId", "scopes"}
    assert api_key in await list_all_items(engine, "/admin/v1/keys")
    stored = repr(
        await engine.db.fetch("select * from api_keys") + await engine.db.fetch("select * from sessions")
    )
    assert tenant.key.token not in stored
    assert tenant.user.token not in stored
    await engine.operator.delete(f"/admin/v1/keys/{tenant.key.id}")
    assert api_key not in await list_all_items(engine, "/admin/v1/keys")


async def test_moved_project_is_accessible_only_to_its_new_organization(engine, tenant):
    other_tenant = await engine.create_tenant()
    await engine.operator.put(
        f"/admin/v1/projects/{tenant.project}", {"organizationId": other_tenant.organization}
    )
    responses = [
        await owner.user.call("GET", "/v1/webhooks", projectId=tenant.project)
        for owner in (tenant, other_tenant)
    ]
    assert [response.status for response in responses] == [404, 200]


async def test_origins_are_listed_while_unapproved_and_normalized_on_approval(engine, tenant, receiver):
    mock_endpoint, path = receiver.create_endpoint(own_origin=True), "/admin/v1/origins"

    async def list_matching_origins():
        return [item for item in await list_all_items(engine, path) if item["origin"] == mock_endpoint.origin]

    assert await list_matching_origins() == []
    await tenant.create_payment_webhook(mock_endpoint)
    assert await list_matching_origins() == [
        {"origin": mock_endpoint.origin, "approved": False, "endpoints": 1}
    ]
    assert await engine.operator.post(path, {"origin": f"{mock_endpoint.origin.upper()}/"}) == {
        "origin": mock_endpoint.origin
    }
    assert await list_matching_origins() == [
        {"origin": mock_endpoint.origin, "approved": True, "endpoints": 1}
    ]
    await engine.operator.delete(path, origin=mock_endpoint.origin.upper())
    assert await list_matching_origins() == [
        {"origin": mock_endpoint.origin, "approved": False, "endpoints": 1}
    ]
    assert (await engine.operator.call("DELETE", path, origin=mock_endpoint.origin)).status == 404
    assert (await engine.operator.call("POST", path, {"origin": mock_endpoint.url})).status_and_code == (
        400,
        "INVALID_URL",
    )


async def test_token_in_a_malformed_request_is_not_logged(engine, tenant):
    reader, writer = await asyncio.open_connection(*engine.environ["TIDINGS_LISTEN"].split(":"))
    request = f"GET /v1/webhooks HTTP/1.1\r\nAuthorization: Bearer {tenant.key.token}\0\r\n\r\n"
    writer.write(request.encode())
    assert b" 400 " in await reader.readline()
    writer.close()
    assert tenant.key.token not in engine.read_log()


async def test_id_may_contain_braces_and_slashes(engine):
    enterprise = await engine.operator.put("/admin/v1/enterprises/%7Ba%2Fb%7D", {"name": "Braces"})
    assert enterprise["id"] == "{a/b}"
