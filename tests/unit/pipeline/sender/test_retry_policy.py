"""The retry decision and the scheduler outcome for each result of an attempt."""

import pytest

from tests.support.factories import NOW
from tidings.core.clock import DAY_MS, SECOND_MS
from tidings.egress.client import SendResult
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.payments.kind import PAYMENTS
from tidings.pipeline.sender.retry_policy import get_hold_seconds, get_outcome, get_retry_decision
from tidings.pipeline.sender.scheduler.outcome import Outcome

PRIVATE_ADDRESS_RESULT = SendResult(failure="private_address")


def get_retry_delay_ms(kind, result, attempt_count=1, jitter_fraction=0):
    state, reason, next_at = get_retry_decision(kind, "event", attempt_count, result, NOW, jitter_fraction)
    assert (state, reason) == ("pending", None)
    return next_at - NOW


@pytest.mark.parametrize("status", [200, 204, 299])
def test_any_2xx_acknowledges_even_the_last_attempt(status):
    assert get_retry_decision(PAYMENTS, "event", 8, SendResult(status), NOW, 0) == ("delivered", None, None)


@pytest.mark.parametrize(
    "result",
    [
        *map(SendResult, (199, 300, 302, 400, 410, 500)),
        SendResult(failure="timeout"),
        SendResult(failure="error"),
        PRIVATE_ADDRESS_RESULT,
    ],
)
def test_a_payment_is_retried_after_any_failure(result):
    assert get_retry_delay_ms(PAYMENTS, result) == 10 * SECOND_MS


def test_a_payment_waits_four_times_longer_each_time_and_ends_after_eight_attempts():
    delays_seconds = [
        get_retry_delay_ms(PAYMENTS, SendResult(500), attempt_count) // SECOND_MS
        for attempt_count in range(1, 8)
    ]
    assert delays_seconds == [10, 40, 160, 640, 2560, 10240, 40960]
    last_decision = get_retry_decision(PAYMENTS, "event", 8, SendResult(429, retry_after="5"), NOW, 0)
    assert last_decision == ("dead", "attempts_exhausted", None)


def test_jitter_adds_up_to_20_percent():
    assert [
        get_retry_delay_ms(PAYMENTS, SendResult(500), jitter_fraction=jitter_fraction)
        for jitter_fraction in (0, 0.5, 1)
    ] == [
        10_000,
        11_000,
        12_000,
    ]


@pytest.mark.parametrize(
    ("kind", "status", "header", "expected"),
    [
        (PAYMENTS, 429, "120", 120 * SECOND_MS),
        (PAYMENTS, 503, "Fri, 16 Oct 2026 20:05:00 GMT", 300 * SECOND_MS),
        (PAYMENTS, 429, "9999999", DAY_MS),
        (PAYMENTS, 429, "1", 10 * SECOND_MS),
        (PAYMENTS, 429, "soon", 10 * SECOND_MS),
        (PAYMENTS, 500, "120", 10 * SECOND_MS),
        (AUDIT, 429, "120", 10 * SECOND_MS),
        (MESSAGES, 500, "120", 120 * SECOND_MS),
    ],
)
def test_retry_after_only_increases_the_delay_and_only_for_supported_statuses(kind, status, header, expected):
    assert get_retry_delay_ms(kind, SendResult(status, retry_after=header)) == expected


@pytest.mark.parametrize(
    ("kind", "trigger", "result", "is_retried"),
    [
        (PAYMENTS, "ping", SendResult(500), True),
        (AUDIT, "ping", SendResult(500), False),
        (AUDIT, "event", SendResult(408), True),
        (AUDIT, "event", SendResult(failure="timeout"), True),
        (AUDIT, "event", SendResult(302), False),
        (AUDIT, "event", SendResult(401), False),
        (AUDIT, "event", PRIVATE_ADDRESS_RESULT, False),
        (MESSAGES, "event", SendResult(401), True),
        (MESSAGES, "event", SendResult(410), False),
    ],
)
def test_each_kind_defines_which_failures_are_not_retried(kind, trigger, result, is_retried):
    expected = ("pending", None) if is_retried else ("dead", "not_retried")
    assert get_retry_decision(kind, trigger, 1, result, NOW, 0)[:2] == expected


@pytest.mark.parametrize(
    ("result", "duration_seconds", "expected"),
    [
        (SendResult(failure="timeout"), 1, Outcome.UNANSWERED),
        (SendResult(status=504), 10, Outcome.UNANSWERED),
        (SendResult(failure="error"), 10, Outcome.UNANSWERED),
        (SendResult(status=504), 0.1, Outcome.OVERLOADED),
        (SendResult(status=429), 0.1, Outcome.THROTTLED),
        (SendResult(status=500), 0.1, Outcome.ANSWERED),
        (SendResult(status=200), 10, Outcome.ANSWERED),
    ],
)
def test_a_slow_failure_counts_as_unanswered(result, duration_seconds, expected):
    assert get_outcome(result, duration_seconds) is expected


@pytest.mark.parametrize(
    ("kind", "status", "header", "expected"),
    [
        (MESSAGES, 429, "7", 7),
        (MESSAGES, 429, "3600", 60),
        (MESSAGES, 429, None, 0),
        (MESSAGES, 503, "7", 0),
        (PAYMENTS, 429, "7", 0),
        (AUDIT, 429, "7", 0),
    ],
)
def test_only_a_429_from_a_message_receiver_delays_its_endpoint_for_at_most_a_minute(
    kind, status, header, expected
):
    assert get_hold_seconds(kind, SendResult(status, retry_after=header), NOW) == expected
