"""Rate-limits configuration changes, test events, resends and replays.

Each owner (a project, an organization or an enterprise) has one token bucket.
"""

from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

from tidings.core.errors import RequestError

BURST_REQUESTS = 200
REQUESTS_PER_SECOND = 10
MAX_BUCKETS = 10_000


class RateLimitedError(RequestError):
    status = 429


class RateLimiter:
    """Keeps the `MAX_BUCKETS` most recently used buckets. After an eviction, the owner gets a full bucket."""

    def __init__(self, get_time: Callable[[], float] = monotonic) -> None:
        self._get_time = get_time
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()  # (tokens, refilled_at)

    def consume_token(self, owner: str) -> None:
        """Take a token from the bucket of `owner`. Raises `RateLimitedError` if no whole token remains."""
        now = self._get_time()
        tokens, refilled_at = self._buckets.pop(owner, (BURST_REQUESTS, now))
        tokens = min(BURST_REQUESTS, tokens + (now - refilled_at) * REQUESTS_PER_SECOND)
        self._buckets[owner] = (tokens - 1 if tokens >= 1 else tokens, now)
        if len(self._buckets) > MAX_BUCKETS:
            self._buckets.popitem(last=False)
        if tokens < 1:
            raise RateLimitedError(
                "RATE_LIMITED",
                f"Too many changes, tests or resends. The limit is {BURST_REQUESTS} at once, "
                f"then {REQUESTS_PER_SECOND} a second.",
            )
