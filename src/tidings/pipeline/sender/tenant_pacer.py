"""Limits the requests that one tenant starts in each iteration of the event loop.

A Kafka fetch or a configuration poll takes several iterations. Without this limit, one tenant could start
hundreds of requests in each of those iterations. Every such iteration would delay other tenants' deliveries.
"""

import asyncio
from collections import deque

MAX_STARTS_PER_ITERATION = 16
MAX_REPLAY_STARTS_PER_ITERATION = 2  # a lower limit, because a replay can run for hours


class TenantPacer:
    def __init__(self, max_starts: int = MAX_STARTS_PER_ITERATION) -> None:
        self._max_starts = max_starts
        self._start_counts: dict[str, int] = {}  # by tenant; cleared only in iterations that have waiters
        self._waiters: dict[str, deque[asyncio.Future[None]]] = {}

    def try_acquire(self, tenant: str, has_waited: bool) -> bool:
        """If a request of `tenant` may start now, increment the tenant's start count and return True.

        While `tenant` has waiters, a request may start only if `has_waited` is True.
        """
        start_count = self._start_counts.get(tenant, 0)
        if start_count >= self._max_starts or (not has_waited and tenant in self._waiters):
            return False
        self._start_counts[tenant] = start_count + 1
        return True

    async def wait_for_turn(self, tenant: str) -> None:
        """Wait in FIFO order for a later iteration. The caller must then call `try_acquire` again."""
        loop = asyncio.get_running_loop()
        if not self._waiters:
            loop.call_soon(self._wake_waiters)
        waiter = loop.create_future()
        self._waiters.setdefault(tenant, deque()).append(waiter)
        await waiter

    def _wake_waiters(self) -> None:
        self._start_counts.clear()
        for tenant, waiters in list(self._waiters.items()):
            # Delete an empty queue one iteration late, so that new requests cannot overtake woken waiters.
            if not waiters:
                del self._waiters[tenant]
            for _ in range(min(len(waiters), self._max_starts)):
                if not (waiter := waiters.popleft()).cancelled():
                    waiter.set_result(None)
        if self._waiters:
            asyncio.get_running_loop().call_soon(self._wake_waiters)
