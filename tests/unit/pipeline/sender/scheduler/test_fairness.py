"""No receiver or tenant delays another."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulated_receivers import (
    HangingReceiver,
    RateLimitedReceiver,
    SteadyReceiver,
    SwitchingReceiver,
    WorkerPoolReceiver,
)
from tests.support.simulator import SATURATED, Simulator
from tidings.pipeline.sender.scheduler.outcome import Outcome

deterministic = settings(derandomize=True, max_examples=15, deadline=None, database=None)
seeds = st.integers(0, 1000)


@deterministic
@given(
    seeds, st.lists(st.tuples(st.integers(1, 6), st.sampled_from([0.2, 1.0, 3.0])), min_size=2, max_size=5)
)
def test_busy_tenants_get_equal_slot_time_regardless_of_endpoint_count_and_latency(seed, tenants):
    simulator = Simulator(seed, reserved_slots=0, shared_slots=60)
    groups = [
        [
            simulator.add_endpoint(SteadyReceiver(latency, 0.2), SATURATED, tenant=str(index))
            for _ in range(count)
        ]
        for index, (count, latency) in enumerate(tenants)
    ]
    simulator.run_until(120)
    shares = [sum(endpoint.slot_seconds for endpoint in group) for group in groups]
    assert min(shares) > 0.85 * max(shares)
    for group in groups:
        assert min(endpoint.slot_seconds for endpoint in group) > 0.5 * max(
            endpoint.slot_seconds for endpoint in group
        )


def test_large_bodies_get_the_same_share_of_slots_as_small_ones():
    simulator = Simulator(reserved_slots=0, shared_slots=300)
    small, large = (
        simulator.add_endpoint(SteadyReceiver(1, 0.2), SATURATED, slot_count=count) for count in (1, 8)
    )
    simulator.run_until(100)
    assert 0.85 < large.slot_seconds / small.slot_seconds < 1.15


@deterministic
@given(seeds, st.integers(1, 8))
def test_a_low_rate_tenant_does_not_wait_while_others_use_all_shared_slots(seed, busy_count):
    simulator = Simulator(seed, reserved_slots=100, shared_slots=200)
    for _ in range(busy_count):
        simulator.add_endpoint(SteadyReceiver(3, 0.2), SATURATED)
    low_rate_endpoint = simulator.add_endpoint(SteadyReceiver(0.05, 0.3), 20, start_at=30)
    simulator.run_until(60)
    assert low_rate_endpoint.get_wait_quantile(1) == 0


def test_ten_thousand_receivers_that_hang_at_once_delay_no_healthy_one():
    simulator = Simulator()
    for _ in range(10_000):
        simulator.add_endpoint(HangingReceiver(), 0.02)
    old, new = (
        simulator.add_endpoint(SteadyReceiver(0.05, 0.3), 20, start_at=timestamp) for timestamp in (0, 10)
    )
    simulator.run_until(60)
    assert max(old.get_wait_quantile(1), new.get_wait_quantile(1)) < 0.1


def test_unresponsive_receivers_all_get_probe_slots():
    simulator = Simulator(probe_slots=8)
    endpoints = [simulator.add_endpoint(HangingReceiver(), 1) for _ in range(40)]
    simulator.run_until(600)
    assert all(any(timestamp > 500 for timestamp, _ in endpoint.starts) for endpoint in endpoints)


def test_an_hour_of_mixed_traffic_starves_no_endpoint():
    simulator, rng = Simulator(reserved_slots=16, shared_slots=64, probe_slots=4), random.Random(1)
    hanging = [simulator.add_endpoint(HangingReceiver(), 0.2) for _ in range(6)]
    receivers = [
        SteadyReceiver(0.01),
        SteadyReceiver(4, 0.2),
        SteadyReceiver(0.3, 1),
        SteadyReceiver(0.2, 0.3, failure_rate=0.2),
        SteadyReceiver(0.2, 0.3, failure_rate=0.02, failure=Outcome.UNANSWERED),
        RateLimitedReceiver(3, 0.1),
        WorkerPoolReceiver(2, 0.5, 0.3),
        WorkerPoolReceiver(2, 0.5, 0.3, rejects_when_busy=True),
        SwitchingReceiver(HangingReceiver(), 1800, SteadyReceiver(0.1)),
    ]
    healthy = [simulator.add_endpoint(receiver, 2, tenant=str(rng.randrange(4))) for receiver in receivers]
    simulator.run_until(3600)
    assert all(endpoint.get_wait_quantile(0.99, since=2000) < 15 for endpoint in healthy)
    assert all(endpoint.starts[-1][0] > 3500 for endpoint in hanging + healthy)
