"""Reads the operations log, which records every privileged action with its actor and target."""

from typing import Annotated, Any
from uuid import UUID

import asyncpg
import msgspec
from msgspec import Meta

from tidings.control.models import PAGE_SIZE, Name, Page, PageLimit, Query, Response, Time
from tidings.core import clock
from tidings.core.ids import get_min_id
from tidings.core.markers import hash_identifier
from tidings.kinds.audit.catalogue import OPERATIONS_LOG_OWNER
from tidings.kinds.audit.ocsf import ApiActivity
from tidings.runtime import Runtime
from tidings.storage import history_reader
from tidings.storage.event_bodies import decode_body

# The `actor` and `target` filters run in Python, not in SQL, because the stored bodies are compressed.
# One request reads at most SCAN_BATCH_SIZE * MAX_SCAN_BATCHES entries.
SCAN_BATCH_SIZE = 500
MAX_SCAN_BATCHES = 20

_decode_activity = msgspec.json.Decoder(ApiActivity).decode


class OperationsLogQuery(Query):
    actor: Annotated[Name | None, Meta(description="An actor's name or id.")] = None
    target: Annotated[Name | None, Meta(description="The id or name of a target, or an erased id.")] = None
    operation: Name | None = None
    since: Time | None = None
    cursor: UUID | None = None
    limit: PageLimit = PAGE_SIZE


class LoggedActor(Response):
    name: Annotated[str | None, Meta(description="A key's name, `operator token`, or who ran a command.")]
    id: Annotated[str | None, Meta(description="The id of the key, or of the tenant's user.")]

    @property
    def label(self) -> str:
        return self.name or self.id or ""


class LoggedTarget(Response):
    type: str | None
    id: str | None
    name: str | None

    @property
    def label(self) -> str:
        return f"{self.type} {self.id}" + (f" ({self.name})" if self.name else "")


class OperationsLogEntry(Response):
    id: str
    at: str
    operation: str
    actor: LoggedActor
    targets: Annotated[list[LoggedTarget], Meta(description="Empty if the action covered all tenants.")]
    details: dict[str, Any]

    @property
    def details_text(self) -> str:
        return " ".join(
            f"{name}={msgspec.json.encode(value).decode()}" for name, value in self.details.items()
        )

    def matches_query(self, query: OperationsLogQuery) -> bool:
        if query.actor not in (None, self.actor.name, self.actor.id):
            return False
        return (
            query.target is None
            or any(query.target in (target.id, target.name) for target in self.targets)
            or hash_identifier(query.target)
            in (self.details.get("target_hash"), self.details.get("project_hash"))
        )


def _build_entry(row: asyncpg.Record) -> OperationsLogEntry:
    activity = _decode_activity(decode_body(row["body"]))
    user, token = activity.actor.user, activity.api.token
    targets = [LoggedTarget(item.type, item.uid, item.name) for item in activity.resources or ()]
    target_members = {f"{target.type}_id" for target in targets}
    return OperationsLogEntry(
        id=row["id"],
        at=clock.format_rfc3339(activity.time),
        operation=activity.api.operation,
        actor=LoggedActor(user.name, token.uid if token else user.uid),
        targets=targets,
        details={
            name: msgspec.json.decode(value)
            for name, value in activity.unmapped.items()
            if name not in target_members
        },
    )


async def list_entries(runtime: Runtime, query: OperationsLogQuery) -> Page[OperationsLogEntry]:
    """Return the entries that match `query`, newest first.

    A page with fewer than `query.limit` entries may still have a `next_cursor`.
    """
    entries: list[OperationsLogEntry] = []
    cursor = str(query.cursor or history_reader.MAX_ID)
    for _ in range(MAX_SCAN_BATCHES):
        rows = await history_reader.list_audit_events(
            runtime.pool,
            {OPERATIONS_LOG_OWNER: [query.operation] if query.operation else None},
            since=get_min_id(clock.from_datetime(query.since) if query.since else 0),
            before=cursor,
            limit=SCAN_BATCH_SIZE,
        )
        for entry in map(_build_entry, rows):
            if entry.matches_query(query):
                if len(entries) == query.limit:
                    return Page(entries, cursor)
                entries.append(entry)
            cursor = entry.id
        if len(rows) < SCAN_BATCH_SIZE:
            return Page(entries, None)
    return Page(entries, cursor)
