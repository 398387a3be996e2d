"""The pool of idle connections to receivers, and the process-wide rate limit on opening connections.

A TLS handshake costs as much CPU as tens of requests, so opening a connection requires a permit. If no
connection is idle, a request waits until it gets either a released connection or a permit.
"""

import asyncio
import random
from collections import OrderedDict
from dataclasses import dataclass, field
from math import inf
from time import monotonic

from tidings.egress.connection import BASE_MEMORY_BYTES, Connection
from tidings.egress.round_robin_queue import RoundRobinQueue

MAX_IDLE_BYTES = 10_240 * BASE_MEMORY_BYTES  # enough for one connection to each of 10,000 origins
# A connection's maximum lifetime. This value is below the idle timeout of common NAT gateways. The limit also
# ensures that DNS changes take effect for a busy endpoint.
LIFETIME_SECONDS = 225.0
# The minimum interval between permits. At most one permit is granted per event loop iteration.
HANDSHAKE_INTERVAL_SECONDS = 0.001
# An extra connection increases throughput only if requests spend their time waiting for the receiver.
# An origin therefore has low priority for permits if its requests take at most this many event loop
# iterations.
MIN_REQUEST_LOOP_ITERATIONS = 4
LOOP_ITERATION_AVERAGING_SECONDS = 0.25
# A request is slow if it takes over this multiple of its origin's `min_request_seconds`. After a round trip
# of consecutive slow requests, they are assumed to be queueing at the receiver, and the origin has low
# priority for permits. In contrast, a receiver with variable latency still has some fast requests.
SLOW_REQUEST_RATIO = 1.5
# `min_request_seconds` grows by at most this factor after each request on a reused connection. The minimum
# can therefore increase when a receiver slows down.
MIN_DURATION_DRIFT = 1.001


@dataclass(slots=True, eq=False)
class Reservation:
    """Exclusive use of a connection to `origin`.

    For an endpoint with its own TLS settings, `origin` has a unique suffix, so its connections are private.
    If `connection` is None, the holder must open a connection and assign it to `connection`.
    """

    origin: str
    connection: Connection | None = None
    reused_at: float | None = None  # the request's start time if it reused a connection, otherwise None


type _Waiter = asyncio.Future[Reservation]


@dataclass(slots=True, eq=False)
class _Origin:
    reserved_count: int = 0
    min_request_seconds: float = inf  # measured only on reused connections
    last_request_seconds: float = 0.0  # measured only on reused connections
    # The number of slow requests until the priority is lowered. A fast request resets it to the concurrency.
    remaining_slow_count: int = 1
    released_at: float = 0.0  # when a reservation was last released
    idle: list[Connection] = field(default_factory=list)  # most recently used last
    waiters: RoundRobinQueue[_Waiter] = field(default_factory=RoundRobinQueue)


class Pool:
    def __init__(self) -> None:
        self._origins: dict[str, _Origin] = {}
        self._idle: OrderedDict[Connection, str] = OrderedDict()  # connection -> origin, longest idle first
        self._idle_bytes = 0
        # Both queues hold only origins that have waiters. A saturated origin has a positive `reserved_count`.
        # An unconnected origin has a `reserved_count` of 0.
        self._saturated_origins: OrderedDict[str, _Origin] = OrderedDict()
        self._unconnected_origins: OrderedDict[str, None] = OrderedDict()
        self._was_last_pop_lifo = False  # True if `_unconnected_origins` was last popped from its end
        self._loop_iteration_seconds = 0.0  # a moving average, weighted by time
        self._next_low_priority_permit_at = 0.0
        self._permit_timer: asyncio.TimerHandle | None = None  # None while a permit is available

    def has_waiters(self, origin: str) -> bool:
        return origin in self._saturated_origins

    def try_reserve(self, origin: str) -> Reservation | None:
        """Return a reservation if one is available immediately. The caller must `release` it."""
        state = self._origins.get(origin)
        if state and state.idle:
            connection = state.idle.pop()  # the most recently used is the least likely to be closed
            del self._idle[connection]
            self._idle_bytes -= connection.memory_bytes
            state.reserved_count += 1
            return Reservation(origin, connection)
        if self._permit_timer or (state and state.reserved_count and not self._is_high_priority(state)):
            return None
        self._origins.setdefault(origin, _Origin()).reserved_count += 1
        self._set_permit_timer()
        return Reservation(origin)

    async def reserve(self, origin: str, tenant: str = "") -> Reservation:
        """Wait for a reservation. An origin's waiters are served round robin by tenant."""
        if reservation := self.try_reserve(origin):
            return reservation
        state = self._origins.setdefault(origin, _Origin())
        waiter: _Waiter = asyncio.get_running_loop().create_future()
        is_first_waiter = not state.waiters
        state.waiters.append(tenant, waiter)
        if is_first_waiter:
            self._update_origin(origin, state)
        if not self._permit_timer:
            self._set_permit_timer()
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release(waiter.result())
            elif state.waiters.discard(tenant, waiter):
                self._update_origin(origin, state)
            raise

    def release(self, reservation: Reservation) -> None:
        origin, connection = reservation.origin, reservation.connection
        state = self._origins[origin]
        state.reserved_count -= 1
        state.released_at = monotonic()
        if reservation.reused_at is not None:
            seconds = state.last_request_seconds = state.released_at - reservation.reused_at
            state.min_request_seconds = min(seconds, state.min_request_seconds * MIN_DURATION_DRIFT)
            if seconds > state.min_request_seconds * SLOW_REQUEST_RATIO:
                state.remaining_slow_count -= 1
            else:
                state.remaining_slow_count = state.reserved_count + 1
        if connection is not None and connection.should_close:
            connection.abort()
        elif (
            connection is not None
            and connection.is_connected()
            and not self._serve_waiter(origin, connection)
        ):
            state.idle.append(connection)
            self._idle[connection] = origin
            self._idle_bytes += connection.memory_bytes
            while self._idle_bytes > MAX_IDLE_BYTES:
                self._evict_connection(next(iter(self._idle)))
            self._saturated_origins.pop(origin, None)
            return
        self._update_origin(origin, state)

    def limit_lifetime(self, connection: Connection) -> None:
        """Schedule the eviction of `connection`. Call once for each new connection."""
        lifetime = LIFETIME_SECONDS * random.uniform(0.75, 1)  # jitter, to spread the reconnections
        timer = asyncio.get_running_loop().call_later(lifetime, self._evict_connection, connection)

        def on_lost() -> None:
            timer.cancel()
            self._evict_connection(connection)

        connection.on_lost = on_lost

    def close(self) -> None:
        for connection in list(self._idle):
            self._evict_connection(connection)

    def _serve_waiter(self, origin: str, connection: Connection | None) -> bool:
        """Give `connection` to the next waiter of `origin`. If `connection` is None, grant a permit.

        Return False if `origin` has no waiter.
        """
        state = self._origins[origin]
        while state.waiters:
            waiter = state.waiters.pop_next()
            if not waiter.cancelled():
                state.reserved_count += 1
                waiter.set_result(Reservation(origin, connection))
                return True
        return False

    def _set_permit_timer(self) -> None:
        self._permit_timer = asyncio.get_running_loop().call_later(
            HANDSHAKE_INTERVAL_SECONDS, self._grant_permit, monotonic()
        )

    def _grant_permit(self, timer_set_at: float) -> None:
        self._permit_timer, now = None, monotonic()
        elapsed = now - timer_set_at
        weight = min(elapsed / LOOP_ITERATION_AVERAGING_SECONDS, 1)
        self._loop_iteration_seconds += (elapsed - self._loop_iteration_seconds) * weight
        if self._unconnected_origins or self._saturated_origins:
            self._set_permit_timer()
            if origin := self._pop_next_origin(now):
                self._serve_waiter(origin, None)
                self._update_origin(origin, self._origins[origin])

    def _pop_next_origin(self, now: float) -> str | None:
        if self._unconnected_origins:
            # Alternate FIFO and LIFO, so that a new origin does not wait behind thousands of others.
            self._was_last_pop_lifo = not self._was_last_pop_lifo
            return self._unconnected_origins.popitem(last=self._was_last_pop_lifo)[0]
        is_low_priority_due = now >= self._next_low_priority_permit_at
        threshold = MIN_REQUEST_LOOP_ITERATIONS * self._loop_iteration_seconds
        for origin, state in self._saturated_origins.items():
            if not self._is_high_priority(state):
                if (
                    not is_low_priority_due
                    or max(state.last_request_seconds, now - state.released_at) < threshold
                ):
                    continue
                self._next_low_priority_permit_at = now + threshold  # `threshold` grows with event loop load
            del self._saturated_origins[origin]
            return origin
        return None

    def _is_high_priority(self, state: _Origin) -> bool:
        return (
            state.min_request_seconds > MIN_REQUEST_LOOP_ITERATIONS * self._loop_iteration_seconds
            and state.remaining_slow_count > 0
        )

    def _update_origin(self, origin: str, state: _Origin) -> None:
        if state.waiters and state.reserved_count:
            self._saturated_origins[origin] = state
        else:
            self._saturated_origins.pop(origin, None)
        if state.waiters and not state.reserved_count:
            self._unconnected_origins[origin] = None
        else:
            self._unconnected_origins.pop(origin, None)
            if not state.reserved_count and not state.idle:
                del self._origins[origin]

    def _evict_connection(self, connection: Connection) -> None:
        if (origin := self._idle.pop(connection, None)) is None:
            connection.force_close()  # a connection that is in use closes after its response
            return
        self._idle_bytes -= connection.memory_bytes
        self._origins[origin].idle.remove(connection)
        self._update_origin(origin, self._origins[origin])
        connection.abort()
