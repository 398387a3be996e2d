"""One tenant's bursts and uploads are limited, and do not block other tenants."""

import asyncio
import gzip
import json
from collections import Counter
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from urllib.parse import urlsplit

import aiohttp
import pytest

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS, wait_until
from tidings.storage.pool_quota import limit_pool

MIB = 1024 * 1024
PUBLISH_PATH = "/v1/publish/messages"


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


@pytest.fixture
async def unlimited_session():
    """aiohttp's default session opens only 100 connections."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield session


@pytest.fixture
async def dashboard(engine, tenant):
    client = DashboardClient(engine)
    async with client.http:
        await client.get(await create_sign_in_link(engine, tenant.user_id))
        yield client


@pytest.fixture
async def send_raw(engine):
    """Returns a function that writes bytes to a new connection, and returns its reader and writer."""
    address = urlsplit(engine.operator.base_url)
    async with AsyncExitStack() as stack:

        async def send(data):
            reader, writer = await asyncio.open_connection(address.hostname, address.port)
            stack.enter_context(closing(writer)).write(data)
            return reader, writer

        yield send


def build_headers(path, *lines):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: localhost", *lines, "", ""]).encode()


def build_unfinished_upload(api, body, *lines):
    authorization = f"Authorization: Bearer {api.token}"
    return build_headers(PUBLISH_PATH, authorization, f"Content-Length: {len(body) + 1}", *lines) + body


async def read_status(reader):
    return int((await asyncio.wait_for(reader.readline(), DEFAULT_TIMEOUT_SECONDS)).split()[1])


async def test_burst_of_changes_is_rate_limited_and_leaves_connections_for_others(
    engine, tenant, receiver, unlimited_session
):
    other_tenant, endpoint = (
        await engine.create_tenant(),
        await tenant.create_message_endpoint(receiver.create_endpoint()),
    )
    api, path = replace(tenant.key, session=unlimited_session), f"/v1/endpoints/{endpoint['id']}"
    async with engine.db.acquire() as connection, connection.transaction():
        await connection.execute("select from installation for update")  # blocks every admitted change
        requests = [asyncio.create_task(api.call("PATCH", path, {"description": "x"})) for _ in range(300)]
        await wait_until(lambda: any(request.done() for request in requests), timeout=10)
        assert await asyncio.wait_for(other_tenant.key.get("/v1/endpoints"), 10) == {"endpoints": []}
    responses = await asyncio.gather(*requests)
    counts = Counter(response.status_and_code for response in responses)
    assert counts.keys() == {(200, None), (429, "RATE_LIMITED")}
    assert counts[200, None] >= 199  # creating the endpoint was the first of 200
    assert {response.headers["Retry-After"] for response in responses if response.status == 429} == {"1"}
    assert (await api.get(path))["version"] == 1 + counts[200, None]


async def test_test_events_retries_and_replays_share_one_rate_limit_across_api_and_dashboard(
    engine, tenant, dashboard
):
    other_tenant, project = await engine.create_tenant(), {"projectId": tenant.project}
    path = get_section_path(tenant, "messages")
    form = (await dashboard.get(f"{path}/new")).hidden_fields

    async def send_until_limited(send):
        while True:
            for response in await asyncio.gather(*(send() for _ in range(50))):
                if response.status == 429:
                    return response

    for api in engine.operator, other_tenant.user:  # neither uses the tenant's tokens
        requests = (api.call("POST", "/v1/endpoints/missing/test", **project) for _ in range(250))
        assert {response.status for response in await asyncio.gather(*requests)} == {404}
    assert (await tenant.key.call("POST", "/v1/endpoints/missing/test")).status == 404
    async with asyncio.timeout(30):
        for send in [
            lambda: tenant.key.call("POST", "/v1/endpoints/missing/test"),
            lambda: tenant.key.call("POST", "/v1/webhooks/missing/retry", {"deliveryId": "x"}),
            lambda: tenant.user.call(
                "POST", "/v1/endpoints/missing/replay", {"since": "2020-01-01T00:00:00Z"}, **project
            ),
        ]:
            assert (await send_until_limited(send)).status_and_code == (429, "RATE_LIMITED")
        page = await send_until_limited(
            lambda: dashboard.request("POST", f"{path}/endpoints/missing/test", data=form)
        )
    assert page.response.headers["Retry-After"] == "1"
    assert "Too many changes" in page.text
    await tenant.key.get("/v1/endpoints")
    await tenant.key.post(PUBLISH_PATH, tenant.build_message())
    assert (await other_tenant.key.call("POST", "/v1/endpoints/missing/test")).status == 404


async def test_decompressed_bytes_count_against_a_budget_with_a_reserve_for_other_tenants(
    engine, tenant, send_raw
):
    other_tenant = await engine.create_tenant()
    upload = build_unfinished_upload(tenant.key, gzip.compress(b" " * 15 * MIB), "Content-Encoding: gzip")
    connections = [await send_raw(upload) for _ in range(5)]
    statuses = [asyncio.create_task(read_status(reader)) for reader, _ in connections]
    await wait_until(lambda: sum(status.done() for status in statuses) >= 3)
    assert {status.result() for status in statuses if status.done()} == {503}

    large_body = json.dumps([other_tenant.build_message()]).encode() + b" " * 4 * MIB
    await other_tenant.key.post(PUBLISH_PATH, large_body)
    await tenant.key.post(PUBLISH_PATH, tenant.build_message())

    for status, (_, writer) in zip(statuses, connections, strict=True):
        status.cancel()
        writer.close()

    async def is_budget_released():
        body = json.dumps([tenant.build_message()]).encode() + b" " * 15 * MIB
        return (await tenant.key.call("POST", PUBLISH_PATH, body)).status == 202

    await wait_until(is_budget_released)


async def test_unfinished_headers_bodies_and_forms_time_out_but_idle_connections_do_not(
    tenant, dashboard, send_raw
):
    request = b"HEAD /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n"
    (idle_reader, idle_writer), (reused_reader, reused_writer) = [await send_raw(request) for _ in range(2)]
    for reader in idle_reader, reused_reader:
        await reader.readuntil(b"\r\n\r\n")
    reused_writer.write(request[:-2])
    cookies = "; ".join(f"{cookie.key}={cookie.value}" for cookie in dashboard.http.cookie_jar)
    form_headers = f"Cookie: {cookies}", "Content-Length: 9"
    connections = [
        await send_raw(data)
        for data in (
            b"",
            request[:-2],
            build_unfinished_upload(tenant.key, b"[{"),
            build_unfinished_upload(tenant.key, b"{").replace(PUBLISH_PATH.encode(), b"/v1/endpoints"),
            build_headers(f"{get_section_path(tenant, 'messages')}/new", *form_headers),
        )
    ]
    readers = [reused_reader, *(reader for reader, _ in connections)]
    assert await asyncio.gather(*map(read_status, readers)) == [408] * 6
    idle_writer.write(request)
    assert await read_status(idle_reader) == 200


async def test_nested_query_does_not_wait_for_the_quota_that_its_request_holds(engine):
    semaphore = asyncio.Semaphore(1)
    pool = limit_pool(engine.db, semaphore)
    async with asyncio.timeout(DEFAULT_TIMEOUT_SECONDS), pool.acquire():
        assert semaphore.locked()
        assert await pool.fetchval("select 1") == 1
    assert not semaphore.locked()
