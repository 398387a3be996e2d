"""`rebuild` restores corrupted history from Kafka."""

import asyncio
from collections import Counter

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from tests.support.outcomes import wait_for_complete_history
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.core.ids import get_min_id, make_time_ordered_id
from tidings.kafka import clients
from tidings.kinds.audit.catalogue import OPERATIONS_LOG_OWNER
from tidings.storage import history_writer

CORRUPT_HISTORY_SQL = """
    delete from events where version % 5 = 0;
    update events set body = 'garbled' where version % 5 = 1;
    update deliveries set state = 'dead', rank = rank + 1, peer = null;
    delete from deliveries where id in (select id from deliveries order by id limit 7);
    insert into retry_attempts select id, run + 9, number, at, trigger, 200, null, 1 from retry_attempts;
    truncate record_outcomes;
"""
COPY_EVENT_SQL = """
    insert into events select (jsonb_populate_record(e, jsonb_build_object('id', $1::text))).*
    from events e limit 1
"""


async def read_history(engine, before):
    query = "select t::text from {} t where id < $1 order by 1"
    return {table: await engine.db.fetch(query.format(table), before) for table in history_writer.TABLES}


async def test_a_rebuild_repairs_every_row_under_traffic_and_keeps_days_missing_from_kafka(
    new_engine, receiver
):
    engine = await new_engine()
    await engine.start()
    tenant, flaky_inbox, healthy_inbox = (
        await engine.create_tenant(),
        receiver.create_endpoint(500),
        receiver.create_endpoint(),
    )
    endpoints = await asyncio.gather(
        tenant.create_message_endpoint(flaky_inbox), tenant.create_message_endpoint(healthy_inbox)
    )
    await engine.produce("messages", b"junk", *[tenant.build_message(key="k")] * 30)
    for endpoint in endpoints:
        await tenant.wait_for_deliveries(endpoint, "delivered", 30)
    await wait_until(lambda: engine.db.fetchval("select not exists (select from outbox)"))
    await wait_for_complete_history(engine)
    event_count = 32 + await engine.db.fetchval(
        "select count(*) from events where owner = $1", OPERATIONS_LOG_OWNER
    )
    now = clock.get_time_ms()
    await history_writer.create_partitions(engine.db, [now // clock.DAY_MS - 40])
    await engine.db.execute(COPY_EVENT_SQL, old_event_id := make_time_ordered_id(now - 40 * clock.DAY_MS))
    await engine.db.execute("update events set version = 2 where id = $1", old_event_id)
    expected = await read_history(engine, end_id := get_min_id(now))

    await engine.db.execute(CORRUPT_HISTORY_SQL)
    await engine.db.execute(COPY_EVENT_SQL, make_time_ordered_id(now - 1))
    corrupted = await read_history(engine, end_id)
    assert all(corrupted[table] != expected[table] for table in history_writer.TABLES)
    preview = await engine.run_cli_json("rebuild")
    assert (preview["events"], preview["deliveries"], preview["attempts"]) == (event_count, 60, 61)
    assert await read_history(engine, end_id) == corrupted

    rebuild_task, published_count = asyncio.create_task(engine.run_cli_json("rebuild", "--yes")), 30
    while not rebuild_task.done():
        await engine.publish("messages", tenant.build_message())
        await healthy_inbox.wait_for_requests(published_count := published_count + 1)
    assert (await rebuild_task)["removed"] > 0
    assert await read_history(engine, end_id) == expected
    query = "select count(*) = $1 from deliveries where state = 'delivered'"
    await wait_until(lambda: engine.db.fetchval(query, 2 * published_count))
    assert Counter(Counter(request.id for request in healthy_inbox.requests).values()) == {1: published_count}
    second_result = await engine.run_cli_json("rebuild", "--yes")
    assert second_result["removed"] == 0

    # Once Kafka has deleted any of today's records, today is excluded from the rebuild.
    async with clients.open_admin_client(engine.settings) as admin:
        await admin.delete_records(
            {
                TopicPartition(engine.get_topic_name("events"), partition): RecordsToDelete(-1)
                for partition in range(4)
            }
        )
    partial = await engine.run_cli_json("rebuild", "--yes")
    assert (partial["from"] > clock.format_rfc3339(now), partial["removed"]) == (True, 0)
    assert await read_history(engine, end_id) == expected
    assert not await engine.db.fetch("select from pg_tables where tablename like 'rebuild%'")
