"""The endpoint form previews a filter and a template on a recent event."""

import pytest
from playwright.async_api import expect

from tests.support.dashboard import create_sign_in_link, get_section_path
from tests.support.waiting import wait_until


async def test_the_preview_uses_only_the_owners_latest_event_of_the_selected_types(
    engine, tenant, owner_client
):
    async def get_preview(kind="messages", **fields):
        path = get_section_path(tenant, kind)
        form = await owner_client.get(f"{path}/new")
        return await owner_client.request("POST", f"{path}/preview", data=form.hidden_fields | fields)

    async def wait_for_preview(text, kind="messages", **fields):
        async def has_text():
            return text in (await get_preview(kind, **fields)).text

        await wait_until(has_text, interval=0.2)

    assert "this is a test event" in (await get_preview()).text
    other_tenant = await engine.create_tenant()
    await engine.publish("messages", *(tenant.build_message(data=data, key="k") for data in ("old", "<b>")))
    await engine.publish(
        "messages", tenant.build_message("user.created", 1), other_tenant.build_message(data=2)
    )
    await engine.publish("audit", tenant.build_audit_record())
    await wait_for_preview('{"x":1}', template='{"x": "{{data}}"}')
    await wait_for_preview('["<b>"]', types="invoice.*", template='["{{data}}"]')
    page = await get_preview(events="invoice.paid", template='["{{data}}"]')  # a checkbox of the catalogue
    assert '["<b>"]' in page.text
    await wait_for_preview(
        '["release.create"]',
        "audit",
        choice="selected",
        events="release.create",
        template='["{{api.operation}}"]',
    )
    page = await get_preview(types="invoice.*", filter='{"data": {"$gt": 1}}', format="cloudevents")
    assert "it fails data.$gt" in page.text and '"specversion"' in page.text and not page.find_all("b")
    page = await get_preview(filter='{"data": ')
    assert page.status == 400 and "Invalid filter" in page.text
    assert (await get_preview("payments")).status == 404


@pytest.mark.browser
async def test_a_filter_and_a_template_are_previewed_and_saved(engine, tenant, receiver, page, tmp_path):
    await engine.publish("messages", tenant.build_message(data={"number": "A-7", "total": 120}))
    await wait_until(lambda: has_message(tenant), interval=0.2)
    await page.goto(await create_sign_in_link(engine, tenant.user_id))
    await page.goto(f"{engine.operator.base_url}{get_section_path(tenant, 'messages')}/new")
    await page.get_by_text("Filter and template").click()
    filter_field, result = page.get_by_label("Filter", exact=False), page.locator("#preview")
    preview_button = page.get_by_role("button", name="Preview on a recent event")
    await page.locator("#template").fill('{"text": "Invoice {{data.number}} was paid", "rate": 1.10}')
    for source, expected in [
        ('{"data": {"total": {"$gte": 500}}}', "it fails data.total.$gte"),
        ('{"data": {"total": {"$gtee": 100}}}', "filter.data.total.$gtee is not an operator"),
        ('{"data": {"total": {"$gte": 100}}}', "The filter matches this event."),
    ]:
        await filter_field.fill(source)
        await preview_button.click()
        await expect(result).to_contain_text(expected)
    await expect(page.locator("#preview-body")).to_have_text('{"text":"Invoice A-7 was paid","rate":1.10}')
    await page.screenshot(path=tmp_path / "preview.png", full_page=True)

    await page.get_by_label("Endpoint URL").fill(receiver.create_endpoint().url)
    await page.get_by_label("Endpoint URL").press("Enter")
    await expect(page.get_by_role("main")).to_contain_text("whsec_")
    [endpoint] = (await tenant.key.get("/v1/endpoints"))["endpoints"]
    await page.goto(
        f"{engine.operator.base_url}{get_section_path(tenant, 'messages')}/endpoints/{endpoint['id']}"
    )
    await expect(page.locator("dt:text-is('Template') + dd")).to_contain_text('"rate": 1.10')
    await page.screenshot(path=tmp_path / "endpoint.png", full_page=True)


async def has_message(tenant):
    return (await tenant.key.get("/v1/messages"))["items"]
