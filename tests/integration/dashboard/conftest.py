import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.dashboard import DashboardClient, create_sign_in_link
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


@pytest.fixture
async def new_client(engine):
    """Return a factory of dashboard clients, which signs in with `link` if one is given."""
    clients = []

    async def create_client(link=None, engine=engine):
        clients.append(DashboardClient(engine))
        if link:
            await clients[-1].get(link)
        return clients[-1]

    yield create_client
    for client in clients:
        await client.http.close()


@pytest.fixture
async def owner_client(engine, tenant, new_client):
    return await new_client(await create_sign_in_link(engine, tenant.user_id))


@pytest.fixture(scope="session")
async def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need `chromium` on PATH, for example from `apt-get install chromium`."
    expect.set_options(timeout=DEFAULT_TIMEOUT_SECONDS * 1000 / 2)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        await browser.close()


@pytest.fixture
async def page(chromium):
    """A page that fails its test if a script throws, or the content security policy blocks anything."""
    context = await chromium.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, errors = await context.new_page(), []
    page.on("pageerror", errors.append)
    page.on(
        "console", lambda message: "Content Security Policy" in message.text and errors.append(message.text)
    )
    yield page
    await context.close()
    assert not errors


@pytest.fixture
async def signed_in_page(engine, tenant, page):
    """Signed in as the tenant's owner."""
    await page.goto(await create_sign_in_link(engine, tenant.user_id))
    return page
