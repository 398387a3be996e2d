"""Read-only measurements for `tidings doctor`."""

from time import perf_counter

from tidings.storage.backlog_queues import BLOCKED_OFFSET
from tidings.storage.pauses import IS_PAUSED_SQL
from tidings.storage.pool import Pool

_ROUND_TRIP_SAMPLE_COUNT = 5


async def measure_round_trip_ms(pool: Pool) -> float:
    """Time several round trips to PostgreSQL. Return the minimum, to exclude scheduling delays."""
    samples = []
    async with pool.acquire() as connection:
        for _ in range(_ROUND_TRIP_SAMPLE_COUNT):
            started_at = perf_counter()
            await connection.execute("select 1")
            samples.append(perf_counter() - started_at)
    return min(samples) * 1000


async def count_overdue_endpoints(pool: Pool, due_before: int) -> int:
    """Count the endpoints that are not paused and have a backlog row that was due before `due_before`."""
    query = f"""
        select count(*) from endpoints e
        where e.internal_id in (select endpoint from backlog where due_at < $1 and queue < {BLOCKED_OFFSET})
            and not {IS_PAUSED_SQL}
    """
    return int(await pool.fetchval(query, due_before))
