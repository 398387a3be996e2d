"""asyncio helpers for long-running tasks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import suppress
from itertools import batched

CHUNK_SIZE = 1000


async def run_until_first_completes(*awaitables: Awaitable[object]) -> None:
    """Run `awaitables` until one returns or raises, then cancel the others and wait for them.

    Unlike `asyncio.TaskGroup`, this function raises the first error without an ExceptionGroup. It also
    ignores errors that the other awaitables raise during their cancellation.
    """
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        completed_tasks = [task for task in tasks if task.done()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in completed_tasks:
        task.result()


async def wait_for_event(event: asyncio.Event, timeout_seconds: float) -> None:
    """Return when `event` is set, or after `timeout_seconds`."""
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_seconds)


async def iterate_chunks[T](items: Iterable[T]) -> AsyncIterator[tuple[T, ...]]:
    """Yield `items` in chunks of CHUNK_SIZE, and let other tasks run between the chunks.

    A loop that blocks the event loop for seconds would make a consumer miss its heartbeats.
    """
    for chunk in batched(items, CHUNK_SIZE, strict=False):
        yield chunk
        await asyncio.sleep(0)
