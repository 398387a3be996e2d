"""Inserts history rows directly, for more history than a test could deliver."""

import asyncio
import secrets

from tidings.core import clock
from tidings.storage import history_writer
from tidings.storage.event_bodies import encode_body

TIMEOUT_SECONDS = 1800


async def seed_history(db, endpoint, count, *, delivered="n % 20 <> 0", days=1, failure_count=2, body=b"{}"):
    """Inserts `count` payment deliveries over the last `days` days, oldest first, for `pay_0` and up.

    A delivery whose number `n` satisfies the SQL condition `delivered` succeeded on its first attempt. The
    others have `failure_count` failed attempts. `db` is a pool, and the tables are filled concurrently.
    """
    now, period_ms = clock.get_time_ms(), days * clock.DAY_MS
    await history_writer.create_partitions(
        db, range((now - period_ms) // clock.DAY_MS, now // clock.DAY_MS + 1)
    )
    owner = await db.fetchval("select owner from endpoints where internal_id = $1", endpoint)
    generated_rows = f"""(
        select n, at, {delivered} as ok, (prefix || '0')::uuid as event, (prefix || '1')::uuid as id from (
            select n, at, lpad(to_hex(at), 12, '0') || '7000' || '{secrets.token_hex(4)}'
                || lpad(to_hex(n), 7, '0') as prefix
            from (
                select n, {now - period_ms} + {period_ms} * n / {count} as at
                from (select generate_series(1::bigint, {count}) as n) numbers
            ) times
        ) prefixes
    ) generated_rows"""
    insert_events = f"""
        insert into events
            (id, kind, owner, policy, type, log_append_time, created_at, body, subject, version, scheduled,
            is_operational)
        select event, 'payments', $1, 'default',
            'payment.' || ('{{created,submitted,source_confirmed,completed}}'::text[])[n % 4 + 1],
            at, at, $2, 'pay_' || n / 4, n % 4 + 1, false, false
        from {generated_rows}"""
    insert_deliveries = f"""
        with successes as (
            insert into deliveries (id, event, endpoint, rank, state, run, at, trigger, status, duration_ms)
            select id, event, $1, 0, 'delivered', 0, at, 'event', 200, 60 + random() * 90
            from {generated_rows} where ok
        )
        insert into deliveries (id, event, endpoint, rank, state, reason, run)
        select id, event, $1, 0, 'dead', 'attempts_exhausted', 0 from {generated_rows} where not ok"""
    insert_attempts = f"""
        insert into retry_attempts (id, run, number, at, trigger, status, duration_ms)
        select id, 0, number, at + number, 'retry', 503, 300
        from {generated_rows}, generate_series(1, $1::int) number where not ok"""
    await asyncio.gather(
        db.execute(insert_events, owner, encode_body(body), timeout=TIMEOUT_SECONDS),
        db.execute(insert_deliveries, endpoint, timeout=TIMEOUT_SECONDS),
        db.execute(insert_attempts, failure_count, timeout=TIMEOUT_SECONDS),
    )
