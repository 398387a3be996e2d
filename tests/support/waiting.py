"""Polling for a condition, in place of fixed sleeps."""

import asyncio
import inspect
import time

DEFAULT_TIMEOUT_SECONDS = 60


async def wait_until(condition, timeout=DEFAULT_TIMEOUT_SECONDS, interval=0.05):
    """Returns the first truthy result of `condition`, which may be async. The durations are in seconds."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"condition still returns {result!r} after {timeout} s"
        await asyncio.sleep(interval)
