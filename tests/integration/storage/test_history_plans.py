"""The index on `events.record_id` holds hashes, so a lookup uses it only if the query compares hashes."""

from tests.support.engine import Engine
from tidings.control.cancellation.queries import find_superseded_events
from tidings.control.history.trace_queries import find_by_id
from tidings.core import clock
from tidings.storage import history_writer
from tidings.storage.delivery_search import (
    DeliverySelector,
    EventLookup,
    find_delivery_ids,
    has_matching_event,
)
from tidings.storage.pool import transaction

OWNER = "project:p"
INSERT_SQL = """
    with inserted as (
        insert into events
            (id, kind, owner, type, log_append_time, created_at, body, scheduled, is_operational, record_id)
        select (lpad(to_hex($1::bigint), 12, '0') || lpad(to_hex(n), 4, '0') || repeat('0', 16))::uuid,
            'messages', $2, 't', $1, $1, '{}', false, false, 'record-' || n
        from generate_series(1, 5000) n returning id
    )
    insert into deliveries (id, event, endpoint, rank, state, run)
    select id, id, $3, 0, 'dead', 0 from inserted"""
FETCHED_ROW_COUNT_SQL = """select sum(seq_tup_read + idx_tup_fetch) from pg_stat_xact_user_tables
    where relname ~ '^events_[0-9]'"""
ENDPOINT = "00000000-0000-4000-8000-000000000001"


async def test_every_lookup_by_record_id_reads_only_the_matching_event(servers, receiver):
    async with Engine(servers, receiver) as engine:
        now = clock.get_time_ms()
        await history_writer.create_partitions(engine.db, [now // clock.DAY_MS])
        async with transaction(engine.db) as tx:
            await tx.execute(INSERT_SQL, now, OWNER, ENDPOINT)
            await tx.execute("analyze events, deliveries")
            # An estimate that grew with the table would make the planner compile or avoid the index scan.
            estimate = await tx.fetchval("explain select from events where hashtext(record_id) = 1")
            assert " rows=1 " in estimate
            row_count_before = await tx.fetchval(FETCHED_ROW_COUNT_SQL)

            [event], _ = await find_by_id(tx, "record-2500", None, OWNER, 10)
            lookup = EventLookup(owners=[OWNER], record_ids=["record-2500", "absent"])
            result = await find_delivery_ids(tx, DeliverySelector(endpoints=[ENDPOINT], lookup=lookup), 10)
            assert (event.record_id, result.ids) == ("record-2500", [event.id])
            assert await has_matching_event(tx, lookup)
            assert await find_superseded_events(tx, [event]) == set()
            assert await tx.fetchval(FETCHED_ROW_COUNT_SQL) - row_count_before < 100
