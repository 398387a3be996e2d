"""Counts the rows that PostgreSQL reads for one refresh of a worker's configuration."""

_COUNT_SQL = "select sum(seq_tup_read + coalesce(idx_tup_fetch, 0))::bigint from pg_stat_xact_user_tables"


async def count_refresh_rows(db, loader):
    """Refresh the ConfigLoader `loader`, and return the number of table rows that its queries read."""
    async with db.acquire() as connection, connection.transaction(isolation="repeatable_read", readonly=True):
        before = await connection.fetchval(_COUNT_SQL)
        await loader.refresh(connection)
        return await connection.fetchval(_COUNT_SQL) - before
