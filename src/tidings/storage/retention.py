"""Deletes expired rows and tombstones."""

from tidings.storage import idempotency_keys
from tidings.storage.pool import Db, Pool, transaction

# Endpoint tombstones are retained: history shows their ids, and an import must not recreate them.
_PRUNABLE_TABLES = ("api_keys", "origins", "audit_operations", "pauses", "sources")


async def delete_expired_rows(db: Db) -> None:
    """Delete expired sessions and idempotency keys, and the health rows of deleted endpoints."""
    await db.execute(
        """
        delete from sessions where expires_at < now_ms();
        delete from endpoint_health
        where not exists (select from endpoints where internal_id = endpoint and not deleted)
        """
    )
    await idempotency_keys.delete_expired_keys(db)


async def get_revision(db: Db) -> int:
    return int(await db.fetchval("select revision from installation"))


async def delete_tombstones(pool: Pool, max_revision: int) -> None:
    """Delete the tombstones in `_PRUNABLE_TABLES` whose revision is at most `max_revision`.

    Also advances `pruned_revision`. A configuration cache with a lower revision then does a full reload.
    """
    condition = "deleted and revision <= $1"
    for table in _PRUNABLE_TABLES:
        if not await pool.fetch(f"select from {table} where {condition} limit 1", max_revision):
            continue
        async with transaction(pool) as tx:
            await tx.execute("select from installation for update")  # same lock order as config_transaction
            await tx.execute(
                f"""
                with pruned as (delete from {table} where {condition} returning revision)
                update installation
                set pruned_revision = greatest(pruned_revision, (select max(revision) from pruned))
                """,
                max_revision,
            )
