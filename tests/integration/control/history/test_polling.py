"""`GET /v1/messages`: each message exactly once, and each key's messages in order."""

import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import msgspec
import pytest

from tests.support.factories import reduce_to_event
from tests.support.manual import read_code_blocks
from tests.support.polling import Poller, assert_keys_in_order
from tests.support.waiting import wait_until
from tidings.control.installation.rebuild import rebuild_history
from tidings.core import clock
from tidings.core.marker_index import Markers
from tidings.core.projection import HistoryBatch
from tidings.core.records import RecordOrigin
from tidings.housekeeper.retention import delete_expired_data
from tidings.kinds.messages.kind import MESSAGES
from tidings.runtime import Runtime
from tidings.storage import history_writer, message_feed
from tidings.storage.pool import transaction

TYPES = ["invoice.paid", "invoice.sent", "orders/create"]


def build_messages(tenant, numbers):
    """Each message's `data` is its number. A quarter of the messages have no key."""
    return [tenant.build_message(TYPES[n % 3], n, key=f"k{n % 7}" if n % 4 else None) for n in numbers]


def list_data(items):
    return [item["data"] for item in items]


def make_event(tenant, data, timestamp, **members):
    origin = RecordOrigin(0, data, timestamp)
    return reduce_to_event(MESSAGES, tenant.build_message(data=data, **members), origin)


async def project_events(tx, *events):
    """Writes `events` as the projector does."""
    history = HistoryBatch()
    history.events = {event.id: event for event in events}
    inserted_ids = await history_writer.LIVE_WRITER.write_batch(tx, history, Markers())
    await message_feed.append_messages(tx, events, inserted_ids, clock.get_time_ms())


async def test_the_cursor_yields_each_message_once_with_any_filter(engine, receiver):
    tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    poller, mock_endpoint = Poller(tenant.key), receiver.create_endpoint()
    assert await poller.read_to_end() == []
    assert poller.cursor

    endpoint = await tenant.create_message_endpoint(mock_endpoint, types=["orders/create"])
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/test")
    await engine.publish("payments", tenant.build_payment())
    await engine.publish("messages", other_tenant.build_message())
    await engine.produce("messages", *build_messages(tenant, range(130)))  # most must be forwarded
    await poller.wait_for_items(130)
    await engine.publish("messages", *build_messages(tenant, range(130, 250)))
    await tenant.wait_for_deliveries(endpoint, "delivered", 84)
    items = await poller.wait_for_items(250)
    assert sorted(list_data(items)) == list(range(250))
    assert_keys_in_order(items)
    bodies = [request.json for request in mock_endpoint.requests if request.json["type"] != "webhook.test"]
    assert all(body in items for body in bodies)

    since = items[130]["timestamp"]
    for query, expected in [
        ({"limit": 33}, items),
        ({"type": "orders/create", "limit": 30}, [item for item in items if item["type"] == "orders/create"]),
        ({"type": "invoice.*"}, [item for item in items if item["type"] != "orders/create"]),
        ({"type": "invoice"}, []),
        ({"since": since}, [item for item in items if item["timestamp"] >= since]),
    ]:
        assert await Poller(tenant.key, **query).read_to_end() == expected, query
    assert len((await tenant.key.get("/v1/messages"))["items"]) == 100

    write_only_key = await tenant.create_api_key(scopes=["events:write"])
    for api, query, expected in [
        (other_tenant.key, {"cursor": poller.cursor}, (400, "INVALID_CURSOR")),
        (tenant.key, {"type": "tidings.*"}, (400, "INVALID_REQUEST")),
        (write_only_key, {}, (403, "SCOPE_REQUIRED")),
    ]:
        assert (await api.call("GET", "/v1/messages", **query)).status_and_code == expected


async def test_a_late_message_is_listed_and_a_duplicate_event_is_not(engine):
    tenant, now = await engine.create_tenant(), clock.get_time_ms()
    poller, late_event = Poller(tenant.key), make_event(tenant, 2, now - clock.HOUR_MS)
    first_event, last_event = make_event(tenant, 1, now), make_event(tenant, 3, now)
    await engine.produce("events", msgspec.json.encode([first_event]))
    await poller.wait_for_items(1)
    await engine.produce("events", msgspec.json.encode([late_event]), partition=1)
    await poller.wait_for_items(2)
    # A sequencer that restarts after a crash emits its last events again.
    await engine.produce("events", msgspec.json.encode([first_event, last_event, last_event]))
    assert list_data(await poller.wait_for_items(3)) == [1, 2, 3]
    assert list_data(await Poller(tenant.key, since=clock.format_rfc3339(now)).read_to_end()) == [1, 3]


async def test_a_later_append_is_not_visible_before_an_earlier_one_commits(engine):
    tenant, now = await engine.create_tenant(), clock.get_time_ms()
    poller = Poller(tenant.key)
    await history_writer.create_partitions(engine.db, [now // clock.DAY_MS])

    async def project_second_event():
        async with transaction(engine.db) as second_tx:
            await project_events(second_tx, make_event(tenant, 2, now))

    async with transaction(engine.db) as tx:
        await project_events(tx, make_event(tenant, 1, now))
        pid, task = await tx.fetchval("select pg_backend_pid()"), asyncio.create_task(project_second_event())
        query = "select exists (select from pg_stat_activity where $1 = any(pg_blocking_pids(pid)))"
        await wait_until(lambda: task.done() or engine.db.fetchval(query, pid))
        assert await poller.read_to_end() == []
    await task
    assert list_data(await poller.read_to_end()) == [1, 2]


async def test_erased_and_cancelled_messages_are_omitted_unless_cancelled_for_one_endpoint(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint(), types=["kept"])
    await engine.publish(
        "messages",
        *[tenant.build_message("cancelled", key="k")] * 250,
        tenant.build_message("erased", key="erased"),
        tenant.build_message("kept", key="k"),
    )
    await Poller(tenant.key).wait_for_items(252)
    await asyncio.gather(
        engine.run_cli_json("cancel", "--project", tenant.project, "--type", "cancelled", "--yes"),
        engine.run_cli_json("cancel", "--endpoint", endpoint["id"], "--yes"),
        engine.run_cli_json("erase", "--project", tenant.project, "--key", "erased", "--yes"),
    )
    assert [item["type"] for item in await Poller(tenant.key).read_to_end()] == ["kept"]


async def test_a_page_is_limited_in_bytes(engine):
    tenant = await engine.create_tenant()
    await engine.publish("messages", *[tenant.build_message(data="x" * 250_000, key="k")] * 18)
    assert_keys_in_order(await Poller(tenant.key).wait_for_items(18))
    assert len((await tenant.key.get("/v1/messages"))["items"]) == 17


async def test_a_cursor_survives_rebuilds_and_deferral_and_expires_only_with_unread_messages(new_engine):
    engine = await new_engine(partitions=2)
    _, projector = await asyncio.gather(engine.start("api", "sequencer"), engine.start("projector"))
    tenant, runtime = await engine.create_tenant(), Runtime(engine.settings, engine.db, 2)
    poller, stalled_poller = Poller(tenant.key), Poller(tenant.key, limit=10)
    await engine.publish("messages", *build_messages(tenant, range(50)))
    await poller.wait_for_items(50)
    await stalled_poller.request_page()
    expiring_cursor = stalled_poller.cursor

    # A rebuild restores deleted rows. It also inserts rows that the projector has not read yet, among them a
    # burst that exceeds the projector's `burst_cost`.
    await projector.stop()
    await engine.db.execute("delete from events where id = any($1::text[]::uuid[])", [poller.items[20]["id"]])
    await stalled_poller.request_page(limit=100)
    assert stalled_poller.items == poller.items[:20]
    response = await stalled_poller.request_page()
    assert (response.status, poller.items[20]["id"].encode() in response.body) == (503, True)
    await engine.publish("messages", *build_messages(tenant, range(50, 5600)))

    async def is_sequenced():
        return sum(value.count(b'"takenAt"') for value in await engine.read_records("events")) >= 5600

    await wait_until(is_sequenced, interval=0.5)
    spurious_event = make_event(tenant, -1, clock.get_time_ms())
    async with transaction(engine.db) as tx:
        await project_events(tx, spurious_event)
    result = await rebuild_history(runtime, apply=True)
    assert result.added > 5550
    assert result.removed == 1
    await engine.start("projector")
    items = await poller.wait_for_items(5600)
    assert sorted(list_data(items)) == list(range(5600))
    assert_keys_in_order(items)
    await stalled_poller.request_page()
    assert stalled_poller.items == items[:30]

    # An old message that reached history late expires before its segment does.
    late_tenant, now = await engine.create_tenant(), clock.get_time_ms()
    late_poller = Poller(late_tenant.key)
    await late_poller.read_to_end()
    await history_writer.create_partitions(engine.db, [now // clock.DAY_MS - 89])
    async with transaction(engine.db) as tx:
        await project_events(
            tx, make_event(late_tenant, 1, now - 89 * clock.DAY_MS), make_event(late_tenant, 2, now)
        )
    await delete_expired_data(runtime, now + 3 * clock.DAY_MS)
    assert (await late_poller.request_page()).status_and_code == (410, "CURSOR_EXPIRED")
    assert list_data(await Poller(late_tenant.key).read_to_end()) == [2]

    await delete_expired_data(runtime, now + 92 * clock.DAY_MS)
    assert await engine.db.fetchval("select count(*) from message_feed_segments") == 0
    response = await tenant.key.call("GET", "/v1/messages", cursor=expiring_cursor)
    assert response.status_and_code == (410, "CURSOR_EXPIRED")
    assert len(await poller.read_to_end()) == 5600
    assert await Poller(tenant.key).read_to_end() == []


@pytest.fixture
def run_example(engine, tmp_path):
    [example] = read_code_blocks("how-to/poll.md", "python")

    @contextmanager
    def run_until_killed(key):
        environ = os.environ | {"TIDINGS_URL": key.base_url, "TIDINGS_KEY": key.token, "no_proxy": "*"}
        with subprocess.Popen([sys.executable, "-c", example], cwd=tmp_path, env=environ) as process:
            try:
                yield
            finally:
                process.kill()

    return run_until_killed


async def test_the_documented_consumer_stores_each_message_once_across_a_crash(engine, run_example, tmp_path):
    tenant = await engine.create_tenant()

    def list_stored_data():
        with closing(sqlite3.connect(tmp_path / "consumer.db")) as db, suppress(sqlite3.OperationalError):
            return sorted(int(data) for [data] in db.execute("select data from messages"))
        return []

    for numbers in range(120), range(120, 150):
        await engine.publish("messages", *build_messages(tenant, numbers))
        with run_example(tenant.key):
            await wait_until(lambda count=numbers.stop: len(list_stored_data()) >= count)
    assert list_stored_data() == list(range(150))
