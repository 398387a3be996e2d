"""Limits how many of a pool's connections one client holds at once."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Any, cast

from tidings.storage.pool import Connection, Pool


class _LimitedPool:
    def __init__(self, pool: Pool, semaphore: asyncio.Semaphore) -> None:
        self._pool, self._semaphore = pool, semaphore
        self._connection_count = 0

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Connection]:
        # Skip the semaphore if this object already holds a connection, because a second wait could deadlock.
        async with nullcontext() if self._connection_count else self._semaphore:
            self._connection_count += 1
            try:
                async with self._pool.acquire() as connection:
                    yield connection
            finally:
                self._connection_count -= 1

    async def expire_connections(self) -> None:
        await self._pool.expire_connections()

    def __getattr__(self, method_name: str) -> Callable[..., Awaitable[Any]]:
        """Return a query method, such as `execute` or `fetch`, that runs on a connection from `acquire`."""

        async def run_query(*args: Any, **kwargs: Any) -> Any:
            async with self.acquire() as connection:
                return await getattr(connection, method_name)(*args, **kwargs)

        return run_query


def limit_pool(pool: Pool, semaphore: asyncio.Semaphore) -> Pool:
    """Return a wrapper of `pool` for one request or task.

    The wrapper holds one permit of `semaphore` while it uses any connection, and none while it is idle.
    """
    return cast("Pool", _LimitedPool(pool, semaphore))
