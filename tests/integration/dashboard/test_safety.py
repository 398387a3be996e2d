"""Dashboard authentication, authorization, CSRF protection and HTML escaping."""

import asyncio
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from msgspec.structs import replace

from tests.support.dashboard import create_sign_in_link, get_section_path
from tests.support.tenants import make_idempotency_header, make_unique_id
from tests.support.waiting import wait_until
from tidings.control.auth.sessions import create_session
from tidings.runtime import Runtime

MARKUP = "\"'><img src=x onerror=alert(1)>{{7*7}}"


async def test_sign_in_link_works_once_under_concurrent_requests(engine, tenant, new_client):
    link = await create_sign_in_link(engine, tenant.user_id)
    first, second = await new_client(), await new_client()
    await first.request("HEAD", link)
    pages = await asyncio.gather(first.get(link), second.get(link))
    accepted, rejected_page = sorted(pages, key=lambda page: page.status)
    assert (accepted.status, accepted.response.url.path) == (200, get_section_path(tenant, "payments"))
    assert rejected_page.status == 401
    assert "has been used" in rejected_page.text


@pytest.mark.parametrize(("seconds", "status"), [(270, 200), (301, 401)])
async def test_sign_in_link_expires_after_five_minutes(engine, tenant, new_client, seconds, status):
    link = await create_sign_in_link(engine, tenant.user_id)
    query = "update sessions set created_at = now_ms() - $1 where user_id = $2"
    await engine.db.execute(query, seconds * 1000, tenant.user_id)
    assert (await (await new_client()).get(link)).status == status


async def test_the_cookie_is_http_only_and_same_site(engine, tenant, new_client):
    page = await (await new_client()).get(await create_sign_in_link(engine, tenant.user_id))
    [cookie] = page.response.history[0].cookies.values()
    assert (cookie["httponly"], cookie["samesite"], cookie["path"]) == (True, "Lax", "/dashboard")
    assert not cookie["secure"]


async def test_public_url_and_brand_apply_to_cookies_and_pages(new_engine, new_client):
    engine = await new_engine(public_url="https://pay.example.com/hooks/", brand="Acme & Co")
    await engine.start("api")
    client, link = await new_client(engine=engine), (await engine.run_cli("dashboard")).stdout.strip()
    path = link.removeprefix("https://pay.example.com/hooks")
    response = (await client.request("GET", path, allow_redirects=False)).response
    [cookie] = response.cookies.values()
    assert (cookie["secure"], cookie["path"]) == (True, "/hooks/dashboard")
    assert response.headers["Location"] == "/hooks/dashboard/"
    page = await client.request(
        "GET", "/dashboard/operator", headers={"Cookie": f"{cookie.key}={cookie.value}"}
    )
    assert "Status · Acme & Co" in page.text
    assert all(
        element["href"].startswith(("/hooks/dashboard/", "#"))
        for element in page.find_all("a") + page.find_all("link")
    )


async def test_every_response_has_a_strict_csp_and_no_store(tenant, owner_client, new_client):
    path = get_section_path(tenant, "payments")
    pages = [
        await owner_client.get(path),
        await owner_client.get("/dashboard/nothing"),
        await (await new_client()).get(path),
    ]
    assert [page.status for page in pages] == [200, 404, 401]
    for page in pages:
        policy = dict(
            directive.split(" ", 1)
            for directive in page.response.headers["Content-Security-Policy"].split("; ")
        )
        assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'"}
        assert page.response.headers["Cache-Control"] == "no-store"


async def test_form_requires_the_csrf_token_of_its_session(
    engine, tenant, owner_client, new_client, receiver
):
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())
    path = f"{get_section_path(tenant, 'messages')}/endpoints/{endpoint['id']}/delete"
    other = await new_client(await create_sign_in_link(engine, tenant.user_id))
    for fields in {}, {"csrf": "é"}, (await other.get(path)).hidden_fields:
        assert (await owner_client.request("POST", path, data=fields)).status == 403
    assert len((await tenant.key.get("/v1/endpoints"))["endpoints"]) == 1
    assert (await owner_client.submit(path)).status == 200
    assert (await tenant.key.get("/v1/endpoints"))["endpoints"] == []


async def test_demoted_or_removed_member_loses_access_on_the_next_request(engine, tenant, owner_client):
    member = f"/admin/v1/organizations/{tenant.organization}/members/{tenant.user_id}"

    async def get_statuses():
        paths = (
            "/dashboard/",
            get_section_path(tenant, "payments"),
            get_section_path(tenant, "audit") + "/deliveries",
        )
        return [(await owner_client.get(path)).status for path in paths]

    assert await get_statuses() == [200, 200, 200]
    await engine.operator.put(member, {"role": "viewer"})
    assert await get_statuses() == [403, 403, 403]
    await engine.operator.delete(member)
    assert await get_statuses() == [403, 404, 404]
    assert tenant.project not in (await owner_client.get("/dashboard/workspaces")).text


async def test_a_session_ends_when_it_expires_or_signs_out(engine, tenant, owner_client, new_client):
    cookies = {cookie.key: cookie.value for cookie in owner_client.http.cookie_jar}
    await owner_client.request(
        "POST", "/dashboard/sign-out", data=(await owner_client.get("/dashboard")).hidden_fields
    )
    assert (await owner_client.request("GET", "/dashboard", cookies=cookies)).status == 401
    second_client = await new_client(await create_sign_in_link(engine, tenant.user_id))
    await engine.db.execute("update sessions set expires_at = now_ms() where user_id = $1", tenant.user_id)
    assert (await second_client.get("/dashboard")).status == 401


async def test_replacing_the_operator_token_invalidates_sessions(engine, new_client):
    for operator_token, statuses in (
        (engine.settings.operator_token, (200, 200)),
        (make_unique_id("old"), (401, 401)),
    ):
        runtime = Runtime(replace(engine.settings, operator_token=operator_token), engine.db, 4)
        link, token = await create_session(runtime, None, None)
        page = await (await new_client()).get(link)
        assert (
            page.status,
            (await engine.create_api_client(token).call("GET", "/admin/v1/keys")).status,
        ) == statuses


async def test_tenant_cannot_access_another_tenant_or_operator_pages(engine, tenant, owner_client, receiver):
    other = await engine.create_tenant()
    other_webhook, _ = await asyncio.gather(
        *(account.create_payment_webhook(receiver.create_endpoint()) for account in (other, tenant))
    )
    await engine.publish("payments", other.build_payment("pay_theirs"))
    [delivery] = await other.wait_for_deliveries(other_webhook, count=1)
    own_path = get_section_path(tenant, "payments")
    for base in own_path, get_section_path(other, "payments"):
        for path in f"/endpoints/{other_webhook['id']}", f"/deliveries/{delivery['id']}":
            assert (await owner_client.get(base + path)).status == 404
    for query in {"q": "pay_theirs"}, {"q": delivery["eventId"]}, {"endpoint": other_webhook["id"]}:
        assert (await owner_client.get(f"{own_path}/deliveries", **query)).delivery_ids == []
    assert other.project not in (await owner_client.get("/dashboard/workspaces")).text
    for path in "operator", "%6fperator", "operator/trace?q=pay_theirs", "operator/rejects":
        assert (await owner_client.get(f"/dashboard/{path}")).status == 403
    form = (await owner_client.get(own_path)).hidden_fields | {"origin": receiver.origin}
    assert (
        await owner_client.request("POST", "/dashboard/operator/origins/withdraw", data=form)
    ).status == 403


@pytest.mark.parametrize("kind", ["payments", "audit", "messages"])
async def test_a_secret_needs_a_recent_sign_in_and_is_shown_once(
    engine, tenant, owner_client, new_client, receiver, kind
):
    path, fields = (
        get_section_path(tenant, kind),
        {"name": "One", "url": receiver.create_endpoint().url, "choice": "all"},
    )
    form = (await owner_client.get(f"{path}/new")).hidden_fields | fields
    first, repeat = [await owner_client.request("POST", f"{path}/new", data=form) for _ in range(2)]
    assert "whsec_" in first.text
    assert (repeat.status, "whsec_" in repeat.html) == (409, False)
    [endpoint_path] = [element["data-address"] for element in first.find_all("section")]
    assert "whsec_" not in (await owner_client.get(endpoint_path)).html + (await owner_client.get(path)).html

    earlier = (datetime.now(UTC) - timedelta(minutes=16)).isoformat()
    stale_client = await new_client(
        await create_sign_in_link(engine, tenant.user_id, authenticatedAt=earlier)
    )
    for rejected_page in (
        await stale_client.submit(f"{path}/new", **fields),
        await stale_client.submit(f"{endpoint_path}/rotate", overlap=0),
    ):
        assert (rejected_page.status, "under 15 minutes old" in rejected_page.text) == (403, True)


async def test_markup_is_escaped_on_every_page(engine, tenant, owner_client, new_client, receiver):
    admin, mock_endpoint, project = (
        engine.operator,
        receiver.create_endpoint(default_response=500),
        make_unique_id("prj") + "/" + MARKUP.removesuffix("{{7*7}}"),
    )
    await admin.put(f"/admin/v1/organizations/{tenant.organization}", {"name": MARKUP, "plan": "enterprise"})
    await admin.put(f"/admin/v1/projects/{quote(project, safe='')}", {"organizationId": tenant.organization})
    url = mock_endpoint.url + "/'onx='1&lt;b&gt;"
    webhook, messages, _ = await asyncio.gather(
        tenant.user.post(
            "/v1/webhooks", {"name": MARKUP, "url": url}, headers=make_idempotency_header(), projectId=project
        ),
        tenant.create_message_endpoint(mock_endpoint, description=MARKUP),
        tenant.create_audit_webhook(mock_endpoint, description=MARKUP),
    )
    await engine.publish("payments", tenant.build_payment(MARKUP, projectId=project))
    await engine.publish("messages", tenant.build_message(key=MARKUP, data=f"</pre>{MARKUP}"))
    await engine.produce("payments", tenant.build_payment(MARKUP, type=MARKUP, id=MARKUP))
    [dead_delivery] = await tenant.wait_for_deliveries(webhook, "dead", 1)
    await tenant.wait_for_deliveries(messages, "dead", 1)
    await engine.db.execute(
        "update retry_attempts set status = null, error = $1 where id = $2", MARKUP, dead_delivery["id"]
    )

    pages = {}
    unvisited_paths = ["/dashboard/workspaces"]
    while unvisited_paths:
        if (path := unvisited_paths.pop()) not in pages:
            pages[path] = await owner_client.get(path)
            unvisited_paths += [
                element["href"] for element in pages[path].find_all("a") if element["href"].startswith("/")
            ]
    assert len(pages) > 25
    assert {path for path, page in pages.items() if page.status != 200} == set()
    assert any(url in page.text for page in pages.values())
    operator = await new_client(await create_sign_in_link(engine))

    async def get_rejects_page():
        return MARKUP in (page := await operator.get("/dashboard/operator/rejects")).text and page

    for page in (
        *pages.values(),
        await owner_client.submit(
            get_section_path(tenant, "messages") + "/new", url=mock_endpoint.url, types=f"`{MARKUP}"
        ),
        await wait_until(get_rejects_page),
        await operator.get("/dashboard/operator/trace", q=MARKUP),
    ):
        assert MARKUP in page.text
        assert not page.find_all("img")
        assert not [name for _, attributes in page.tags for name in attributes if name.startswith("on")]
