"""The event type catalogue's page, picker and example form, in Chromium."""

import pytest
from playwright.async_api import expect

from tests.support.dashboard import create_sign_in_link, get_section_path

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>"
EVENT_TYPES = {
    "invoice.paid": b"""{"description": "An invoice was paid.", "example": {"total": 10.10},
        "schema": {"type": "object", "required": ["total"]}}""",
    "invoice.sent": {"description": f"An invoice was sent. {MARKUP}"},
    "user.created": {"description": "A user signed up.", "example": {"name": MARKUP}},
}


@pytest.fixture
async def section_url(engine, tenant, page):
    """Fill the catalogue, sign in as the tenant's owner, and yield the URL of its messages section."""
    for name, body in EVENT_TYPES.items():
        await engine.operator.put(f"/admin/v1/event-types/{name}", body)
    await page.goto(await create_sign_in_link(engine, tenant.user_id))
    yield engine.operator.base_url + get_section_path(tenant, "messages")
    for name in EVENT_TYPES:
        await engine.operator.delete(f"/admin/v1/event-types/{name}")


async def press_keys(page, *keys):
    for key in keys:
        await page.keyboard.press(key)


async def test_a_customer_searches_and_reads_the_catalogue_by_keyboard(page, section_url):
    await page.goto(section_url)
    await page.get_by_role("link", name="Event types").press("Enter")
    await expect(page.get_by_role("main")).to_contain_text(f"An invoice was sent. {MARKUP}")
    await page.get_by_label("Search event types").fill("WAS PAID")
    await press_keys(page, "Enter")
    await expect(page.get_by_role("heading", level=2)).to_have_text(["invoice.paid"])
    await page.get_by_role("button", name="Search").focus()
    await press_keys(page, "Tab", "Enter", "Tab", "Enter")
    await expect(page.locator("pre:visible")).to_contain_text(['"total": 10.10', '"required"'])
    await page.goto(f"{section_url}/event-types?q=nothing")
    await expect(page.get_by_role("main")).to_contain_text("No event types match")


async def test_the_picker_combines_with_patterns_and_keeps_unlisted_types(
    tenant, page, section_url, receiver
):
    await page.goto(f"{section_url}/new")
    await page.get_by_label("Endpoint URL").fill(receiver.create_endpoint().url)
    await expect(page.locator(".picker")).to_contain_text(f"An invoice was sent. {MARKUP}")
    await page.get_by_label("Filter event types").fill("A user")
    await expect(page.get_by_label("invoice.paid")).to_be_hidden()
    await press_keys(page, "Tab", "Space")
    await page.get_by_label("Patterns and other types").fill("orders/*")
    await page.get_by_role("button", name="Add endpoint").click()
    await expect(page.locator(".secret").first).to_be_visible()
    [endpoint] = (await tenant.key.get("/v1/endpoints"))["endpoints"]
    assert endpoint["types"] == ["orders/*", "user.created"]

    api_path = f"/v1/endpoints/{endpoint['id']}"
    await tenant.key.patch(api_path, {"types": ["a, b", "user.created"]})
    await page.goto(f"{section_url}/endpoints/{endpoint['id']}/edit")
    await expect(page.get_by_label("Patterns and other types")).to_have_value("a, b")
    await expect(page.get_by_label("user.created")).to_be_checked()
    await page.get_by_label("user.created").uncheck()
    await page.get_by_label("invoice.paid").check()
    await page.get_by_role("button", name="Save changes").click()
    await expect(page.get_by_role("main")).to_contain_text("Changes saved")
    assert (await tenant.key.get(api_path))["types"] == ["a, b", "invoice.paid"]


async def test_a_customer_sends_an_example_and_sees_its_result(tenant, page, section_url, receiver):
    endpoint = await tenant.create_message_endpoint(mock_endpoint := receiver.create_endpoint())
    await page.goto(f"{section_url}/endpoints/{endpoint['id']}")
    await page.get_by_label("More actions").press("Enter")
    await page.get_by_role("link", name="Send an example").press("Enter")
    await expect(page.locator("#type option", has_text="invoice.sent")).to_have_count(0)
    await page.get_by_label("Event type").select_option("user.created")
    await page.get_by_role("button", name="Send example").press("Enter")
    await expect(page.get_by_role("main")).to_contain_text("succeeded: 200 OK")
    [request] = mock_endpoint.requests
    assert (request.json["type"], request.json["data"]) == ("user.created", {"name": MARKUP})
