"""The engine on a PostgreSQL that has high latency, is read-only or has a locked table."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg
import pytest

from tests.support.delay_proxy import DelayProxy
from tests.support.engine import Engine
from tests.support.waiting import wait_until
from tidings.supervisor import ROLES

pytestmark = pytest.mark.slow


@pytest.fixture
async def proxied_engine(servers, receiver):
    async with (
        Engine(servers, receiver) as engine,
        DelayProxy(engine.environ["TIDINGS_DATABASE_URL"]) as engine.proxy,
    ):
        await engine.start(*ROLES, database_url=engine.proxy.url)
        yield engine


async def get_readiness(engine):
    async with engine.session.get(f"{engine.runs[0].base_url}/readyz") as response:
        return (await response.json())["roles"]


async def wait_for_reason(engine, role, text):
    async def is_reported():
        return text in (await get_readiness(engine))[role]

    await wait_until(is_reported, interval=0.2)


async def test_delivery_continues_at_130_and_260_ms_of_round_trip(proxied_engine, receiver):
    engine, mock_endpoint = proxied_engine, receiver.create_endpoint()
    tenant = await engine.create_tenant()
    await tenant.create_message_endpoint(mock_endpoint)
    for count, round_trip_seconds in enumerate((0.13, 0.26), 1):
        engine.proxy.round_trip_seconds = round_trip_seconds
        await engine.operator.get("/v1/deliveries")  # takes several round trips, so earlier leases expire

        async def is_accepted(record=tenant.build_message(id=f"m{count}", key="k")):  # noqa: B008
            return (await tenant.key.call("POST", "/v1/publish/messages", record)).status == 202

        await asyncio.wait_for(wait_until(is_accepted), 30)
        await mock_endpoint.wait_for_requests(count, timeout=30)
    assert "PostgreSQL responds slowly" in engine.read_log()
    assert "restarting" not in engine.read_log()


@asynccontextmanager
async def make_read_only(engine):
    """Changes only this engine's database. The setting applies to sessions that start afterwards."""
    connection = await asyncpg.connect(engine.environ["TIDINGS_DATABASE_URL"])
    await connection.execute(f"alter database {engine.prefix} set default_transaction_read_only = on")
    try:
        yield
    finally:
        await connection.execute(f"alter database {engine.prefix} reset default_transaction_read_only")
        await connection.close()


async def test_roles_wait_for_a_read_only_database_and_then_continue(proxied_engine, receiver):
    engine, mock_endpoint = proxied_engine, receiver.create_endpoint()
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    async with make_read_only(engine):
        engine.proxy.drop_connections()  # as a failover does; a role may restart once for that
        await engine.produce("messages", tenant.build_message(id="first"))
        for role in ROLES[1:]:
            await wait_for_reason(engine, role, "read-only")
        response = await engine.operator.call("POST", "/admin/v1/origins", {"origin": receiver.origin})
        assert response.status == 503
        assert (await tenant.key.call("POST", "/v1/endpoints", {"url": mock_endpoint.url})).status == 503
        process_ids = {worker.pid for worker in engine.runs[0].get_workers()}
        await tenant.key.post("/v1/publish/messages", tenant.build_message(id="second"))
    await tenant.wait_for_deliveries(endpoint, "delivered", 2)
    await engine.runs[0].wait_until_ready()
    await tenant.create_message_endpoint(receiver.create_endpoint())
    assert {worker.pid for worker in engine.runs[0].get_workers()} == process_ids
    assert "crashed" not in engine.read_log()


@pytest.mark.parametrize(("table", "role"), [("backlog", "sender"), ("checkpoints", "sequencer")])
async def test_roles_wait_a_minute_for_a_locked_table(proxied_engine, receiver, table, role):
    engine, mock_endpoint = proxied_engine, receiver.create_endpoint(500)
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    async with engine.db.acquire() as connection, connection.transaction():
        await connection.execute(f"lock table {table}")
        await engine.publish("messages", tenant.build_message())
        await connection.execute("select pg_sleep(60)", timeout=90)  # longer than the Kafka silence timeout
        assert "restarting" not in engine.read_log()
        await wait_for_reason(engine, role, f"lock on {table}")
        await engine.runs[0].wait_until_ready("healthz")
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await engine.runs[0].wait_until_ready()
    assert "waiting for PostgreSQL" in engine.read_log()
    assert "restarting" not in engine.read_log()
