"""Records the durations of named calls."""

import re
import statistics
import time
from collections import defaultdict


class Stopwatch:
    def __init__(self):
        self._durations = defaultdict(list)

    async def time_call(self, name, awaitable):
        started_at = time.perf_counter()
        result = await awaitable
        self._durations[name].append(time.perf_counter() - started_at)
        return result

    async def time_route(self, api, line, *ids, body=None, note="", **options):
        """Times a request. `line` is the route as declared, and `ids` are its path parameters."""
        method, path = re.sub(r"{\w+}", "{}", line).format(*ids).split()
        return await self.time_call(f"{line} {note}".strip(), api.request_json(method, path, body, **options))

    def assert_timed(self, names):
        """Fails unless each of `names` was timed, with or without a note, so that no new route is omitted."""
        untimed = [
            name
            for name in names
            if not any(f"{timed_name} ".startswith(f"{name} ") for timed_name in self._durations)
        ]
        assert not untimed, f"not timed: {untimed}"

    def get_median_milliseconds(self):
        return {name: statistics.median(durations) * 1000 for name, durations in self._durations.items()}
