"""`tidings rejects`: lists rejected input records. The `rejects` topic contains the original bytes."""

from typing import Annotated, get_args
from uuid import UUID

import asyncpg
from msgspec import Meta
from msgspec.structs import replace

from tidings.control.models import PAGE_SIZE, Name, Page, PageLimit, Query, Response, Time, build_page
from tidings.core import clock
from tidings.core.config import format_owner
from tidings.core.errors import RequestError
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.core.records import RecordOrigin
from tidings.core.source_header import SourcePosition
from tidings.kafka.clients import get_topic_name
from tidings.kinds.registry import KindName
from tidings.runtime import Runtime
from tidings.storage.history_reader import MAX_ID
from tidings.storage.pool import Db


class RejectFilter(Query):
    project_id: Name | None = None
    organization_id: Annotated[
        Name | None, Meta(description="Records that name this organization. Adds to `projectId`.")
    ] = None
    kind: KindName | None = None
    code: Annotated[Name | None, Meta(description="An error code, such as `INVALID_RECORD`.")] = None
    id: Annotated[Name | None, Meta(description="A record id, payment id or message key.")] = None
    since: Time | None = None
    until: Time | None = None


class RejectQuery(RejectFilter):
    cursor: UUID | None = None
    limit: PageLimit = PAGE_SIZE


class RejectedRecord(Response, kw_only=True):
    """`id`, `owner` and `subject` are read from the invalid record on a best-effort basis.

    If `source` is set, `topic`, `partition` and `offset` are the record's position in that source's topic.
    """

    at: str
    kind: str
    source: str | None
    topic: str
    partition: int
    offset: int
    code: str
    message: str
    id: str | None
    owner: str | None
    subject: str | None


async def list_rejects(runtime: Runtime, query: RejectQuery) -> Page[RejectedRecord]:
    """List the rejected records that match `query`, newest first."""

    def build_item(row: asyncpg.Record) -> RejectedRecord:
        origin = get_row_origin(row)
        position = SourcePosition.parse(row["source_position"])
        return RejectedRecord(
            at=clock.format_rfc3339(origin.log_append_time),
            kind=row["kind"],
            source=position.source if position else None,
            topic=position.topic if position else get_topic_name(runtime.settings, row["kind"]),
            partition=(position or origin).partition,
            offset=(position or origin).offset,
            code=row["reason"],
            message=row["message"],
            id=row["record_id"],
            owner=row["owner"],
            subject=row["subject"],
        )

    rows = await fetch_rejects(runtime.pool, query, query.limit + 1, before=str(query.cursor or MAX_ID))
    return build_page(rows, lambda row: row["id"], build_item, query.limit)


async def list_rejected_kinds(runtime: Runtime, reject_filter: RejectFilter) -> list[str]:
    """Return the kinds that have a rejected record that matches `reject_filter`."""
    return [
        kind
        for kind in get_args(KindName)
        if reject_filter.kind in (None, kind)
        and await fetch_rejects(runtime.pool, replace(reject_filter, kind=kind), 1)
    ]


def get_row_origin(row: asyncpg.Record) -> RecordOrigin:
    return RecordOrigin.parse(row["record_origin"], get_id_timestamp(row["id"]))


async def fetch_rejects(
    db: Db, reject_filter: RejectFilter, limit: int, *, before: str = MAX_ID, after: str | None = None
) -> list[asyncpg.Record]:
    """Return up to `limit` matching rows of `record_outcomes` with ids between `after` and `before`.

    By default, return the newest rows in descending order. If `after` is set, return the oldest rows in
    ascending order.
    """
    since = clock.from_datetime(reject_filter.since) if reject_filter.since else 0
    if reject_filter.until:
        until = clock.from_datetime(reject_filter.until)
        if since > until and reject_filter.since:
            raise RequestError("INVALID_REQUEST", "`since` must not be later than `until`.")
        before = min(before, get_min_id(until + 1))
    owner_ids = {"project": reject_filter.project_id, "organization": reject_filter.organization_id}
    owners = [format_owner(owner_type, id_) for owner_type, id_ in owner_ids.items() if id_]
    return await db.fetch(
        f"""
        select * from record_outcomes
        where outcome = 'rejected' and id > $1 and id < $2 and ($3::text[] is null or owner = any($3))
            and ($4::text is null or kind = $4) and ($5::text is null or reason = upper($5))
            and ($6::text is null or record_id = $6 or subject = $6)
        order by id {"desc" if after is None else "asc"} limit $7
        """,
        max(get_min_id(since), after or ""),
        before,
        owners or None,
        reject_filter.kind,
        reject_filter.code,
        reject_filter.id,
        limit,
    )
