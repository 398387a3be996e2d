"""Applies the records of the `configuration` topic to a restored database."""

from collections.abc import Sequence

import asyncpg
import msgspec

from tidings.core import config_changes
from tidings.core.config_changes import ConfigChange
from tidings.storage.pool import Connection, Db

_CHANGES = """jsonb_to_recordset($1) change ("rowId" uuid, "changedAt" bigint, "row" jsonb)"""
_LOGGED_ENDPOINTS = f"""{_CHANGES}, jsonb_populate_record(null::endpoints, change.row) logged
    where e.internal_id = logged.internal_id and not e.deleted"""
_ROW_IDS = f"""(select "rowId" from {_CHANGES})"""

# `$1` is a JSON array of changes of one type.
# None of these statements grants a permission, or creates an endpoint or a source.
_STATEMENTS: dict[type[ConfigChange], list[str]] = {
    config_changes.EndpointChange: [
        # The `on_enabled_change` trigger sets several columns, so `enabled` is updated first, on its own.
        f"update endpoints e set enabled = logged.enabled from {_LOGGED_ENDPOINTS}",
        f"""update endpoints e set
            version = e.version + 1,
            paused = logged.paused, deleted = logged.deleted, auto_disabled = logged.auto_disabled,
            generation = logged.generation, start_offsets = logged.start_offsets,
            enabled_at = logged.enabled_at, disabled_at = logged.disabled_at,
            encrypted_credentials = case when logged.deleted then '' else e.encrypted_credentials end,
            secret_version = logged.secret_version, url_version = logged.url_version,
            lost_credentials = array(
                select unnest(e.lost_credentials)
                union select 'secret' where e.secret_version <> logged.secret_version
                union select 'url' where e.url_version <> logged.url_version
                order by 1
            )
        from {_LOGGED_ENDPOINTS}""",
    ],
    config_changes.PauseChange: [
        f"""insert into pauses (scope, deleted)
        select scope, deleted from {_CHANGES}, jsonb_populate_record(null::pauses, change.row)
        on conflict (scope) do update set deleted = excluded.deleted"""
    ],
    config_changes.SourceChange: [
        f"""update sources s set
            version = logged.version, deleted = s.deleted or logged.deleted,
            held = s.held or s.version <> logged.version
        from {_CHANGES}, jsonb_populate_record(null::sources, change.row) logged
        where s.name = logged.name"""
    ],
    config_changes.ApiKeyRevocation: [
        f"update api_keys set deleted = true where hash_row_key('api_keys', array[id]) in {_ROW_IDS}"
    ],
    config_changes.OriginWithdrawal: [
        f"update origins set deleted = true where hash_row_key('origins', array[origin]) in {_ROW_IDS}"
    ],
    config_changes.MemberRemoval: [
        f"delete from members where hash_row_key('members', array[owner, user_id]) in {_ROW_IDS}"
    ],
    config_changes.SessionEnd: [
        f"delete from sessions where hash_row_key('sessions', array[id::text]) in {_ROW_IDS}"
    ],
}


async def find_unapplied_changes(db: Db, changes: Sequence[ConfigChange]) -> list[ConfigChange]:
    """Return the `changes` that are newer than the last change of their row in this database."""
    query = "select row_id, changed_at from config_change_times where row_id = any($1::text[]::uuid[])"
    rows = await db.fetch(query, [str(change.row_id) for change in changes])
    applied_at = {row["row_id"]: row["changed_at"] for row in rows}
    return [change for change in changes if change.changed_at > applied_at.get(str(change.row_id), -1)]


async def apply_changes(tx: Connection, changes: Sequence[ConfigChange]) -> None:
    """Apply `changes`, which must have at most one change for each row."""
    # Store the times first. If a statement changes a row, the trigger then logs it with a later time.
    await tx.execute(
        f"""insert into config_change_times select "rowId", "changedAt" from {_CHANGES}
        on conflict (row_id) do update set changed_at = excluded.changed_at""",
        msgspec.json.encode(changes).decode(),
    )
    for change_type, statements in _STATEMENTS.items():
        if selected := [change for change in changes if isinstance(change, change_type)]:
            for statement in statements:
                await tx.execute(statement, msgspec.json.encode(selected).decode())


async def get_recovery_checkpoint(db: Db) -> int:
    """Return the timestamp before which all records of the `configuration` topic have been applied."""
    return int(await db.fetchval("select config_recovered_before from marker_recovery"))


async def advance_recovery_checkpoint(db: Db, timestamp: int) -> None:
    query = "update marker_recovery set config_recovered_before = $1 where config_recovered_before < $1"
    await db.execute(query, timestamp)


async def delete_change_times(db: Db, changed_before: int) -> None:
    await db.execute("delete from config_change_times where changed_at < $1", changed_before)


async def list_endpoints_with_lost_credentials(db: Db) -> list[asyncpg.Record]:
    """Return the endpoints whose current secret or URL was lost in a restore."""
    return await db.fetch(
        """select id, owner, lost_credentials from endpoints
        where lost_credentials <> '{}' and not deleted order by owner, id"""
    )
