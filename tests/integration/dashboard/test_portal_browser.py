"""The portal in Chromium, inside the frame of a page on another site."""

import html

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from tests.support.dashboard import create_sign_in_link
from tests.support.engine import Engine
from tests.support.outcomes import has_valid_signature
from tests.support.portal import create_portal

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
async def host_port():
    """The port of a server whose page embeds the URL `?src=`."""

    async def serve_page(request):
        frame = f'<iframe src="{html.escape(request.query["src"])}" style="width:100%;height:90vh;border:0">'
        meta = '<meta name="viewport" content="width=device-width">'
        return web.Response(text=f"<!doctype html>{meta}Host page{frame}</iframe>", content_type="text/html")

    app = web.Application()
    app.router.add_get("/", serve_page)
    async with TestServer(app) as server:
        yield server.port


@pytest.fixture(scope="module")
async def engine(servers, receiver, host_port):
    """An engine on 127.0.0.1 that `localhost`, which is another site, may embed."""
    async with Engine(
        servers, receiver, partitions=1, frame_ancestors=f"http://localhost:{host_port}"
    ) as engine:
        await engine.start()
        yield engine


async def embed(page, host, port, url):
    await page.goto(f"http://{host}:{port}/?src={url}")
    return page.frame_locator("iframe")


async def block_third_party_cookies(page):
    session = await page.context.new_cdp_session(page)
    await session.send("Network.enable")
    await session.send(
        "Network.setCookieControls",
        {
            "enableThirdPartyCookieRestriction": True,
            "disableThirdPartyCookieMetadata": True,
            "disableThirdPartyCookieHeuristics": True,
        },
    )


async def test_a_customer_adds_and_tests_an_endpoint_in_a_cross_site_frame_by_keyboard(
    engine, tenant, receiver, page, host_port
):
    await page.goto(await create_sign_in_link(engine))
    operator_url, mock_endpoint = page.url, receiver.create_endpoint()
    await block_third_party_cookies(page)
    frame = await embed(page, "localhost", host_port, (await create_portal(engine, tenant.project)).url)
    await expect(frame.get_by_text("No endpoints yet")).to_be_visible()
    await expect(frame.get_by_role("button", name="Sign out")).to_have_count(0)

    async def tab_to(locator):
        await expect(locator).to_be_visible()
        for _ in range(60):
            await page.keyboard.press("Tab")
            if await locator.evaluate("element => document.hasFocus() && element === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {locator}.")

    await tab_to(frame.get_by_role("link", name="Add endpoint"))
    await page.keyboard.press("Enter")
    await tab_to(frame.get_by_label("Endpoint URL"))
    await page.keyboard.type(mock_endpoint.url + "\n")
    secret = await frame.locator("#secret").text_content()
    for role, name in ("link", "Done"), ("button", "Send test ping"):
        await tab_to(frame.get_by_role(role, name=name))
        await page.keyboard.press("Enter")
    await expect(frame.get_by_role("row").filter(has_text="webhook.test")).to_contain_text("Delivered")
    assert has_valid_signature(secret, mock_endpoint.requests[0])

    [cookie] = [cookie for cookie in await page.context.cookies() if cookie["name"] == "tidings_portal"]
    assert (cookie["httpOnly"], cookie["partitionKey"]) == (True, "http://localhost")
    await page.goto(operator_url)  # the frame's cookie is separate from the top-level session
    await expect(page.get_by_role("heading", name="Status", exact=True)).to_be_visible()


async def test_a_form_on_the_host_page_cannot_use_the_portal_session(
    engine, tenant, receiver, page, host_port
):
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())
    frame = await embed(page, "localhost", host_port, (await create_portal(engine, tenant.project)).url)
    await expect(frame.get_by_role("link", name="Add endpoint")).to_be_visible()
    path = f"/dashboard/projects/{tenant.project}/messages/endpoints/{endpoint['id']}/delete"
    await page.evaluate(
        """action => {
            const target = "portal";
            document.body.innerHTML = `<iframe name="${target}"></iframe>`;
            const form = Object.assign(document.createElement("form"), {action, target, method: "post"});
            document.body.appendChild(form).submit();
        }""",
        engine.operator.base_url + path,
    )
    await expect(frame.get_by_text("This form is out of date")).to_be_visible()
    assert len((await tenant.key.get("/v1/endpoints"))["endpoints"]) == 1


async def test_only_a_portal_is_shown_in_a_frame_and_only_on_a_listed_origin(
    engine, tenant, chromium, host_port
):
    async with await chromium.new_context() as context:
        page = await context.new_page()
        operator_page = await page.goto(await create_sign_in_link(engine))
        assert operator_page.headers["content-security-policy"].endswith("frame-ancestors 'none'")
        portal = await create_portal(engine, tenant.project)
        async with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
            frame = await embed(page, "127.0.0.1", host_port, portal.url)
        await expect(frame.get_by_text("No endpoints yet")).to_have_count(0)


async def test_a_read_only_portal_has_no_controls_and_a_used_link_says_so(
    engine, tenant, receiver, page, host_port
):
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint(default_response=500))
    await engine.publish("messages", tenant.build_message())
    await tenant.wait_for_deliveries(endpoint, "dead", 1)
    portal = await create_portal(engine, tenant.project, readOnly=True, kinds=["payments", "messages"])
    frame = await embed(page, "localhost", host_port, portal.url)
    await expect(frame.get_by_text("Read-only")).to_be_visible()
    for link_name, expected_text in ("Messages", "Message endpoints"), ("localhost", "Latest deliveries"):
        await frame.get_by_role("link", name=link_name).first.click()
        await expect(frame.get_by_role("heading", name=expected_text)).to_be_visible()
        await expect(frame.locator("button, summary, [role=switch]")).to_have_count(0)
    await frame.get_by_role("link", name="invoice.paid").click()
    await expect(frame.get_by_role("button")).to_have_text(["Copy"])
    await page.reload()
    await expect(frame.get_by_text("This link has been used")).to_be_visible()
