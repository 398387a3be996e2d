"""The timeouts of publish requests, which share one timer."""

import asyncio
from time import monotonic

import pytest

from tidings.core.errors import UnavailableError
from tidings.kafka.publisher import AckTimeouts

TIMEOUT_SECONDS = 0.05


async def test_each_pending_future_fails_only_after_its_own_timeout():
    timeouts = AckTimeouts(TIMEOUT_SECONDS)

    async def measure_seconds_until_failure(delay_seconds):
        await asyncio.sleep(delay_seconds)
        started_at = monotonic()
        timeouts.add_future(future := asyncio.Future())
        with pytest.raises(UnavailableError, match=r"timed out after 0\.05 s\. The records may still be"):
            await future
        return monotonic() - started_at

    async with asyncio.timeout(30):
        for _ in range(2):  # the second round starts with no timer
            timeouts.add_future(acked := asyncio.Future())
            timeouts.add_future(cancelled := asyncio.Future())
            acked.set_result(None)
            cancelled.cancel()
            durations = await asyncio.gather(*map(measure_seconds_until_failure, (0, 0.02, 0.04)))
            assert min(durations) >= TIMEOUT_SECONDS
