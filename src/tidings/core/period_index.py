"""An in-memory index of items by key and by end time (`until`)."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter
from typing import Protocol


class HasEndTime(Protocol):
    @property
    def until(self) -> int: ...


_get_end_time = attrgetter("until")


class PeriodIndex[K: Hashable, T: HasEndTime]:
    def __init__(self) -> None:
        self._buckets: dict[K, list[T]] = {}  # each list is sorted by `until`

    def add(self, keys: Iterable[K], item: T) -> None:
        for key in keys:
            insort(self._buckets.setdefault(key, []), item, key=_get_end_time)

    def remove(self, keys: Iterable[K], item: T) -> None:
        for key in keys:
            self._buckets[key].remove(item)

    def find(self, keys: Iterable[K], timestamp: int) -> Iterator[T]:
        """Yield the items under `keys` whose `until` is not before `timestamp`."""
        for key in keys:
            if bucket := self._buckets.get(key):
                for index in range(bisect_left(bucket, timestamp, key=_get_end_time), len(bucket)):
                    yield bucket[index]

    def find_before(self, key: K, timestamp: int) -> Iterable[T]:
        """Return the items under `key` whose `until` is before `timestamp`, latest first."""
        if not (bucket := self._buckets.get(key)):
            return ()
        return map(bucket.__getitem__, reversed(range(bisect_left(bucket, timestamp, key=_get_end_time))))
