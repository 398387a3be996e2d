"""An endpoint's failure counters and health transitions.

A transition emits an operational event or disables the endpoint.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from tidings.core.clock import HOUR_MS
from tidings.core.events import Attempt, DeliveryUpdate

HealthTransition = Literal["failing", "recovered", "disabled"]
DisabledReason = Literal["gone", "too_many_dead_deliveries", "failing_too_long"]

FAILING_ATTEMPT_THRESHOLD = 4
# `failing_since` is reset if two consecutive attempts are further apart than this interval. The interval
# exceeds every default retry delay.
MAX_FAILURE_GAP_MS = 30 * HOUR_MS


@dataclass(frozen=True)
class DisableRule:
    """The conditions for disabling an endpoint. Any one condition suffices. By default, none is set."""

    max_dead_deliveries: int | None = None
    max_failure_duration_ms: int | None = None
    status_codes: Container[int | None] = ()

    def find_reason(self, status: int | None, dead_count: int, duration_ms: int) -> DisabledReason | None:
        """Return why a failed attempt with `status` disables the endpoint, or None if it does not."""
        if status in self.status_codes:
            return "gone"
        if self.max_dead_deliveries and dead_count >= self.max_dead_deliveries:
            return "too_many_dead_deliveries"
        if self.max_failure_duration_ms and duration_ms >= self.max_failure_duration_ms:
            return "failing_too_long"
        return None


class Health(Struct, kw_only=True, gc=False):
    generation: int = 0
    consecutive_dead_deliveries: int = 0
    consecutive_failed_attempts: int = 0
    failing_since: int | None = None
    failing_notified: bool = False  # True between the "failing" and "recovered" transitions
    disabled: bool = False
    last_attempt_at: int | None = None
    last_status: int | None = None
    last_error: str | None = None
    # The latest end time of any attempt that was recorded. When the sender rereads the `attempts` topic, it
    # skips the attempts that ended at or before this time, so that no attempt is counted twice.
    counted_until: int = 0
    disabled_reason: DisabledReason | None = None  # None unless `disabled` is True

    def record_attempt(
        self, update: DeliveryUpdate, attempt: Attempt, rule: DisableRule
    ) -> HealthTransition | None:
        """Update the counters with `attempt`, and return the transition that `attempt` causes, if any.

        Each transition is returned at most once per period of failure. The failure counters ignore `attempt`
        if the endpoint is already disabled, or if `update.generation` is older than `self.generation`.
        """
        self.counted_until = max(self.counted_until, update.at + attempt.duration_ms)
        if self.last_attempt_at is not None and update.at - self.last_attempt_at > MAX_FAILURE_GAP_MS:
            self.failing_since = None
        self.last_attempt_at, self.last_status, self.last_error = update.at, attempt.status, attempt.error
        if update.generation > self.generation:
            self.generation = update.generation
            self.disabled = self.failing_notified = False
            self.consecutive_dead_deliveries = self.consecutive_failed_attempts = 0
            self.failing_since = self.disabled_reason = None
        if self.disabled or update.generation < self.generation:
            return None
        if update.state == "delivered":
            return self._record_success(update)
        return self._record_failure(update, attempt, rule)

    def _record_success(self, update: DeliveryUpdate) -> HealthTransition | None:
        self.consecutive_dead_deliveries = self.consecutive_failed_attempts = 0
        self.failing_since = None
        if self.failing_notified and not update.is_operational:
            self.failing_notified = False
            return "recovered"
        return None

    def _record_failure(
        self, update: DeliveryUpdate, attempt: Attempt, rule: DisableRule
    ) -> HealthTransition | None:
        is_last_attempt = update.state == "dead"
        self.consecutive_dead_deliveries += is_last_attempt
        self.consecutive_failed_attempts += 1
        if self.failing_since is None:
            self.failing_since = update.at
        duration_ms = update.at - self.failing_since
        if reason := rule.find_reason(attempt.status, self.consecutive_dead_deliveries, duration_ms):
            self.disabled, self.disabled_reason = True, reason
            return "disabled"
        # The endpoint is not failing if other deliveries succeeded between this delivery's attempts.
        is_persistent = self.consecutive_failed_attempts >= update.attempts and (
            is_last_attempt or update.attempts >= FAILING_ATTEMPT_THRESHOLD
        )
        if is_persistent and not self.failing_notified and not update.is_operational:
            self.failing_notified = True
            return "failing"
        return None
