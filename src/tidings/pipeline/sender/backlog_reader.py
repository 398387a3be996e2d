"""Loads due backlog rows for endpoints with spare capacity, and ends expired or invalidated deliveries."""

import heapq
from collections.abc import Callable, Collection
from itertools import islice
from time import monotonic

from tidings.core import clock
from tidings.core.events import Delivery
from tidings.core.ids import get_min_id
from tidings.pipeline.sender.dispatcher import Dispatcher
from tidings.pipeline.sender.ordered_reader import OrderedReader
from tidings.pipeline.sender.pending_deliveries import MAX_WAITING_SLOTS
from tidings.pipeline.sender.prefetch import get_batch_scale, get_prefetch_count
from tidings.pipeline.sender.state import EndpointState, PendingDelivery
from tidings.storage import backlog
from tidings.storage.backlog_queues import QUEUES
from tidings.storage.pool import Pool
from tidings.tasks import wait_for_event
from tidings.telemetry import heartbeat, metrics

MAX_FETCH_ENDPOINTS = 200
POLL_INTERVAL_SECONDS = 0.1
EXPIRY_INTERVAL_SECONDS = 1.0
CLEANUP_INTERVAL_SECONDS = 2.0
PRUNE_INTERVAL_SECONDS = 60.0


def _divide_budget(budget: float, free_counts: dict[EndpointState, int]) -> dict[str, int]:
    """Return the number of rows to fetch per endpoint, or an empty dict if `budget` is too small."""
    if not free_counts or budget < MAX_WAITING_SLOTS // 4:
        return {}
    share = int(budget) // min(len(free_counts), MAX_FETCH_ENDPOINTS)
    return {
        state.internal_id: min(count, share * get_batch_scale(state))
        for state, count in islice(free_counts.items(), MAX_FETCH_ENDPOINTS)
    }


class BacklogReader:
    def __init__(
        self,
        pool: Pool,
        dispatcher: Dispatcher,
        partitions: Collection[int],
        has_caught_up: Callable[[], bool] = lambda: True,
    ) -> None:
        """`has_caught_up` returns True once this process has read as far as the previous partition owners."""
        self._pool, self._dispatcher, self._partitions = pool, dispatcher, partitions
        self._pending = dispatcher.pending_deliveries
        self._ordered_reader = OrderedReader(pool, dispatcher, has_caught_up)
        # Maps each endpoint with due rows to the time since which it has had free capacity, in Unix ms.
        self._fetchable_since: dict[EndpointState, int] = {}
        # Endpoint internal id -> the range of delivery ids that remains to be revalidated.
        self._unchecked_ranges: dict[str, tuple[str, str]] = {}
        self._recovered_endpoints: set[str] = set()  # internal ids of endpoints with retries to expedite
        self._expire_at = self._cleanup_at = self._prune_at = 0.0

    def schedule_revalidation(self, internal_id: str, last_id: str) -> None:
        """Schedule a check of the endpoint's rows against the configuration.

        The check covers every row with a delivery id up to `last_id`, including rows that are not yet due.
        """
        _, earlier_last_id = self._unchecked_ranges.get(internal_id, ("", ""))
        self._unchecked_ranges[internal_id] = get_min_id(0), max(last_id, earlier_last_id)

    def expedite_retries(self, internal_ids: Collection[str]) -> None:
        self._recovered_endpoints.update(internal_ids)

    async def run(self) -> None:
        pending, refill_needed = self._pending, self._pending.refill_needed
        while True:
            heartbeat.record_heartbeat("backlog")
            refill_needed.clear()
            if (now := monotonic()) >= self._cleanup_at:
                pending.backlog.schedule_cleanup(self._partitions)
                self._cleanup_at = now + CLEANUP_INTERVAL_SECONDS
            await self._expedite_page()
            await self._ordered_reader.convert_rows()
            await self._fetch_rows()
            if not pending.backlog.is_full:
                await self._expire_rows()
                if self._unchecked_ranges:
                    await self._revalidate_page()
                    continue
            if (now := monotonic()) >= self._prune_at:  # prune in this task, so that no fetch is in progress
                pending.drop_idle_endpoints(now)
                self._dispatcher.journal.drop_deleted_endpoints()
                self._prune_at = now + PRUNE_INTERVAL_SECONDS
            is_idle = not (
                self._fetchable_since
                or pending.due_times
                or self._unchecked_ranges
                or self._recovered_endpoints
                or pending.conversions
            )
            idle_seconds = self._expire_at - now if is_idle else 0
            await wait_for_event(refill_needed, max(POLL_INTERVAL_SECONDS, idle_seconds))

    def plan_fetch(self, now: int) -> dict[str, int]:
        """Return the number of due rows to fetch, by endpoint internal id."""
        pending, scheduler, monotonic_now = self._pending, self._pending.scheduler, monotonic()
        while pending.due_times and pending.due_times[0][0] <= now:
            due_at, internal_id = heapq.heappop(pending.due_times)
            if pending.is_due_at(internal_id, due_at):
                self._fetchable_since.setdefault(state := pending.endpoints[internal_id], now)
                state.has_due_backlog = True
        for state in pending.active_ordered_endpoints:
            if state.order and state.order.refill_keys:
                self._fetchable_since.setdefault(state, now)
        # A failing or stalled endpoint is "probed": its requests must use a limited pool of probe slots.
        # While no probe slot is free, fetch no rows for such an endpoint, because they cannot be sent.
        has_probe_slots = scheduler.probes.used < scheduler.probes.capacity
        healthy: dict[EndpointState, int] = {}
        probed: dict[EndpointState, int] = {}
        for state in list(self._fetchable_since):
            if state.is_paused or (state.order and state in pending.conversions):
                del self._fetchable_since[state]
                continue
            is_probed, loaded_count = state.requires_probe_slot(monotonic_now), len(state.from_backlog)
            count = get_prefetch_count(state, monotonic_now) if has_probe_slots or not is_probed else 0
            if 2 * loaded_count >= count:  # fetch only if fewer than half of `count` rows are loaded
                self._fetchable_since[state] = now
            else:
                (probed if is_probed else healthy)[state] = count - loaded_count
        metrics.OLDEST_DUE.set((now - min(self._fetchable_since.values(), default=now)) / 1000)
        # Deliveries to probed endpoints stay in memory longer, so they get at most half of the budget.
        probed_slots = sum(
            delivery.slot_count
            for state in pending.nonempty_endpoints
            if state.requires_probe_slot(monotonic_now)
            for delivery in state.from_backlog
        )
        budget = MAX_WAITING_SLOTS - pending.backlog_slot_count
        counts = _divide_budget(min(MAX_WAITING_SLOTS // 2 - probed_slots, budget), probed)
        budget -= sum(count / get_batch_scale(pending.endpoints[id_]) for id_, count in counts.items())
        return counts | _divide_budget(budget, healthy)

    async def _fetch_rows(self) -> None:
        pending, now = self._pending, clock.get_time_ms()
        unordered_counts: dict[str, int] = {}
        ordered_counts: dict[EndpointState, int] = {}
        for internal_id, count in self.plan_fetch(now).items():
            del self._fetchable_since[state := pending.endpoints[internal_id]]
            if state.order:
                ordered_counts[state] = count
            else:
                unordered_counts[internal_id] = count
        if unordered_counts:
            await self._fetch_due_rows(unordered_counts, now)
        if ordered_counts:
            await self._ordered_reader.fetch_rows(ordered_counts)

    async def _fetch_due_rows(self, remaining_counts: dict[str, int], now: int) -> None:
        pending = self._pending
        # Clear `due_at` before the query, so that a row stored during the query can set `due_at` again.
        for internal_id in remaining_counts:
            pending.endpoints[internal_id].due_at = None
        known_ids = [
            id_
            for id_, delivery in pending.by_id.items()
            if delivery.endpoint.internal_id in remaining_counts
        ]
        known_ids += pending.backlog.get_outdated_ids(remaining_counts)
        page = await backlog.fetch_due_rows(self._pool, remaining_counts, now, known_ids)
        for delivery, attempt_count in page.deliveries:
            remaining_counts[delivery.endpoint] -= 1
            # The endpoint may have become ordered during the query.
            if not pending.endpoints[delivery.endpoint].order and (
                loaded := self._load_delivery(delivery, attempt_count)
            ):
                pending.add_from_backlog(loaded)
        remaining_counts |= dict.fromkeys(page.truncated_endpoints, 0)
        self._dispatcher.start_requests()
        drained_endpoints = []
        for internal_id, count in remaining_counts.items():
            pending.endpoints[internal_id].has_due_backlog = count <= 0
            if count <= 0:
                pending.schedule_fetch(pending.endpoints[internal_id], now)
            else:
                drained_endpoints.append(internal_id)
        for internal_id, next_due_at, is_any_due in (
            await backlog.fetch_next_due_times(self._pool, drained_endpoints, now, QUEUES)
            if drained_endpoints
            else ()
        ):
            if next_due_at:
                pending.schedule_fetch(pending.endpoints[internal_id], next_due_at)
            # If a row is still due, either the fetch missed it or its delivery is already in memory. Poll
            # again, because the row might be a newer manual retry or replay of the delivery in memory.
            if is_any_due:
                pending.schedule_fetch(pending.endpoints[internal_id], now + clock.SECOND_MS)

    def _load_delivery(self, delivery: Delivery, attempt_count: int) -> PendingDelivery | None:
        """Return the PendingDelivery for a backlog row.

        Returns None if `delivery` is already in memory, or if the journal has a later state than the row.
        """
        if delivery.id in self._pending.by_id:
            return None
        state = self._pending.get_endpoint(delivery.endpoint, delivery.event.owner)
        loaded = PendingDelivery(
            delivery, state, monotonic(), attempt_count, has_backlog_row=True, is_from_backlog=True
        )
        return loaded if self._pending.reconcile_with_journal(loaded) else None

    async def _expedite_page(self) -> None:
        if internal_ids := list(islice(self._recovered_endpoints, MAX_FETCH_ENDPOINTS)):
            self._recovered_endpoints.difference_update(internal_ids)
            for internal_id in await backlog.expedite_retries(
                self._pool, internal_ids, now := clock.get_time_ms()
            ):
                self._recovered_endpoints.add(internal_id)  # repeat until the query updates no row
                self._pending.schedule_fetch(self._pending.get_endpoint(internal_id), now)

    async def _expire_rows(self) -> None:
        """Move expired deliveries to a terminal state, even if their endpoint is paused or saturated."""
        if monotonic() >= self._expire_at:
            rows = (
                await backlog.fetch_expired_rows(self._pool, self._partitions, clock.get_time_ms())
            ).deliveries
            await self._end_terminal_rows(rows)
            self._expire_at = monotonic() + (3 * POLL_INTERVAL_SECONDS if rows else EXPIRY_INTERVAL_SECONDS)

    async def _revalidate_page(self) -> None:
        internal_id, id_range = next(iter(self._unchecked_ranges.items()))
        # The range stays registered during the query, so that `schedule_revalidation` can extend it.
        rows = (await backlog.fetch_page(self._pool, internal_id, *id_range)).deliveries
        if self._unchecked_ranges[internal_id] is id_range:
            del self._unchecked_ranges[internal_id]
            if rows:
                self._unchecked_ranges[internal_id] = rows[-1][0].id, id_range[1]
        await self._end_terminal_rows(rows)

    async def _end_terminal_rows(self, rows: list[tuple[Delivery, int]]) -> None:
        if not rows:
            return
        config = await self._dispatcher.config_cache.wait_for_config(polled_after=monotonic())
        now = clock.get_time_ms()
        for row in rows:
            if (loaded := self._load_delivery(*row)) and (
                state_and_reason := self._dispatcher.recorder.get_terminal_state(loaded, config, now)
            ):
                self._pending.end_unsent(loaded, *state_and_reason)
