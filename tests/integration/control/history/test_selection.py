"""The size of the windows in which a selection scans history."""

from uuid import uuid4

from tests.support.history import seed_history
from tidings.control.history import selection_queries
from tidings.core.ids import get_min_id
from tidings.storage import endpoints
from tidings.storage.history_reader import MAX_ID


async def test_scan_uses_full_windows_for_a_busy_endpoint_and_one_window_for_idle_ones(new_engine):
    db, (busy_id, *quiet_ids) = (await new_engine(partitions=1)).db, [str(uuid4()) for _ in range(1000)]
    url_columns = {"url": "https://localhost/", "origin": "https://localhost"}
    await endpoints.insert_endpoint(
        db,
        internal_id=busy_id,
        id=busy_id,
        kind="payments",
        owner="project:p",
        encrypted_credentials=b"",
        **url_columns,
    )
    await seed_history(db, busy_id, 2 * selection_queries.WINDOW_SIZE)

    async def count_first_window(internal_ids):
        end = await selection_queries.get_window_end(db, internal_ids, get_min_id(0), MAX_ID)
        return await db.fetchval("select count(*) from deliveries where id < $1", end)

    assert [
        await count_first_window(internal_ids) for internal_ids in (None, [busy_id], [busy_id, *quiet_ids])
    ] == [selection_queries.WINDOW_SIZE] * 3
    assert await count_first_window(quiet_ids) == 2 * selection_queries.WINDOW_SIZE
