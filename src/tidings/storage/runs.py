"""The `runs` table, which has a row for each run. A run is a resend, manual retry or replay of a delivery."""

from collections.abc import Collection, Iterable

from tidings.core.events import DeliveryUpdate
from tidings.storage.pool import Db


async def insert_runs(tx: Db, runs: Collection[tuple[str, int]], job: str | None) -> set[str]:
    """Insert each (delivery id, run) in `runs`. Returns the ids of the deliveries whose run was new."""
    rows = await tx.fetch(
        """
        insert into runs (delivery, run, job) select *, $3::uuid from unnest($1::text[]::uuid[], $2::int[])
        on conflict do nothing returning delivery
        """,
        [id_ for id_, _ in runs],
        [run for _, run in runs],
        job,
    )
    return {row["delivery"] for row in rows}


async def get_last_run(db: Db, delivery_id: str) -> int:
    """Return the delivery's highest run number, even if that run is not yet in the `deliveries` table."""
    query = """select greatest(
        0,
        (select run from deliveries where id = $1),
        (select max(run) from runs where delivery = $1),
        (select max(run) from retry_attempts where id = $1)
    )"""
    return int(await db.fetchval(query, delivery_id))


async def record_results(tx: Db, updates: Iterable[DeliveryUpdate]) -> None:
    """Store the state of each update in its run's row.

    `delivered` is never overwritten, and `pending` never overwrites a terminal state.
    """
    by_precedence = sorted(
        updates, key=lambda update: (update.state == "delivered", update.state != "pending")
    )
    if results := {(update.id, update.run): (update.state, update.reason) for update in by_precedence}:
        await tx.execute(
            """
            update runs r set state = u.state, reason = u.reason
            from unnest($1::text[]::uuid[], $2::int[], $3::text[], $4::text[]) u (id, run, state, reason)
            where r.delivery = any($1::text[]::uuid[]) and (r.delivery, r.run) = (u.id, u.run)
                and (r.state is null or r.state <> 'delivered' and u.state <> 'pending')
            """,
            *zip(*(key + result for key, result in results.items()), strict=True),
        )
