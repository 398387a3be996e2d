"""How the backlog stores events: compressed, shared between rows, and deleted with the last row."""

import asyncio

import msgspec
import pytest

from tests.support.engine import Engine
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.control.erasure.purge import purge_erased_data
from tidings.core import clock
from tidings.core.config import Config
from tidings.core.events import Delivery, Event
from tidings.core.ids import get_min_id, make_delivery_id, make_time_ordered_id
from tidings.core.markers import Marker, hash_identifier
from tidings.kafka.topology import get_partition
from tidings.pipeline.sender.backlog_writer import BacklogWriter
from tidings.pipeline.sender.state import EndpointState, PendingDelivery
from tidings.runtime import Runtime
from tidings.storage import backlog, backlog_events
from tidings.storage.pool import transaction

ENDPOINTS = [make_time_ordered_id(index) for index in range(3)]


class EmptyConfigCache:
    async def wait_for_config(self):
        return Config()


@pytest.fixture(scope="module")
async def stopped_engine(servers, receiver):
    async with Engine(servers, receiver) as dedicated_engine:
        yield dedicated_engine


@pytest.fixture
async def db(stopped_engine):
    await stopped_engine.db.execute("truncate backlog, backlog_events, backlog_cleanup_queue")
    return stopped_engine.db


@pytest.fixture
def writer():
    return BacklogWriter(EmptyConfigCache(), 1)


def make_deliveries(endpoints=ENDPOINTS, owner="project:p", body_size=1000, **fields):
    """Return the pending deliveries of a new event."""
    event = Event(
        id=make_time_ordered_id(5, make_unique_id("event")),
        kind="messages",
        owner=owner,
        type="t",
        log_append_time=5,
        created_at=5,
        body=msgspec.Raw(b"1" * body_size),
    )
    fields |= {"generation": 2, "expires_at": 9, "event": event}
    return [
        PendingDelivery(
            Delivery(id=make_delivery_id(event.id, endpoint), endpoint=endpoint, **fields),
            EndpointState(endpoint),
            0,
        )
        for endpoint in endpoints
    ]


async def commit_changes(db, writer, stored=(), deleted=()):
    for pending in stored:
        writer.store(pending)
    for pending in deleted:
        writer.delete(pending)
    async with transaction(db) as tx:
        await writer.take_snapshot()(tx)


async def count_bodies(db):
    """Return the number of events in `backlog` rows, and the number in `backlog_events`."""
    query = "select count(coalesce(event, delivery)), (select count(*) from backlog_events) from backlog"
    return tuple(await db.fetchrow(query))


async def fetch_due_deliveries(db):
    return (
        await backlog.fetch_due_rows(db, dict.fromkeys(ENDPOINTS, 10), clock.get_time_ms(), [])
    ).deliveries


@pytest.mark.parametrize(("endpoint_count", "expected_counts"), [(1, (1, 0)), (3, (0, 1))])
async def test_an_event_is_stored_once_until_its_last_row_is_deleted(
    db, writer, endpoint_count, expected_counts
):
    deliveries = make_deliveries(ENDPOINTS[:endpoint_count], trigger="replay", run=1, issued_at=7)
    await commit_changes(db, writer, stored=deliveries)
    assert await fetch_due_deliveries(db) == [(pending.delivery, 0) for pending in deliveries]
    last, *others = deliveries
    last.attempt_count = 1
    await commit_changes(db, writer, stored=[last], deleted=others)
    assert await count_bodies(db) == expected_counts
    assert await fetch_due_deliveries(db) == [(last.delivery, 1)]
    await commit_changes(db, writer, deleted=[last])
    assert await count_bodies(db) == (0, 0)


async def test_rows_stored_in_later_checkpoints_share_their_event(db, writer):
    for pending in make_deliveries():
        await commit_changes(db, writer, stored=[pending])
    assert await count_bodies(db) == (1, 1)


async def test_a_duplicate_delivery_leaves_no_unreferenced_event(db, writer):
    [pending] = make_deliveries(ENDPOINTS[:1])
    await commit_changes(db, writer, stored=[pending])
    await commit_changes(db, writer, stored=[PendingDelivery(pending.delivery, pending.endpoint, 0)])
    assert await count_bodies(db) == (1, 0)


async def test_the_owner_deletes_an_event_whose_last_row_a_concurrent_handover_deleted(db, writer):
    handed_over, *others = deliveries = make_deliveries()
    await commit_changes(db, writer, stored=deliveries)
    async with transaction(db) as tx:
        keys, _ = await backlog.delete_rows(tx, [(ENDPOINTS[0], handed_over.delivery.id, 0)])
        await backlog_events.enqueue_cleanup(tx, keys)
        writer.schedule_cleanup([0])
        await commit_changes(db, writer, deleted=others)
    for partition, expected_count in (1, 1), (0, 0):
        writer.schedule_cleanup([partition])
        await commit_changes(db, writer)
        assert await count_bodies(db) == (0, expected_count)


@pytest.mark.parametrize("endpoint_count", [1, 2])
async def test_a_fetch_is_limited_by_the_size_after_decompression(db, writer, endpoint_count):
    body_size = backlog_events.MAX_PAGE_BYTES // 4
    for _ in range(5):
        await commit_changes(db, writer, make_deliveries(ENDPOINTS[:endpoint_count], body_size=body_size))
    for page in (
        await backlog.fetch_due_rows(db, {ENDPOINTS[0]: 10}, 9, []),
        await backlog.fetch_expired_rows(db, [0], 9),
        await backlog.fetch_page(db, ENDPOINTS[0], get_min_id(0)),
    ):
        assert len(page.deliveries) == 3 and ENDPOINTS[0] in page.truncated_endpoints


async def insert_released_row(db, delivery):
    """Insert `delivery` as 0.1.0 stored it."""
    query = """insert into backlog (endpoint, id, partition, generation, run, attempts, queue, due_at,
        expires_at, delivery) values ($1, $2, 0, 2, $3, 0, 1, 5, 9, $4)"""
    await db.execute(query, delivery.endpoint, delivery.id, delivery.run, msgspec.json.encode(delivery))


async def test_a_row_from_the_earlier_release_is_read_and_takes_a_later_run(db, writer):
    [pending] = make_deliveries(ENDPOINTS[:1], trigger="manual", run=1, issued_at=6)
    await insert_released_row(db, pending.delivery)
    assert (await backlog.fetch_expired_rows(db, [0], 9)).deliveries == [(pending.delivery, 0)]
    replay = msgspec.structs.replace(pending.delivery, trigger="replay", run=2, issued_at=7)
    await commit_changes(db, writer, stored=[PendingDelivery(replay, pending.endpoint, 0)])
    assert await fetch_due_deliveries(db) == [(replay, 0)]


async def test_an_erasure_deletes_every_form_of_its_events_without_a_sender(stopped_engine, db, writer):
    for owner in "project:erased", "project:kept":
        await commit_changes(db, writer, make_deliveries(owner=owner) + make_deliveries(ENDPOINTS[:1], owner))
        await insert_released_row(db, make_deliveries(owner=owner)[0].delivery)
    owners = frozenset([hash_identifier("project:erased")])
    marker = Marker(id=ENDPOINTS[0], action="erase", issued_at=6, until=6, owners=owners)
    await purge_erased_data(Runtime(stopped_engine.settings, db, 1), [marker])
    assert await count_bodies(db) == (2, 1)
    assert [delivery.event.owner for delivery, _ in await fetch_due_deliveries(db)] == ["project:kept"] * 5


@pytest.mark.parametrize("ending", ["resume", "delete", "expire"])
async def test_a_sender_leaves_no_shared_event_behind(engine, receiver, ending):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    partition_count = await engine.db.fetchval("select count(*) from checkpoints where stage = 'sender'")
    endpoints = await asyncio.gather(
        *(tenant.create_message_endpoint(mock_endpoint) for _ in range(partition_count + 1))
    )
    ids = [endpoint["id"] for endpoint in endpoints]
    await asyncio.gather(*(tenant.key.post(f"/v1/endpoints/{id_}/pause") for id_ in ids))
    await engine.publish("messages", tenant.build_message(data="shared"))
    rows_query = "from backlog where endpoint = any($1::text[]::uuid[])"
    await wait_until(lambda: engine.db.fetchval(f"select count(*) = $2 {rows_query}", ids, len(ids)))
    [(event_id,)] = await engine.db.fetch(f"select distinct event_id {rows_query} and event is null", ids)

    async def count_shared_events():
        return await engine.db.fetchval("select count(*) from backlog_events where id = $1", event_id)

    assert 1 <= await count_shared_events() <= len({get_partition(id_, partition_count) for id_ in ids})
    if ending == "resume":
        await asyncio.gather(*(tenant.key.post(f"/v1/endpoints/{id_}/resume") for id_ in ids))
        requests = await mock_endpoint.wait_for_requests(len(ids))
        assert {request.json["data"] for request in requests} == {"shared"}
    elif ending == "delete":
        await asyncio.gather(*(tenant.key.delete(f"/v1/endpoints/{id_}") for id_ in ids))
    else:
        await engine.db.execute(
            "update backlog set expires_at = 1 where endpoint = any($1::text[]::uuid[])", ids
        )
    await wait_until(lambda: engine.db.fetchval(f"select count(*) = 0 {rows_query}", ids))
    assert await count_shared_events() == 0
