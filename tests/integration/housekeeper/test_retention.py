"""History table partitions with a long retention period."""

import subprocess
from uuid import uuid4

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine import Engine
from tests.support.history import seed_history
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.core.events import Attempt, DeliveryUpdate
from tidings.core.ids import make_delivery_id, make_time_ordered_id
from tidings.housekeeper.retention import GRACE_PERIOD_MS, delete_expired_data
from tidings.local.servers.postgres import Postgres
from tidings.runtime import Runtime
from tidings.storage import history_writer, kind_retention

KIND_TABLES = ("events", "deliveries", "retry_attempts")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(retention_days=st.integers(1, 3650), existing_days=st.sets(st.integers(20_000, 20_100), max_size=5))
def test_planned_partitions_are_bounded_and_cover_each_missing_day_once(retention_days, existing_days):
    required_days = range(20_000, 20_001 + retention_days)
    planned = history_writer.plan_partitions(required_days, existing_days, retention_days)
    covered_days = [*existing_days, *(day for day_range in planned for day in day_range)]
    assert len(covered_days) == len(set(covered_days))
    assert set(required_days) <= set(covered_days)
    assert len(planned) <= 92 + len(existing_days)


async def insert_record_outcomes(db, days):
    query = "insert into record_outcomes values ($1, 'messages', $2, 'rejected', 'test')"
    await db.executemany(
        query, [(make_time_ordered_id(day * clock.DAY_MS, "test"), str(day)) for day in days]
    )


async def list_record_outcome_days(db):
    return [int(row[0]) for row in await db.fetch("select record_origin from record_outcomes order by id")]


async def test_history_expires_by_the_day_in_daily_and_in_longer_partitions(new_engine):
    engine = await new_engine(retention_days=3650)
    now = clock.get_time_ms() // clock.DAY_MS * clock.DAY_MS + 12 * clock.HOUR_MS
    first_retained_day = now // clock.DAY_MS - 3650
    days = range(first_retained_day - 50, first_retained_day + 50)
    # Daily partitions, as earlier releases create.
    await history_writer.create_partitions(engine.db, [days[0], first_retained_day + 20], 90)
    await history_writer.create_partitions(engine.db, days, 3650)
    await insert_record_outcomes(engine.db, days)
    runtime = Runtime(engine.settings, engine.db, 4)
    for elapsed_days in 0, 1, 21:
        await delete_expired_data(runtime, now + elapsed_days * clock.DAY_MS)
        assert await list_record_outcome_days(engine.db) == list(
            range(first_retained_day + elapsed_days, days.stop)
        )
    await delete_expired_data(runtime, now + 100 * clock.DAY_MS)
    assert await history_writer.list_partitioned_days(engine.db) == set()


async def count_rows_by_kind(db):
    query = """
        select kind, count(*), count(d.id), sum((select count(*) from retry_attempts a where a.id = d.id))
        from events e left join deliveries d on d.event = e.id group by kind"""
    return {kind: tuple(counts) for kind, *counts in await db.fetch(query)}


async def test_a_kind_with_a_shorter_retention_expires_first_and_frees_its_space(new_engine, monkeypatch):
    monkeypatch.setattr(kind_retention, "SCAN_BATCH_ROWS", 700)
    engine = await new_engine(partitions=1, retention_days=5, audit_retention_days=365)
    db, runtime = engine.db, Runtime(engine.settings, engine.db, 1)
    for kind, count in ("audit", 200), ("payments", 4000):
        internal_id = await db.fetchval(
            """insert into endpoints (internal_id, id, kind, owner, url, origin, encrypted_credentials)
            values (gen_random_uuid(), $1, $1, 'project:' || $1, '', '', '') returning internal_id""",
            kind,
        )
        await seed_history(db, internal_id, count, days=20)
    await db.execute("update events set kind = 'audit' where owner = 'project:audit'")
    now = clock.get_time_ms()
    await db.execute("update checkpoints set watermark = $1", now)
    await insert_record_outcomes(db, [now // clock.DAY_MS - 10])
    size_query = "select sum(pg_total_relation_size(relid))::bigint from pg_partition_tree('events')"
    audit_counts, size = (await count_rows_by_kind(db))["audit"], await db.fetchval(size_query)

    for later_days in 0, 2:
        await delete_expired_data(runtime, now + later_days * clock.DAY_MS)
        first_day = (now - GRACE_PERIOD_MS) // clock.DAY_MS + later_days - 5
        oldest = await db.fetchval("select min(log_append_time) from events where kind = 'payments'")
        assert 0 <= oldest - first_day * clock.DAY_MS <= 20 * clock.DAY_MS // 4000
        counts = await count_rows_by_kind(db)
        assert counts["audit"] == audit_counts
        totals = [await db.fetchval(f"select count(*) from {table}") for table in KIND_TABLES]
        assert totals == [sum(column) for column in zip(*counts.values(), strict=True)]
    assert await list_record_outcome_days(db) == []
    assert await db.fetchval(size_query) < 0.8 * size


async def test_a_late_attempt_of_an_expired_message_leaves_no_response_body(new_engine):
    """An erasure finds attempts by their event, so it cannot find those of an event that has expired."""
    engine = await new_engine(partitions=1, retention_days=1, audit_retention_days=365)
    db, now, erased_endpoint = engine.db, clock.get_time_ms(), str(uuid4())
    await engine.start("projector")

    def build_update(name, age_days, batch_id=None):
        event_id = make_time_ordered_id(now - age_days * clock.DAY_MS, name)
        attempt = Attempt(trigger="retry", duration_ms=1, status=500, response_body=name, batch_id=batch_id)
        ids = {"id": make_delivery_id(event_id, erased_endpoint), "event": event_id}
        return DeliveryUpdate(
            **ids, endpoint=erased_endpoint, generation=0, at=now, state="dead", attempts=2, attempt=attempt
        )

    updates = [
        build_update("expired", 4),
        build_update("expired, in a batch", 4, "batch_1"),
        build_update("retained, in that batch", 0, "batch_1"),
        build_update("retained", 0),
    ]
    await engine.produce("attempts", msgspec.json.encode(updates))
    await wait_until(lambda: db.fetchval("select count(*) = 4 from retry_attempts"), interval=0.1)
    assert await db.fetchval("select array_remove(array_agg(response_body), null) from retry_attempts") == [
        "retained"
    ]

    # The expired rows have neither an event nor an endpoint that tells their kind.
    await delete_expired_data(Runtime(engine.settings, db, 1), now)
    for table in "deliveries", "retry_attempts":
        stored_ids = {row["id"] for row in await db.fetch(f"select id from {table}")}
        assert stored_ids == {update.id for update in updates[2:]}


@pytest.mark.slow
async def test_ten_years_of_history_can_be_queried_erased_and_restored(tmp_path, servers, receiver):
    with Postgres(tmp_path / "pg") as server:
        server.stop()
        server.settings |= {"max_connections": "100", "max_locks_per_transaction": "64"}  # the defaults
        server.start()
        async with Engine((servers[0], server.url), receiver, retention_days=3650) as engine:
            today, url = clock.get_time_ms() // clock.DAY_MS, engine.settings.database_url
            days = range(today - 3650, today)
            await history_writer.create_partitions(engine.db, days, 3650)
            await insert_record_outcomes(engine.db, days)
            assert await engine.db.fetchval("select count(*) from events, deliveries, attempts") == 0
            await history_writer.LIVE_WRITER.erase_events(
                engine.db, [make_time_ordered_id(days[0] * clock.DAY_MS, "event")]
            )
            dump_file = tmp_path / "dump"
            subprocess.run([server.bin / "pg_dump", "-Fc", "-f", dump_file, url], check=True)
            await engine.db.execute("drop schema public cascade; create schema public")
            restore_command = [server.bin / "pg_restore", "--single-transaction", "-d", url, dump_file]
            subprocess.run(restore_command, check=True)
            assert await list_record_outcome_days(engine.db) == list(days)
