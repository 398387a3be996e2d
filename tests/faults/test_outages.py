"""Kafka and PostgreSQL outages. These tests start their own servers."""

import asyncio
import os
import subprocess

import pytest

from tests.support.engine import Engine
from tests.support.receiver import HANG
from tests.support.signals import get_server_processes, kill_processes, suspend_processes
from tests.support.waiting import wait_until
from tidings.kafka.publisher import PUBLISH_TIMEOUT_SECONDS
from tidings.local.servers.stack import run_servers
from tidings.storage.event_bodies import decode_body
from tidings.supervisor import ROLES


@pytest.fixture(scope="module")
def local_servers(tmp_path_factory):
    with run_servers(tmp_path_factory.mktemp("servers")) as running_servers:
        yield running_servers


@pytest.fixture(scope="module")
async def engine(local_servers, receiver):
    async with Engine(
        (local_servers.kafka.bootstrap, local_servers.postgres.url), receiver
    ) as dedicated_engine:
        await dedicated_engine.start(*ROLES)
        yield dedicated_engine


async def get_attempt_statuses(tenant, endpoint):
    [delivery] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    return [
        attempt["status"]
        for attempt in (await tenant.key.get(f"/v1/deliveries/{delivery['id']}"))["attempts"]
    ]


async def test_a_postgresql_crash_after_a_response_repeats_the_database_write_but_not_the_request(
    engine, local_servers, receiver
):
    tenant, mock_endpoints = (
        await engine.create_tenant(),
        [receiver.create_endpoint(200), receiver.create_endpoint(500)],
    )
    requests_received, database_frozen = asyncio.Barrier(3), asyncio.Event()
    for mock_endpoint in mock_endpoints:

        async def respond_after_database_freeze(request, respond=mock_endpoint.handle_request):
            if not database_frozen.is_set():
                await requests_received.wait()
                await database_frozen.wait()
            return await respond(request)

        mock_endpoint.handle_request = respond_after_database_freeze
    endpoints = [await tenant.create_message_endpoint(mock_endpoint) for mock_endpoint in mock_endpoints]
    [sender] = engine.runs[0].get_workers("sender")

    async def are_both_attempts_journaled():
        return b"".join(await engine.read_records("attempts")).count(b'"status"') == 2

    await engine.publish("messages", tenant.build_message())
    await requests_received.wait()
    with suspend_processes(*get_server_processes(local_servers.postgres)):
        database_frozen.set()
        await wait_until(are_both_attempts_journaled)
        await kill_processes(*get_server_processes(local_servers.postgres))
    await wait_until(lambda: sender not in engine.runs[0].get_workers("sender"))
    assert (await tenant.key.call("GET", "/v1/endpoints")).status == 503
    await asyncio.to_thread(local_servers.postgres.start)
    await engine.runs[0].wait_until_ready()
    assert [await get_attempt_statuses(tenant, endpoint) for endpoint in endpoints] == [[200], [500, 200]]
    assert [len(mock_endpoint.requests) for mock_endpoint in mock_endpoints] == [1, 2]


async def assert_publish_unavailable(engine, record):
    async with asyncio.timeout(3 * PUBLISH_TIMEOUT_SECONDS):  # aiokafka alone would wait for 30 s or more
        response = await engine.operator.call("POST", "/v1/publish/messages", record)
    assert (response.status_and_code, response.headers["Retry-After"]) == ((503, "UNAVAILABLE"), "1")


async def assert_delivery_resumes(engine, tenant, endpoint, mock_endpoint, record):
    async def is_accepted():
        return (await engine.operator.call("POST", "/v1/publish/messages", record)).status == 202

    await wait_until(is_accepted)
    await engine.publish("messages", tenant.build_message("last", key="k"))
    [last_request] = await mock_endpoint.wait_for_requests(
        where=lambda request: request.json["type"] == "last"
    )
    assert last_request.json["sequence"] == 2  # any copy written despite a 503 was deduplicated
    assert {
        delivery["attempts"] for delivery in await tenant.wait_for_deliveries(endpoint, "delivered", 2)
    } == {1}


async def test_publishing_returns_503_while_the_broker_is_frozen_and_then_resumes(
    engine, local_servers, receiver
):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint, record = (
        await tenant.create_message_endpoint(mock_endpoint),
        tenant.build_message(id="once", key="k"),
    )
    with suspend_processes(*get_server_processes(local_servers.kafka.brokers[0])):
        for _ in range(2):
            await assert_publish_unavailable(engine, record)
    await assert_delivery_resumes(engine, tenant, endpoint, mock_endpoint, record)


@pytest.mark.slow
async def test_delivery_resumes_after_a_broker_outage_longer_than_every_timeout(
    engine, local_servers, receiver
):
    tenant, mock_endpoint, [broker] = (
        await engine.create_tenant(),
        receiver.create_endpoint(),
        local_servers.kafka.brokers,
    )
    endpoint, record = (
        await tenant.create_message_endpoint(mock_endpoint),
        tenant.build_message(id="once", key="k"),
    )
    [sender] = engine.runs[0].get_workers("sender")
    await kill_processes(*get_server_processes(broker))
    await assert_publish_unavailable(engine, record)
    await wait_until(lambda: sender not in engine.runs[0].get_workers("sender"), timeout=90)
    await assert_publish_unavailable(engine, record)
    await asyncio.to_thread(broker.start)
    await assert_delivery_resumes(engine, tenant, endpoint, mock_endpoint, record)


async def test_a_database_restored_from_an_earlier_dump_replays_to_the_same_ids_and_versions(
    engine, local_servers, receiver, tmp_path
):
    tenant, mock_endpoint, hanging_mock = (
        await engine.create_tenant(),
        receiver.create_endpoint(),
        receiver.create_endpoint(default_response=HANG),
    )
    endpoint, hanging_endpoint = (
        await tenant.create_payment_webhook(mock_endpoint),
        await tenant.create_message_endpoint(hanging_mock),
    )
    url, dump_file = engine.environ["TIDINGS_DATABASE_URL"], tmp_path / "dump"

    async def publish_version(version):
        event_type = ("submitted", "requires_attention")[version % 2]
        records = [
            tenant.build_payment(f"pay_{index}", event_type, data={"step": version}) for index in range(20)
        ]
        await engine.produce("payments", *records)
        await tenant.wait_for_deliveries(endpoint, "delivered", 20 * version)

    async def run_postgres_tool(program, *arguments):
        command = [local_servers.postgres.bin / program, f"--dbname={url}", *arguments]
        await asyncio.to_thread(subprocess.run, command, check=True, env={"PATH": os.defpath})

    await publish_version(1)
    await engine.publish("messages", *[tenant.build_message()] * 30)
    await tenant.wait_for_deliveries(hanging_endpoint, "pending", 30)
    await run_postgres_tool("pg_dump", "--format=custom", f"--file={dump_file}")
    hanging_mock.default_response = 200
    hanging_mock.release()
    await tenant.wait_for_deliveries(hanging_endpoint, "delivered", 30)
    await publish_version(2)
    await publish_version(3)
    await engine.stop()
    await engine.db.expire_connections()
    await engine.db.execute("drop schema public cascade; create schema public")
    await run_postgres_tool("pg_restore", "--exit-on-error", dump_file)
    assert await engine.db.fetchval("select max(version) from events where kind = 'payments'") == 1
    engine.runs.clear()
    await engine.start(*ROLES)
    await publish_version(4)
    await tenant.wait_for_deliveries(hanging_endpoint, "delivered", 30)
    assert all(request.json["version"] == request.json["data"]["step"] for request in mock_endpoint.requests)
    query = "select body from events where kind = 'payments' and owner = $1"
    stored_bodies = [
        decode_body(row["body"]) for row in await engine.db.fetch(query, f"project:{tenant.project}")
    ]
    assert sorted(stored_bodies) == sorted({request.body for request in mock_endpoint.requests})
    assert len(stored_bodies) == 80
