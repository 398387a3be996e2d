"""The replay rate limit, against a model in which live latency depends on the replay's rate."""

import random
from math import inf

import pytest

from tidings.control.replay import pacing
from tidings.control.replay.pacing import ReplayPacer, compute_late_threshold_ms

LIVE_RATE = 100


def get_p99(values):
    return sorted(values)[len(values) * 99 // 100]


def simulate_replay(capacity, seconds=900, seed=0):
    """Return the mean replay rate, and the live p99 as a multiple of its usual value.

    Latency is that of an M/M/1 queue, of which replays can use `capacity` deliveries per second.
    """
    rng = random.Random(seed)

    def sample_latencies(replay_rate, count):
        mean_ms = 10 / max(1 - replay_rate / capacity, 0.01)
        return [round(rng.expovariate(1 / mean_ms)) for _ in range(count)]

    usual, latencies, queued_count = sample_latencies(0, 2000), [], 0
    pacer = ReplayPacer(compute_late_threshold_ms(usual))
    pacer.adjust_rate([], inf)
    for _ in range(seconds):
        pacer.record_step(step_count := int(pacer.rate), 0)
        queued_count += step_count
        latencies += (recent := sample_latencies(step_count, LIVE_RATE))
        pacer.adjust_rate(recent, 1)
    return queued_count / seconds, get_p99(latencies) / get_p99(usual)


@pytest.mark.parametrize("capacity", [600, 3000, 20_000])
def test_a_replay_uses_spare_capacity_and_keeps_the_live_p99_within_twice_its_baseline(capacity):
    rate, p99_ratio = simulate_replay(capacity)
    assert rate > capacity / 3  # the model's p99 doubles at half of `capacity`
    assert p99_ratio < 2


@pytest.mark.parametrize("seed", range(3))
def test_the_late_fraction_stays_near_the_target_when_late_deliveries_come_in_clusters(seed):
    """A stall makes a quarter of one second's deliveries late. Stalls are more likely at a higher rate."""
    rng, pacer, late_count, seconds = random.Random(seed), ReplayPacer(late_threshold_ms=50), 0, 3000
    pacer.adjust_rate([], inf)
    for _ in range(seconds):
        pacer.record_step(int(pacer.rate), 0)
        stalled_count = LIVE_RATE // 4 if rng.random() < pacer.rate / 20_000 else 0
        late_count += stalled_count
        pacer.adjust_rate([100] * stalled_count + [10] * (LIVE_RATE - stalled_count), 1)
    assert 0.5 < late_count / (seconds * LIVE_RATE) / pacing.TARGET_LATE_FRACTION < 1.3


def test_a_replay_is_unlimited_without_live_traffic_and_keeps_a_minimum_rate_with_late_traffic():
    pacer = ReplayPacer(late_threshold_ms=50)
    pacer.adjust_rate(None, 1)
    assert (pacer.max_step_deliveries, pacer.record_step(250, 0.01)) == (pacing.MAX_STEP_DELIVERIES, 0)
    pacer.adjust_rate([51], 1)
    assert pacer.rate == pacing.MIN_RATE
    pacer.rate, rates = 1600, []
    for _ in range(4):
        pacer.record_step(int(pacer.rate), 0)
        pacer.adjust_rate([51], 1)
        rates.append(pacer.rate)
    assert rates == [800, 400, 250, 250]
    assert pacer.record_step(pacer.max_step_deliveries, 0.05) == pytest.approx(0.95)
    assert pacer.record_step(0, 0.05) == 0.05
    pacer.adjust_rate(None, 1)
    assert pacer.rate == inf


def test_steps_are_short_only_while_a_job_with_its_own_rate_is_running():
    pacer = ReplayPacer(late_threshold_ms=50, rate=250)
    pacer.record_step(10, 0, has_own_rate=True)
    delays = [pacer.record_step(pacer.max_step_deliveries, 0) for _ in range(7)]
    assert delays == [0.2] * 5 + [1] * 2


def test_the_limit_does_not_grow_beyond_twice_the_rate_that_jobs_use():
    pacer = ReplayPacer(late_threshold_ms=50)
    for _ in range(100):
        pacer.record_step(400, 0.1)
        pacer.adjust_rate([10], 1)
    assert pacer.rate == 800


@pytest.mark.parametrize(
    ("baseline_latencies_ms", "expected_p99_ms"),
    [
        ([], 25),
        ([8] * 99, 25),
        ([8] * 100, 8),
        ([-3] * 100, 5),
        ([*range(400)], 396),
        ([900] * 300 + [8] * 1700, 8),
        (([8] * 1970 + [30] * 30) * 5, 30),
    ],
)
def test_the_baseline_p99_has_a_default_and_a_lower_bound_and_ignores_one_stall(
    baseline_latencies_ms, expected_p99_ms
):
    assert compute_late_threshold_ms(baseline_latencies_ms) == pacing.LATE_FACTOR * expected_p99_ms
