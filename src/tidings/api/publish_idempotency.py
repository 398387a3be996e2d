"""Implements `Idempotency-Key` for publishing, with no database write.

If a record has no id, its id is derived from the idempotency key. A retry therefore has the same record ids,
and the sequencer deduplicates the records. Deduplication works across API processes. It also works if the
first request returned 503 but its records reached Kafka.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from uuid import UUID

from tidings.control.idempotency import build_key_reused_error
from tidings.core import clock
from tidings.core.cache import TwoGenerationCache
from tidings.core.ids import hash_parts
from tidings.storage.idempotency_keys import RESPONSE_TTL_MS

KEY_CACHE_SIZE = 20_000


def derive_record_ids(idempotency_key: str, values: Iterable[bytes]) -> list[str]:
    """Return one UUID per record in `values`, hashed from `idempotency_key`, its index and its content.

    The content is included so that reusing a key never makes a different record look like a duplicate.
    """
    return [
        str(UUID(bytes=sha256(f"{idempotency_key}\n{index}\n".encode() + value).digest()[:16], version=8))
        for index, value in enumerate(values)
    ]


class IdempotencyKeyCache:
    """Detects the reuse of a recent idempotency key for different records.

    The cache is in memory, so reuse is detected only by the process that served the first request.
    """

    def __init__(self) -> None:
        # Each value is `(hash of the request's record ids, expiry time in milliseconds)`.
        self._entries_by_scoped_key = TwoGenerationCache[bytes, tuple[bytes, int]](KEY_CACHE_SIZE)

    def check_request(self, scoped_key: bytes, record_ids: Sequence[str]) -> None:
        """Raise `ConflictError` if `scoped_key` was recently used with different `record_ids`.

        `scoped_key` is a hash of the client id, the policy id, the kind and the idempotency key.
        """
        if entry := self._entries_by_scoped_key.get(scoped_key):
            request_hash, expires_at = entry
            if clock.get_time_ms() < expires_at and request_hash != hash_parts(*record_ids):
                raise build_key_reused_error()

    def add_request(self, scoped_key: bytes, record_ids: Sequence[str]) -> None:
        self._entries_by_scoped_key.put(
            scoped_key, (hash_parts(*record_ids), clock.get_time_ms() + RESPONSE_TTL_MS)
        )
