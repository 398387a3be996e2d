"""The form's authentication, TLS and signature groups in Chromium."""

import pytest
import trustme
from playwright.async_api import expect

from tests.support.dashboard import create_sign_in_link, get_section_path
from tests.support.receiver_auth import (
    CLIENT_SECRET,
    create_token_server,
    get_ca_pem,
    issue_client_certificate,
)

pytestmark = pytest.mark.browser


async def test_credentials_are_entered_once_and_survive_an_edit(engine, tenant, receiver, page):
    ca, mock, token_server = trustme.CA(), receiver.create_endpoint(), create_token_server(receiver)
    identity, main = issue_client_certificate(ca), page.get_by_role("main")
    await page.goto(await create_sign_in_link(engine, tenant.user_id))
    await page.goto(f"{engine.operator.base_url}{get_section_path(tenant, 'messages')}/new")
    await page.get_by_label("Endpoint URL").fill(mock.url)
    await expect(page.get_by_label("Authentication method")).to_be_hidden()
    for title in "Authentication", "Mutual TLS and private CA", "Signature":
        await page.locator(f"summary:text-is('{title}')").press("Enter")
    await page.get_by_label("Authentication method").select_option("oauth2")
    await expect(page.get_by_label("Password")).to_be_hidden()
    await page.get_by_label("Signature").select_option("ed25519")
    for label, value in {
        "Token URL": token_server.url,
        "Client ID": "app",
        "Client secret": CLIENT_SECRET,
        "Client certificate": identity["certificate"],
        "Private key": issue_client_certificate(ca)["key"],
        "Certificate authority": get_ca_pem(ca),
    }.items():
        await page.get_by_label(label).fill(value)
    await page.get_by_role("button", name="Add endpoint").click()
    await expect(main).to_contain_text("is not the private key")
    await page.get_by_label("Private key").fill(identity["key"])
    await page.get_by_role("button", name="Add endpoint").click()
    await expect(main).to_contain_text("whpk_")
    await page.get_by_role("link", name="Done").click()
    await expect(main).to_contain_text("Expires on")

    await page.goto(f"{page.url}/edit")
    await expect(page.get_by_label("Client secret")).to_be_empty()
    await page.get_by_label("Description").fill("Bank")
    await page.get_by_role("button", name="Save changes").click()
    await expect(main).to_contain_text("CN=client.test")
    await page.get_by_role("button", name="Send test ping").click()
    [request] = await mock.wait_for_requests()
    assert request.headers["Authorization"] == "Bearer access-token-1"
    assert request.headers["webhook-signature"].startswith("v2a,")
