"""Finds an owner's latest events, for use as sample input."""

from tidings.storage.pool import Db

MAX_SCANNED_ROWS = 200


async def list_latest_by_type(db: Db, kind: str, owner: str) -> list[tuple[str, str]]:
    """Return (id, type) for the latest event of each event type, newest first.

    `kind` is `audit` or `messages`. Only the latest MAX_SCANNED_ROWS audit events or feed segments are read.
    """
    scan = """select id, type from events where kind = 'audit' and owner = $1 and endpoint is null
        order by id desc limit $2"""
    if kind != "audit":
        # The last 16 bytes of a segment are the id of its latest event.
        scan = """select e.* from (
            select encode(substr(entries, length(entries) - 15), 'hex')::uuid as id from message_feed_segments
            where owner_key = hash_feed_key($1) order by position desc limit $2
        ) s, lateral (select id, type from events where id = s.id and owner = $1 limit 1) e"""
    query = f"select distinct on (type) id, type from ({scan}) recent order by type, id desc"
    rows = await db.fetch(query, owner, MAX_SCANNED_ROWS)
    return sorted(((row["id"], row["type"]) for row in rows), reverse=True)
