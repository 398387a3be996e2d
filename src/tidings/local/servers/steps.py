"""Cooperative tasks: generators that yield while they wait for a child process.

The tasks run concurrently in the calling thread, so KeyboardInterrupt unwinds all of them. Unlike asyncio
tasks, they can be started from synchronous code even if the calling thread is running an event loop.
"""

import time
from collections.abc import Generator
from contextlib import ExitStack, closing

Steps = Generator[None]

_POLL_INTERVAL_SECONDS = 0.03


def interleave_steps(*tasks: Steps) -> Steps:
    """Advance `tasks` round-robin. If a task raises, close the other tasks."""
    with ExitStack() as stack:
        pending_tasks = [stack.enter_context(closing(task)) for task in tasks]
        while pending_tasks := [task for task in pending_tasks if next(task, True) is None]:
            yield


def run_steps(*tasks: Steps) -> None:
    """Run `tasks` concurrently, and block until all have finished."""
    with closing(interleave_steps(*tasks)) as steps:
        for _ in steps:
            time.sleep(_POLL_INTERVAL_SECONDS)
