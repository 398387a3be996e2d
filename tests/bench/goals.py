"""The twelve figures that have a goal. A goal is a ratio, because the speed of a machine varies."""

from dataclasses import dataclass

from tests.bench.builds import WORKING_TREE

RATE = "a second"


@dataclass(frozen=True)
class Goal:
    title: str
    workload: str
    metric: str
    target_ratio: float  # a minimum for RATE, and a maximum for any other metric
    # The ratio's denominator is this workload on the same build. If None, it is `workload` on the baseline.
    reference_workload: str | None = None

    def get_figure(self, figures, build_name, workload=None):
        """Returns the median in `figures`, or None if the workload was not run or failed."""
        result = figures["results"].get(build_name, {}).get(workload or self.workload)
        return result["median"][self.metric] if result and not result["error"] else None

    def compute_ratio(self, figures):
        reference_build = WORKING_TREE.name if self.reference_workload else figures["baseline"]
        reference = self.get_figure(figures, reference_build, self.reference_workload)
        figure = self.get_figure(figures, WORKING_TREE.name)
        return figure / reference if figure and reference else None

    def is_met(self, ratio):
        return ratio >= self.target_ratio if self.metric == RATE else ratio <= self.target_ratio


GOALS = [
    Goal("Over HTTP", "http", RATE, 1.6),
    Goal("From Kafka", "kafka", RATE, 1.4),
    Goal("Five endpoints a tenant", "five-endpoints", RATE, 1.4),
    Goal("Receivers take 100 ms", "slow-receivers", RATE, 1.5),
    Goal("3,000 origins that take 100 ms", "3000-origins", RATE, 1.0, "slow-receivers"),
    Goal("Batches of 100, from Kafka", "batches", RATE, 2.5, "kafka"),
    Goal("100 a second, p99", "latency-100", "p99 ms", 0.5),
    Goal("100 a second, CPU for each delivery", "latency-100", "ms of CPU", 0.4),
    Goal("1,000 a second, p50", "latency-1000", "p50 ms", 0.25),
    Goal("300 a second over 3,000 origins, p99", "latency-3000-origins", "p99 ms", 1.5, "latency-100"),
    Goal("Beside another tenant's flood, p99", "flood", "p99 ms", 0.16),
    Goal("Beside hanging endpoints, p99", "hanging", "p99 ms", 0.25),
]

# Each run of these gets a new engine. Otherwise a run would reuse the connections that earlier runs opened,
# and its memory would include their endpoints.
NEW_ENGINE_WORKLOADS = "3000-origins", "latency-3000-origins"
# The workloads of GOALS, in the order in which they run. Consecutive workloads of one group share an engine,
# which saves its start-up time. `hanging` is last in its group, because it leaves requests in flight.
ENGINE_GROUPS = {
    **dict.fromkeys(["http", "kafka", "five-endpoints", "slow-receivers", "batches"], "rates"),
    **dict.fromkeys(["latency-100", "latency-1000", "flood", "hanging"], "latencies"),
    **dict.fromkeys(NEW_ENGINE_WORKLOADS, "origins"),
}
