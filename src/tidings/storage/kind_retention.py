"""Deletes the expired history of one event kind, such as `audit`, row by row.

All kinds share the table partitions, so a partition cannot be dropped until the longest retention has passed.
"""

from tidings.core import clock
from tidings.core.ids import get_min_id
from tidings.storage import history_writer
from tidings.storage.pool import Pool, transaction

SCAN_BATCH_ROWS = 5000
# A delivery is retried for up to seven days, so a late attempt can recreate a deleted row. Each scan's range
# therefore starts this many days before the end of the previous scan's range.
RESCAN_DAYS = 8

# Each statement deletes the rows of the kind `$3` whose id is in [`$1`, `$2`).
_DELETE_STATEMENTS = {
    "deliveries": """
        with deleted as (
            delete from deliveries
            where id >= $1 and id < $2 and coalesce(
                (select kind = $3 from endpoints where internal_id = endpoint),
                not exists (select from events e where e.id = deliveries.event)  -- the endpoint was erased
            )
            returning id
        ), deleted_runs as (
            delete from runs where delivery >= $1 and delivery < $2 and delivery in (table deleted)
        )
        delete from retry_attempts where id >= $1 and id < $2 and id in (table deleted)""",
    "events": "delete from events where id >= $1 and id < $2 and kind = $3",
    "record_outcomes": "delete from record_outcomes where id >= $1 and id < $2 and kind = $3",
}


async def expire_kind(pool: Pool, kind: str, first_retained_day: int, watermark_day: int) -> None:
    """Delete the history of `kind` before `first_retained_day`, and reclaim its disk space.

    The projector, which writes history, may still add rows for `watermark_day` and later days, so the next
    call scans those days again. Raises `LockNotAvailableError` instead of blocking other queries behind a
    long-running query.
    """
    await pool.execute("insert into retention_progress values ($1) on conflict do nothing", kind)
    [progress] = await pool.fetch("select * from retention_progress where kind = $1", kind)
    completed_day = min(first_retained_day, watermark_day)
    if progress["deleted_before_day"] < first_retained_day:
        first_day = max(progress["deleted_before_day"] - RESCAN_DAYS, 0)
        for table in _DELETE_STATEMENTS:
            await _delete_rows(pool, table, kind, range(first_day, first_retained_day))
        await _save_progress(pool, kind, "deleted_before_day", completed_day)
    partitions = await history_writer.list_partitions(pool)
    for end_day in sorted({days.stop for days in partitions.values()}):
        if progress["compacted_before_day"] < end_day <= completed_day:
            for name, days in partitions.items():
                if days.stop == end_day:
                    await _compact_partition(pool, name, days)
            await _save_progress(pool, kind, "compacted_before_day", end_day)


async def _save_progress(pool: Pool, kind: str, column: str, day: int) -> None:
    await pool.execute(f"update retention_progress set {column} = $2 where kind = $1", kind, day)


async def _delete_rows(pool: Pool, table: str, kind: str, days: range) -> None:
    start_id, end_id = get_min_id(days.start * clock.DAY_MS), get_min_id(days.stop * clock.DAY_MS)
    query = f"select id from {table} where id >= $1 and id < $2 order by id offset $3 limit 1"
    while start_id < end_id:
        batch_end_id = await pool.fetchval(query, start_id, end_id, SCAN_BATCH_ROWS) or end_id
        await pool.execute(_DELETE_STATEMENTS[table], start_id, batch_end_id, kind)
        start_id = batch_end_id


async def _compact_partition(pool: Pool, name: str, days: range) -> None:
    """Replace the partition with a copy of its remaining rows.

    An old partition gets no new rows, so PostgreSQL would never reuse the space of its deleted rows.
    Unlike `vacuum full`, this function blocks readers only during the final swap, not during the copy.
    """
    table = name.rstrip("0123456789_")
    start_id, end_id = get_min_id(days.start * clock.DAY_MS), get_min_id(days.stop * clock.DAY_MS)
    async with transaction(pool) as tx:
        await history_writer.lock_partition_layout(tx)
        # With the check constraint, `attach partition` does not scan the copy while the table is locked.
        await tx.execute(
            f"""
            set local lock_timeout = '500ms';
            lock table {name} in share mode;
            create table {name}_copy (
                like {table} including all, check (id >= '{start_id}' and id < '{end_id}')
            );
            insert into {name}_copy table {name};
            analyze {name}_copy;
            drop table {name};
            alter table {name}_copy rename to {name};
            alter table {table} attach partition {name} for values from ('{start_id}') to ('{end_id}')
            """
        )
