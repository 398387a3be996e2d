"""The `idempotency_keys` table. If a request issued a secret, its `response` is not stored."""

from typing import NamedTuple

from tidings.core.clock import DAY_MS
from tidings.storage.pool import Db

RESPONSE_TTL_MS = DAY_MS


class StoredRequest(NamedTuple):
    request_hash: bytes | None
    response: bytes | None


async def insert_key(
    tx: Db, owner: str, key: str, request: StoredRequest, mentioned_owner: str | None = None
) -> bool:
    """Insert `key`, or return False if it exists. Blocks while another transaction is inserting `key`."""
    query = """insert into idempotency_keys (owner, key, request_hash, response, mentioned_owner)
        values ($1, $2, $3, $4, $5) on conflict do nothing returning 1"""
    return bool(await tx.fetch(query, owner, key, *request, mentioned_owner))


async def get_request(db: Db, owner: str, key: str) -> StoredRequest | None:
    query = "select request_hash, response from idempotency_keys where owner = $1 and key = $2"
    row = await db.fetchrow(query, owner, key)
    return StoredRequest(*row) if row else None


async def delete_expired_keys(db: Db) -> None:
    """Delete keys older than `RESPONSE_TTL_MS`, except the keys of requests that issued a secret."""
    await db.execute(
        "delete from idempotency_keys where response is not null and created_at < now_ms() - $1",
        RESPONSE_TTL_MS,
    )
