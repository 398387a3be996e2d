"""Resolves the unique keys of a batch of records against the `unique_keys` table, with a bounded cache."""

from collections.abc import Sequence
from typing import Any

from tidings.core.cache import TwoGenerationCache
from tidings.core.errors import InvalidRecordError
from tidings.core.marker_index import Markers
from tidings.core.records import ParsedRecord, RecordOrigin, ReduceResult
from tidings.core.unique_keys import UNSET_FLAG, HistoryQuery, UniqueKeyTransaction
from tidings.pipeline.sequencer.parser import to_invalid_record_error
from tidings.storage import stream_state
from tidings.storage.pool import Pool

CACHE_SIZE = 50_000

Resolution = ParsedRecord[Any] | ReduceResult | InvalidRecordError


class UniqueKeyStore:
    """Inserts keys immediately instead of at a checkpoint, because all partitions share the keys."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # A key with a TTL is not cached: the cache entry could outlive the row, and would rarely be read.
        self._cache: TwoGenerationCache[bytes, bytes] = TwoGenerationCache(CACHE_SIZE)

    async def resolve_records(
        self, records: Sequence[tuple[ParsedRecord[Any], RecordOrigin]], markers: Markers
    ) -> list[Resolution]:
        """Store the new unique keys of `records`, and return each record's resolution.

        If all keys are cached, this method runs no query. If all uncached keys are new, it runs one query.
        These counts exclude history queries and TTL extensions.
        """
        loaded: dict[bytes, bytes] = {}
        verified_absent: set[bytes] = set()
        history: dict[HistoryQuery, bool] = {}

        def get_known_value(key: bytes) -> bytes | None:
            return loaded[key] if key in loaded else self._cache.get(key)

        while True:
            transaction = UniqueKeyTransaction(markers, get_known_value, history)
            resolutions = [_resolve_record(transaction, parsed, origin) for parsed, origin in records]
            if transaction.pending_queries:
                for query in transaction.pending_queries:
                    history[query] = await stream_state.has_accepted_record(self._pool, query)
                continue
            if not transaction.inserts and transaction.assumed_absent <= verified_absent:
                break
            conflicting_rows = await stream_state.insert_unique_keys(
                self._pool, transaction.inserts, transaction.assumed_absent
            )
            self._cache_permanent_keys(conflicting_rows or transaction.inserts)
            if not conflicting_rows:
                break
            loaded |= {key: value for key, (value, _) in conflicting_rows.items()}
            verified_absent |= transaction.assumed_absent
        for name in transaction.unset_flags - transaction.inserts.keys():
            self._cache.put(name, UNSET_FLAG)
        if transaction.extensions:
            await stream_state.extend_unique_keys(self._pool, transaction.extensions)
        return resolutions

    def _cache_permanent_keys(self, rows: stream_state.UniqueKeyRows) -> None:
        for key, (value, expires_at) in rows.items():
            if expires_at is None:
                self._cache.put(key, value)


def _resolve_record(
    transaction: UniqueKeyTransaction, parsed: ParsedRecord[Any], origin: RecordOrigin
) -> Resolution:
    try:
        return (
            parsed.resolve_unique_keys(transaction, parsed, origin) if parsed.resolve_unique_keys else parsed
        )
    except Exception as error:
        return to_invalid_record_error(error)
