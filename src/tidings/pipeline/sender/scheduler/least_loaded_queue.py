"""A priority queue whose members change priority in constant time."""

from collections import OrderedDict


class LeastLoadedQueue[T]:
    """Orders members by load, lowest first. Members of equal load are in FIFO order."""

    __slots__ = ("_by_load", "loads")

    def __init__(self) -> None:
        self.loads: dict[T, int] = {}
        self._by_load: dict[int, OrderedDict[T, None]] = {}

    def put(self, member: T, load: int) -> None:
        if (previous_load := self.loads.get(member)) != load:
            if previous_load is not None:
                self.discard(member)
            self.loads[member] = load
            if (members := self._by_load.get(load)) is None:
                members = self._by_load[load] = OrderedDict()
            members[member] = None

    def discard(self, member: T) -> None:
        if (load := self.loads.pop(member, None)) is not None:
            members = self._by_load[load]
            del members[member]
            if not members:
                del self._by_load[load]

    def peek(self) -> T:
        """Return the first member. The queue must not be empty."""
        return next(iter(self._by_load[min(self._by_load)]))
