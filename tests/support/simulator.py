"""Runs the sender's scheduler against model receivers, on a simulated clock."""

import heapq
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from tests.support.simulated_receivers import TIMEOUT_SECONDS
from tidings.pipeline.sender.scheduler.congestion_window import MAX_WINDOW
from tidings.pipeline.sender.scheduler.endpoint_queue import EndpointQueue
from tidings.pipeline.sender.scheduler.fair_scheduler import FairScheduler
from tidings.pipeline.sender.scheduler.outcome import Outcome

SATURATED = math.inf  # as a rate: deliveries are always waiting


@dataclass(slots=True)
class Delivery:
    created_at: float
    slot_count: int = 1
    is_replay: bool = False


@dataclass(eq=False)
class Endpoint:
    """An endpoint's offered load and its results. Each delivery gets one attempt."""

    receiver: object
    rate: float
    queue: EndpointQueue
    slot_count: int
    starts: list = field(default_factory=list)  # (time, seconds waited)
    ends: list = field(default_factory=list)  # (time, outcome)
    slot_seconds: float = 0.0

    def count_outcomes(self, since=0.0):
        return Counter(outcome for timestamp, outcome in self.ends if timestamp >= since)

    def get_wait_quantile(self, quantile, since=0.0):
        waits = sorted(wait for timestamp, wait in self.starts if timestamp - wait >= since)
        return waits[min(int(len(waits) * quantile), len(waits) - 1)]


class Simulator:
    """Asserts at each start that no limit is exceeded."""

    def __init__(self, seed=0, **slot_counts):
        self.scheduler, self.now = FairScheduler(**slot_counts), 0.0
        self._rng, self._events, self._sequence, self._endpoints = random.Random(seed), [], count(), {}

    def add_endpoint(self, receiver, rate, *, tenant=None, start_at=0.0, rate_limit=None, slot_count=1):
        """Add an endpoint with Poisson arrivals at `rate` per second. `tenant` defaults to a new tenant."""
        key = f"endpoint-{len(self._endpoints)}"
        queue = EndpointQueue(key, tenant or key, rate_limit=rate_limit)
        endpoint = self._endpoints[queue] = Endpoint(receiver, rate, queue, slot_count)
        self._schedule(start_at, self._add_delivery, endpoint)
        return endpoint

    def run_until(self, end_time):
        scheduler, events = self.scheduler, self._events
        while True:
            event_at, wake_at = events[0][0] if events else math.inf, scheduler.wake_at or math.inf
            if min(event_at, wake_at) > end_time:
                self.now = end_time
                return
            self.now = min(event_at, wake_at)
            if event_at <= wake_at:
                _, _, action, arguments = heapq.heappop(events)
                action(*arguments)
            while request := scheduler.start_request(self.now):
                self._send_request(request)

    def _schedule(self, timestamp, action, *arguments):
        heapq.heappush(self._events, (timestamp, next(self._sequence), action, arguments))

    def _add_delivery(self, endpoint):
        endpoint.queue.from_kafka.append(Delivery(self.now, endpoint.slot_count))
        self.scheduler.update_queue(endpoint.queue, self.now)
        if endpoint.rate != SATURATED:
            self._schedule(self.now + self._rng.expovariate(endpoint.rate), self._add_delivery, endpoint)

    def _send_request(self, request):
        queue, endpoint = request.queue, self._endpoints[request.queue]
        assert queue.in_flight_count <= queue.window.size <= MAX_WINDOW
        assert request.pool.used - endpoint.slot_count < request.pool.capacity
        assert not queue.is_paused and queue.held_until <= self.now
        endpoint.starts.append((self.now, self.now - request.deliveries[0].created_at))
        outcome, latency = endpoint.receiver.respond(self.now, self._rng)
        if latency > TIMEOUT_SECONDS:
            outcome, latency = Outcome.UNANSWERED, TIMEOUT_SECONDS
        self._schedule(self.now + latency, self._end_request, request, outcome, latency)
        if endpoint.rate == SATURATED:
            self._add_delivery(endpoint)

    def _end_request(self, request, outcome, latency):
        endpoint = self._endpoints[request.queue]
        endpoint.ends.append((self.now, outcome))
        endpoint.slot_seconds += latency * endpoint.slot_count
        self.scheduler.end_request(request, outcome, latency, self.now)
