"""The `checkpoints` table: the offset and the owning process for each stage and partition."""

import uuid
from collections.abc import Collection, Mapping
from typing import Literal

import asyncpg
import msgspec

from tidings.core.errors import FencedError
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.storage.availability import retry_while_blocked
from tidings.storage.bulk import BulkInsert
from tidings.storage.pool import Db, Pool, fetch_text_rows, query_has_rows

type Table = Literal["checkpoints", "source_checkpoints"]


def _decode_checkpoints(rows: list[asyncpg.Record]) -> dict[PartitionId, Checkpoint]:
    return {
        PartitionId(row["topic"], row["partition"]): msgspec.convert(
            dict(row)
            | {name: msgspec.json.decode(row[name]) for name in ("forwarded_offsets", "tenant_cursors")},
            Checkpoint,
            str_keys=True,
        )
        for row in rows
    }


class Assignment:
    """A process's ownership of a stage's partitions. It ends when another process acquires any of them."""

    def __init__(
        self,
        stage: str,
        owner_id: str,
        checkpoints: dict[PartitionId, Checkpoint],
        table: Table = "checkpoints",
    ) -> None:
        self.stage, self._table = stage, table
        self.checkpoints = checkpoints  # the consumed offsets, which may be ahead of the stored ones
        self._owner_id = owner_id
        # If the stored epochs sum to less than `_epoch_sum`, the database was restored from a backup.
        self._epoch_sum = sum(checkpoint.epoch for checkpoint in checkpoints.values())

    @classmethod
    async def acquire_partitions(
        cls, db: Db, stage: str, partition_ids: Collection[PartitionId], table: Table = "checkpoints"
    ) -> Assignment:
        owner_id = str(uuid.uuid4())
        topics = [partition_id.topic for partition_id in partition_ids]
        partitions = [partition_id.partition for partition_id in partition_ids]
        # A previous owner may still lock these rows if it was suspended or disconnected during a commit.
        await db.execute(
            f"""
            select pg_terminate_backend(pid) from pg_stat_activity
            where usename = current_user and xact_start < now() - interval '3 seconds' and backend_xid in (
                select xmax from {table}
                where stage = $1 and (topic, partition) in (select * from unnest($2::text[], $3::int[]))
            )
            """,
            stage,
            topics,
            partitions,
        )
        rows = await db.fetch(
            f"""
            insert into {table} as stored (stage, owner_id, topic, partition)
            select $1, $2, * from unnest($3::text[], $4::int[]) order by 3, 4
            on conflict (stage, topic, partition) do update set owner_id = $2, epoch = stored.epoch + 1
            returning *
            """,
            stage,
            owner_id,
            topics,
            partitions,
        )
        return cls(stage, owner_id, _decode_checkpoints(rows), table)

    async def save_checkpoints(self, tx: Db, checkpoints: Mapping[PartitionId, Checkpoint]) -> None:
        """Store `checkpoints`. Raises FencedError if ownership was lost or the database was restored."""
        rows = [
            {
                "topic": partition_id.topic,
                "partition": partition_id.partition,
                **msgspec.structs.asdict(checkpoint),
            }
            for partition_id, checkpoint in checkpoints.items()
        ]
        updated_rows = await tx.fetch(
            f"""
            update {self._table} p
            set next_offset = n.next_offset, last_record_timestamp = n.last_record_timestamp,
                watermark = n.watermark, head_offset = n.head_offset, tenant_cursors = n.tenant_cursors,
                saved_at = now_ms(), epoch = p.epoch + 1
            from jsonb_populate_recordset(null::checkpoints, $3) n
            where (p.stage, p.owner_id, p.topic, p.partition, p.epoch)
                = ($1, $2, n.topic, n.partition, n.epoch)
            returning 1
            """,
            self.stage,
            self._owner_id,
            msgspec.json.encode(rows).decode(),
        )
        if len(updated_rows) != len(rows):
            raise self._create_fenced_error()

    def increment_epochs(self) -> None:
        """Increment the in-memory epochs. Call after the transaction of `save_checkpoints` has committed."""
        for checkpoint in self.checkpoints.values():
            checkpoint.epoch += 1
        self._epoch_sum += len(self.checkpoints)

    async def verify_ownership(self, db: Db) -> None:
        if not await query_has_rows(db, self._build_ownership_query()):
            raise self._create_fenced_error()

    async def fetch_as_owner(self, db: Db, query: str) -> list[list[str]]:
        """Run `query` with `fetch_text_rows`, and verify ownership in the same statement.

        Raises FencedError if ownership was lost, unless `query` returns no rows.
        """
        rows = await fetch_text_rows(
            db, f"select exists ({self._build_ownership_query()}), * from ({query}) q"
        )
        if rows and rows[0][0] != "t":
            raise self._create_fenced_error()
        return [row[1:] for row in rows]

    def _build_ownership_query(self) -> str:
        return f"""select from {self._table} where owner_id = '{self._owner_id}'
            having count(*) = {len(self.checkpoints)} and coalesce(sum(epoch), 0) >= {self._epoch_sum}"""

    def _create_fenced_error(self) -> FencedError:
        return FencedError(f"Another {self.stage} has taken over, or the database was restored.")


async def read_checkpoints(db: Db, stage: str, table: str = "checkpoints") -> dict[PartitionId, Checkpoint]:
    return _decode_checkpoints(await db.fetch(f"select * from {table} where stage = $1", stage))


_COLUMNS = """stage text, topic text, partition int, next_offset bigint, last_record_timestamp bigint,
    watermark bigint"""
_insert_if_absent = BulkInsert("checkpoints", _COLUMNS)
_upsert = BulkInsert(
    "checkpoints",
    _COLUMNS,
    """(stage, topic, partition) do update
    set next_offset = excluded.next_offset, last_record_timestamp = excluded.last_record_timestamp,
        watermark = greatest(checkpoints.watermark, excluded.watermark),
        saved_at = now_ms()""",
)


async def initialize_checkpoints(db: Db, stage: str, start_offsets: Mapping[PartitionId, int]) -> None:
    """Insert a checkpoint for each partition in `start_offsets` that has none."""
    await _insert_if_absent(
        db, [(stage, *partition_id, offset, None, None) for partition_id, offset in start_offsets.items()]
    )


async def mirror_checkpoints(db: Pool, stage: str, checkpoints: Mapping[PartitionId, Checkpoint]) -> None:
    """Store a copy of `checkpoints`. The consumer group of `stage` holds the authoritative offsets."""
    rows = [
        (stage, *partition_id, checkpoint.next_offset, checkpoint.last_record_timestamp, checkpoint.watermark)
        for partition_id, checkpoint in sorted(checkpoints.items())
    ]
    await retry_while_blocked(db, lambda: _upsert(db, rows))


async def get_stage_watermarks(db: Db) -> dict[str, int | None]:
    """Return each stage's watermark. The stage has processed every record before that time.

    The value is None if one of the stage's checkpoints has no watermark. A stage without checkpoints is
    omitted from the result.
    """
    rows = await db.fetch(
        "select stage, nullif(min(coalesce(watermark, 0)), 0) from checkpoints group by stage"
    )
    return {row[0]: row[1] for row in rows}
