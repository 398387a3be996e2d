"""The `option_versions` table: endpoints' current and past filters and templates. A trigger writes it."""

from collections.abc import Collection

import asyncpg

from tidings.storage.pool import Db

MAX_FILTER_VERSIONS = 10  # for each endpoint and time in one call of `list_filters`


async def find_template(db: Db, internal_id: str, digest: str) -> str | None:
    query = "select template from option_versions where endpoint = $1 and template_digest = $2 limit 1"
    template: str | None = await db.fetchval(query, internal_id, digest)
    return template


async def list_filters(db: Db, internal_ids: Collection[str], times: Collection[int]) -> list[asyncpg.Record]:
    """Return the filters of `internal_ids` that were in effect at any of `times` or later, oldest first.

    At most MAX_FILTER_VERSIONS filters are selected for each pair of an endpoint and a time.
    """
    return await db.fetch(
        """
        select endpoint, filter, created_at, replaced_at from option_versions
        where endpoint = any($1::text[]::uuid[]) and number in (
            select v.number
            from (select distinct endpoint from option_versions where endpoint = any($1::text[]::uuid[])) e,
            unnest($2::bigint[]) t, lateral (
                select number from option_versions
                where endpoint = e.endpoint and filter is not null and coalesce(replaced_at, t) >= t
                order by number limit $3
            ) v
        )
        order by number
        """,
        list(internal_ids),
        list(times),
        MAX_FILTER_VERSIONS,
    )


async def delete_replaced_before(db: Db, timestamp: int) -> None:
    await db.execute("delete from option_versions where replaced_at < $1", timestamp)
