"""`attempts[].responseBody` in the API, the dashboard and `trace`."""

import asyncio
import re

import pytest
from aiohttp import web

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.outcomes import get_attempts, wait_for_terminal_deliveries
from tests.support.receiver_auth import build_oauth2, create_token_server
from tests.support.tenants import make_unique_id


def echo_request(request):
    text = (
        f"<b>No route</b> {request.path}\nwith {request.headers['Authorization']} {request.headers['X-Key']}"
    )
    return web.Response(status=404, text=text)


async def test_a_failed_attempt_shows_its_response_without_secrets(engine, receiver):
    tenant, record_id = await engine.create_tenant(), make_unique_id("msg")
    mock = receiver.create_endpoint(
        echo_request, web.Response(status=422, text="é" * 50_000), web.Response(text="accepted")
    )
    endpoint = await tenant.create_message_endpoint(
        mock,
        url=f"{mock.url}/path-5e1f?token=query-5e1f",
        headers={"X-Key": "header-5e1f"},
        auth=build_oauth2(create_token_server(receiver).url),
    )
    await engine.publish("messages", tenant.build_message(id=record_id))
    [delivery] = await wait_for_terminal_deliveries(engine, endpoint, 1)

    expected = "<b>No route</b> [redacted]\nwith Bearer [redacted] [redacted]"
    attempts = await get_attempts(engine, delivery)
    assert [attempt["responseBody"] for attempt in attempts] == [expected, "é" * 512, None]
    assert (
        f"response body  {expected.replace('\n', ' ')}" in (await engine.run_cli("trace", record_id)).stdout
    )
    journal = b"".join(await engine.read_records("attempts"))
    assert b"No route" in journal
    assert not any(
        secret in journal for secret in (b"path-5e1f", b"query-5e1f", b"header-5e1f", b"access-token")
    )

    # The test receiver is an exempt host, so its responses are hidden from the tenant.
    api_path, client = f"/v1/deliveries/{delivery['id']}", DashboardClient(engine)
    page_path = f"{get_section_path(tenant, 'messages')}/deliveries/{delivery['id']}"
    async with client.http:
        await client.get(await create_sign_in_link(engine, tenant.user_id))
        assert {attempt["responseBody"] for attempt in (await tenant.key.get(api_path))["attempts"]} == {None}
        page = await client.get(page_path)
        assert (page.status, "No route" in page.text) == (200, False)
        await engine.db.execute(
            "update retry_attempts set is_exempt_host = null where id = $1", delivery["id"]
        )
        assert (await tenant.key.get(api_path))["attempts"] == attempts
        page = await client.get(page_path)
        assert expected in page.text
        assert not page.find_all("b")


async def test_payment_and_audit_responses_are_discarded(engine, receiver):
    tenant = await engine.create_tenant()
    mocks = [receiver.create_endpoint(web.Response(status=500, text="discarded-7d3a")) for _ in range(2)]
    webhooks = await asyncio.gather(
        tenant.create_payment_webhook(mocks[0]), tenant.create_audit_webhook(mocks[1])
    )
    await engine.publish("payments", tenant.build_payment())
    await engine.publish("audit", tenant.build_audit_record())
    for webhook in webhooks:
        [delivery] = await wait_for_terminal_deliveries(engine, webhook, 1)
        attempts = await get_attempts(engine, delivery)
        assert [attempt["status"] for attempt in attempts] == [500, 200]
        assert not any("responseBody" in attempt for attempt in attempts)
    assert b"discarded-7d3a" not in b"".join(await engine.read_records("attempts"))


@pytest.mark.slow
async def test_a_development_installation_shows_exempt_responses_until_they_are_erased(new_engine, receiver):
    engine = await new_engine(show_exempt_responses="true", partitions=1)
    await engine.start()
    tenant = await engine.create_tenant()
    mock = receiver.create_endpoint(
        default_response=lambda request: web.Response(
            status=400, text=" ".join(re.findall("Ada|Bob", str(request.json)))
        )
    )
    single = await tenant.create_message_endpoint(mock, retryDelays=[])
    batched = await tenant.create_message_endpoint(
        mock, retryDelays=[], batch={"maxEvents": 2, "maxWaitMs": 60_000}
    )
    await engine.publish("messages", *(tenant.build_message(key=name) for name in ("Ada", "Bob")))

    async def list_response_bodies(endpoint):
        deliveries = (await tenant.key.get("/v1/deliveries", endpointId=endpoint["id"]))["items"]
        details = [await tenant.key.get(f"/v1/deliveries/{delivery['id']}") for delivery in deliveries]
        return {detail["subject"]: detail["attempts"][0]["responseBody"] for detail in details}

    for endpoint in single, batched:
        await wait_for_terminal_deliveries(engine, endpoint, 2)
    assert await list_response_bodies(single) == {"Ada": "Ada", "Bob": "Bob"}
    assert "Ada" in (await list_response_bodies(batched))["Bob"]
    for command in ("erase", "--project", tenant.project, "--key", "Ada", "--yes"), ("rebuild", "--yes"):
        await engine.run_cli_json(*command)
        assert await list_response_bodies(single) == {"Bob": "Bob"}
        assert await list_response_bodies(batched) == {"Bob": None}
        assert await engine.db.fetchval("select count(response_body) from retry_attempts") == 1
        await engine.db.execute("delete from erased_batches")  # the rebuild must derive it from the topics
