"""The backlog is usually nearly empty, so its statistics are outdated at the start of every incident."""

import uuid

from tests.support.engine import Engine
from tidings.storage.backlog_order import unblock_first_rows
from tidings.storage.backlog_queues import BLOCKED_OFFSET, HEAD_OFFSET
from tidings.storage.pool import transaction

KEY_COUNT, ROW_COUNT = 30, 300

INSERT_SQL = f"""
    insert into backlog (endpoint, id, partition, generation, run, attempts, queue, due_at, expires_at,
        can_expedite, trigger, order_key, sequence, event, event_size)
    select $1, gen_random_uuid(), 0, 0, 0, 0, {BLOCKED_OFFSET}, 0, 0, true, 'event', n % {KEY_COUNT}, n, '', 0
    from generate_series(1, $2) n"""
SCAN_COUNT_SQL = "select seq_scan + idx_scan from pg_stat_xact_user_tables where relname = 'backlog'"


async def test_unblocking_searches_for_each_first_row_once(servers, receiver):
    async with Engine(servers, receiver) as engine, transaction(engine.db) as tx:
        await tx.execute(INSERT_SQL, str(uuid.uuid4()), 1)
        await tx.execute("analyze backlog")
        await tx.execute(INSERT_SQL, endpoint := str(uuid.uuid4()), ROW_COUNT)
        scan_count_before = await tx.fetchval(SCAN_COUNT_SQL)
        await unblock_first_rows(tx, [(endpoint, key) for key in range(KEY_COUNT)])
        assert await tx.fetchval(SCAN_COUNT_SQL) - scan_count_before <= 3 * KEY_COUNT
        heads = await tx.fetch("select sequence from backlog where queue = $1 order by 1", HEAD_OFFSET)
        assert [row["sequence"] for row in heads] == list(range(1, KEY_COUNT + 1))
