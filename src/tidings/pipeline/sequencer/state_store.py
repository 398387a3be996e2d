"""Stream states: a bounded write-back cache over the `stream_state` table."""

from collections.abc import Collection

from tidings.core.cache import TwoGenerationCache
from tidings.pipeline.stage import SnapshotWriter
from tidings.storage import stream_state
from tidings.storage.checkpoints import Assignment
from tidings.storage.pool import Connection, Pool

MAX_CACHE_BYTES = 24 * 1024 * 1024
_ENTRY_OVERHEAD_BYTES = 150


class StateStore:
    def __init__(self, pool: Pool, assignment: Assignment) -> None:
        self._pool, self._assignment = pool, assignment
        self._cache: TwoGenerationCache[bytes, bytes] = TwoGenerationCache(MAX_CACHE_BYTES)
        # Uncommitted states are kept outside the cache, so that they cannot be evicted. `_unsaved` collects
        # states for the next snapshot, and `_saving` is the snapshot being committed.
        self._unsaved: dict[bytes, bytes] = {}
        self._saving: dict[bytes, bytes] = {}

    async def load_states(self, keys: Collection[bytes]) -> dict[bytes, bytes]:
        states = {
            key: state
            for key in keys
            if (state := self._unsaved.get(key) or self._saving.get(key) or self._cache.get(key))
        }
        if len(states) < len(keys):
            # The assignment fences this read. Without fencing, the read could return a later owner's state,
            # and the records would get wrong sequence numbers.
            states |= await stream_state.load_states(
                self._pool, [key for key in keys if key not in states], self._assignment
            )
        return states

    def put_state(self, key: bytes, state: bytes) -> None:
        self._unsaved[key] = state

    def take_snapshot(self) -> SnapshotWriter | None:
        self._saving, self._unsaved = self._unsaved, {}

        async def write_states(tx: Connection) -> None:
            await stream_state.save_states(tx, self._saving.items())

        return write_states if self._saving else None

    def on_checkpoint_committed(self) -> None:
        for key, state in self._saving.items():
            self._cache.put(key, state, len(state) + _ENTRY_OVERHEAD_BYTES)
        self._saving = {}
