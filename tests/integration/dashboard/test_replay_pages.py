"""The replay forms and job pages, in Chromium."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from tests.support.dashboard import create_sign_in_link, get_section_path
from tests.support.outcomes import wait_for_complete_history
from tests.support.replays import (
    ALL_TIME,
    RETRY_MUCH_LATER,
    create_dead_deliveries,
    wait_for_job,
    wait_for_scheduled_retries,
)

pytestmark = pytest.mark.browser


async def press_button(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def expect_text(page, text):
    await expect(page.get_by_role("main")).to_contain_text(text)


async def expect_job(page, badge, outcomes):
    await expect(page.locator("#state .badge")).to_have_text(badge)
    await expect(page.locator("dt:text-is('Outcomes') + dd")).to_have_text(
        re.compile(rf"^\s*{outcomes}\b(?!,)")
    )


async def open_tenant_form(page, tenant, endpoint):
    await page.goto(await create_sign_in_link(tenant.engine, tenant.user_id))
    section_url = tenant.key.base_url + get_section_path(tenant, "messages")
    await page.goto(f"{section_url}/endpoints/{endpoint['id']}/replay")


async def open_operator_form(page, engine):
    await page.goto(await create_sign_in_link(engine))
    await page.get_by_role("link", name="Replays").click()
    await page.get_by_role("link", name="New replay").click()


async def preview_and_start(page, expected_text):
    await press_button(page, "Preview")
    await expect_text(page, f"{expected_text} would be sent")
    await press_button(page, "Start replay")


async def test_a_tenant_sends_its_waiting_retries_now_by_keyboard(engine, tenant, page, receiver):
    mock_endpoint = receiver.create_endpoint(default_response=RETRY_MUCH_LATER)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", *[tenant.build_message()] * 10)
    await wait_for_scheduled_retries(engine, endpoint, 10)
    mock_endpoint.default_response = 200
    await open_tenant_form(page, tenant, endpoint)
    await page.get_by_label("Backfill").press("Enter")
    await expect(page.get_by_role("status")).to_be_focused()
    await expect_text(page, "Selected: 10 pending")
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await expect_job(page, "All delivered", "10 delivered")
    assert len(mock_endpoint.requests) == 20


async def test_a_replay_of_delivered_messages_shows_its_own_failures_and_can_be_cancelled(
    engine, tenant, page, receiver
):
    mock_endpoint = receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", *[tenant.build_message()] * 6)
    await tenant.wait_for_deliveries(endpoint, "delivered", 6)
    mock_endpoint.default_response = RETRY_MUCH_LATER
    await open_operator_form(page, engine)
    await page.get_by_label("Project").fill(tenant.project)
    await page.get_by_label("Delivered").check()
    await preview_and_start(page, "6 deliveries")
    await expect_job(page, "Retrying", "6 pending")
    await press_button(page, "Cancel replay")
    await expect_job(page, "Cancelled", "6 skipped")
    await expect_text(page, "6 deliveries: The replay was cancelled.")


async def test_an_earlier_job_keeps_its_results_after_a_later_one_succeeds(tenant, page, receiver):
    endpoint, mock_endpoint = await create_dead_deliveries(tenant, receiver, 5)
    for response, badge, outcomes in (
        (500, "Not all delivered", "5 dead"),
        (200, "All delivered", "5 delivered"),
    ):
        mock_endpoint.default_response = response
        await open_tenant_form(page, tenant, endpoint)
        await preview_and_start(page, "5 deliveries")
        await expect_job(page, badge, outcomes)
    await page.get_by_role("link", name="Replay messages").click()
    await expect(page.locator("tbody [data-label=By]")).to_have_text([f"user {tenant.user_id}"] * 2)
    await page.locator("tbody .row").last.click()
    await expect_job(page, "Not all delivered", "5 dead")


async def test_start_asks_for_a_new_preview_if_the_form_changed(engine, tenant, page, receiver):
    await create_dead_deliveries(tenant, receiver, 2)
    await open_operator_form(page, engine)
    await press_button(page, "Preview")
    await expect_text(page, "Scope: all tenants")
    await page.get_by_label("Project").fill(tenant.project)
    await press_button(page, "Start replay")
    await expect_text(page, "nothing was started")
    await expect_text(page, "2 deliveries would be sent")
    await press_button(page, "Start replay")
    await expect_job(page, "All delivered", "2 delivered")
    await page.get_by_role("main").get_by_role("link", name="Replays").click()
    row = page.locator("tbody tr", has_text=f"Project {tenant.project}")
    await expect(row.locator("[data-label=By]")).to_contain_text("operator")


async def test_start_sends_what_was_previewed_and_only_once(engine, tenant, page, receiver):
    endpoint, mock_endpoint = await create_dead_deliveries(tenant, receiver, 2)
    await open_tenant_form(page, tenant, endpoint)
    await press_button(page, "Preview")
    await expect_text(page, "2 deliveries would be sent")
    mock_endpoint.default_response = 500
    await engine.publish("messages", *[tenant.build_message()] * 20)
    await tenant.wait_for_deliveries(endpoint, "dead", 22)
    mock_endpoint.default_response = 200
    mock_endpoint.requests.clear()
    async with page.expect_request(lambda request: request.method == "POST") as request_info:
        await press_button(page, "Start replay")
    await expect_job(page, "All delivered", "2 delivered")
    start = await request_info.value  # a restored page submits this request again
    assert (await page.request.fetch(start)).url == page.url
    assert len(mock_endpoint.requests) == 2


async def test_a_widened_endpoint_gets_earlier_types_only_with_backfill(engine, tenant, page, receiver):
    mock_endpoint = receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, types=["invoice.paid"])
    await engine.publish("messages", *[tenant.build_message("invoice.sent")] * 3)
    await wait_for_complete_history(engine)
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"types": ["invoice.*"]})
    await open_tenant_form(page, tenant, endpoint)
    await press_button(page, "Preview")
    await expect_text(page, "0 deliveries would be sent")
    await expect(page.get_by_role("button", name="Start replay")).to_have_count(0)
    await page.get_by_label("Backfill").check()
    await preview_and_start(page, "3 deliveries")
    await expect_job(page, "All delivered", "3 delivered")


async def test_a_job_opened_from_the_list_is_followed_to_its_end_and_says_what_was_not_sent(
    tenant, page, receiver
):
    endpoint, _ = await create_dead_deliveries(tenant, receiver, 8)
    path = f"/v1/endpoints/{endpoint['id']}"
    await tenant.key.post(f"{path}/pause")
    await wait_for_job(tenant.key, await tenant.key.post(f"{path}/replay", ALL_TIME), {"waiting": 8})
    await page.clock.install()
    await open_tenant_form(page, tenant, endpoint)
    await page.locator("tbody .row").click()
    await expect_job(page, "Paused", "8 waiting")
    await expect_text(page, "wait until it is resumed")
    for _ in range(35):  # the page keeps polling, however long the job takes
        async with page.expect_response(page.url):
            await page.clock.run_for(1000)
    await tenant.key.patch(path, {"enabled": False})
    await expect_job(page, "Not all delivered", "8 disabled")
    await expect_text(page, "8 deliveries: The endpoint was disabled.")
    await expect(page.get_by_role("button", name="Cancel replay")).to_have_count(0)


async def test_from_and_to_are_in_the_time_zone_of_the_browser(tenant, chromium, receiver):
    endpoint, _ = await create_dead_deliveries(tenant, receiver, 1)
    now = datetime.now(UTC).astimezone(ZoneInfo("Asia/Tokyo"))
    async with await chromium.new_context(timezone_id="Asia/Tokyo") as context:
        await open_tenant_form(page := await context.new_page(), tenant, endpoint)
        await expect_text(page, "Time zone: Asia/Tokyo")
        for minutes, expected_text in (
            ((-30, -10), "0 deliveries would be sent"),
            ((-10, 10), "1 delivery would be sent"),
            ((10, -10), "From must be before To"),
        ):
            for name, offset in zip(("since", "until"), minutes, strict=True):
                await page.locator(f"#{name}").fill(f"{now + timedelta(minutes=offset):%Y-%m-%dT%H:%M}")
            await press_button(page, "Preview")
            await expect_text(page, expected_text)
