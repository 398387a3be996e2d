import pytest

from tests.support.factories import make_endpoint
from tidings.core.clock import DAY_MS
from tidings.core.config import Config
from tidings.core.endpoint_health import MAX_FAILURE_GAP_MS, DisableRule, Health
from tidings.core.events import Attempt, DeliveryUpdate
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.messages.kind import MESSAGES
from tidings.pipeline.sender.retry_policy import JITTER


def apply_attempt(
    health: Health,
    rule,
    state,
    status=500,
    *,
    attempts=1,
    at=0,
    generation=0,
    trigger="event",
    is_operational=False,
):
    attempt = Attempt(trigger=trigger, duration_ms=5, status=status, error=None if status else "timed out")
    update = DeliveryUpdate(
        id="d",
        event="e",
        endpoint="k",
        generation=generation,
        at=at,
        state=state,
        attempts=attempts,
        is_operational=is_operational,
        attempt=attempt,
    )
    return health.record_attempt(update, attempt, rule)


def apply_failures(health, attempts, **fields):
    """Return the transitions from the first `attempts` attempts of one delivery, which all fail."""
    return [
        apply_attempt(health, MESSAGES.disable_rule, "pending", attempts=index + 1, **fields)
        for index in range(attempts)
    ]


def test_a_retried_delivery_counts_once_when_its_last_attempt_fails():
    health = Health()
    for attempts in range(1, 6):
        apply_attempt(health, AUDIT.disable_rule, "pending", attempts=attempts)
    assert health.consecutive_dead_deliveries == 0
    apply_attempt(health, AUDIT.disable_rule, "dead", attempts=6)
    assert health.consecutive_dead_deliveries == 1


@pytest.mark.parametrize("trigger", ["event", "ping"])
def test_the_25th_dead_delivery_disables_an_audit_webhook_once(trigger):
    health = Health()
    transitions = [apply_attempt(health, AUDIT.disable_rule, "dead", trigger=trigger) for _ in range(30)]
    assert [index for index, transition in enumerate(transitions, 1) if transition == "disabled"] == [25]
    assert health.consecutive_dead_deliveries == 25


@pytest.mark.parametrize("trigger", ["event", "ping"])
def test_a_success_resets_the_count(trigger):
    health = Health(consecutive_dead_deliveries=24)
    apply_attempt(health, AUDIT.disable_rule, "delivered", 204, trigger=trigger)
    assert health.consecutive_dead_deliveries == 0


def test_a_success_after_disabling_resets_nothing():
    health = Health(consecutive_dead_deliveries=25, disabled=True)
    apply_attempt(health, AUDIT.disable_rule, "delivered", 200)
    assert (health.consecutive_dead_deliveries, health.disabled) == (25, True)


def test_re_enabling_starts_from_zero_and_ignores_older_deliveries():
    health = Health(consecutive_dead_deliveries=25, disabled=True)
    apply_attempt(health, AUDIT.disable_rule, "dead", generation=1)
    apply_attempt(health, AUDIT.disable_rule, "dead", generation=0)
    assert (health.consecutive_dead_deliveries, health.disabled) == (1, False)


def test_the_last_attempt_is_recorded_with_its_status_or_its_error():
    health = Health()
    apply_attempt(health, AUDIT.disable_rule, "pending", 503, at=10)
    assert (health.last_attempt_at, health.last_status, health.last_error) == (10, 503, None)
    apply_attempt(health, AUDIT.disable_rule, "pending", None, at=20)
    assert (health.last_attempt_at, health.last_status, health.last_error) == (20, None, "timed out")


def test_neither_a_410_nor_failure_duration_disables_an_audit_webhook():
    assert (
        apply_attempt(Health(failing_since=0), AUDIT.disable_rule, "dead", 410, at=30 * DAY_MS) != "disabled"
    )


def test_disabling_an_audit_webhook_publishes_nothing():
    assert not list(
        AUDIT.build_health_events("disabled", make_endpoint(AUDIT, "organization:o"), Health(), Config())
    )


def test_a_410_disables_a_message_endpoint_immediately():
    assert apply_attempt(Health(), MESSAGES.disable_rule, "dead", 410) == "disabled"


def test_five_days_of_failure_disable_a_message_endpoint():
    health = Health()
    timestamps = [*range(0, 5 * DAY_MS, DAY_MS), 5 * DAY_MS - 1, 5 * DAY_MS]
    transitions = [apply_attempt(health, MESSAGES.disable_rule, "pending", at=at) for at in timestamps]
    assert transitions == [None] * 6 + ["disabled"]


@pytest.mark.parametrize("days", [(0, 5), (0, 1, 2, 3, 5), (0, 4, 5, 6, 7, 8), range(0, 60, 2)])
def test_days_without_attempts_do_not_disable_an_endpoint(days):
    health = Health()
    assert "disabled" not in [
        apply_attempt(health, MESSAGES.disable_rule, "pending", at=day * DAY_MS) for day in days
    ]


def test_no_default_retry_delay_counts_as_idle_time():
    assert max(MESSAGES.retry_delays) * 1000 * (1 + JITTER) < MAX_FAILURE_GAP_MS


def test_a_success_resets_the_failure_duration():
    health = Health(failing_since=0)
    apply_attempt(health, MESSAGES.disable_rule, "delivered", 200, at=4 * DAY_MS)
    assert apply_attempt(health, MESSAGES.disable_rule, "pending", at=6 * DAY_MS) is None


@pytest.mark.parametrize("rule", [MESSAGES.disable_rule, DisableRule()])
def test_the_failure_count_alone_does_not_disable_other_kinds(rule):
    assert apply_attempt(Health(consecutive_dead_deliveries=10**6), rule, "dead") != "disabled"


def test_failing_and_recovered_are_each_emitted_once_per_failure_period():
    health = Health()
    for _ in range(2):
        assert apply_failures(health, 6) == [None, None, None, "failing", None, None]
        assert [apply_attempt(health, MESSAGES.disable_rule, "delivered", 200) for _ in range(2)] == [
            "recovered",
            None,
        ]


def test_one_failing_delivery_among_successes_causes_no_transition():
    health = Health()
    for attempts in range(1, 9):
        assert apply_attempt(health, MESSAGES.disable_rule, "pending", attempts=attempts) is None
        assert apply_attempt(health, MESSAGES.disable_rule, "delivered", 200) is None


def test_delivering_an_operational_event_causes_no_transition():
    assert apply_failures(Health(), 8, is_operational=True) == [None] * 8
    assert (
        apply_attempt(
            Health(failing_notified=True), MESSAGES.disable_rule, "delivered", 200, is_operational=True
        )
        is None
    )
