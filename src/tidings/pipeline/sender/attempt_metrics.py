"""Buffers a dispatcher's metrics, because updating Prometheus for each attempt is expensive."""

from collections import Counter

from tidings.core.events import Delivery, DeliveryUpdate
from tidings.egress.client import SendResult
from tidings.telemetry import metrics


class AttemptMetrics:
    def __init__(self) -> None:
        self._outcome_counts: Counter[str] = Counter()
        self._latencies: list[float] = []
        self._exported_in_flight_count = 0

    def record_attempt(self, delivery: Delivery, update: DeliveryUpdate, result: SendResult) -> None:
        if result.status is None:
            outcome = "timeout" if result.failure == "timeout" else "error"
        else:
            outcome = "delivered" if update.state == "delivered" else "refused"
        self._outcome_counts[outcome] += 1
        if update.state == "dead" and delivery.trigger != "ping":
            metrics.DEAD_DELIVERIES.labels(delivery.event.kind).inc()
        if update.attempts == 1 and not delivery.run:
            self._latencies.append((update.at - delivery.event.log_append_time) / 1000)

    def export_metrics(self, in_flight_count: int) -> None:
        while self._outcome_counts:
            outcome, count = self._outcome_counts.popitem()
            metrics.ATTEMPTS.labels(outcome).inc(count)
        metrics.LATENCY.observe_all(self._latencies)
        self._latencies.clear()
        # Increment the gauge instead of setting it. After a rebalance, the old and the new dispatcher can
        # both have requests in flight.
        metrics.IN_FLIGHT.inc(in_flight_count - self._exported_in_flight_count)
        self._exported_in_flight_count = in_flight_count
