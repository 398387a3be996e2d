from tidings.pipeline.fanout import filter_budget
from tidings.pipeline.fanout.filter_budget import CAPACITY_SECONDS, REFILL_RATE, FilterBudget


def test_a_tenant_that_exhausts_its_budget_stops_early_and_recovers_alone(monkeypatch):
    clocks = {"wall": 100.0, "cpu": 0.0}
    monkeypatch.setattr(filter_budget, "monotonic", lambda: clocks["wall"])
    monkeypatch.setattr(filter_budget, "thread_time", lambda: clocks["cpu"])

    def evaluate_filters(count, cpu_seconds, stall_seconds=0):
        for index in range(count):
            clocks["cpu"] += cpu_seconds
            clocks["wall"] += cpu_seconds + stall_seconds
            yield str(index), None

    budget, results = FilterBudget(), evaluate_filters(100, CAPACITY_SECONDS * 0.6)
    assert budget.collect_results("slow", results) is None
    assert len(list(results)) == 98  # only two filters were evaluated
    clocks["wall"] = 100.0
    assert budget.collect_results("slow", evaluate_filters(1, 0)) is None
    # Neither many cheap events nor a descheduled process uses a tenant's budget.
    assert all(budget.collect_results("fast", evaluate_filters(1, 10e-6)) for _ in range(5000))
    assert len(budget.collect_results("fast", evaluate_filters(3, 1e-6, stall_seconds=1))) == 3
    clocks["wall"] += CAPACITY_SECONDS / REFILL_RATE
    assert budget.collect_results("slow", evaluate_filters(1, 0)) == [("0", None)]
