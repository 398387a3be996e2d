"""Reads and changes sources, without an access check. Only the operator may call these functions."""

import msgspec
from msgspec import Raw

from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.sources.definition import build_definition, require_readable_topic
from tidings.control.sources.models import NULL, Source, SourceFields, SourceStateName, SourceStatus
from tidings.core.errors import ConflictError, NotFoundError
from tidings.core.sources import HELD_MESSAGE, SourceState
from tidings.core.sources import Source as StoredSource
from tidings.kafka.source_topics import read_start_offsets
from tidings.kinds.audit.record import Resource
from tidings.runtime import Runtime
from tidings.storage import sources
from tidings.storage.config_cache import config_transaction
from tidings.storage.pool import Db

_NO_REPORT = SourceState(lag=None, error=None, reported_at=None, expired_count=0)


def _get_state_name(source: StoredSource, state: SourceState) -> SourceStateName:
    if source.held:
        return "held"
    if state.reported_at is None:
        return "pending"
    return "waiting" if state.error else "running"


def _build_status(source: StoredSource, states: dict[str, SourceState]) -> SourceStatus:
    state = states.get(source.name, _NO_REPORT)
    return SourceStatus(
        name=source.name,
        topic=source.topic,
        kind=source.kind,
        state=_get_state_name(source, state),
        error=HELD_MESSAGE if source.held else state.error,
        lag=state.lag,
        expired_offsets=state.expired_count,
    )


def _build_source(source: StoredSource, states: dict[str, SourceState]) -> Source:
    return Source(
        **msgspec.structs.asdict(_build_status(source, states)),
        start=source.start,
        tombstones=source.tombstones,
        filter=Raw(source.filter.encode()) if source.filter else NULL,
        record=Raw(source.record.encode()),
        version=source.version,
    )


async def list_source_statuses(db: Db) -> list[SourceStatus]:
    states = await sources.get_source_states(db)
    return [_build_status(source, states) for source in await sources.list_sources(db)]


async def list_sources(runtime: Runtime) -> list[Source]:
    states = await sources.get_source_states(runtime.pool)
    return [_build_source(source, states) for source in await sources.list_sources(runtime.pool)]


async def get_source(runtime: Runtime, name: str) -> Source:
    if (source := await sources.get_source(runtime.pool, name)) is None:
        raise NotFoundError("source")
    return _build_source(source, await sources.get_source_states(runtime.pool))


async def put_source(
    runtime: Runtime, name: str, fields: SourceFields, *, expected_version: int | None = None
) -> Source:
    """Create or replace the source `name`.

    Raises `ConflictError` if `expected_version` is given and differs from the source's version. The version
    of a source that does not exist is 0.
    """
    source = build_definition(runtime.settings.topic_prefix, name, fields)
    async with require_readable_topic(runtime.settings, source.topic):
        start_offsets = await read_start_offsets(runtime.settings, source.topic, source.start)
    async with config_transaction(runtime.pool) as tx:
        if expected_version is not None:
            _check_version(await sources.get_source(tx, name), expected_version)
        source = await sources.put_source(tx, source, start_offsets)
        details = {"topic": source.topic, "kind": source.kind, "version": source.version}
        await write_audit_entries(tx, runtime.actor, "operator.source_put", _build_target(name), details)
    return _build_source(source, await sources.get_source_states(runtime.pool))


async def delete_source(runtime: Runtime, name: str) -> None:
    async with config_transaction(runtime.pool) as tx:
        if not await sources.delete_source(tx, name):
            raise NotFoundError("source")
        await write_audit_entries(tx, runtime.actor, "operator.source_remove", _build_target(name))


def _check_version(source: StoredSource | None, expected_version: int) -> None:
    if (source.version if source else 0) == expected_version:
        return
    if expected_version == 0:
        raise ConflictError("SOURCE_CONFLICT", "`name` is in use by another source.")
    raise ConflictError(
        "SOURCE_CONFLICT", "The source was changed or deleted after you opened it. Open it again to edit it."
    )


def _build_target(name: str) -> AuditTarget:
    return AuditTarget(resource=Resource("source", name))
