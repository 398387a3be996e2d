"""Finds the parents and transfers that history links to a set of payments."""

from collections.abc import Collection

from tidings.storage.pool import Db


async def find_related_subjects(db: Db, owner: str, subjects: Collection[str]) -> set[str]:
    """Return the subjects that are related to any of `subjects` in `owner`'s payment events.

    Two subjects are related if their events share a source record. A parent payment and its transfers are
    related in this way.
    """
    rows = await db.fetch(
        """
        select distinct other.subject from events e, lateral (
            select subject from events
            where id between (left(e.id::text, 14) || '0000-0000-000000000000')::uuid
                and (left(e.id::text, 14) || 'ffff-ffff-ffffffffffff')::uuid
                and (kind, owner, record_origin) = (e.kind, e.owner, e.record_origin)
            offset 0
        ) other
        where e.subject = any($2) and e.owner = $1 and e.kind = 'payments'
        """,
        owner,
        list(subjects),
    )
    return {row["subject"] for row in rows}
