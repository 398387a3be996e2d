"""Tracks the unfinished deliveries in memory: queued, in flight, or buffered for the backlog."""

import asyncio
import heapq
from time import monotonic

from tidings.core import clock
from tidings.core.config import Config
from tidings.core.events import DeliveryUpdate, State
from tidings.kinds.registry import KINDS
from tidings.pipeline.sender.backlog_writer import BacklogWriter
from tidings.pipeline.sender.journal import Journal
from tidings.pipeline.sender.prefetch import get_key_prefetch_count, get_max_waiting, get_prefetch_count
from tidings.pipeline.sender.scheduler.congestion_window import IDLE_RESET_SECONDS
from tidings.pipeline.sender.scheduler.fair_scheduler import FairScheduler, Request
from tidings.pipeline.sender.scheduler.key_order import KeyOrder
from tidings.pipeline.sender.state import EndpointState, PendingDelivery, build_update
from tidings.storage.config_cache import ConfigCache
from tidings.telemetry import metrics

# The limit on queued deliveries, in slots (a unit of memory; see `PendingDelivery.slot_count`). It applies
# separately to the deliveries from Kafka and to those from the backlog.
MAX_WAITING_SLOTS = 1500


class PendingDeliveries:
    def __init__(self, journal: Journal, config_cache: ConfigCache, partition_count: int) -> None:
        self._journal, self._config_cache = journal, config_cache
        self.scheduler = FairScheduler[PendingDelivery]()
        self.backlog = BacklogWriter(config_cache, partition_count)
        self.endpoints: dict[str, EndpointState] = {}
        self.nonempty_endpoints: set[EndpointState] = set()  # `trim_queues` removes those that became empty
        self.by_id: dict[str, PendingDelivery] = {}  # the waiting and in-flight deliveries, by delivery id
        self.kafka_slot_count = self.backlog_slot_count = 0.0  # the slots that waiting deliveries use
        self.due_times: list[tuple[int, str]] = []  # a heap of (`due_at`, internal id), with stale entries
        self.has_capacity = asyncio.Event()
        self.refill_needed = asyncio.Event()  # set to make the backlog reader fetch rows
        self.active_ordered_endpoints = set[EndpointState]()  # includes all whose `order` is not empty
        # Endpoints whose `is_ordered` has changed. The value is the `backlog.commit_count` to wait for.
        self.conversions: dict[EndpointState, int] = {}

    @property
    def is_full(self) -> bool:
        return self.kafka_slot_count >= MAX_WAITING_SLOTS or self.backlog.is_full

    def get_endpoint(self, internal_id: str, event_owner: str = "") -> EndpointState:
        """Return the state of the endpoint `internal_id`, and create it if necessary.

        `event_owner` is used as the tenant if the endpoint is not in the configuration.
        """
        if (state := self.endpoints.get(internal_id)) is None:
            config = self._config_cache.config
            endpoint = config.endpoints.get(internal_id)
            state = self.endpoints[internal_id] = EndpointState(
                internal_id, endpoint.owner if endpoint else event_owner
            )
            health = self._journal.health.get(internal_id)
            if health and health.last_attempt_at and health.last_status is None:
                state.breaker.failure_count = health.consecutive_failed_attempts
            if endpoint and endpoint.options.ordered:
                state.is_ordered, state.order = True, KeyOrder(self)
            if endpoint:  # deliveries are revalidated only if the generation or the markers change after this
                state.validated_generation = endpoint.generation
                state.validated_markers = config.markers.summarize_for_endpoint(internal_id, endpoint.owner)
            self.configure_endpoint(state, config)
        return state

    def configure_endpoint(self, state: EndpointState, config: Config) -> None:
        endpoint = config.endpoints.get(state.internal_id)
        if endpoint is None or not endpoint.enabled:
            # Remove the limits, so that the dispatcher moves the endpoint's deliveries to a terminal state.
            state.is_paused, state.rate_limit, state.next_start_at, state.held_until = False, None, 0, 0
            state.breaker.failure_count, state.transport = 0, None
        else:
            kind = KINDS[endpoint.kind]
            is_paused = config.is_paused_by_operator if state.is_test_queue else config.is_paused
            state.is_paused = (
                is_paused(endpoint)
                or bool(endpoint.lost_credentials)
                or not kind.is_approved(endpoint, config)
            )
            state.window.timeout = kind.get_timeout_seconds(endpoint)
            if state.rate_limit != endpoint.options.rate_limit:
                state.rate_limit, state.next_start_at = endpoint.options.rate_limit, 0
                state.options_version += 1
        state.set_batch_options(endpoint.options.batch if endpoint and endpoint.enabled else None)
        if not state.is_paused and state.due_at is not None:
            self._push_due_time(state.due_at, state)
        self.scheduler.update_queue(state, monotonic())
        if state.test_queue:
            self.configure_endpoint(state.test_queue, config)

    def _get_test_queue(self, state: EndpointState) -> EndpointState:
        if state.test_queue is None:
            state.test_queue = EndpointState(
                state.internal_id, state.tenant, is_test_queue=True, is_ordered=state.is_ordered
            )
            self.configure_endpoint(state.test_queue, self._config_cache.config)
        return state.test_queue

    def drop_idle_endpoints(self, now: float) -> None:
        """Evict the state of idle endpoints that have no delivery in memory and no `due_at`."""
        in_use = {pending.endpoint.internal_id for pending in self.by_id.values()}
        in_use |= self.backlog.get_buffered_endpoints()
        in_use |= {state.internal_id for state in (*self.active_ordered_endpoints, *self.conversions)}
        for internal_id, state in list(self.endpoints.items()):
            is_idle = now > max(state.active_at + IDLE_RESET_SECONDS, state.not_before)
            if is_idle and state.due_at is None and internal_id not in in_use:
                del self.endpoints[internal_id]

    def add_from_kafka(self, pending: PendingDelivery) -> None:
        delivery, state = pending.delivery, pending.endpoint
        if state.is_paused and delivery.trigger == "ping":
            state = pending.endpoint = self._get_test_queue(state)
        tracked = self.by_id.get(delivery.id)
        # A healthy endpoint is allowed to exceed its prefetch count. Its queue is trimmed if memory is full.
        is_prefetch_limited = state.is_paused or state.breaker.failure_count
        limit = get_prefetch_count(state, pending.read_at) if is_prefetch_limited else get_max_waiting(state)
        if (tracked and tracked.delivery.run >= delivery.run) or not self.reconcile_with_journal(pending):
            pending.release_offset()
        elif marker := self._config_cache.config.markers.find_terminating_marker(delivery):
            self.end_unsent(pending, *marker.outcome)
        elif (
            delivery.run
            or state.waiting_count >= limit
            or (state.order and not self._can_order(pending, state.order, limit))
        ):
            # A redelivery (`run` > 0) goes through the backlog, because an earlier run may be in flight.
            self._store_untracked(pending)
        else:
            if state.batching and delivery.trigger == "ping":
                state.batching.flushed_at = pending.read_at
            self.track_delivery(pending)
            if state.order:
                state.order.add(pending, pending.read_at)
                self._on_key_order_changed(state, state.order)
            else:
                self.release_delivery(pending)

    def _can_order(self, pending: PendingDelivery, order: KeyOrder[PendingDelivery], limit: int) -> bool:
        state = pending.endpoint
        return (
            state.waiting_count + order.waiting_count < limit
            and not (pending.sequence and state in self.conversions)
            and order.can_add(pending, get_key_prefetch_count(state))
        )

    def _on_key_order_changed(self, state: EndpointState, order: KeyOrder[PendingDelivery]) -> None:
        self.active_ordered_endpoints.add(state)
        if state.batching:  # deliveries that are blocked by an earlier one also count towards a full batch
            self.scheduler.update_queue(state, monotonic())
        if order.refill_keys:
            self.refill_needed.set()

    def add_from_backlog(self, pending: PendingDelivery) -> None:
        self.track_delivery(pending)
        self.release_delivery(pending)

    def track_delivery(self, pending: PendingDelivery) -> None:
        self.by_id[pending.delivery.id] = pending
        if batching := pending.endpoint.batching:
            batching.waiting_bytes += pending.body_size
        if pending.is_from_backlog:
            self.backlog_slot_count += pending.slot_count
        else:
            self.kafka_slot_count += pending.slot_count

    def release_delivery(self, pending: PendingDelivery) -> None:
        state = pending.endpoint
        queue = state.from_backlog if pending.is_from_backlog else state.from_kafka
        queue.append(pending)
        if state.batching or len(queue) == 1:
            self.nonempty_endpoints.add(state)
            self.scheduler.update_queue(state, monotonic())

    def withdraw_delivery(self, pending: PendingDelivery) -> bool:
        return self.scheduler.withdraw_delivery(pending.endpoint, pending, monotonic())

    def requeue_delivery(self, pending: PendingDelivery) -> None:
        """Return `pending` to the front of its queue. Requeue the deliveries of a batch in reverse order."""
        state = pending.endpoint
        self.track_delivery(pending)
        if state.order:
            state.order.requeue(pending)
        else:
            (state.from_backlog if pending.is_from_backlog else state.from_kafka).appendleft(pending)
            self.nonempty_endpoints.add(state)
            self.scheduler.update_queue(state, monotonic())

    def persist_delivery(self, pending: PendingDelivery) -> None:
        # The body is a view into the Kafka record. Copy it, so that the record can be freed.
        pending.delivery.event.body = pending.delivery.event.body.copy()
        self.backlog.store(pending)

    def evict_delivery(self, pending: PendingDelivery) -> None:
        self.release_queue_capacity(pending)
        self._untrack(pending)
        if pending.has_backlog_row:
            self.backlog.request_checkpoint()
        else:
            self.backlog.store(pending)

    def _store_untracked(
        self, pending: PendingDelivery, retry_at: int | None = None, can_expedite: bool = True
    ) -> None:
        """Buffer a backlog row for `pending`. `pending` must not be tracked in `by_id`."""
        self.backlog.store(pending, retry_at, can_expedite)
        if order := pending.endpoint.order:
            order.record_stored(pending)
            self.active_ordered_endpoints.add(pending.endpoint)

    def reconcile_with_journal(self, pending: PendingDelivery) -> bool:
        """Return True if `pending` may be sent, or False if the journal is ahead of `pending`.

        The journal is ahead if it has a later run, a terminal state or more attempts for the delivery. In
        that case, this method also buffers the corresponding backlog change.
        """
        if (journaled_state := self._journal.get_delivery_state(pending.delivery.id)) is None:
            return True
        run, attempt_count, next_at = journaled_state
        if run < pending.delivery.run:
            return True
        if run > pending.delivery.run or next_at is None:
            self.backlog.delete(pending)
        elif attempt_count > pending.attempt_count:
            pending.attempt_count = attempt_count
            self._store_untracked(pending, next_at, can_expedite=False)  # `next_at` may be from `Retry-After`
        else:
            return True
        return False

    def start_request(self) -> Request[PendingDelivery] | None:
        if request := self.scheduler.start_request(monotonic()):
            for pending in request.deliveries:
                pending.options_version = pending.endpoint.options_version
                self._release_slots(pending)
        return request

    def release_queue_capacity(self, pending: PendingDelivery) -> None:
        if batching := pending.endpoint.batching:
            batching.waiting_bytes -= pending.body_size
        self._release_slots(pending)

    def _release_slots(self, pending: PendingDelivery) -> None:
        if pending.is_from_backlog:
            self.backlog_slot_count -= pending.slot_count
        else:
            self.kafka_slot_count -= pending.slot_count
            if self.kafka_slot_count < MAX_WAITING_SLOTS * 0.8:
                self.has_capacity.set()

    def defer_delivery(self, pending: PendingDelivery) -> None:
        """Move `pending` to the backlog, without counting an attempt."""
        self._untrack(pending)
        if pending.has_backlog_row:
            self.schedule_fetch(self.get_endpoint(pending.endpoint.internal_id), clock.get_time_ms())
            if order := pending.endpoint.order:
                order.record_stored(pending)
                self.backlog.request_checkpoint()
        else:
            self._store_untracked(pending)

    def record_update(
        self, pending: PendingDelivery, update: DeliveryUpdate, can_expedite: bool = True
    ) -> None:
        self._journal.write_update(update)
        self._untrack(pending)
        if update.state == "pending":
            self._store_untracked(pending, update.next_at, can_expedite)
        else:
            self.backlog.delete(pending)
            if order := pending.endpoint.order:
                order.finish(pending, monotonic())
                self._on_key_order_changed(pending.endpoint, order)

    def end_unsent(self, pending: PendingDelivery, state: State, reason: str) -> None:
        self.record_update(pending, build_update(pending, clock.get_time_ms(), state, reason, None, None))
        metrics.UNSENT.labels(state).inc()

    def _untrack(self, pending: PendingDelivery) -> None:
        if self.by_id.get(pending.delivery.id) is pending:
            del self.by_id[pending.delivery.id]

    def schedule_fetch(self, state: EndpointState, due_at: int) -> None:
        """Record that a row of this endpoint's backlog is due at `due_at`."""
        if state.due_at is None or due_at < state.due_at:
            state.due_at = due_at
            self._push_due_time(due_at, state)

    def _push_due_time(self, due_at: int, state: EndpointState) -> None:
        heapq.heappush(self.due_times, (due_at, state.internal_id))
        if len(self.due_times) > 2 * len(self.endpoints) + 100:  # stale entries would accumulate for hours
            self.due_times[:] = sorted(
                (at, internal_id)
                for at, internal_id in set(self.due_times)
                if self.is_due_at(internal_id, at)
            )

    def is_due_at(self, internal_id: str, due_at: int) -> bool:
        return (state := self.endpoints.get(internal_id)) is not None and state.due_at == due_at
