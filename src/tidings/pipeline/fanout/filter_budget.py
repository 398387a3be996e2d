"""Limits the CPU time that one tenant's filters may take from the fan-out's main consumer."""

from collections.abc import Iterable
from time import monotonic, thread_time

from tidings.core.cache import TwoGenerationCache
from tidings.core.routing import FilterResult

# A token bucket for each tenant, in seconds of CPU time.
CAPACITY_SECONDS = 0.02
REFILL_RATE = 0.1  # seconds of CPU time per second
# The filter CPU time per event that is not deducted from the bucket. The preceding stage, the sequencer, also
# spends this much time on each event, so this allowance cannot make the fan-out the bottleneck.
FREE_SECONDS_PER_EVENT = 20e-6
MAX_TRACKED_TENANTS = 10_000


class FilterBudget:
    def __init__(self) -> None:
        # Each tenant's balance in seconds, and the monotonic time at which it was computed.
        self._balances = TwoGenerationCache[str, tuple[float, float]](MAX_TRACKED_TENANTS)

    def collect_results(self, tenant: str, results: Iterable[FilterResult]) -> list[FilterResult] | None:
        """Consume the lazy `results` of one event. Return None instead if `tenant` runs out of budget.

        The budget is checked after each filter, so it can be exceeded by the cost of one filter.
        """
        now = monotonic()
        balance, updated_at = self._balances.get(tenant) or (CAPACITY_SECONDS, now)
        balance = min(balance + (now - updated_at) * REFILL_RATE, CAPACITY_SECONDS)
        if balance <= 0:
            return None
        started_at = thread_time() + FREE_SECONDS_PER_EVENT
        collected: list[FilterResult] = []
        is_complete = False
        # `monotonic` is far cheaper to call than `thread_time`, so the loop checks it first. CPU time cannot
        # exceed elapsed time, so the budget cannot run out before this deadline.
        wall_deadline = now + balance
        for result in results:
            if monotonic() > wall_deadline and thread_time() - started_at > balance:
                break
            collected.append(result)
        else:
            is_complete = True
        if (elapsed := thread_time() - started_at) > 0:
            self._balances.put(tenant, (balance - elapsed, now))
        return collected if is_complete else None
