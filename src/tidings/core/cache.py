"""A size-bounded cache of recently written entries."""


class TwoGenerationCache[K, V]:
    """Retains the most recently written entries, up to a total weight of about twice `generation_weight`.

    Eviction discards the whole older generation, and reads do not affect eviction. This cache is on the
    per-event path, where cachetools' LRU and FIFO caches are about three times slower.
    """

    def __init__(self, generation_weight: int) -> None:
        self._generation_weight = self._remaining_weight = generation_weight
        self._current: dict[K, V] = {}
        self._previous: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        value = self._current.get(key)
        return self._previous.get(key) if value is None else value

    def put(self, key: K, value: V, weight: int = 1) -> None:
        if self._remaining_weight <= 0:
            self._previous, self._current = self._current, {}
            self._remaining_weight = self._generation_weight
        self._current[key] = value
        self._remaining_weight -= weight
