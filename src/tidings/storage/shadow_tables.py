"""Shadow copies of the history tables. A rebuild fills them from Kafka, and then repairs the live tables."""

from itertools import batched
from uuid import uuid4

from tidings.core.ids import get_min_id
from tidings.storage import history_writer, message_feed
from tidings.storage.event_bodies import is_same_body
from tidings.storage.history_reader import MAX_ID
from tidings.storage.history_writer import TABLES, HistoryWriter
from tidings.storage.pool import Db, Pool, transaction

# One transaction compares about this many rows. The projector is blocked during each transaction.
WINDOW_ROW_COUNT = 10_000
BODY_BATCH_ROW_COUNT = 50


class ShadowTables(HistoryWriter):
    @classmethod
    async def create(cls, pool: Pool) -> ShadowTables:
        await drop_shadow_tables(pool)
        shadow_tables = cls(f"rebuild_{uuid4().hex[:12]}_")
        async with transaction(pool) as tx:
            for table in TABLES:
                primary_key = "id, run, number, at" if table == "retry_attempts" else "id"
                await tx.execute(
                    f"create unlogged table {shadow_tables.prefix}{table}"
                    f" (like {table}, primary key ({primary_key}))"
                )
        return shadow_tables

    async def get_oldest_id(self, db: Db) -> str | None:
        """Return the lowest id of an event or record outcome, or None if there is none."""
        first_ids = [
            await db.fetchval(f"select id from {self.prefix}{table} order by id limit 1")
            for table in TABLES[:2]
        ]
        return min(filter(None, first_ids), default=None)

    async def count_rows(self, db: Db, start_id: str) -> tuple[int, int, int]:
        """Return the number of events, deliveries and attempts from `start_id` onwards."""
        [row] = await db.fetch(
            f"""
            select (select count(*) from {self.prefix}events where id >= $1), count(*),
                count(at) + (select count(*) from {self.prefix}retry_attempts where id >= $1)
            from {self.prefix}deliveries where id >= $1
            """,
            start_id,
        )
        return row[0], row[1], row[2]

    async def find_window_end(self, db: Db, table: str, start_id: str) -> str:
        """Return the exclusive end of an id range that starts at `start_id`.

        The range has about WINDOW_ROW_COUNT rows in `table` or its shadow table, whichever has more. Returns
        MAX_ID if neither table has that many rows left.
        """
        query = "select id from {} where id > $1 order by id offset $2 limit 1"
        end_ids = [
            await db.fetchval(query.format(name), start_id, WINDOW_ROW_COUNT)
            for name in (table, self.prefix + table)
        ]
        return min(filter(None, end_ids), default=MAX_ID)

    async def repair_range(self, tx: Db, table: str, start_id: str, end_id: str) -> tuple[int, int]:
        """Make `table` equal to its shadow table for the ids in [`start_id`, `end_id`).

        Returns the deleted and inserted row counts. A row that differs is included in both counts.
        """
        if table == "events":
            await self._copy_equivalent_bodies(tx, start_id, end_id)
            await message_feed.record_repairs(tx, f"{self.prefix}events", start_id, end_id)
        shadow_query = f"select * from {self.prefix}{table} where id >= $1 and id < $2"
        delete_status = await tx.execute(
            f"""
            delete from {table} live where id >= $1 and id < $2
            and not exists (
                select from ({shadow_query}) c where c.id = live.id and (c.*) is not distinct from (live.*)
            )
            """,
            start_id,
            end_id,
        )
        insert_status = await tx.execute(
            f"insert into {table} {shadow_query} on conflict do nothing", start_id, end_id
        )
        return int(delete_status.split()[-1]), int(insert_status.split()[-1])

    async def _copy_equivalent_bodies(self, tx: Db, start_id: str, end_id: str) -> None:
        """Replace each shadow body with the live body, if the two differ only in their encoding."""
        live_body = "(select body from events where id = shadow.id limit 1)"
        rows = await tx.fetch(
            f"select id from {self.prefix}events shadow where id >= $1 and id < $2 and body <> {live_body}",
            start_id,
            end_id,
        )
        in_batch = "id = any($1::text[]::uuid[])"
        for ids in batched((row["id"] for row in rows), BODY_BATCH_ROW_COUNT, strict=False):
            pairs = await tx.fetch(
                f"select id, body, {live_body} from {self.prefix}events shadow where {in_batch}", ids
            )
            await tx.execute(
                f"update {self.prefix}events shadow set body = coalesce({live_body}, body) where {in_batch}",
                [id_ for id_, body, live in pairs if live is not None and is_same_body(body, live)],
            )


async def drop_shadow_tables(pool: Pool, prefix: str = "rebuild_") -> None:
    query = (
        "select tablename from pg_tables where schemaname = current_schema() and starts_with(tablename, $1)"
    )
    if names := [row[0] for row in await pool.fetch(query, prefix)]:
        async with transaction(pool) as tx:
            await history_writer.acquire_exclusive_write_lock(tx)
            await tx.execute(f"drop table if exists {', '.join(names)}")


async def find_last_attempt_time(db: Db, timestamp_ms: int) -> int | None:
    """Return the time of an attempt before `timestamp_ms`, or None if there is no such attempt.

    If several attempts match, the query selects one with the highest delivery id.
    """
    query = "select at from attempts where id < $1 and at < $2 order by id desc limit 1"
    attempted_at: int | None = await db.fetchval(query, get_min_id(timestamp_ms), timestamp_ms)
    return attempted_at
