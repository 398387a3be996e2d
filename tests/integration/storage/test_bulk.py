"""Multi-row inserts."""

from tidings.storage.bulk import MIN_COPY_ROW_COUNT, BulkInsert


async def test_copy_falls_back_to_insert_on_a_conflict(engine):
    insert = BulkInsert("numbers", "n int, word text", "(n) do update set {every_column}")
    async with engine.db.acquire() as tx, tx.transaction():
        await tx.execute("create temporary table numbers (n int primary key, word text) on commit drop")
        for start, word in (0, "old"), (1, "new"):
            await insert.copy_or_insert(
                tx, [(number, word) for number in range(start, start + MIN_COPY_ROW_COUNT)]
            )
        counts = await tx.fetch("select word, count(*) from numbers group by word")
    assert dict(map(tuple, counts)) == {"old": 1, "new": MIN_COPY_ROW_COUNT}
