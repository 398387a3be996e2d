"""The operator's pages for sources."""

import json

import pytest
from playwright.async_api import expect

from tests.support.browser import expect_text, get_button, get_link
from tests.support.dashboard import create_sign_in_link
from tests.support.source_topics import SourceTopic

PATH = "/dashboard/operator/sources"
RECORD = '{"projectId": "{{value.tenant}}", "type": "order.{{value.status}}", "data": 1.10}'


async def test_a_form_never_overwrites_a_source_that_it_did_not_show(engine, new_client):
    client = await new_client(await create_sign_in_link(engine))
    async with SourceTopic(engine) as topic:
        fields = {"name": topic.name, "topic": topic.name, "kind": "messages", "start": "latest"}
        fields |= {"record": RECORD, "tombstones": "true"}
        edit_path, api_path = f"{PATH}/{topic.name}/edit", f"/admin/v1/sources/{topic.name}"
        page = await client.submit(f"{PATH}/new", **fields | {"filter": '{"value": '})
        assert (page.status, "filter is not JSON" in page.text, RECORD in page.text) == (400, True, True)
        indented = {"filter": '{"key":' + " " * 40_000 + '"a"}'}  # the size limit applies to minified JSON
        assert "Source added." in (await client.submit(f"{PATH}/new", **fields | indented)).text
        assert "name is in use" in (await client.submit(f"{PATH}/new", **fields)).text

        form = await client.get(edit_path)
        assert '"data": 1.10' in form.text
        source = await engine.operator.get(api_path)
        assert source["tombstones"] is True
        await engine.operator.put(api_path, {"topic": topic.name, "kind": "audit", "record": "{{value}}"})
        assert (await client.request("POST", edit_path, data=form.hidden_fields | fields)).status == 409
        assert "Source deleted." in (await client.submit(f"{PATH}/{topic.name}/delete")).text
        assert (await client.request("POST", edit_path, data=form.hidden_fields | fields)).status == 409
        assert (await client.get(edit_path)).status == 404


@pytest.mark.browser
async def test_the_operator_previews_adds_edits_and_deletes_a_source(engine, page):
    async with SourceTopic(engine) as topic:
        await topic.produce({"status": "paid"}, {"status": "draft"}, {"tenant": "<b>", "status": "paid"})
        await page.goto(await create_sign_in_link(engine))
        await get_link(page, "Sources").click()
        await get_link(page, "Add a source").click()
        await page.get_by_label("Name").fill(topic.name)
        await page.get_by_label("Topic").fill("no-such-topic")
        await page.get_by_label("Record").fill(RECORD)
        await page.get_by_label("Filter").fill(json.dumps({"value": {"status": "paid"}}))
        await get_button(page, "Add source").click()
        await expect(page.get_by_label("Topic")).to_have_attribute("aria-invalid", "true")
        await page.get_by_label("Topic").fill(topic.name)
        await get_button(page, "Preview on the last records").click()
        await expect(page.locator("#preview .badge")).to_have_text(["Mapped", "Filtered", "Rejected"])
        await expect_text(page, '"projectId": "<b>"')
        await get_button(page, "Add source").click()

        await get_link(page, topic.name).click()
        await page.get_by_label("Filter").fill("")
        await get_button(page, "Save changes").click()
        await expect_text(page, "Changes saved.")
        assert (await engine.operator.get(f"/admin/v1/sources/{topic.name}"))["filter"] is None
        await get_link(page, topic.name).click()
        await get_link(page, "Delete source").click()
        await get_button(page, "Delete source").click()
        await expect_text(page, "Source deleted.")
        await expect(get_link(page, topic.name)).to_have_count(0)
