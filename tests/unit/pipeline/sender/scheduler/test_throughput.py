"""One endpoint gets the throughput that its receiver allows, without overloading it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulated_receivers import (
    TIMEOUT_SECONDS,
    HangingReceiver,
    RateLimitedReceiver,
    SteadyReceiver,
    SwitchingReceiver,
    WorkerPoolReceiver,
)
from tests.support.simulator import SATURATED, Simulator
from tidings.pipeline.sender.scheduler.congestion_window import INITIAL_WINDOW
from tidings.pipeline.sender.scheduler.outcome import Outcome

deterministic = settings(derandomize=True, max_examples=20, deadline=None, database=None)
seeds = st.integers(0, 1000)
latencies = st.sampled_from([0.01, 0.05, 0.2, 0.5, 1.0])


def simulate_endpoint(receiver, rate, duration_seconds, seed=0, **options):
    simulator = Simulator(seed)
    endpoint = simulator.add_endpoint(receiver, rate, **options)
    simulator.run_until(duration_seconds)
    return endpoint


@pytest.mark.parametrize("seed", range(3))
def test_an_occasional_503_causes_no_delay(seed):
    assert (
        simulate_endpoint(SteadyReceiver(0.2, failure_rate=0.01), 200, 20, seed).get_wait_quantile(0.95) < 0.1
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_new_endpoint_with_varying_latency_reaches_its_rate_within_a_second(seed):
    assert simulate_endpoint(SteadyReceiver(0.2, jitter=0.5), 500, 10, seed).get_wait_quantile(0.99) < 1


@deterministic
@given(seeds, latencies, st.floats(0, 1), st.sampled_from([0, 0.01, 0.1, 0.3, 1]), st.integers(2, 60))
def test_a_receiver_with_spare_capacity_gets_what_is_published(
    seed, latency, jitter, failure_rate, concurrency
):
    rate, duration_seconds = concurrency / latency, 150 * latency
    endpoint = simulate_endpoint(SteadyReceiver(latency, jitter, failure_rate), rate, duration_seconds, seed)
    assert endpoint.queue.waiting_count <= 0.1 * len(endpoint.starts)


@deterministic
@given(seeds, latencies, st.floats(0, 0.5), st.integers(2, 50))
def test_a_receiver_that_queues_is_kept_busy_and_never_times_out(seed, latency, jitter, worker_count):
    receiver = WorkerPoolReceiver(worker_count, latency, jitter)
    endpoint = simulate_endpoint(receiver, SATURATED, 150 * latency, seed)
    assert (
        endpoint.count_outcomes(since=30 * latency)[Outcome.ANSWERED]
        >= 0.9 * receiver.capacity * 120 * latency
    )
    assert not endpoint.count_outcomes()[Outcome.UNANSWERED]


@deterministic
@given(seeds, latencies, st.integers(2, 50))
def test_a_receiver_that_rejects_excess_concurrency_is_saturated_with_few_rejections(
    seed, latency, worker_count
):
    receiver = WorkerPoolReceiver(worker_count, latency, 0.3, rejects_when_busy=True)
    counts = simulate_endpoint(receiver, SATURATED, 150 * latency, seed).count_outcomes(since=30 * latency)
    assert counts[Outcome.ANSWERED] >= 0.9 * receiver.capacity * 120 * latency
    assert counts[Outcome.OVERLOADED] < 0.3 * counts.total()


@deterministic
@given(seeds, st.sampled_from([0.1, 0.2, 0.5, 1.0]), st.integers(20, 100))
def test_a_rate_limited_receiver_gets_its_rate_with_few_rejections(seed, latency, capacity):
    counts = simulate_endpoint(RateLimitedReceiver(capacity, latency), SATURATED, 50, seed).count_outcomes(
        since=20
    )
    assert counts[Outcome.ANSWERED] >= 0.9 * capacity * 30
    assert counts[Outcome.THROTTLED] < 0.3 * counts.total()


@pytest.mark.parametrize("seed", range(3))
def test_a_receiver_that_loses_most_of_its_workers_is_not_driven_into_timeouts(seed):
    receiver = SwitchingReceiver(WorkerPoolReceiver(64, 0.3, 0.3), 10, WorkerPoolReceiver(4, 0.3, 0.3))
    assert not simulate_endpoint(receiver, SATURATED, 200, seed).count_outcomes()[Outcome.UNANSWERED]


def test_a_receiver_that_becomes_slower_regains_its_throughput():
    endpoint = simulate_endpoint(
        SwitchingReceiver(SteadyReceiver(0.02, 0.3), 10, SteadyReceiver(1, 0.3)), 100, 80
    )
    assert endpoint.get_wait_quantile(0.99, since=50) < 0.5


def test_a_receiver_that_returns_only_errors_gets_each_first_attempt_immediately():
    assert (
        simulate_endpoint(SteadyReceiver(0.005, 0.3, failure_rate=1), 200, 30).get_wait_quantile(
            0.99, since=5
        )
        < 0.1
    )


def test_a_hanging_receiver_gets_few_requests_and_everything_once_it_recovers():
    endpoint = simulate_endpoint(SwitchingReceiver(HangingReceiver(), 300, SteadyReceiver(0.2, 0.3)), 20, 330)
    assert endpoint.count_outcomes()[Outcome.UNANSWERED] <= INITIAL_WINDOW * 300 / TIMEOUT_SECONDS
    assert not endpoint.queue.waiting_count


@deterministic
@given(seeds, latencies, st.floats(0.5, 200))
def test_an_endpoints_rate_limit_is_reached_and_never_exceeded(seed, latency, rate_limit):
    endpoint = simulate_endpoint(SteadyReceiver(latency, 0.3), SATURATED, 40, seed, rate_limit=rate_limit)
    start_times = [timestamp for timestamp, _ in endpoint.starts]
    assert all(
        later - earlier >= 9.9 / rate_limit - 1e-9
        for earlier, later in zip(start_times, start_times[10:], strict=False)
    )
    assert sum(timestamp >= 20 for timestamp in start_times) >= 0.9 * rate_limit * 20
