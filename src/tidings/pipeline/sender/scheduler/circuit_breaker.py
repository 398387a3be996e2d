"""Detects an unresponsive receiver. `fair_scheduler` then limits the receiver's endpoint to probe slots."""

from dataclasses import dataclass
from math import inf

from tidings.pipeline.sender.scheduler.outcome import Outcome


@dataclass(slots=True, eq=False)
class CircuitBreaker:
    """Opens when a request ends unanswered, unless the receiver answered another request in the meantime.

    Here, "answered" includes the outcomes OVERLOADED and THROTTLED. Any answered request closes the breaker.
    """

    failure_count: int = 0  # unanswered requests that started after `answered_at`
    answered_at: float = -inf

    @property
    def is_open(self) -> bool:
        return self.failure_count > 0

    def record_end(self, outcome: Outcome, started_at: float, now: float) -> None:
        if outcome is Outcome.UNANSWERED:
            self.failure_count += self.answered_at < started_at
        elif outcome is not Outcome.NOT_SENT:
            self.failure_count, self.answered_at = 0, now
