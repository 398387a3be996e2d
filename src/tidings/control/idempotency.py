"""Implements `Idempotency-Key`, so that a repeated request creates nothing new.

A function that creates a resource calls `claim_key` in the same transaction. The idempotency key is
therefore stored if and only if the transaction commits. If concurrent requests have the same key, the table's
primary key lets only one of them commit.

A repeated request always raises an error. Either `claim_key` raises it, or an earlier check fails because of
the first request's changes. The HTTP layer then responds with the result of `get_stored_response`.
"""

import re
from uuid import UUID

import msgspec

from tidings.control.auth.principals import Caller
from tidings.core.errors import ConflictError, RequestError
from tidings.core.ids import hash_parts
from tidings.storage import idempotency_keys
from tidings.storage.idempotency_keys import StoredRequest
from tidings.storage.pool import Db

MAX_KEY_LENGTH = 255
# The operator's routes store idempotency keys under this owner name. It cannot equal a tenant's owner name,
# because those names all contain a colon.
OPERATOR_OWNER = "operator"

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def parse_key(text: str) -> str | None:
    """Validate the header value `text`, and return the key, or None if `text` is empty.

    A key that is a UUID is converted to lower case.
    """
    if len(text) > MAX_KEY_LENGTH or not text.isprintable():
        raise RequestError(
            "INVALID_REQUEST", f"`Idempotency-Key` must be at most {MAX_KEY_LENGTH} printable characters."
        )
    return text.lower() if _UUID.fullmatch(text) else text or None


def require_uuid_key(caller: Caller) -> None:
    if not _UUID.fullmatch(caller.idempotency_key or ""):
        raise RequestError("IDEMPOTENCY_REQUIRED", "Issuing a secret needs a new UUID in `Idempotency-Key`.")


async def claim_key(
    caller: Caller, tx: Db, response: object = None, mentioned_owner: str | None = None
) -> None:
    """Store `caller.idempotency_key`, if set, in `tx`. Raise `ConflictError` if it is already stored.

    `response` is stored for repeated requests. Omit `response` if it contains a secret; a repeated request
    then fails with SECRET_ALREADY_ISSUED. If an operator's `response` names a tenant, pass that tenant as
    `mentioned_owner`, so that erasing the tenant deletes the stored response.
    """
    if caller.idempotency_key is None:
        return
    owner, key = _get_primary_key(caller, caller.idempotency_key)
    request = StoredRequest(None, None)
    if response is not None:
        request = StoredRequest(caller.request_hash, msgspec.json.encode(response))
    if not await idempotency_keys.insert_key(tx, owner, key, request, mentioned_owner):
        raise _build_conflict(await idempotency_keys.get_request(tx, owner, key))


async def get_stored_response(caller: Caller) -> bytes | None:
    """Return the JSON response of the first request that had `caller.idempotency_key`.

    Return None if the key is absent or unused. Also return None if `caller` is neither the operator nor
    authorized for an owner. Raise `ConflictError` if the first request issued a secret or differs from the
    current request.
    """
    if caller.idempotency_key is None or not (caller.authorized_owner or caller.is_operator):
        return None
    stored = await idempotency_keys.get_request(
        caller.runtime.pool, *_get_primary_key(caller, caller.idempotency_key)
    )
    if stored is None:
        return None
    if stored.response is None or stored.request_hash != caller.request_hash:
        raise _build_conflict(stored)
    return stored.response


def build_key_reused_error() -> ConflictError:
    return ConflictError(
        "IDEMPOTENCY_KEY_REUSED", "That `Idempotency-Key` was used for a different request. Send a new key."
    )


def _build_conflict(stored: StoredRequest | None) -> ConflictError:
    if stored is not None and stored.response is None:
        return ConflictError(
            "SECRET_ALREADY_ISSUED",
            "That `Idempotency-Key` has already issued a secret. To issue another, send a new key.",
        )
    return build_key_reused_error()


def _get_primary_key(caller: Caller, key: str) -> tuple[str, str]:
    """Return the values of the `owner` and `key` columns. A `key` that is not a UUID is hashed to a UUID."""
    key_uuid = key if _UUID.fullmatch(key) else str(UUID(bytes=hash_parts("idempotency_key", key)))
    return caller.authorized_owner or OPERATOR_OWNER, key_uuid
