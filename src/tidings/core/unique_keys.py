"""Unique keys: a key-value store that all partitions share. A key is never overwritten."""

from collections.abc import Callable
from typing import NamedTuple

from tidings.core.marker_index import Markers

UNSET_FLAG = b""


class HistoryQuery(NamedTuple):
    """Asks whether a record of any of `subjects` was accepted in the open interval (`after`, `before`)."""

    kind: str
    owner: str
    subjects: tuple[str, ...]
    after: int
    before: int


class UniqueKeyTransaction:
    """An optimistic, in-memory transaction on the unique keys for one batch of records.

    If `lookup` returns None for a name, the transaction assumes that the name is absent. If a query is not in
    `history`, the transaction assumes that its result is False. The caller verifies these assumptions, and
    repeats the batch if any is wrong.
    """

    def __init__(
        self, markers: Markers, lookup: Callable[[bytes], bytes | None], history: dict[HistoryQuery, bool]
    ) -> None:
        self.markers = markers
        self.assumed_absent: set[bytes] = set()
        self.pending_queries: set[HistoryQuery] = set()
        self.inserts: dict[bytes, tuple[bytes, int | None]] = {}  # name -> (value, expires_at)
        self.extensions: dict[bytes, int] = {}  # name -> expires_at
        self.unset_flags: set[bytes] = set()  # flags found absent; the caller may cache them as UNSET_FLAG
        self._lookup, self._history = lookup, history

    def get_value(self, name: bytes) -> bytes | None:
        if name in self.inserts:
            return self.inserts[name][0]
        if (value := self._lookup(name)) is None:
            self.assumed_absent.add(name)
        return value

    def insert_if_absent(self, name: bytes, value: bytes, expires_at: int | None = None) -> None:
        if self.get_value(name) is None:
            self.inserts[name] = value, expires_at

    def is_flag_set(self, name: bytes) -> bool:
        """Return True if the flag `name` is set.

        A False result can come from the cache, and is stale if another process has since set the flag.
        """
        if (value := self.get_value(name)) is None:
            self.unset_flags.add(name)
        return bool(value)

    def set_flag(self, name: bytes) -> None:
        if not self.get_value(name):
            self.assumed_absent.add(name)
            self.inserts[name] = b"1", None

    def extend_expiry(self, name: bytes, expires_at: int) -> None:
        self.extensions[name] = max(expires_at, self.extensions.get(name, 0))

    def has_history(self, query: HistoryQuery) -> bool:
        """Return the result of `query`.

        If the result is unknown, add `query` to `pending_queries` and return False.
        """
        if query not in self._history:
            self.pending_queries.add(query)
        return self._history.get(query, False)
