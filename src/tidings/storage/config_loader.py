"""An in-memory copy of the configuration tables, loaded in pages and then updated incrementally."""

import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from functools import lru_cache
from sys import intern
from typing import Any, NamedTuple

import asyncpg
import msgspec

from tidings.core.config import (
    TABLE_ATTRIBUTES,
    ApiKey,
    Config,
    Endpoint,
    InstallationKey,
    Operation,
    Organization,
    Project,
    split_owner,
)
from tidings.core.endpoint_options import EndpointOptions
from tidings.core.markers import AUDIT_KIND, Marker
from tidings.core.sources import Source
from tidings.storage.owner_index import OwnerIndex
from tidings.storage.pool import Connection, fetch_text_rows
from tidings.storage.schema import reject_newer_schema

OPTIONS_CACHE_SIZE = 128
PAGE_ROWS = 2000
STATEMENT_TIMEOUT_SECONDS = 30


class StandbyError(ConnectionError):
    """The server is a standby. It may lag behind a committed change, so polling it cannot renew a lease."""


@lru_cache(OPTIONS_CACHE_SIZE)
def _decode_options(text: str) -> EndpointOptions:
    return msgspec.json.decode(text, type=EndpointOptions)


def decode_endpoint(row: asyncpg.Record) -> Endpoint:
    """Decode `row`. Equal values share one object to save memory, because workers cache all endpoints."""
    values = dict(row.items(), options=_decode_options(row["options"]), kind=intern(row["kind"]))
    for name, original_name in ("id", "internal_id"), ("url", "origin"):
        if values[name] == values[original_name]:
            values[name] = values[original_name]
    return msgspec.convert(values, Endpoint)


def _create_decoder(struct_type: type[msgspec.Struct]) -> Callable[[asyncpg.Record], Any]:
    return lambda row: msgspec.convert(dict(row), struct_type)


def _decode_key(row: asyncpg.Record) -> ApiKey | InstallationKey:
    if row["project_id"] is None:
        return msgspec.convert(dict(row), InstallationKey)
    return msgspec.convert(dict(row), ApiKey)


class _Table(NamedTuple):
    key_column: str
    decode: Callable[[asyncpg.Record], Any]
    owner_filter: str | None = None  # SQL that selects the rows of the owners in `$1`


_TABLES = {
    "organizations": _Table("id", _create_decoder(Organization), "'organization:' || id = any($1)"),
    "projects": _Table("id", _create_decoder(Project), "'project:' || id = any($1)"),
    "api_keys": _Table("token_hash", _decode_key, "'project:' || project_id = any($1)"),
    "audit_operations": _Table("name", _create_decoder(Operation)),
    "origins": _Table("origin", lambda row: True),
    "pauses": _Table(
        "scope",
        lambda row: True,
        "scope = any($1) or scope in (select internal_id::text from endpoints where owner = any($1))",
    ),
    "markers": _Table("id", lambda row: msgspec.json.decode(row["marker"], type=Marker)),
    "endpoints": _Table("internal_id", decode_endpoint, "owner = any($1)"),
    "sources": _Table("name", _create_decoder(Source)),
}
TABLE_NAMES = tuple(_TABLES)

type _Updates = dict[Any, Any]  # maps a row's key to its decoded value, or to None if the row is deleted


async def _read_pages(
    tx: Connection, table_name: str, after_revision: int, owners: Collection[str] = ()
) -> AsyncIterator[_Updates]:
    """Yield rows of `table_name` in pages.

    A row is included if it changed after `after_revision` or belongs to one of `owners`. `owners` is ignored
    if the table has no `owner_filter`.
    """
    table, cursor = _TABLES[table_name], f"page_{uuid.uuid4().hex}"
    # Use an SQL cursor. asyncpg's cursor needs a named statement, and PgBouncer cannot track those.
    query = f"""declare {cursor} no scroll cursor for
        select * from {table_name} where revision > {after_revision:d}"""
    if owners and table.owner_filter:
        await tx.execute(f"{query} or {table.owner_filter}", list(owners), timeout=STATEMENT_TIMEOUT_SECONDS)
    else:
        await tx.execute(query, timeout=STATEMENT_TIMEOUT_SECONDS)
    while True:
        rows = await tx.fetch(f"fetch {PAGE_ROWS} from {cursor}", timeout=STATEMENT_TIMEOUT_SECONDS)
        yield {row[table.key_column]: None if row["deleted"] else table.decode(row) for row in rows}
        if len(rows) < PAGE_ROWS:
            return


def _apply_updates(config: Config, table_name: str, updates: _Updates) -> None:
    rows = getattr(config, TABLE_ATTRIBUTES[table_name])
    for key, value in updates.items():
        match table_name, value:
            case "endpoints", None:
                config.remove_endpoint(key)
            case "endpoints", _:
                config.add_endpoint(value)
            case "markers", _:
                if value is not None:
                    config.markers.add(value)
            case "origins" | "pauses", _:
                (rows.add if value else rows.discard)(key)
            case _, None:
                rows.pop(key, None)
            case _:
                rows[key] = value


async def read_config(tx: Connection, brand: str, tables: Collection[str]) -> Config:
    """Read `tables` into a new Config. `tx` must already be in a transaction."""
    config = Config(brand)
    for name in tables:
        async for updates in _read_pages(tx, name, -1):
            _apply_updates(config, name, updates)
    return config.restrict_to_tables(tables)


class ConfigLoader:
    def __init__(self, brand: str, tables: Collection[str]) -> None:
        self._config = Config(brand)
        self.config = self._config.restrict_to_tables(tables)
        self.revision = -1  # -1 forces a full load
        self._tables = tables
        self._owner_index = OwnerIndex()

    async def refresh(self, connection: Connection) -> Collection[str] | None:
        """Load the changes since `revision`, and return the internal ids of the affected endpoints.

        Returns None if every endpoint may be affected. Raises StandbyError if the server is a standby.
        `config` is updated without yielding to the event loop, so no reader sees part of a transaction.
        """
        table_checks = "".join(
            f", coalesce((select max(revision) from {name}), -1) > {self.revision:d}" for name in self._tables
        )
        async with connection.transaction(isolation="repeatable_read", readonly=True):
            columns = """revision, erasure_revision, pg_is_in_recovery(), pruned_revision,
                (select max(version) from migrations)"""
            query = f"select {columns}{table_checks} from installation"
            [row] = await fetch_text_rows(connection, query, STATEMENT_TIMEOUT_SECONDS)
            if row[2] == "t":
                raise StandbyError("PostgreSQL is a read-only standby")
            reject_newer_schema(int(row[4]))
            revision, erasure_revision, pruned_revision = int(row[0]), int(row[1]), int(row[3])
            changed_tables = [name for name, flag in zip(self._tables, row[5:], strict=True) if flag == "t"]
            affected_ids = None
            if pruned_revision <= self.revision <= revision:
                affected_ids = await self._load_changes(
                    connection, changed_tables, erasure_revision > self.revision
                )
            else:
                await self._load_all(connection)
        self.revision = revision
        return affected_ids

    async def _load_all(self, tx: Connection) -> None:
        config, owner_index = Config(self._config.brand), OwnerIndex()
        cached_endpoints = self._config.endpoints
        for name in self._tables:
            async for updates in _read_pages(tx, name, -1):
                if name == "endpoints":  # reuse unchanged objects, to avoid two copies in memory
                    updates |= {
                        key: cached
                        for key, endpoint in updates.items()
                        if (cached := cached_endpoints.get(key)) == endpoint
                    }
                owner_index.add_rows(name, updates)
                _apply_updates(config, name, updates)
        self._config, self._owner_index = config, owner_index
        self.config = config.restrict_to_tables(self._tables)

    async def _load_changes(
        self, tx: Connection, changed_tables: list[str], has_erasure: bool
    ) -> set[str] | None:
        changes: dict[str, _Updates] = defaultdict(dict)
        if "markers" in changed_tables:
            async for updates in _read_pages(tx, "markers", self.revision):
                changes["markers"] |= updates
        markers: list[Marker] = list(filter(None, changes["markers"].values()))
        # An erasure deletes rows instead of setting `deleted`, so the revision query cannot find them.
        # Drop all cached rows of the erased owners, and then reload those that still exist.
        erased_hashes = [
            owner_hash for marker in markers if marker.erases_tenants for owner_hash in marker.owners or ()
        ]
        if has_erasure and not erased_hashes:  # the markers loaded above do not name the erased owners
            await self._load_all(tx)
            return None
        erased_owners = self._owner_index.find_owners(erased_hashes)
        for name in self._tables:
            if name != "markers" and (
                name in changed_tables or (erased_owners and _TABLES[name].owner_filter)
            ):
                async for updates in _read_pages(tx, name, self.revision, erased_owners):
                    self._owner_index.add_rows(name, updates)
                    changes[name] |= updates
        removed_ids = self._remove_owners(erased_owners)
        for name, updates in changes.items():
            _apply_updates(self._config, name, updates)
        affected_ids = self._find_affected_endpoints(changes["origins"], changes["pauses"], markers)
        return None if affected_ids is None else affected_ids | removed_ids | changes["endpoints"].keys()

    def _remove_owners(self, owners: set[str]) -> set[str]:
        """Remove `owners` from the cached configuration, and return the internal ids of their endpoints."""
        config, internal_ids = self._config, set(self._list_endpoint_ids(owners))
        for internal_id in internal_ids:
            config.remove_endpoint(internal_id)
        config.pauses -= owners | internal_ids
        project_ids = set()
        for owner_type, id_ in map(split_owner, owners):
            if owner_type == "organization":
                config.organizations.pop(id_, None)
            elif owner_type == "project":
                config.projects.pop(id_, None)
                project_ids.add(id_)
        if project_ids:
            for token_hash in [
                api_key.token_hash
                for api_key in config.api_keys.values()
                if isinstance(api_key, ApiKey) and api_key.project_id in project_ids
            ]:
                del config.api_keys[token_hash]
        return internal_ids

    def _list_endpoint_ids(self, owners: Iterable[str]) -> Iterator[str]:
        for owner in owners:
            for kind in self._owner_index.kinds:
                yield from (
                    endpoint.internal_id for endpoint in self._config.get_owner_endpoints(kind, owner)
                )

    def _find_affected_endpoints(
        self, origins: Collection[str], pause_scopes: Collection[str], markers: list[Marker]
    ) -> set[str] | None:
        if "all" in pause_scopes:
            return None
        internal_ids = {scope for scope in pause_scopes if ":" not in scope}
        owners = set(pause_scopes) - internal_ids
        for marker in markers:
            if marker.endpoint:
                internal_ids.add(marker.endpoint)
            elif marker.owners is None and marker.event_kind == AUDIT_KIND:
                # Every tenant erasure adds an audit marker with no `owners`. That marker affects no endpoint,
                # because the erasure deletes the matching backlog rows.
                continue
            elif marker.owners is None:
                return None
            else:  # an enterprise's endpoints also receive its organizations' events
                owners |= self._owner_index.find_owners(marker.owners) | self._owner_index.enterprises
        if origins:
            internal_ids.update(
                internal_id
                for internal_id, endpoint in self._config.endpoints.items()
                if endpoint.origin in origins
            )
        return internal_ids.union(self._list_endpoint_ids(owners))
