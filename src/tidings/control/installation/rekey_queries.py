"""SQL for the values that are encrypted with the master key."""

from collections.abc import AsyncIterator, Mapping

import asyncpg

from tidings.core.config import Endpoint
from tidings.storage.config_loader import decode_endpoint
from tidings.storage.pool import Db

_BATCH_SIZE = 2000


async def count_secrets(db: Db) -> int:
    return int(await db.fetchval("select count(*) from endpoints where encrypted_credentials <> ''"))


async def iterate_secret_batches(db: Db) -> AsyncIterator[list[asyncpg.Record]]:
    query = """
        select internal_id, id, owner, encrypted_credentials from endpoints
        where encrypted_credentials <> '' and ($1::uuid is null or internal_id > $1)
        order by internal_id limit $2
    """
    last_id = None
    while rows := await db.fetch(query, last_id, _BATCH_SIZE):
        yield rows
        last_id = rows[-1]["internal_id"]


async def replace_credentials(tx: Db, ciphertexts: Mapping[str, bytes]) -> None:
    """Store `ciphertexts`, which is keyed by internal endpoint id.

    Endpoint versions are not incremented, because tenants see no change.
    """
    await tx.execute(
        """
        update endpoints e set encrypted_credentials = n.encrypted_credentials
        from unnest($1::uuid[], $2::bytea[]) n (internal_id, encrypted_credentials)
        where e.internal_id = n.internal_id
        """,
        list(ciphertexts),
        list(ciphertexts.values()),
    )


async def iterate_plaintext_url_batches(tx: Db) -> AsyncIterator[list[Endpoint]]:
    """Yield batches of the endpoints that have a plaintext URL.

    An endpoint matches if it has credentials and its `url` column differs from `origin`. If any endpoint
    matches, other configuration changes are blocked until `tx` ends.
    """
    condition = "url <> origin and encrypted_credentials <> ''"
    # If any endpoint matches, first take the lock that serializes configuration changes.
    await tx.execute(
        f"select from installation where exists (select from endpoints where {condition}) for update"
    )
    query = f"""select * from endpoints where {condition} and ($1::uuid is null or internal_id > $1)
        order by internal_id limit $2"""
    last_id = None
    while rows := await tx.fetch(query, last_id, _BATCH_SIZE):
        yield [decode_endpoint(row) for row in rows]
        last_id = rows[-1]["internal_id"]


async def replace_plaintext_urls(tx: Db, encrypted: Mapping[str, bytes]) -> None:
    """Store `encrypted`, and set each endpoint's `url` column to its origin.

    `encrypted` maps internal endpoint ids to encrypted credentials that include the full URL.
    """
    await replace_credentials(tx, encrypted)
    await tx.execute("update endpoints set url = origin where internal_id = any($1::uuid[])", list(encrypted))


async def replace_key_check(tx: Db, ciphertext: bytes) -> None:
    await tx.execute("update installation set key_check = $1", ciphertext)
