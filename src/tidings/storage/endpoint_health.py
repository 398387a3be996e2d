"""Reads and writes the `endpoint_health` table, and disables endpoints that keep failing."""

from collections.abc import Callable, Mapping

import msgspec

from tidings.core.endpoint_health import Health
from tidings.storage.bulk import BulkInsert
from tidings.storage.pool import Db
from tidings.tasks import iterate_chunks

_save_health = BulkInsert(
    "endpoint_health",
    """endpoint uuid, generation int, consecutive_dead_deliveries int, consecutive_failed_attempts int,
    failing_since bigint, failing_notified boolean, disabled boolean, last_attempt_at bigint, last_status int,
    last_error text, counted_until bigint, disabled_reason text""",
    "(endpoint) do update set {every_column}",
)


async def save_health(db: Db, health_by_endpoint: Mapping[str, Health]) -> None:
    await _save_health(
        db,
        [
            (internal_id, *msgspec.structs.astuple(health))
            for internal_id, health in health_by_endpoint.items()
        ],
    )


async def load_health(db: Db, is_owned: Callable[[str], bool], counted_since: int) -> dict[str, Health]:
    """Return the health of the endpoints whose internal id satisfies `is_owned`.

    Omits an endpoint that has no failure state, is at generation 0, and has no counted attempt since
    `counted_since`. A default `Health` is equivalent for such an endpoint.
    """
    rows = await db.fetch(
        """select * from endpoint_health
        where consecutive_failed_attempts > 0 or consecutive_dead_deliveries > 0 or failing_since is not null
            or failing_notified or disabled or generation > 0 or counted_until >= $1""",
        counted_since,
    )
    return {
        row["endpoint"]: msgspec.convert(dict(row), Health)
        async for chunk in iterate_chunks(rows)
        for row in chunk
        if is_owned(row["endpoint"])
    }


async def disable_endpoint(tx: Db, endpoint: str, generation: int) -> bool:
    """Disable `endpoint`. Returns False if it is already disabled or deleted, or if `generation` differs."""
    rows = await tx.fetch(
        """
        update endpoints set enabled = false, auto_disabled = true, version = version + 1
        where internal_id = $1 and generation = $2 and enabled and not deleted returning 1
        """,
        endpoint,
        generation,
    )
    return bool(rows)
