"""End-to-end dashboard flows in Chromium."""

import asyncio
import hmac
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect
from standardwebhooks import Webhook

from tests.support.browser import (
    click_menu_item,
    copy_to_clipboard,
    expect_text,
    get_button,
    get_definition,
    get_link,
    wait_for_text,
)
from tests.support.dashboard import create_sign_in_link, get_section_path
from tests.support.tenants import make_unique_id
from tidings.storage import config_cache, endpoints

pytestmark = pytest.mark.browser


def is_test_event(request):
    return request.id.startswith("msg_ping_")


async def test_cross_site_link_signs_in_and_sign_out_ends_the_session(engine, tenant, page):
    url = await create_sign_in_link(engine, tenant.user_id)
    host = engine.operator.base_url.replace("127.0.0.1", "localhost") + "/account"  # cross-site to a browser
    await page.route(
        host, lambda route: route.fulfill(content_type="text/html", body=f"<a href='{url}'>Go</a>")
    )
    await page.goto(host)
    await get_link(page, "Go").click()
    await expect_text(page, "No webhooks yet")
    assert await page.evaluate("document.cookie") == ""
    await get_button(page, "Sign out").click()
    await expect_text(page, "Sign in to continue")


async def test_a_payment_webhook_is_added_approved_pinged_rotated_and_deleted(
    engine, signed_in_page, receiver
):
    page, mock_endpoint = signed_in_page, receiver.create_endpoint(own_origin=True)
    await get_link(page, "Add webhook").click()
    await page.get_by_label("Name", exact=True).fill("Payments backend")
    await page.get_by_label("Endpoint URL").fill(mock_endpoint.url)
    await get_button(page, "Add webhook").click()
    first = await copy_to_clipboard(page, "signing secret")
    await page.reload()
    await expect_text(page, "Awaiting activation")
    assert first not in await page.content()
    await expect(get_button(page, "Send test ping")).to_be_disabled()

    operator = await page.context.browser.new_page()
    await operator.goto(await create_sign_in_link(engine))
    await get_link(operator, "Review").click()
    origin = operator.get_by_role("article").filter(has_text=mock_endpoint.origin)
    await get_button(origin, "Approve").click()
    await expect_text(operator, "Origin approved")

    await page.reload()
    await click_menu_item(page, "Rotate secret")
    await get_button(page, "Rotate secret").click()
    second = await copy_to_clipboard(page, "signing secret")
    await get_link(page, "Done").click()
    await get_button(page, "Send test ping").click()
    [ping] = await mock_endpoint.wait_for_requests()
    signed_content = f"{ping.id}.{ping.headers['X-Route-Timestamp']}.".encode() + ping.body
    assert (
        ping.headers["X-Route-Signature"]
        == "v1=" + hmac.digest(second.encode(), signed_content, "sha256").hex()
    )
    assert second != first
    await expect(get_definition(page, "Last response")).to_have_text("200 OK")  # with no reload

    await get_button(origin, "Withdraw").click()
    await get_button(operator, "Withdraw origin").click()
    await expect(get_button(origin, "Approve")).to_be_visible()
    await operator.close()
    await click_menu_item(page, "Delete webhook")
    await get_button(page, "Delete webhook").click()
    await expect_text(page, "No webhooks yet")


async def test_a_dead_payment_delivery_is_found_read_and_retried(engine, tenant, signed_in_page, receiver):
    page, mock_endpoint = signed_in_page, receiver.create_endpoint(500, 302, 503)
    endpoint = await tenant.create_payment_webhook(mock_endpoint)
    await engine.publish("payments", tenant.build_payment("pay_lost", data={"note": "<b>é</b>  &amp;"}))
    await tenant.wait_for_deliveries(endpoint, "dead", 1)
    await engine.publish("payments", tenant.build_payment("pay_fine"))
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await get_link(page, "Deliveries").click()
    await page.get_by_label("State").select_option("Delivered")
    await get_button(page, "Search").click()
    await expect(page.locator("tbody code")).to_have_text(["pay_fine"])
    await page.get_by_label("State").select_option("All states")
    await page.get_by_label("Payment or event ID").fill("pay_lost")
    await page.keyboard.press("Enter")
    await expect(page.locator("tbody code")).to_have_text(["pay_lost"])

    await get_link(page, "payment.created").click()
    expected_statuses = ["500 Internal Server Error", "302 Found", "503 Service Unavailable"]
    await expect(page.locator(".timeline strong")).to_have_text(expected_statuses)
    assert (await copy_to_clipboard(page, "request body")).encode() == mock_endpoint.requests[0].body
    await get_button(page, "Retry delivery").click()
    await expect(page.locator(".timeline strong")).to_have_text([*expected_statuses, "200 OK"])
    await get_link(page, "Payments").click()
    await expect(page.locator("#chart dd")).to_contain_text(["2", "3"])
    await expect(page.locator("#chart rect.bad").first).to_be_visible()


async def test_audit_webhook_is_added_with_selected_events_edited_and_disabled(
    tenant, signed_in_page, receiver
):
    page, mock_endpoint = signed_in_page, receiver.create_endpoint()

    async def get_saved_webhook():
        return (await tenant.user.get(f"/v1/organizations/{tenant.organization}/webhooks"))["endpoints"][0]

    await get_link(page, "Settings").click()
    await get_link(page, "Add webhook").click()
    await page.get_by_label("Endpoint URL").fill(mock_endpoint.url)
    await page.get_by_label("Extra headers").fill("Authorization: Splunk abc\n")
    await page.get_by_label("Selected events").check()
    await page.get_by_label("Filter events").fill("rollb")
    await expect(page.get_by_role("checkbox")).to_have_count(1)
    await page.get_by_label("patch.rollback").check()
    await get_button(page, "Add webhook").click()
    secret = await copy_to_clipboard(page, "signing secret")
    assert (await get_saved_webhook())["events"] == ["patch.rollback"]

    await get_link(page, "Done").click()
    await click_menu_item(page, "Edit webhook")
    await expect(page.get_by_label("patch.rollback")).to_be_checked()
    assert "Splunk" not in await page.content()
    await page.get_by_label("Description").fill("SIEM")
    await page.get_by_label("All available events").check()
    await get_button(page, "Save changes").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("SIEM")
    assert "release.create" in (await get_saved_webhook())["events"]
    await get_button(page, "Send test ping").click()
    [ping] = await mock_endpoint.wait_for_requests(where=is_test_event)
    Webhook(secret).verify(ping.body, dict(ping.headers))
    assert ping.headers["Authorization"] == "Splunk abc"

    await page.get_by_role("switch").click()
    await expect(page.get_by_role("switch")).not_to_be_checked()
    await expect(get_button(page, "Send test ping")).to_be_disabled()
    assert not (await get_saved_webhook())["enabled"]


async def test_an_automatically_disabled_webhook_is_re_enabled(engine, tenant, signed_in_page, receiver):
    page = signed_in_page
    await tenant.create_audit_webhook(receiver.create_endpoint(default_response=400))
    await engine.publish("audit", *[tenant.build_audit_record()] * 25)
    await get_link(page, "Settings").click()
    await wait_for_text(page, "Webhook automatically disabled")
    await wait_for_text(page, "Dead deliveries in a row\n25")
    await expect(get_definition(page, "Last response")).to_have_text("400 Bad Request")
    await get_button(page, "Re-enable").click()
    await expect(page.get_by_role("switch")).to_be_checked()
    await expect(get_definition(page, "Dead deliveries in a row")).to_have_text("0")
    await get_link(page, "Deliveries").click()
    await get_link(page, "release.create").first.click()
    await expect_text(page, "Request body")
    await expect(page.get_by_role("button", name=re.compile("Retry|Replay"))).to_have_count(0)


async def test_plan_downgrade_shows_a_warning_and_allows_removing_events(
    engine, tenant, signed_in_page, receiver
):
    page, organization = signed_in_page, f"/admin/v1/organizations/{tenant.organization}"
    await tenant.create_audit_webhook(receiver.create_endpoint(), ["release.create", "patch.rollout"])
    await engine.operator.put(organization, {"name": "Test", "plan": "business"})
    await get_link(page, "Settings").click()
    await expect_text(page, "Some events aren’t on your plan")
    await get_link(page, "Remove those events").click()
    await get_button(page, "Save changes").click()
    await expect(page.locator(".chips code")).to_have_text(["release.create"])
    await expect(page.get_by_text("Some events aren’t on your plan")).to_have_count(0)

    await engine.operator.put(organization, {"name": "Test", "plan": "free"})
    await get_link(page.get_by_role("navigation"), "Settings").click()
    await expect(get_button(page, "Add webhook")).to_be_disabled()
    await page.get_by_role("switch").click()
    await expect_text(page, "Turned off")
    await page.get_by_role("switch").click()
    await expect(page.get_by_role("alert")).to_contain_text("Business or Enterprise plan")


async def test_an_enterprise_has_up_to_five_webhooks_of_its_own(engine, tenant, page, receiver):
    enterprise, mock_endpoint = make_unique_id("ent"), receiver.create_endpoint()
    await engine.operator.put(f"/admin/v1/enterprises/{enterprise}", {"name": "Group"})
    await engine.operator.put(
        f"/admin/v1/enterprises/{enterprise}/members/{tenant.user_id}", {"role": "admin"}
    )
    body = {"url": mock_endpoint.url, "events": "all"}
    await asyncio.gather(
        *(tenant.user.post(f"/v1/enterprises/{enterprise}/webhooks", body) for _ in range(4))
    )
    await page.goto(await create_sign_in_link(engine, tenant.user_id))
    await get_link(page, "Enterprise").click()
    await get_link(page, "Security").click()
    await expect_text(page, "Outbound webhooks")
    await get_link(page, "Add webhook").click()
    await page.get_by_label("Endpoint URL").fill(mock_endpoint.url)
    await get_button(page, "Add webhook").click()
    await get_link(page, "Done").click()
    await get_button(page, "Send test ping").click()
    assert (await mock_endpoint.wait_for_requests(where=is_test_event))[0].json["unmapped"] == {
        "enterprise_id": enterprise
    }
    await get_link(page.get_by_role("navigation"), "Enterprise").click()
    await expect(get_button(page, "Add webhook")).to_be_disabled()


async def test_a_scope_review_ends_with_a_project_wide_webhook(engine, tenant, signed_in_page, receiver):
    endpoint = await tenant.create_payment_webhook(receiver.create_endpoint(), tenant.user)
    async with config_cache.config_transaction(engine.db) as tx:
        await endpoints.update_endpoint(tx, endpoint["id"], enabled=False, scope_review_required=True)
    await signed_in_page.reload()
    await expect_text(signed_in_page, "Scope review required")
    await expect(signed_in_page.get_by_role("switch")).to_be_disabled()
    await get_button(signed_in_page, "Re-enable as project-wide").click()
    await expect(signed_in_page.get_by_role("switch")).to_be_checked()
    await expect(get_definition(signed_in_page, "Scope")).to_have_text("Project-wide")


async def test_stale_sign_in_shows_a_warning_and_disables_the_form(engine, tenant, page):
    earlier = (datetime.now(UTC) - timedelta(minutes=16)).isoformat()
    await page.goto(await create_sign_in_link(engine, tenant.user_id, authenticatedAt=earlier))
    await get_link(page, "Add webhook").click()
    await expect_text(page, "under 15 minutes old")
    await expect(get_button(page, "Add webhook")).to_be_disabled()


async def test_a_message_endpoint_is_added_paused_and_rotated_with_an_overlap(
    engine, tenant, signed_in_page, receiver
):
    page, mock_endpoint = signed_in_page, receiver.create_endpoint()
    await get_link(page, "Messages").click()
    await get_link(page, "Add endpoint").click()
    await page.get_by_label("Endpoint URL").fill(mock_endpoint.url)
    await page.get_by_label("Event types").fill("invoice.*, customer.created")
    await page.get_by_label("Rate limit").fill("50")
    await get_button(page, "Add endpoint").click()
    secrets = [await copy_to_clipboard(page, "signing secret")]
    await get_link(page, "Done").click()
    await click_menu_item(page, "Rotate secret")
    await get_button(page, "Rotate secret").click()
    secrets.append(await copy_to_clipboard(page, "signing secret"))
    await get_link(page, "Done").click()
    await click_menu_item(page, "Pause deliveries")
    await expect_text(page, "Paused")
    [saved] = (await tenant.key.get("/v1/endpoints"))["endpoints"]
    assert (saved["types"], saved["rateLimit"], saved["paused"]) == (
        ["customer.created", "invoice.*"],
        50,
        True,
    )
    await engine.publish("messages", tenant.build_message())
    await click_menu_item(page, "Resume deliveries")
    [request] = await mock_endpoint.wait_for_requests()
    for secret in secrets:
        Webhook(secret).verify(request.body, dict(request.headers))


async def test_the_operator_sees_lag_backlogs_rejects_and_a_trace(engine, tenant, page, receiver):
    endpoint, record = await tenant.create_message_endpoint(receiver.create_endpoint()), make_unique_id("rec")
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/pause")
    await engine.publish("messages", tenant.build_message(id=record))
    await engine.produce("payments", tenant.build_payment(type="teleported", id=record))
    await page.goto(await create_sign_in_link(engine))
    await expect(get_definition(page, "Sequencer")).to_have_text(re.compile(r"\d (ms|s)"))
    await wait_for_text(page, endpoint["id"])
    await get_link(page, "Rejects").click()
    await wait_for_text(page, "payment.teleported")
    await get_link(page, f"Trace {record}").click()
    await wait_for_text(page, "Pending")
    await expect(page.locator("tbody .badge")).to_have_text(["Accepted", "Rejected"])
    await get_link(page, tenant.project).first.click()
    await get_link(page, "Messages").click()
    await expect_text(page, "Paused")


async def test_a_tenant_replays_one_message_and_then_all_that_it_missed(
    engine, tenant, signed_in_page, receiver
):
    page, mock_endpoint = signed_in_page, receiver.create_endpoint(default_response=500)
    endpoint = await tenant.create_message_endpoint(mock_endpoint, description="Billing")
    await engine.publish(
        "messages", tenant.build_message("invoice.paid"), tenant.build_message("invoice.sent")
    )
    await tenant.wait_for_deliveries(endpoint, "dead", 2)
    mock_endpoint.default_response = 200
    await get_link(page, "Messages").click()
    await get_link(page, "Deliveries").click()
    await get_link(page, "invoice.paid").click()
    await get_button(page, "Resend delivery").click()
    await expect(page.locator(".timeline li").last).to_contain_text(re.compile(r"200 OK\s+Manual retry"))
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await get_link(page, "Billing").click()
    await click_menu_item(page, "Replay messages")
    await get_button(page, "Preview").click()
    await get_button(page, "Start replay").click()
    await expect_text(page, "All delivered")
    await get_link(page, endpoint["id"]).click()
    await expect(page.locator("tr", has_text="invoice.").locator(".badge")).to_have_text(["Delivered"] * 2)
    assert [request.json["type"] for request in mock_endpoint.requests[6:]] == [
        "invoice.paid",
        "invoice.sent",
    ]


async def test_the_operator_previews_starts_and_cancels_a_replay(engine, tenant, page, receiver):
    mock_endpoint = receiver.create_endpoint(default_response=400)
    endpoint = await tenant.create_audit_webhook(mock_endpoint)
    await engine.publish("audit", *[tenant.build_audit_record()] * 3)
    await tenant.wait_for_deliveries(endpoint, "dead", 3)
    await page.goto(await create_sign_in_link(engine))
    await get_link(page, "Replays").click()
    await get_link(page, "New replay").click()
    await page.get_by_label("Organization").fill(tenant.organization)
    await page.get_by_label("Rate").fill("0.01")
    await get_button(page, "Preview").click()
    await expect_text(page, "3 deliveries would be sent")
    await get_button(page, "Start replay").click()
    await mock_endpoint.wait_for_requests(4)
    await get_button(page, "Cancel replay").click()
    await expect_text(page, "Replay cancelled")
    await get_link(page.get_by_role("main"), "Replays").click()
    await expect(page.locator("tbody .badge").first).to_have_text("Cancelled")


async def test_toggle_and_menu_are_keyboard_accessible(tenant, signed_in_page, receiver):
    page = signed_in_page
    await tenant.create_payment_webhook(receiver.create_endpoint())
    await page.reload()

    async def press_keys(*keys):
        for key in keys:
            await page.keyboard.press(key)

    await press_keys("Tab", "Enter", *["Tab"] * 7, "Enter")  # skips the sidebar
    await expect(get_link(page, "Rotate secret")).to_be_visible()
    await press_keys("Tab", "Escape")
    await expect(get_link(page, "Rotate secret")).to_be_hidden()
    await press_keys("Shift+Tab", "Space")
    await expect(page.get_by_role("switch")).not_to_be_checked()


async def test_pages_fit_a_320_px_viewport_and_load_no_external_resources(
    engine, tenant, signed_in_page, receiver
):
    page, requested_urls = signed_in_page, []
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint(), description="W" * 300)
    await engine.publish("messages", tenant.build_message(key="k" * 200, data="x" * 2000))
    [delivery] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    page.on("request", lambda request: requested_urls.append(request.url))
    await page.set_viewport_size({"width": 320, "height": 640})
    await expect(get_link(page, "Messages")).to_be_hidden()
    await get_button(page, "Menu").click()
    await get_link(page, "Messages").click()
    for path in "", "/new", f"/endpoints/{endpoint['id']}", "/deliveries", f"/deliveries/{delivery['id']}":
        assert (await page.goto(engine.operator.base_url + get_section_path(tenant, "messages") + path)).ok
        assert await page.evaluate("document.documentElement.scrollWidth") <= 320, path
    assert all(url.startswith(f"{engine.operator.base_url}/dashboard/") for url in requested_urls)
