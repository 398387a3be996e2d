"""Clears the stored response to a batch request when one of its events is erased.

The response body may quote any event of the batch, and each event's attempt row has a copy of the body.
Erasing an event deletes only that event's row, so this module clears the other copies. The `erased_batches`
table lists the affected batches, so that a copy that is inserted later is cleared too.
"""

from collections.abc import Collection, Mapping

from tidings.storage.pool import Db


async def clear_response_bodies(
    tx: Db, table: str, erased_batches: Mapping[str, str], written_batch_ids: Collection[str] = ()
) -> None:
    """Store `erased_batches`, and clear the response bodies of those batches in `table`.

    `erased_batches` maps a batch id to the id of an erased delivery. `written_batch_ids` are the batches for
    which `tx` has inserted a response body. If one of them was erased earlier, its body is cleared too.
    """
    batch_ids = list(erased_batches)
    if batch_ids:
        await tx.execute(
            """insert into erased_batches select * from unnest($1::text[], $2::text[]::uuid[])
            order by 1 on conflict do nothing""",
            batch_ids,
            list(erased_batches.values()),
        )
    if written_batch_ids:
        rows = await tx.fetch("select id from erased_batches where id = any($1)", list(written_batch_ids))
        batch_ids += (row["id"] for row in rows)
    if batch_ids:
        await tx.execute(
            f"update {table} set response_body = null, response_batch_id = null"
            " where response_batch_id = any($1)",
            batch_ids,
        )
