"""Allocates slots to endpoints. A request holds its slots until it ends, and is never preempted.

Slots come from three pools, so that unresponsive receivers cannot starve responsive receivers:

- reserved: an endpoint's first request, when it has no other request in flight.
- shared: an endpoint's additional requests. If the reserved pool is full, first requests also use this pool.
  Allocation is max-min fair between tenants, and then between a tenant's endpoints.
- probe: an endpoint's requests while the endpoint is stalled or its circuit breaker is open.
"""

import heapq
from dataclasses import dataclass, field
from itertools import count
from math import ceil

from tidings.pipeline.sender.scheduler.congestion_window import Round
from tidings.pipeline.sender.scheduler.endpoint_queue import EndpointQueue, Schedulable
from tidings.pipeline.sender.scheduler.least_loaded_queue import LeastLoadedQueue
from tidings.pipeline.sender.scheduler.outcome import Outcome

RESERVED_SLOTS = 10_240
SHARED_SLOTS = 2048
PROBE_SLOTS = 512
# Probes are sorted by in-flight count, then by failure count. The sort caps the failure count at this value.
MAX_PROBE_RANK = 3


@dataclass(slots=True, eq=False)
class SlotPool:
    capacity: int
    used: int = 0


@dataclass(slots=True, eq=False)
class _Tenant[T: Schedulable]:
    slot_count: int = 0  # the number of shared slots that the tenant holds
    ready: LeastLoadedQueue[EndpointQueue[T]] = field(default_factory=LeastLoadedQueue)


@dataclass(slots=True, eq=False)
class Request[T: Schedulable]:
    """Permission to send `deliveries`. Pass it to `FairScheduler.end_request` to release its slots."""

    deliveries: list[T]  # has more than one item only if the endpoint uses batching
    slot_count: int
    queue: EndpointQueue[T]
    started_at: float
    pool: SlotPool
    round: Round


class FairScheduler[T: Schedulable]:
    """Selects the endpoint whose request starts next.

    After any change to a queue, call `update_queue`, and then call `start_request` until it returns None.
    Call `start_request` again at `wake_at`.
    """

    def __init__(
        self,
        reserved_slots: int = RESERVED_SLOTS,
        shared_slots: int = SHARED_SLOTS,
        probe_slots: int = PROBE_SLOTS,
    ) -> None:
        self.reserved, self.shared, self.probes = map(SlotPool, (reserved_slots, shared_slots, probe_slots))
        self._ready_for_reserved: LeastLoadedQueue[EndpointQueue[T]] = LeastLoadedQueue()
        self._ready_for_probe: LeastLoadedQueue[EndpointQueue[T]] = LeastLoadedQueue()
        self._ready_tenants: LeastLoadedQueue[_Tenant[T]] = LeastLoadedQueue()
        self._tenants: dict[str, _Tenant[T]] = {}  # the tenants that hold or wait for a shared slot
        self._waiting_in: dict[EndpointQueue[T], SlotPool] = {}
        # A heap of (time, tie-breaker, queue, amount to subtract from `queue.cooling_down_count`).
        self._timers: list[tuple[float, int, EndpointQueue[T], int]] = []
        self._timer_times: dict[EndpointQueue[T], float] = {}  # when each queue's earliest timer fires
        self._sequence = count()

    @property
    def used_slots(self) -> int:
        return self.reserved.used + self.shared.used + self.probes.used

    @property
    def wake_at(self) -> float | None:
        """The time of the next timer, at which `start_request` must be called again."""
        return self._timers[0][0] if self._timers else None

    def is_waiting_for_slot(self, queue: EndpointQueue[T]) -> bool:
        return queue in self._waiting_in

    def update_queue(self, queue: EndpointQueue[T], now: float) -> None:
        """Make `queue` wait for a slot in the appropriate pool, or stop waiting if no delivery may start."""
        pool = None
        if (queue.from_kafka or queue.from_backlog) and not queue.is_paused and queue.get_free_window() > 0:
            if queue.next_start_at > now or queue.held_until > now:
                self._set_timer(queue, queue.not_before)
            elif queue.batching and (deadline := queue.get_linger_deadline(queue.batching)) > now:
                self._set_timer(queue, deadline)
            elif queue.requires_probe_slot(now):
                pool = self.probes
            else:
                can_use_reserved_slot = (
                    not queue.in_flight_count and self.reserved.used < self.reserved.capacity
                )
                pool = self.reserved if can_use_reserved_slot else self.shared
        if (previous := self._waiting_in.get(queue)) is not None and previous is not pool:
            self._dequeue_endpoint(queue, previous)
        if pool is not None:
            self._enqueue_endpoint(queue, pool)

    def withdraw_delivery(self, queue: EndpointQueue[T], delivery: T, now: float) -> bool:
        """Remove `delivery` from `queue`. Returns False if `delivery` is not waiting there."""
        for deliveries in queue.from_kafka, queue.from_backlog:
            if delivery in deliveries:
                deliveries.remove(delivery)
                self.update_queue(queue, now)
                return True
        return False

    def start_request(self, now: float) -> Request[T] | None:
        while self._timers and self._timers[0][0] <= now:
            at, _, queue, cooldown_count = heapq.heappop(self._timers)
            queue.cooling_down_count -= cooldown_count
            if self._timer_times.get(queue) == at:
                del self._timer_times[queue]
            self.update_queue(queue, now)
        while self._ready_for_reserved.loads:
            queue = self._ready_for_reserved.peek()
            if self.reserved.used < self.reserved.capacity:
                return self._start(queue, self.reserved, now)
            self.update_queue(queue, now)
        if self._ready_for_probe.loads and self.probes.used < self.probes.capacity:
            return self._start(self._ready_for_probe.peek(), self.probes, now)
        if self._ready_tenants.loads:
            # A tenant starts a request only if its `slot_count` is below the number of free shared slots.
            # This limit leaves slots for other tenants.
            tenant = self._ready_tenants.peek()
            if tenant.slot_count < self.shared.capacity - self.shared.used:
                return self._start(tenant.ready.peek(), self.shared, now)
        return None

    def end_request(self, request: Request[T], outcome: Outcome, latency: float, now: float) -> None:
        """`latency` is the receiver's response time in seconds, excluding connection setup."""
        queue, window = request.queue, request.queue.window
        has_work = bool(queue.from_kafka or queue.from_backlog) or queue.has_due_backlog
        # A larger window would not help an endpoint whose requests mostly wait for connections.
        is_limiting = (
            has_work and queue.get_free_window() <= 1 and 2 * queue.blocked_count < queue.in_flight_count
        )
        window.record_end(request.round, outcome, latency, is_limiting)
        queue.breaker.record_end(outcome, request.started_at, now)
        if (outcome is Outcome.OVERLOADED or outcome is Outcome.THROTTLED) and latency < window.latency:
            queue.cooling_down_count += 1
            heapq.heappush(self._timers, (now + window.latency - latency, next(self._sequence), queue, 1))
        queue.in_flight_count -= 1
        queue.active_at = now
        request.pool.used -= request.slot_count
        if request.pool is self.shared:
            tenant = self._tenants[queue.tenant]
            tenant.slot_count -= request.slot_count
            self._update_tenant(queue.tenant, tenant)
        self.update_queue(queue, now)

    def _start(self, queue: EndpointQueue[T], pool: SlotPool, now: float) -> Request[T]:
        deliveries, idle_seconds = queue.pop_request(now), 0.0
        slot_count = ceil(
            sum(delivery.slot_count for delivery in deliveries)
            if queue.batching
            else deliveries[0].slot_count
        )
        if not queue.in_flight_count:
            idle_seconds, queue.active_at = now - queue.active_at, now
        queue.in_flight_count += 1
        round_ = queue.window.record_start(queue.in_flight_count + queue.cooling_down_count, idle_seconds)
        pool.used += slot_count
        if pool is self.shared:  # `queue` is waiting in `pool`, so `update_queue` also updates its tenant
            self._tenants[queue.tenant].slot_count += slot_count
        self.update_queue(queue, now)
        return Request(deliveries, slot_count, queue, now, pool, round_)

    def _enqueue_endpoint(self, queue: EndpointQueue[T], pool: SlotPool) -> None:
        self._waiting_in[queue] = pool
        if pool is self.reserved:
            self._ready_for_reserved.put(queue, 0)
        elif pool is self.probes:
            rank = min(queue.breaker.failure_count, MAX_PROBE_RANK)
            self._ready_for_probe.put(queue, queue.in_flight_count * MAX_PROBE_RANK + rank)
        else:
            if (tenant := self._tenants.get(queue.tenant)) is None:
                tenant = self._tenants[queue.tenant] = _Tenant()
            tenant.ready.put(queue, queue.in_flight_count)
            self._ready_tenants.put(tenant, tenant.slot_count)

    def _dequeue_endpoint(self, queue: EndpointQueue[T], pool: SlotPool) -> None:
        del self._waiting_in[queue]
        if pool is self.shared:
            tenant = self._tenants[queue.tenant]
            tenant.ready.discard(queue)
            self._update_tenant(queue.tenant, tenant)
        else:
            (self._ready_for_reserved if pool is self.reserved else self._ready_for_probe).discard(queue)

    def _update_tenant(self, name: str, tenant: _Tenant[T]) -> None:
        if tenant.ready.loads:
            self._ready_tenants.put(tenant, tenant.slot_count)
        else:
            self._ready_tenants.discard(tenant)
            if not tenant.slot_count:
                del self._tenants[name]

    def _set_timer(self, queue: EndpointQueue[T], at: float) -> None:
        if at < self._timer_times.get(queue, at + 1):
            self._timer_times[queue] = at
            heapq.heappush(self._timers, (at, next(self._sequence), queue, 0))
