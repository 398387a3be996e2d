"""The Prometheus metrics. No label's cardinality depends on the number of tenants."""

import os
from bisect import bisect_right
from multiprocessing import current_process

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client import values as metric_values

from tidings.telemetry.heartbeat import DIRECTORY_VARIABLE

# Name a worker's metrics files after the worker, not its pid, so that a restarted worker reuses them. Counter
# files are never deleted and every scrape reads all of them, so a file per pid would slow down `/metrics`.
if DIRECTORY_VARIABLE in os.environ:
    metric_values.ValueClass = metric_values.MultiProcessValue(lambda: current_process().name)  # type: ignore[no-untyped-call]


class _BulkHistogram(Histogram):
    def observe_all(self, values: list[float]) -> None:
        """Observe `values` with one write per bucket. In contrast, `observe` makes two writes per value."""
        sorted_values, previous_count = sorted(values), 0
        self._sum.inc(sum(sorted_values))
        for bound, bucket in zip(self._upper_bounds, self._buckets, strict=True):
            cumulative_count = bisect_right(sorted_values, bound)
            bucket.inc(cumulative_count - previous_count)
            previous_count = cumulative_count


RECORDS = Counter("tidings_records", "Published records, by outcome.", ["profile", "outcome"])
REJECTS = Counter("tidings_rejects", "Records rejected as invalid.")
ATTEMPTS = Counter(
    "tidings_attempts",
    "Requests to receivers: `delivered`, `refused` with a status, `timeout`, or another `error`.",
    ["outcome"],
)
for _outcome in "delivered", "refused", "timeout", "error":
    ATTEMPTS.labels(_outcome)  # initialized to zero, so that `increase()` includes the first increment
INTERNAL_ERRORS = Counter(
    "tidings_own_faults", "Requests deferred by an internal error, without counting an attempt."
)
UNSENT = Counter("tidings_unsent", "Deliveries that the sender ended without a request.", ["state"])
for _state in "expired", "dead":
    UNSENT.labels(_state)
DEAD_DELIVERIES = Counter(
    "tidings_dead_deliveries",
    "Deliveries whose last attempt failed with no retry left. Test events are not counted.",
    ["profile"],
)
for _kind in "payments", "audit", "messages":
    DEAD_DELIVERIES.labels(_kind)
ENDPOINTS = Gauge(
    "tidings_endpoints",
    "Endpoints that are `failing`, or that failures have `disabled`. Served by the housekeeper.",
    ["profile", "state"],
    multiprocess_mode="livemostrecent",
)
BACKLOG = Gauge(
    "tidings_backlog_deliveries",
    "Stored deliveries that wait for a retry or for their turn. Served by the housekeeper.",
    multiprocess_mode="livemostrecent",
)
LATENCY = _BulkHistogram(
    "tidings_delivery_latency_seconds",
    "From a record's log append time to the start of its first attempt.",
    buckets=(0.005, 0.02, 0.1, 0.5, 2, 10, 60, 600),
)
IN_FLIGHT = Gauge("tidings_requests_in_flight", "Requests awaiting a response.", multiprocess_mode="livesum")
OLDEST_DUE = Gauge(
    "tidings_oldest_due_seconds",
    "How long the oldest stored delivery has been due, among endpoints with spare capacity.",
    multiprocess_mode="livemax",
)
STAGE_LAG = Gauge(
    "tidings_stage_lag_seconds",
    "How long ago a stage was last known to be caught up. Served by the housekeeper.",
    ["stage"],
    multiprocess_mode="livemostrecent",
)
RETENTION_HEADROOM = Gauge(
    "tidings_retention_headroom_seconds",
    "How long until Kafka may delete a record that a stage has not read. Served by the housekeeper.",
    ["stage"],
    multiprocess_mode="livemostrecent",
)
SOURCE_RECORDS = Counter(
    "tidings_source_records",
    "Records of a source's topic: `mapped`, `filtered`, `rejected`, or `expired` before they were read.",
    ["source", "outcome"],
)
SOURCE_LAG = Gauge(
    "tidings_source_lag_offsets",
    "Offsets of a source's topic that this sequencer has yet to read.",
    ["source"],
    multiprocess_mode="livesum",
)
SOURCE_WAITING = Gauge(
    "tidings_source_waiting",
    "1 while an error keeps a source from reading. `tidings status` shows the error.",
    ["source"],
    multiprocess_mode="livemax",
)
RESTARTS = Counter("tidings_restarts", "Processes that exited and were restarted.", ["role"])


def render_metrics() -> bytes:
    """Return the metrics of every process of this `tidings run`, in the Prometheus text format."""
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)


def remove_process_gauges(process_name: str) -> None:
    """Remove the gauge values of the exited worker `process_name`."""
    multiprocess.mark_process_dead(process_name)  # type: ignore[no-untyped-call]
