"""An action says what it will do, and a refusal says what to do instead."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from tests.support.browser import (
    click_menu_item,
    expect_text,
    get_button,
    get_definition,
    get_link,
)
from tests.support.dashboard import create_sign_in_link, get_section_path
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until

pytestmark = pytest.mark.browser


async def open_page(page, tenant, kind, path=""):
    await page.goto(tenant.engine.operator.base_url + get_section_path(tenant, kind) + path)


async def expect_field_error(page, label, text):
    control = page.get_by_label(label).first
    await expect(page.locator(".field", has=page.get_by_label(label)).get_by_role("alert")).to_have_text(text)
    await expect(page.get_by_role("alert")).to_have_count(1)
    await expect(control).to_have_attribute("aria-invalid", "true")
    await expect(control).to_be_focused()


async def test_turning_off_with_waiting_deliveries_counts_them_and_offers_a_pause(
    engine, tenant, signed_in_page, receiver
):
    page, endpoint = signed_in_page, await tenant.create_message_endpoint(receiver.create_endpoint())
    path = f"/v1/endpoints/{endpoint['id']}"
    await tenant.key.post(f"{path}/pause")
    await engine.publish("messages", *[tenant.build_message()] * 3)
    await wait_until(
        lambda: engine.db.fetchval("select count(*) = 3 from backlog where endpoint = $1", endpoint["id"])
    )
    await get_link(page, "Messages").click()
    await page.get_by_text("On", exact=True).click()  # the switch's visible label
    await expect_text(page, "3 deliveries are waiting to be sent.")
    await get_button(page, "Keep paused").click()
    await expect(page.locator("article .badge")).to_have_text(["Enabled", "Paused"])

    await click_menu_item(page, "Delete endpoint")
    await expect_text(page, "3 waiting deliveries are cancelled.")
    await get_link(page, "Cancel").click()
    await page.get_by_role("switch").click()
    await get_button(page, "Turn off").click()
    await expect(page.get_by_role("switch")).not_to_be_checked()
    await tenant.wait_for_deliveries(endpoint, "disabled", 3)


async def test_the_menu_keeps_the_second_project_and_the_form_names_it(engine, tenant, signed_in_page):
    page, second_project = signed_in_page, make_unique_id("z é;")
    await engine.operator.put(f"/admin/v1/projects/{second_project}", {"organizationId": tenant.organization})
    menu = page.get_by_role("navigation", name="Main")
    await get_link(menu, "All workspaces").click()
    await get_link(page.get_by_role("article").filter(has_text=second_project), "Messages").click()
    await get_link(menu, "Settings").click()
    await get_link(page, "Deliveries").click()
    await get_link(menu, "Webhooks").click()
    await get_link(page, "Add webhook").click()
    await expect_text(page, f"Webhooks of {second_project}")


async def test_an_invalid_field_is_explained_beside_itself(tenant, signed_in_page, receiver):
    page, url = signed_in_page, receiver.create_endpoint().url
    await get_link(page, "Add webhook").click()
    await page.get_by_label("Name", exact=True).fill("   ")
    await page.get_by_label("Endpoint URL").fill(url)
    await get_button(page, "Add webhook").click()
    await expect_field_error(page, re.compile("^Name$"), "Invalid name. Enter some text other than spaces.")

    endpoint = await tenant.create_message_endpoint(
        receiver.create_endpoint(), headers={"Authorization": "a"}
    )
    await open_page(page, tenant, "messages", f"/endpoints/{endpoint['id']}/edit")
    await page.get_by_label("Extra headers").fill("Authorization:")
    await get_button(page, "Save changes").click()
    await expect_field_error(
        page, "Extra headers", "Line 1 of the headers has no value. Add one, or delete the line."
    )
    await page.get_by_label("Extra headers").fill("")
    await page.get_by_label("Rate limit").fill("0")
    await get_button(page, "Save changes").click()
    await expect_field_error(
        page, "Rate limit", re.compile(r"^Invalid rate limit\. Enter a number from 0\.001 to")
    )
    await page.get_by_label("Rate limit").fill(".5")
    await get_button(page, "Save changes").click()
    await expect_text(page, "Changes saved.")
    saved = await tenant.key.get(f"/v1/endpoints/{endpoint['id']}")
    assert (saved["rateLimit"], saved["headerNames"]) == (0.5, ["Authorization"])

    await page.goto(await create_sign_in_link(tenant.engine))
    await get_link(page, "Replays").click()
    await get_link(page, "New replay").click()
    for checkbox in await page.get_by_role("group", name="States").get_by_role("checkbox").all():
        await checkbox.uncheck()
    await get_button(page, "Preview").click()
    await expect(page.get_by_role("group", name="States").get_by_role("alert")).to_have_text(
        "Invalid states. Choose at least one."
    )


async def test_the_webhook_limit_is_explained_before_the_form(tenant, signed_in_page, receiver):
    await asyncio.gather(*(tenant.create_audit_webhook(receiver.create_endpoint()) for _ in range(5)))
    for path in "", "/new":
        await open_page(signed_in_page, tenant, "audit", path)
        await expect_text(
            signed_in_page, "There can be at most 5 endpoints of this kind. Delete an endpoint first."
        )
        await expect(get_button(signed_in_page, "Add webhook")).to_be_disabled()


async def test_a_plain_member_is_told_whom_to_ask(engine, tenant, page):
    user_id, organization = make_unique_id("usr"), f"/admin/v1/organizations/{tenant.organization}"
    await engine.operator.put(organization, {"name": "Acme", "plan": "enterprise"})
    await engine.operator.put(f"{organization}/members/{user_id}", {"role": "member"})
    await page.goto(await create_sign_in_link(engine, user_id))
    await expect_text(page, "Ask an Admin or Owner of Acme to make you an Admin.")
    await expect(page.get_by_role("link")).to_have_count(0)
    await open_page(page, tenant, "payments")
    await expect_text(page, "Ask an Admin or Owner to make you an Admin.")


async def test_a_delivery_that_cannot_be_sent_again_has_no_button_and_says_why(
    engine, tenant, signed_in_page, receiver
):
    page, failing_endpoint = signed_in_page, receiver.create_endpoint(default_response=500)
    webhook, endpoint = await asyncio.gather(
        tenant.create_payment_webhook(failing_endpoint), tenant.create_message_endpoint(failing_endpoint)
    )
    await engine.publish("payments", tenant.build_payment())
    await engine.publish("messages", tenant.build_message())
    [payment] = await tenant.wait_for_deliveries(webhook, "dead", 1)
    [message] = await tenant.wait_for_deliveries(endpoint, "dead", 1)
    button = page.get_by_role("button", name=re.compile("(Retry|Resend) delivery"))

    async def expect_error_message(kind, delivery, text):
        await open_page(page, tenant, kind, f"/deliveries/{delivery['id']}")
        await expect_text(page, text)
        await expect(button).to_have_count(0)

    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"types": ["other"]})
    await expect_error_message("messages", message, "Edit the endpoint to add the type.")
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"types": None, "enabled": False})
    await expect_error_message("messages", message, "Turn it on, then send again.")
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"enabled": True})
    await page.reload()
    await button.click()
    await expect(page.get_by_role("status")).to_have_text("Resend failed: 500 Internal Server Error.")

    yesterday_ms = int((datetime.now(UTC) - timedelta(hours=25)).timestamp() * 1000)
    await engine.db.execute(
        "update events set created_at = $2 where id = $1", payment["eventId"], yesterday_ms
    )
    await expect_error_message(
        "payments", payment, "The event is over 24 hours old. Read the payment instead."
    )


async def test_endpoints_on_one_host_have_distinct_labels(engine, tenant, signed_in_page, receiver):
    page, host = signed_in_page, receiver.hosts[0]
    endpoints = await asyncio.gather(
        *(tenant.create_message_endpoint(receiver.create_endpoint()) for _ in range(3))
    )
    await engine.publish("messages", tenant.build_message())
    await asyncio.gather(*(tenant.wait_for_deliveries(endpoint, "delivered", 1) for endpoint in endpoints))
    await tenant.key.delete(f"/v1/endpoints/{endpoints[0]['id']}")
    await open_page(page, tenant, "messages", "/deliveries")
    expected_labels = sorted(
        [f"{host} (deleted)", *(f"{host} (…{endpoint['id'][-6:]})" for endpoint in endpoints[1:])]
    )
    options = await page.get_by_label("Endpoint").get_by_role("option").all_text_contents()
    assert (
        sorted(options[1:]) == sorted(await page.locator("td.second").all_text_contents()) == expected_labels
    )


async def test_an_audit_delivery_shows_the_uid_that_the_receiver_got(
    engine, tenant, signed_in_page, receiver
):
    mock_endpoint = receiver.create_endpoint()
    webhook = await tenant.create_audit_webhook(mock_endpoint)
    await engine.publish("audit", tenant.build_audit_record(uid="8812"))
    [delivery] = await tenant.wait_for_deliveries(webhook, "delivered", 1)
    await open_page(signed_in_page, tenant, "audit", f"/deliveries/{delivery['id']}")
    assert mock_endpoint.requests[0].json["metadata"]["uid"] == "8812"
    await expect(get_definition(signed_in_page, "Event ID").locator("code").first).to_have_text("8812")


async def test_status_refreshes_itself_and_a_trace_links_to_its_owner_and_delivery(
    engine, tenant, page, receiver
):
    mock_endpoint, key = receiver.create_endpoint(), make_unique_id("key") + " "
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message(key=key))
    [delivery] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await page.goto(await create_sign_in_link(engine))
    time = page.get_by_text("As of").locator("time")
    await expect(time).not_to_have_attribute("datetime", await time.get_attribute("datetime"))

    await get_link(page, "Trace").click()
    await page.get_by_label("ID", exact=True).fill(key)
    await page.keyboard.press("Enter")
    await expect(page.locator("td[data-label=Owner]").get_by_role("link")).to_have_text(tenant.project)
    await get_link(page, mock_endpoint.origin).click()
    await expect(get_definition(page, "Delivery ID")).to_have_text(delivery["id"])
