"""Sends the requests that the scheduler starts: first attempts, retries, test events and replays."""

import asyncio
from collections.abc import Awaitable
from http import HTTPStatus
from time import monotonic

import structlog

from tidings.core import clock
from tidings.core.config import Config, Endpoint
from tidings.core.endpoint_options import EndpointOptions
from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.core.kind import Kind
from tidings.egress.client import Client
from tidings.egress.pool import Reservation
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.pipeline.sender.attempt_recorder import AttemptRecorder
from tidings.pipeline.sender.handover import Handover
from tidings.pipeline.sender.journal import Journal
from tidings.pipeline.sender.pending_deliveries import PendingDeliveries
from tidings.pipeline.sender.request_builder import (
    InvalidEventError,
    Payload,
    render_batch_payload,
    render_payload,
)
from tidings.pipeline.sender.retry_policy import get_hold_seconds, get_outcome, is_success
from tidings.pipeline.sender.scheduler.fair_scheduler import Request
from tidings.pipeline.sender.scheduler.outcome import Outcome
from tidings.pipeline.sender.spans import send_traced_request
from tidings.pipeline.sender.state import EndpointState, PendingDelivery
from tidings.pipeline.sender.suspension import SuspensionDetector
from tidings.pipeline.sender.tenant_pacer import MAX_REPLAY_STARTS_PER_ITERATION, TenantPacer
from tidings.pipeline.sender.transport import Transport, TransportFactory
from tidings.runtime import Runtime
from tidings.storage.config_cache import ConfigCache
from tidings.telemetry import metrics, tracing

HANDOVER_WAIT_SECONDS = 0.25  # the maximum time that `close` waits for the requests in flight
INTERNAL_ERROR_HOLD_SECONDS = 1.0
# The dispatcher pauses if Kafka has not acknowledged a write to the `attempts` topic within this time. One
# write holds the results of about 50 ms of earlier requests. So a crash repeats only about 100 ms of
# requests.
MAX_JOURNAL_ACK_DELAY_SECONDS = 0.05


_NOT_SENT = Outcome.NOT_SENT, 0.0

log = structlog.get_logger()


class Dispatcher:
    def __init__(
        self,
        runtime: Runtime,
        client: Client,
        producer: BufferedProducer,
        config_cache: ConfigCache,
        failure: asyncio.Future[None],
    ) -> None:
        """`failure` receives a worker's unexpected exception, even after `close`."""
        self._client, self._producer = client, producer
        self._transport_factory = TransportFactory(client, runtime.keyring)
        self.config_cache, self._failure = config_cache, failure
        self.journal = Journal(producer, config_cache, runtime.partitions)
        self.pending_deliveries = PendingDeliveries(self.journal, config_cache, runtime.partitions)
        self.recorder = AttemptRecorder(runtime.settings, config_cache, self.journal, self.pending_deliveries)
        # Maps the first delivery of each request in flight to (deadline in Unix ms, all of its deliveries).
        self._in_flight: dict[PendingDelivery, tuple[int, list[PendingDelivery]]] = {}
        self._workers: dict[asyncio.Task[None], list[PendingDelivery]] = {}
        self._pacer, self._replay_pacer = TenantPacer(), TenantPacer(MAX_REPLAY_STARTS_PER_ITERATION)
        self._is_open = True
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None
        self._suspension_detector = SuspensionDetector()

    def start_suspension_detection(self) -> None:
        """Run the suspension detector until this dispatcher is closed and its last request has ended."""
        self._suspension_detector.run_while(lambda: self._is_open or bool(self._workers))

    def start_requests(self) -> None:
        """Start every request that the scheduler allows now, and set a timer for `scheduler.wake_at`."""
        if not self._is_open:
            return
        while request := self.pending_deliveries.start_request():
            worker = asyncio.create_task(self._run_worker(request))
            self._workers[worker] = request.deliveries
            worker.add_done_callback(self._on_worker_done)
        self._update_timer()

    def _update_timer(self) -> None:
        if (wake_at := self.pending_deliveries.scheduler.wake_at) is not None and wake_at != self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = wake_at
            self._timer = asyncio.get_running_loop().call_later(
                max(wake_at - monotonic(), 0.001), self._on_timer
            )

    def _on_timer(self) -> None:
        self._timer = self._timer_at = None
        self.start_requests()

    def _on_worker_done(self, worker: asyncio.Task[None]) -> None:
        del self._workers[worker]
        if not worker.cancelled() and (error := worker.exception()) and not self._failure.done():
            self._failure.set_exception(error)
        if not self._is_open:  # after `close`, checkpoints no longer export the metrics
            self.export_metrics()

    def export_metrics(self) -> None:
        self.recorder.metrics.export_metrics(len(self._in_flight))

    async def close(self) -> Handover:
        """Stop starting requests, and wait up to HANDOVER_WAIT_SECONDS for the requests in flight.

        Slower requests continue after this method returns. They report to the returned `Handover`.
        """
        self._is_open = False
        for worker, deliveries in self._workers.items():
            if not any(pending in self._in_flight for pending in deliveries):
                worker.cancel()
        if self._workers:
            await asyncio.wait(self._workers, timeout=HANDOVER_WAIT_SECONDS)
        deadlines = {pending: at for at, deliveries in self._in_flight.values() for pending in deliveries}
        self.recorder.handover = Handover(self.journal, self.pending_deliveries.backlog, deadlines)
        return self.recorder.handover

    async def _run_worker(self, request: Request[PendingDelivery] | None) -> None:
        """Send requests sequentially, which is cheaper than one task per request."""
        worker = asyncio.current_task()
        assert worker
        while request:
            deliveries = self._workers[worker] = request.deliveries
            queue = request.queue
            if queue.has_due_backlog and len(queue.from_backlog) < queue.in_flight_count * len(deliveries):
                self.pending_deliveries.refill_needed.set()
            outcome, latency = await self._send_deliveries(deliveries)
            self.pending_deliveries.scheduler.end_request(request, outcome, latency, monotonic())
            if not self._is_open:
                return
            if request := self.pending_deliveries.start_request():
                self.start_requests()
            else:
                self._update_timer()

    async def _send_deliveries(self, deliveries: list[PendingDelivery]) -> tuple[Outcome, float]:
        """Send the `deliveries` that pass the checks. Returns the outcome and the latency in seconds.

        A delivery is removed from `deliveries` if it is ended, deferred or requeued before the request.
        """
        state, reservation, has_waited = deliveries[0].endpoint, None, False
        pacer = self._replay_pacer if deliveries[0].is_replay else self._pacer
        try:
            # If other requests are waiting for a connection to this origin, wait for one before calling
            # `_check_deliveries`. The checks then run only once.
            if (
                (transport := state.transport)
                and self._client.pool.has_waiters(transport.pool_key)
                and not self._producer.is_stalled(MAX_JOURNAL_ACK_DELAY_SECONDS)
                and pacer.try_acquire(state.tenant, has_waited)
            ):
                reservation = await self._wait_for_connection(state, transport.pool_key)
            # The configuration may change during any await, so the checks are repeated after each await.
            while endpoint := await self._check_deliveries(deliveries, has_connection=bool(reservation)):
                if (transport := state.transport) is None or transport.endpoint is not endpoint:
                    kind = self.recorder.kinds[endpoint.kind]
                    transport = state.transport = self._transport_factory.create_transport(kind, endpoint)
                pool_key = transport.pool_key
                if reservation and reservation.origin != pool_key:
                    self._client.pool.release(reservation)
                    reservation = None
                if not reservation and not pacer.try_acquire(state.tenant, has_waited):
                    await state.count_as_blocked(pacer.wait_for_turn(state.tenant))
                    has_waited = True
                    continue
                if reservation := reservation or self._client.pool.try_reserve(pool_key):
                    return await self._make_attempt(deliveries, transport, reservation)
                reservation = await self._wait_for_connection(state, pool_key)
        except (UnavailableError, ConfigurationError) as error:
            self._hold_after_internal_error(state, error)
            self.recorder.record_no_attempt(deliveries, should_requeue=False)
        finally:
            if reservation:
                self._client.pool.release(reservation)
        return _NOT_SENT

    def _wait_for_connection(self, state: EndpointState, pool_key: str) -> Awaitable[Reservation]:
        return state.count_as_blocked(self._client.pool.reserve(pool_key, state.tenant))

    async def _check_deliveries(
        self, deliveries: list[PendingDelivery], has_connection: bool
    ) -> Endpoint | None:
        """End the `deliveries` that must not be sent, and return the endpoint if the rest may start now.

        If the rest may not start now, move them to the backlog and return None.
        """
        state = deliveries[0].endpoint
        # A request normally waits for a stalled journal write. It is exempt if it has already waited for a
        # connection and the congestion window is not full. Without this exemption, a low-traffic endpoint
        # would be limited to one request per journal write.
        is_exempt = has_connection and state.get_free_window() > 0
        if not is_exempt and self._producer.is_stalled(MAX_JOURNAL_ACK_DELAY_SECONDS):
            await self._producer.wait_for_in_flight_write()
        config = self.config_cache.get_config_if_valid() or await self.config_cache.wait_for_config()
        now = clock.get_time_ms()
        for pending in deliveries:
            if self.recorder.get_terminal_state(pending, config, now):
                config = await self._end_terminated(deliveries)
                break
        # `is_paused`, an option or `held_until` may have changed since the request was scheduled.
        if (
            not deliveries
            or state.is_paused
            or state.options_version != deliveries[0].options_version
            or state.held_until > monotonic()
        ):
            self.recorder.record_no_attempt(deliveries, should_requeue=False)
            return None
        return config.endpoints[state.internal_id]

    async def _end_terminated(self, deliveries: list[PendingDelivery]) -> Config:
        """End and remove the `deliveries` that must not be sent. Returns the configuration that was used."""
        # The fan-out stage may have used a newer configuration, so wait for a poll before ending a delivery.
        read_at = max(pending.read_at for pending in deliveries)
        config = await self.config_cache.wait_for_config(polled_after=read_at)
        for pending in list(deliveries):
            if terminal_state := self.recorder.get_terminal_state(pending, config, clock.get_time_ms()):
                deliveries.remove(pending)
                self.pending_deliveries.end_unsent(pending, *terminal_state)
        return config

    def _render_payload(
        self, deliveries: list[PendingDelivery], kind: Kind, options: EndpointOptions
    ) -> Payload | None:
        """Return the payload, after removing from `deliveries` those that are invalid or do not fit."""
        while deliveries:
            try:
                if options.batch:
                    payload = render_batch_payload(
                        kind, options, [item.delivery.event for item in deliveries]
                    )
                else:
                    payload = render_payload(kind, options, deliveries[0].delivery.event)
            except InvalidEventError as error:
                self.recorder.record_invalid(deliveries.pop(error.index), error.reason)
                continue
            if len(deliveries) > payload.event_count:
                self.recorder.record_no_attempt(deliveries[payload.event_count :], should_requeue=True)
                del deliveries[payload.event_count :]
                self.start_requests()
            return payload
        return None

    async def _make_attempt(
        self, deliveries: list[PendingDelivery], transport: Transport, reservation: Reservation
    ) -> tuple[Outcome, float]:
        state, kind, endpoint = deliveries[0].endpoint, transport.kind, transport.endpoint
        if (payload := self._render_payload(deliveries, kind, endpoint.options)) is None:
            return _NOT_SENT
        at, started_at = clock.get_time_ms(), monotonic()
        self._in_flight[deliveries[0]] = at + int(transport.timeout_seconds * clock.SECOND_MS), deliveries
        try:
            if tracer := tracing.tracer:
                result = await send_traced_request(tracer, deliveries, transport, payload, reservation, at)
            else:
                result = await transport.send_request(payload, reservation, at)
        except InvalidEventError as error:
            for pending in deliveries:
                self.recorder.record_invalid(pending, error.reason)
            return _NOT_SENT
        finally:
            del self._in_flight[deliveries[0]]
        now = monotonic()
        if result.status is None and self._suspension_detector.detect_last_suspension(now) > started_at:
            raise UnavailableError("This process was suspended during a request.")
        if not endpoint.options.batch:
            self.recorder.record_attempt(deliveries, endpoint, result, at, now - started_at, None)
        elif len(deliveries) > 1 and result.status == HTTPStatus.CONTENT_TOO_LARGE:
            if state.batching:
                state.batching.record_too_large(len(deliveries))
            self.recorder.record_no_attempt(deliveries, should_requeue=True)
        else:
            if state.batching and is_success(result):
                state.batching.record_success(len(deliveries))
            self.recorder.record_attempt(deliveries, endpoint, result, at, now - started_at, payload.event.id)
        if result.retry_after and (seconds := get_hold_seconds(kind, result, clock.get_time_ms())):
            state.held_until = max(state.held_until, now + seconds)
        return get_outcome(result, now - started_at), now - started_at - result.connect_seconds

    def _hold_after_internal_error(self, state: EndpointState, error: Exception) -> None:
        now = monotonic()
        if state.held_until < now:
            log.warning("request deferred", error=str(error), endpoint=state.internal_id)
        state.held_until = max(state.held_until, now + INTERNAL_ERROR_HOLD_SECONDS)
        metrics.INTERNAL_ERRORS.inc()
