"""Pages show what is failing, held or skipped, and why."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from tests.support.browser import (
    click_menu_item,
    expect_text,
    get_button,
    get_definition,
    get_link,
    wait_for_text,
)
from tests.support.dashboard import create_sign_in_link, get_section_path
from tests.support.waiting import wait_until

pytestmark = pytest.mark.browser

RETRY_IN_AN_HOUR = 503, {"Retry-After": "3600"}


async def open_endpoint(page, tenant, kind, endpoint):
    base_url = tenant.engine.operator.base_url
    await page.goto(f"{base_url}{get_section_path(tenant, kind)}/endpoints/{endpoint['id']}")


def get_heading_badges(page):
    return page.locator("#state .badge")


async def search_deliveries(page, text, state):
    await page.get_by_label("Message ID or key").fill(text)
    await page.get_by_label("State").select_option(state)
    await get_button(page, "Search").click()


async def test_a_failing_endpoint_shows_its_attempts_errors_and_next_attempts(
    engine, tenant, signed_in_page, receiver
):
    page, mock_endpoint = signed_in_page, receiver.create_endpoint(200, default_response=RETRY_IN_AN_HOUR)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message("invoice.sent"))
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await engine.publish("messages", *[tenant.build_message()] * 3)
    await get_link(page, "Messages").click()
    await wait_for_text(page, "3 attempts in a row have failed")
    await expect(page.locator("article .badge")).to_have_text(["Failing"])
    await expect(get_definition(page, "Failures in a row")).to_have_text("3")

    await get_link(page, "View failing deliveries").click()

    async def has_three_rows():
        await page.reload()
        return await page.locator("tbody tr").count() == 3

    await wait_until(has_three_rows, interval=0.3)
    expected_row = re.compile(r"invoice\.paid\s*503 Service Unavailable\s*Next attempt \w+.*\s+Failing")
    await expect(page.locator("tbody tr")).to_have_text([expected_row] * 3)

    await page.goto(await create_sign_in_link(engine))
    await get_link(page, "View failing endpoints").click()
    summary = page.get_by_role("article").filter(has_text=endpoint["id"])
    await expect(get_definition(summary, "Failed attempts in a row")).to_have_text("3")
    await get_link(summary, mock_endpoint.origin).click()
    mock_endpoint.default_response = 200
    await get_button(page, "Send test ping").click()
    await expect(page.get_by_role("status")).to_have_text("Test ping succeeded: 200 OK.")
    await expect(get_heading_badges(page)).to_have_text(["Enabled"])


async def test_a_ping_that_disables_an_audit_webhook_updates_the_whole_page(
    engine, tenant, signed_in_page, receiver
):
    page = signed_in_page
    webhook = await tenant.create_audit_webhook(receiver.create_endpoint(default_response=400))
    await engine.publish("audit", *[tenant.build_audit_record()] * 24)
    await open_endpoint(page, tenant, "audit", webhook)
    await wait_for_text(page, "Dead deliveries in a row\n24")
    await get_button(page, "Send test ping").click()
    await expect(page.get_by_role("status")).to_have_text("Test ping failed: 400 Bad Request.")
    await expect(get_heading_badges(page)).to_have_text(["Disabled"])
    await expect(page.get_by_role("switch")).not_to_be_checked()
    await expect_text(page, "Webhook automatically disabled")
    await expect_text(page, "25 deliveries in a row failed.")


async def test_a_webhooks_own_page_shows_the_plan_warning_and_offers_no_edit(
    engine, tenant, signed_in_page, receiver
):
    page, webhook = signed_in_page, await tenant.create_audit_webhook(receiver.create_endpoint())
    await engine.operator.put(
        f"/admin/v1/organizations/{tenant.organization}", {"name": "Test", "plan": "pro"}
    )
    await open_endpoint(page, tenant, "audit", webhook)
    await expect(get_heading_badges(page)).to_have_text(["Not sending"])
    await expect(get_button(page, "Send test ping")).to_be_disabled()
    await expect(page.get_by_text("Edit webhook")).to_have_count(0)
    for url in (
        page.url,
        page.url + "/edit",
        f"{engine.operator.base_url}{get_section_path(tenant, 'audit')}/new",
    ):
        await page.goto(url)
        await expect_text(page, "Webhooks are available on the Business and Enterprise plans")
        await expect(page.get_by_label("Endpoint URL")).to_have_count(0)


async def test_a_ping_passes_the_tenants_pause_and_names_the_operators(
    engine, tenant, signed_in_page, receiver
):
    page, endpoint = signed_in_page, await tenant.create_message_endpoint(receiver.create_endpoint())
    await open_endpoint(page, tenant, "messages", endpoint)
    await click_menu_item(page, "Pause deliveries")
    await get_button(page, "Send test ping").click()
    await expect(page.get_by_role("status")).to_have_text("Test ping succeeded: 200 OK.")

    await click_menu_item(page, "Resume deliveries")
    await engine.run_cli_json("pause", "--endpoint", endpoint["id"])
    await get_button(page, "Send test ping").click()
    await expect(page.get_by_role("status")).to_contain_text("Test ping is waiting. The operator has paused")
    await expect(page.get_by_text("Resume deliveries")).to_have_count(0)  # the tenant cannot lift this pause
    await engine.run_cli_json("resume", "--endpoint", endpoint["id"])
    await expect(page.get_by_role("status")).to_have_text("Test ping succeeded: 200 OK.")


async def test_withdrawing_an_origin_is_confirmed_and_logged_and_its_deliveries_say_so(
    engine, tenant, page, receiver
):
    mock_endpoint = receiver.create_endpoint(RETRY_IN_AN_HOUR, own_origin=True)
    await engine.operator.post("/admin/v1/origins", {"origin": mock_endpoint.origin})
    webhook = await tenant.create_payment_webhook(mock_endpoint)
    await engine.publish("payments", tenant.build_payment())
    [delivery] = await tenant.wait_for_deliveries(webhook, "pending", 1)
    delivery_url = (
        f"{engine.operator.base_url}{get_section_path(tenant, 'payments')}/deliveries/{delivery['id']}"
    )
    await page.goto(await create_sign_in_link(engine))
    await page.goto(delivery_url)
    await wait_for_text(page, "Next attempt")

    await get_link(page, "Origins").click()
    await get_button(page.get_by_role("article").filter(has_text=mock_endpoint.origin), "Withdraw").click()
    await expect_text(page, "1 enabled endpoint in 1 project")
    await expect_text(page, "New events will be skipped")
    await expect_text(page, "1 waiting delivery is held")
    assert (await tenant.key.get("/v1/webhooks"))["endpoints"][0]["deliveryStatus"] == "ready"
    await get_button(page, "Withdraw origin").click()
    await expect_text(page, "Approval withdrawn")
    await page.goto(f"{engine.operator.base_url}/dashboard/operator/log?target={mock_endpoint.origin}")
    await wait_for_text(page, "operator.origin_withdraw")

    await page.goto(delivery_url)
    await expect(get_heading_badges(page)).to_have_text(["Held"])
    await expect_text(page, "Ask the operator to approve the origin.")
    await expect(page.get_by_text("Next attempt")).to_have_count(0)


async def test_unsubscribed_and_skipped_events_hide_no_delivery_or_chart(
    engine, tenant, signed_in_page, receiver
):
    page, endpoint = (
        signed_in_page,
        await tenant.create_message_endpoint(receiver.create_endpoint(), types=["a"]),
    )
    await engine.publish("messages", tenant.build_message("a"), *[tenant.build_message("b")] * 510)
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"enabled": False})
    await engine.publish("messages", *[tenant.build_message("a")] * 510)
    query = "select count(*) = 510 from deliveries where endpoint = $1 and state = 'skipped'"
    await wait_until(lambda: engine.db.fetchval(query, endpoint["id"]), interval=0.2)
    await open_endpoint(page, tenant, "messages", endpoint)
    await expect(page.locator("tbody .badge")).to_have_text(["Delivered"])
    await expect(get_definition(page.locator("#chart"), "Succeeded")).to_have_text("1")


async def test_a_search_covers_all_of_a_keys_messages_and_keeps_its_spaces(
    engine, tenant, signed_in_page, receiver
):
    page = signed_in_page
    mock_endpoint = receiver.create_endpoint(
        default_response=lambda request: (500, {"Retry-After": "3600"}) if request.json["data"] < 5 else 200
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", *(tenant.build_message(data=index, key="k") for index in range(130)))
    await engine.publish("messages", tenant.build_message("spaced", data=130, key="k "))
    query = "select count(*) = 126 from deliveries where endpoint = $1 and state = 'delivered'"
    await wait_until(lambda: engine.db.fetchval(query, endpoint["id"]), interval=0.2)
    await asyncio.gather(
        tenant.wait_for_deliveries(endpoint, "pending", 5), get_link(page, "Messages").click()
    )
    await get_link(page, "Deliveries").click()
    await search_deliveries(page, "k", "Pending")
    await expect(page.locator("tbody .row")).to_have_text(["invoice.paid"] * 5)
    await search_deliveries(page, "k ", "All states")
    await expect(page.locator("tbody .row")).to_have_text(["spaced"])


async def test_a_manual_retry_is_labelled_once_and_its_result_replaces_the_notice(
    engine, tenant, signed_in_page, receiver
):
    page, webhook = (
        signed_in_page,
        await tenant.create_payment_webhook(receiver.create_endpoint(default_response=500)),
    )
    await engine.publish("payments", tenant.build_payment())
    await tenant.wait_for_deliveries(webhook, "dead", 1)
    await get_link(page, "Deliveries").click()
    await get_link(page, "payment.created").click()
    await get_button(page, "Retry delivery").click()
    await expect(page.get_by_role("status")).to_have_text("Retry failed: 500 Internal Server Error.")
    automatic_retries = ["Automatic retry"] * 2
    expected_labels = ["First attempt", *automatic_retries, "Manual retry", *automatic_retries]
    await expect(page.locator(".timeline .muted")).to_have_text(
        [re.compile(f"^{label}") for label in expected_labels]
    )


async def test_an_endpoint_shows_when_its_old_secret_ends_and_that_a_410_disabled_it(
    engine, tenant, signed_in_page, receiver
):
    page, endpoint = signed_in_page, await tenant.create_message_endpoint(receiver.create_endpoint(410))
    await open_endpoint(page, tenant, "messages", endpoint)
    await click_menu_item(page, "Rotate secret")
    await get_button(page, "Rotate secret").click()
    [expires_at] = (await tenant.key.get(f"/v1/endpoints/{endpoint['id']}"))["oldSecretsExpireAt"]
    await expect(page.get_by_text("signs until").locator("time")).to_have_attribute("datetime", expires_at)
    await get_link(page, "Done").click()
    await expect(page.get_by_text("signs until").locator("time")).to_have_attribute("datetime", expires_at)

    await engine.publish("messages", tenant.build_message())
    await wait_for_text(page, "The receiver responded 410 Gone.")
    await get_link(page, "replay the messages that it missed").click()
    await expect(page).to_have_url(re.compile(r"/replay$"))
