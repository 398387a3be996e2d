"""Queries on the `endpoints` table."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import asyncpg
import msgspec

from tidings.core.config import Endpoint
from tidings.core.endpoint_health import Health
from tidings.storage import pauses
from tidings.storage.config_loader import decode_endpoint
from tidings.storage.pool import Db

EndpointState = Literal["healthy", "failing", "disabled"]


class EndpointWithHealth(NamedTuple):
    endpoint: Endpoint
    health: Health

    @property
    def current_health(self) -> Health:
        """`health`, without its failures if the endpoint was re-enabled after they were recorded."""
        health = self.health
        if self.endpoint.enabled and health.generation < self.endpoint.generation:
            return Health(
                last_attempt_at=health.last_attempt_at,
                last_status=health.last_status,
                last_error=health.last_error,
            )
        return health


class Scope(NamedTuple):
    """The endpoints that a caller may access: those with this `kind`, `owner` and, if set, `policy_id`."""

    kind: str
    owner: str
    policy_id: str | None = None


_ENDPOINTS_WITH_HEALTH = "endpoints e left join endpoint_health h on h.endpoint = e.internal_id"
_SELECT = f"select e.*, to_jsonb(h) as health from {_ENDPOINTS_WITH_HEALTH}"
# The `EndpointState` of a row. `failing` means that the last attempt of the current generation failed.
_STATE = """case
    when not e.enabled then 'disabled'
    when h.generation >= e.generation and h.consecutive_failed_attempts > 0 then 'failing'
    else 'healthy'
end"""
_IN_SCOPE = "kind = $1 and owner = $2 and ($3::text is null or policy_id = $3) and not deleted"


def _decode_row(row: asyncpg.Record) -> EndpointWithHealth:
    return EndpointWithHealth(decode_endpoint(row), msgspec.json.decode(row["health"] or "{}", type=Health))


async def list_endpoints(db: Db, scope: Scope) -> list[EndpointWithHealth]:
    """Return the endpoints in `scope` with their health, oldest first. Omits deleted endpoints."""
    rows = await db.fetch(f"{_SELECT} where {_IN_SCOPE} order by created_at, id", *scope)
    return [_decode_row(row) for row in rows]


async def list_endpoints_by_state(
    db: Db, state: EndpointState | None, after_internal_id: str | None, limit: int
) -> list[tuple[EndpointWithHealth, EndpointState]]:
    """Return a page of endpoints across all tenants, ordered by internal id. `state` filters them, if set."""
    rows = await db.fetch(
        f"""
        select e.*, to_jsonb(h) as health, {_STATE} as state from {_ENDPOINTS_WITH_HEALTH}
        where not deleted and ($1::text is null or {_STATE} = $1) and ($2::uuid is null or internal_id > $2)
        order by internal_id limit $3
        """,
        state,
        after_internal_id,
        limit,
    )
    return [(_decode_row(row), row["state"]) for row in rows]


async def count_unhealthy_endpoints(db: Db) -> dict[tuple[str, EndpointState], int]:
    """Count the failing endpoints and the automatically disabled endpoints, by kind and state."""
    rows = await db.fetch(
        f"""
        select kind, {_STATE}, count(*) from {_ENDPOINTS_WITH_HEALTH}
        where not deleted and ({_STATE} = 'failing' or auto_disabled) group by 1, 2
        """
    )
    return {(kind, state): count for kind, state, count in rows}


async def count_endpoints(db: Db, kind: str, owner: str) -> int:
    return int(await db.fetchval(f"select count(*) from endpoints where {_IN_SCOPE}", kind, owner, None))


async def get_endpoint(db: Db, scope: Scope, endpoint_id: str) -> EndpointWithHealth | None:
    row = await db.fetchrow(f"{_SELECT} where {_IN_SCOPE} and id = $4", *scope, endpoint_id)
    return _decode_row(row) if row else None


async def find_endpoints(
    db: Db,
    *,
    owners: Collection[str] | None = None,
    endpoint_id: str | None = None,
    internal_id: str | None = None,
) -> list[Endpoint]:
    """Return the endpoints that match every given filter, including deleted endpoints."""
    rows = await db.fetch(
        """
        select * from endpoints
        where ($1::text[] is null or owner = any($1)) and ($2::text is null or id = $2)
            and ($3::uuid is null or internal_id = $3)
        """,
        owners if owners is None else list(owners),
        endpoint_id,
        internal_id,
    )
    return [decode_endpoint(row) for row in rows]


async def list_origin_endpoints(db: Db, origins: Collection[str]) -> list[Endpoint]:
    """Return the endpoints of all owners that have one of `origins` and are not deleted."""
    rows = await db.fetch("select * from endpoints where origin = any($1) and not deleted", list(origins))
    return [decode_endpoint(row) for row in rows]


async def get_last_revision(db: Db) -> int:
    return int(await db.fetchval("select coalesce(max(revision), 0) from endpoints"))


async def list_changed_endpoints(db: Db, revision: int) -> list[Endpoint]:
    return [
        decode_endpoint(row)
        for row in await db.fetch("select * from endpoints where revision > $1", revision)
    ]


def _encode_values(columns: Mapping[str, Any]) -> list[Any]:
    return [
        msgspec.json.encode(value).decode() if name == "options" else value for name, value in columns.items()
    ]


async def insert_endpoint(tx: Db, **columns: Any) -> Endpoint:
    """Insert one endpoint. The names in `columns` are interpolated into SQL, so they must be trusted."""
    values = ", ".join(f"${index}" for index in range(1, len(columns) + 1))
    query = f"insert into endpoints ({', '.join(columns)}) values ({values}) returning *"
    [row] = await tx.fetch(query, *_encode_values(columns))
    return decode_endpoint(row)


async def insert_endpoints(
    tx: Db, endpoints: Collection[Endpoint], start_offsets: Mapping[str, bytes]
) -> None:
    """Insert `endpoints` in one statement, so that the configuration's revision is incremented once.

    Each endpoint's `start_offsets` column is set from `start_offsets[endpoint.kind]`.
    """
    columns = """internal_id, id, kind, owner, url, origin, encrypted_credentials, policy_id, name, types,
        options, enabled, scope_review_required, version, start_offsets"""
    rows = [
        msgspec.structs.asdict(endpoint)
        | {
            "encrypted_credentials": f"\\x{endpoint.encrypted_credentials.hex()}",
            "start_offsets": f"\\x{start_offsets.get(endpoint.kind, b'').hex()}",
        }
        for endpoint in endpoints
    ]
    source = f"select {columns} from json_populate_recordset(null::endpoints, $1)"
    await tx.execute(f"insert into endpoints ({columns}) {source}", msgspec.json.encode(rows).decode())


async def update_endpoint(tx: Db, internal_id: str, **columns: Any) -> Endpoint:
    """Set `columns` and increment `version`. The names in `columns` are interpolated into SQL."""
    assignments = "".join(f", {name} = ${index}" for index, name in enumerate(columns, 2))
    query = f"update endpoints set version = version + 1{assignments} where internal_id = $1 returning *"
    [row] = await tx.fetch(query, internal_id, *_encode_values(columns))
    return decode_endpoint(row)


async def mark_deleted(tx: Db, endpoint: Endpoint) -> Endpoint:
    """Reduce the endpoint's row to a tombstone with no credentials, and remove its operator pause."""
    await pauses.remove_pause(tx, endpoint.internal_id)
    return await update_endpoint(
        tx, endpoint.internal_id, deleted=True, enabled=False, encrypted_credentials=b"", url=endpoint.origin
    )
