"""TIDINGS_PUBLIC_LISTEN serves only tenants, and TIDINGS_LISTEN serves everything."""

import re
from dataclasses import replace

import aiohttp
import pytest
from yarl import URL

from tests.support.dashboard import create_sign_in_link, get_section_path
from tests.support.engine import Engine
from tests.support.http import ApiResponse
from tests.support.portal import create_portal, create_service_key
from tidings.api.role import ROUTES
from tidings.dashboard.app import PAGES
from tidings.local.ports import find_free_port

# The tests act as the reverse proxy of this URL: they strip it, and send the rest to the public listener.
PUBLIC_URL = "https://hooks.example.com/prefix"


@pytest.fixture(scope="module")
async def split_engine(servers, receiver):
    public_listen = f"127.0.0.1:{find_free_port()}"
    async with Engine(
        servers, receiver, partitions=1, public_listen=public_listen, public_url=PUBLIC_URL
    ) as engine:
        run = await engine.start("api")
        yield engine
        assert await run.stop() == 0


@pytest.fixture(scope="module")
def public_origin(split_engine):
    return f"http://{split_engine.settings.public_listen}"


def fill_path(pattern):
    values = {"owner_type": "project", "kind": "messages"}
    return re.sub(r"{(\w+)[^}]*}", lambda match: values.get(match[1], "x"), pattern)


async def request_page(url, cookie="", method="GET"):
    """Sends `cookie` whatever its attributes, and follows no redirect."""
    async with aiohttp.request(method, url, headers={"Cookie": cookie}, allow_redirects=False) as response:
        return ApiResponse(response.status, response.headers, await response.read())


def get_cookie(response):
    return response.headers["Set-Cookie"].partition(";")[0]


async def test_no_public_route_distinguishes_operator_credentials_from_invalid_ones(
    split_engine, public_origin
):
    operator = split_engine.operator
    key = await operator.post("/admin/v1/keys", {"name": "on-call", "scopes": ["operator"]})
    session = await operator.post("/admin/v1/operator-sign-ins")
    tokens = operator.token, key["key"], session["token"]
    for token in tokens:
        await replace(operator, token=token).get("/admin/v1/log")
    invalid_client = replace(operator, base_url=public_origin, token="invalid")

    for route in ROUTES:
        request = route.method, fill_path(route.path)
        expected = await invalid_client.call(*request)
        if route.path.startswith("/v1/"):
            assert expected.status_and_code == (401, "UNAUTHENTICATED"), request
            assert "accepts no operator token" in expected.json["error"]["message"]
        else:
            assert expected.status_and_code == (404, "NOT_FOUND"), request
        for token in tokens:
            response = await replace(invalid_client, token=token).call(*request)
            assert (response.status, response.body) == (expected.status, expected.body), request

    for path in "/metrics", "/healthz", "/readyz":
        assert (await invalid_client.call("GET", path)).status == 404
        assert (await operator.call("GET", path)).status == 200
    private_paths = (await operator.get("/openapi.json"))["paths"]
    assert "/admin/v1/keys" in private_paths
    assert (await invalid_client.get("/openapi.json"))["paths"].keys() == {
        "/openapi.json",
        *(path for path in private_paths if path.startswith("/v1/")),
    }


async def test_an_operator_link_and_cookie_work_only_on_the_private_listener(split_engine, public_origin):
    private_origin = split_engine.operator.base_url
    link = await create_sign_in_link(split_engine)
    assert link.startswith(f"{private_origin}/dashboard/sign-in?")

    refused = await request_page(public_origin + URL(link).path_qs)
    unknown = await request_page(f"{public_origin}/dashboard/sign-in?token=invalid")
    assert (refused.status, refused.body) == (401, unknown.body)

    signed_in = await request_page(link)
    assert (signed_in.status, signed_in.headers["Location"]) == (303, "/dashboard/")
    attributes = signed_in.headers["Set-Cookie"].split("; ")
    assert "Path=/dashboard" in attributes
    assert "Secure" not in attributes
    cookie = get_cookie(signed_in)
    signed_out = await request_page(f"{public_origin}/dashboard/", "tidings_session=invalid")
    for method, path, _ in PAGES:
        response = await request_page(f"{public_origin}/dashboard{fill_path(path)}", cookie, method)
        assert (response.status, response.body) == (401, signed_out.body), path
    page = await request_page(f"{private_origin}/dashboard/operator/origins", cookie)
    assert page.status == 200
    assert b'href="/dashboard/static/style.css' in page.body
    assert b"/prefix/" not in page.body


async def test_tenants_use_the_public_listener_which_has_no_operator_page(split_engine, public_origin):
    tenant = await split_engine.create_tenant()
    portal = await create_portal(split_engine, tenant.project)
    service_key = await create_service_key(split_engine, "webhooks:read")
    for client in tenant.key, tenant.user, portal, service_key:
        await replace(client, base_url=public_origin).get("/v1/deliveries", projectId=tenant.project)

    for link in portal.url, await create_sign_in_link(split_engine, tenant.user_id):
        assert link.startswith(f"{PUBLIC_URL}/dashboard/sign-in?")
        signed_in = await request_page(public_origin + link.removeprefix(PUBLIC_URL))
        assert signed_in.headers["Location"] == "/prefix/dashboard/"
        assert {"Secure", "Path=/prefix/dashboard"} <= set(signed_in.headers["Set-Cookie"].split("; "))
        cookie = get_cookie(signed_in)
        assert (
            await request_page(public_origin + get_section_path(tenant, "messages"), cookie)
        ).status == 200
        operator_pages = [(method, path) for method, path, _ in PAGES if path.startswith("/operator")]
        assert operator_pages
        for method, path in operator_pages:
            page_path = f"/dashboard{fill_path(path)}"
            assert (
                await request_page(split_engine.operator.base_url + page_path, cookie, method)
            ).status == 403
            response = await request_page(public_origin + page_path, cookie, method)
            # The catch-all route checks a form's CSRF token before it responds with 404.
            assert response.status == 404 or b"This form is out of date" in response.body, path
