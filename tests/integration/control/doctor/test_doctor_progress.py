"""`tidings doctor` reports invalid marker records, database latency and stages that make no progress."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import pytest

from tests.integration.control.doctor.test_doctor import get_checks
from tests.support.engine import Engine


@pytest.fixture(scope="module")
async def engine(servers, receiver):
    async with Engine(servers, receiver, partitions=1) as stopped_engine:
        yield stopped_engine


@asynccontextmanager
async def delay_responses(database_url, delay_seconds):
    """Yield the URL of a loopback proxy that delays each response of the database."""
    url = urlsplit(database_url)

    async def copy(reader, writer, delay):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                await asyncio.sleep(delay)
                writer.write(data)
        writer.close()

    async def relay(client_reader, client_writer):
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        await asyncio.gather(copy(client_reader, writer, 0), copy(reader, client_writer, delay_seconds))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield database_url.replace(f":{url.port}/", f":{server.sockets[0].getsockname()[1]}/")
        server.close_clients()


async def test_the_offset_of_an_invalid_marker_record_is_reported(engine):
    assert (await get_checks(engine))["markers"].status == "ok"
    await engine.produce("markers", b"junk", b"\xff", key=b"x")
    check = (await get_checks(engine))["markers"]
    assert check.status == "warn"
    assert f"{engine.get_topic_name('markers')} has invalid records at offsets 0, 1" in check.detail


async def test_a_high_round_trip_time_to_the_database_is_reported(engine):
    async with delay_responses(engine.environ["TIDINGS_DATABASE_URL"], 0.03) as url:
        checks = await get_checks(engine, database_url=url)
    assert (checks["database"].status, checks["migrations"].status) == ("warn", "ok")
    assert int(checks["database"].detail.removeprefix("A round trip to PostgreSQL takes ").split()[0]) >= 30


async def test_a_stage_that_stopped_less_than_a_minute_ago_is_a_warning(engine):
    await engine.db.execute(
        "update checkpoints set watermark = now_ms() - 20000 * (stage = 'sequencer')::int"
    )
    check = (await get_checks(engine))["stalled stages"]
    assert (check.status, check.detail.startswith("The sequencer is 2")) == ("warn", True)


async def test_overdue_deliveries_without_any_attempt_are_a_warning(engine):
    await engine.start("api")
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_message_endpoint(engine.receiver.create_endpoint())
    await engine.stop()
    await engine.db.execute(
        """
        insert into backlog (endpoint, id, partition, generation, run, attempts, queue, due_at, expires_at,
            delivery)
        select internal_id, gen_random_uuid(), 0, 0, 0, 0, 1, now_ms() - 120000, now_ms() + 120000, ''
        from endpoints where id = $1
        """,
        endpoint["id"],
    )

    async def get_check():
        await engine.db.execute("update checkpoints set watermark = now_ms()")
        return (await get_checks(engine))["stalled stages"]

    check = await get_check()
    assert (check.status, "no attempt" in check.detail) == ("warn", True)
    await engine.db.execute("insert into pauses (scope) values ('all')")
    assert (await get_check()).status == "ok"
    await engine.db.execute("delete from pauses")
    await engine.produce("attempts", [])
    assert (await get_check()).status == "ok"
