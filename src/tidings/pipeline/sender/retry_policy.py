"""Maps the result of an attempt to a retry decision and to an outcome for the scheduler.

The retry delays are defined in each kind's `kinds/*/kind.py`, and `Settings.retry_delays` overrides them.
An endpoint's `retry_delays` option overrides both.
"""

from collections.abc import Sequence
from http import HTTPStatus

from tidings.core.events import State, Trigger
from tidings.core.kind import Kind
from tidings.egress import retry_after
from tidings.egress.client import SendResult
from tidings.pipeline.sender.scheduler.outcome import Outcome

JITTER = 0.2
SLOW_FAILURE_SECONDS = 2.0
MAX_HOLD_SECONDS = 60.0

_OVERLOAD_STATUSES = {HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT}


def is_success(result: SendResult) -> bool:
    return result.status is not None and 200 <= result.status < 300


def get_outcome(result: SendResult, duration_seconds: float) -> Outcome:
    """Classify `result`. A 5xx slower than SLOW_FAILURE_SECONDS is UNANSWERED, like a timeout."""
    status = result.status
    if status is None or (status >= 500 and duration_seconds > SLOW_FAILURE_SECONDS):
        return Outcome.UNANSWERED
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return Outcome.THROTTLED
    return Outcome.OVERLOADED if status in _OVERLOAD_STATUSES else Outcome.ANSWERED


def get_retry_after_ms(kind: Kind, result: SendResult, now: int) -> int:
    """Return the delay in the `Retry-After` header.

    Returns 0 if the header is absent or invalid, or if `kind` ignores the header for `result.status`.
    """
    if result.status is not None and result.retry_after and kind.honours_retry_after(result.status):
        return retry_after.parse_delay_ms(result.retry_after, now) or 0
    return 0


def get_hold_seconds(kind: Kind, result: SendResult, now: int) -> float:
    """Return how long the endpoint's other deliveries must wait after `result`."""
    if result.status == HTTPStatus.TOO_MANY_REQUESTS and not kind.has_fixed_schedule:
        return min(get_retry_after_ms(kind, result, now) / 1000, MAX_HOLD_SECONDS)
    return 0.0


def get_retry_decision(
    kind: Kind,
    trigger: Trigger,
    attempt_count: int,
    result: SendResult,
    now: int,
    jitter_fraction: float,
    endpoint_delays: Sequence[float] | None = None,
) -> tuple[State, str | None, int | None]:
    """Return the delivery's new state, a reason, and the next attempt's time.

    The reason is None unless the state is "dead". `jitter_fraction` is a random number between 0 and 1.
    `endpoint_delays` replaces `kind.retry_delays` unless it is None.
    """
    if is_success(result):
        return "delivered", None, None
    if not _is_retryable(kind, trigger, result):
        return "dead", "not_retried", None
    delays = kind.retry_delays if endpoint_delays is None else endpoint_delays
    if attempt_count > len(delays):
        return "dead", "attempts_exhausted", None
    wait_ms = round(delays[attempt_count - 1] * 1000 * (1 + JITTER * jitter_fraction))
    return "pending", None, now + max(wait_ms, get_retry_after_ms(kind, result, now))


def _is_retryable(kind: Kind, trigger: Trigger, result: SendResult) -> bool:
    if trigger == "ping" and not kind.retries_test_events:
        return False
    if result.status is not None:
        return kind.is_retryable_status(result.status)
    return result.failure != "private_address" or kind.retries_private_addresses
