"""Query parameters and body members that a route does not define, and paging to the end of a list."""

import re

import pytest

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.history import seed_history
from tidings.api.role import ROUTES


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


def assert_error_names(response, name):
    assert response.status_and_code == (400, "INVALID_REQUEST")
    assert f"`{name}`" in response.json["error"]["message"]


def get_example_path(route):
    return re.sub(r"{\w+}", "missing", route.path)


@pytest.mark.parametrize("value", ["dead", ""])
async def test_every_route_rejects_an_unknown_query_parameter(engine, value):
    assert_error_names(await engine.operator.call("GET", "/openapi.json", status=value), "status")
    for route in ROUTES:
        response = await engine.operator.call(route.method, get_example_path(route), status=value)
        assert_error_names(response, "status")


async def test_every_route_except_publish_rejects_an_unknown_body_member(engine):
    for route in ROUTES:
        if not route.path.startswith("/v1/publish/"):
            query = {"origin": "https://example.com"} if route.handler.__name__ == "withdraw_origin" else {}
            response = await engine.operator.call(route.method, get_example_path(route), {"typo": 1}, **query)
            assert_error_names(response, "typo")


async def test_repeated_parameter_or_empty_tenant_filter_is_rejected(engine):
    for path, name in [
        ("/v1/deliveries?state=dead&state=pending", "state"),
        ("/v1/deliveries?state=&state=dead", "state"),
        ("/v1/deliveries?projectId=", "projectId"),
        ("/admin/v1/keys?projectId=", "projectId"),
        ("/admin/v1/rejects?organizationId=", "organizationId"),
    ]:
        assert_error_names(await engine.operator.call("GET", path), name)


async def test_other_empty_parameters_and_empty_bodies_are_accepted(tenant):
    for body in None, b"{}", b"null":
        response = await tenant.key.call("GET", "/v1/deliveries?endpointId=&state=&since=&cursor=", body)
        assert response.json == {"items": [], "nextCursor": None}


async def test_keys_are_filtered_by_project(engine, tenant):
    keys = await engine.operator.get("/admin/v1/keys", projectId=tenant.project)
    assert [key["id"] for key in keys["items"]] == [tenant.key.id]
    assert (await engine.operator.call("GET", "/admin/v1/keys", projectId="prj_typo")).status == 404


@pytest.mark.parametrize("unprojected_count", [1, 120])
async def test_paging_continues_past_deliveries_whose_events_are_not_projected(
    engine, tenant, receiver, unprojected_count
):
    webhook = await tenant.create_payment_webhook(receiver.create_endpoint())
    await seed_history(engine.db, webhook["id"], 250)
    rows = await engine.db.fetch(
        "select id, event from deliveries where endpoint = $1 order by id desc", webhook["id"]
    )
    await engine.db.execute(
        "delete from events where id = any($1::text[]::uuid[])",
        [row["event"] for row in rows[:unprojected_count]],
    )
    expected_ids = [row["id"] for row in rows[unprojected_count:]]

    api_ids, cursor = [], ""
    while cursor is not None:
        page = await tenant.key.get("/v1/deliveries", cursor=cursor)
        api_ids += [item["id"] for item in page["items"]]
        cursor = page["nextCursor"]
    assert api_ids == expected_ids
    latest = (await tenant.key.get("/v1/webhooks"))["deliveries"]
    assert [item["id"] for item in latest] == expected_ids[:100]

    client, dashboard_ids, query = DashboardClient(engine), [], ""
    async with client.http:
        await client.get(await create_sign_in_link(engine, tenant.user_id))
        while query is not None:
            document = await client.get(f"{get_section_path(tenant, 'payments')}/deliveries{query}")
            dashboard_ids += document.delivery_ids
            query = document.next_page_url
    assert dashboard_ids == expected_ids
