"""Loads the backlog rows of ordered endpoints by key, and converts the rows when `ordered` changes."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from time import monotonic

from tidings.core import clock
from tidings.pipeline.sender.dispatcher import Dispatcher
from tidings.pipeline.sender.prefetch import get_key_prefetch_count, get_prefetch_count, get_stall_threshold
from tidings.pipeline.sender.scheduler.key_order import FetchLimits, KeyOrder, RowAction
from tidings.pipeline.sender.state import EndpointState, PendingDelivery, get_order_position
from tidings.storage import backlog, backlog_order
from tidings.storage.backlog_queues import HEAD_QUEUES
from tidings.storage.pool import Pool

# Each delivery that ends can trigger a fetch. This delay between fetches lets one query serve many keys.
FETCH_LINGER_SECONDS = 0.005

type _Orders = Mapping[EndpointState, KeyOrder[PendingDelivery]]


def _get_fetch_limits(state: EndpointState, order: KeyOrder[PendingDelivery], row_count: int) -> FetchLimits:
    """Split `row_count` into rows that can be sent now and rows that wait for an earlier delivery.

    The waiting rows are limited to half of the endpoint's prefetch count.
    """
    now = monotonic()
    max_waiting = get_prefetch_count(state, now) // 2
    return FetchLimits(
        first_rows=max(row_count - min(order.waiting_count, max_waiting), 1),
        later_rows=min(max(max_waiting - order.waiting_count, 0), row_count // 2),
        per_key=get_key_prefetch_count(state),
        stalled_before=get_stall_threshold(state, now),
    )


class OrderedReader:
    def __init__(self, pool: Pool, dispatcher: Dispatcher, has_caught_up: Callable[[], bool]) -> None:
        self._pool, self._dispatcher, self._has_caught_up = pool, dispatcher, has_caught_up
        self._pending = dispatcher.pending_deliveries

    async def fetch_rows(self, row_counts: Mapping[EndpointState, int]) -> None:
        """Load about `row_counts[state]` rows per endpoint, for newly due keys and keys already in memory."""
        pending, now = self._pending, clock.get_time_ms()
        orders = {
            state: state.order for state in row_counts if state.order and state not in pending.conversions
        }
        limits = {
            state: _get_fetch_limits(state, order, row_counts[state]) for state, order in orders.items()
        }
        due_states = [state for state in orders if state.due_at is not None and state.due_at <= now]
        for state in due_states:  # clear `due_at` first, because a checkpoint may set it during the queries
            state.due_at = None
        due_keys = await self._fetch_due_keys({state: limits[state] for state in due_states}, orders, now)
        for state in due_states:
            is_saturated = len(due_keys[state.internal_id]) >= limits[state].first_rows
            state.has_due_backlog = orders[state].is_saturated = is_saturated
            if is_saturated:
                pending.schedule_fetch(state, now)
        await self._load_keys(orders, due_keys, limits)
        self._dispatcher.start_requests()
        if drained := {state: orders[state] for state in due_states if not state.has_due_backlog}:
            await self._schedule_next_fetches(drained, now)
        await asyncio.sleep(FETCH_LINGER_SECONDS)

    async def _fetch_due_keys(
        self, limits: Mapping[EndpointState, FetchLimits], orders: _Orders, now: int
    ) -> Mapping[str, list[int]]:
        due_keys = defaultdict(list)
        if key_limits := {state.internal_id: limit.first_rows for state, limit in limits.items()}:
            for internal_id, key in await backlog_order.fetch_due_keys(
                self._pool,
                key_limits,
                now,
                [key for state in limits for key in orders[state].queues],
                list(self._pending.backlog.get_outdated_ids(key_limits)),
            ):
                due_keys[internal_id].append(key)
        return due_keys

    async def _load_keys(
        self, orders: _Orders, due_keys: Mapping[str, list[int]], limits: Mapping[EndpointState, FetchLimits]
    ) -> None:
        counts = {
            state: order.begin_fetch(due_keys[state.internal_id], limits[state], monotonic())
            for state, order in orders.items()
        }
        self._pending.active_ordered_endpoints.update(orders)
        ranges = [
            (state.internal_id, key, int(orders[state].queues[key].bound), count)
            for state in orders
            for key, count in counts[state].items()
        ]
        if ranges:
            page = await backlog_order.fetch_key_rows(self._pool, ranges)
            now, read_at, rows, future_rows = clock.get_time_ms(), monotonic(), defaultdict(list), set()
            for (delivery, attempt_count), due_at in zip(page.deliveries, page.due_times, strict=True):
                state = self._pending.endpoints[delivery.endpoint]
                row = PendingDelivery(
                    delivery, state, read_at, attempt_count, has_backlog_row=True, is_from_backlog=True
                )
                rows[row.order_key].append(row)
                if due_at > now:
                    future_rows.add(row)
            for state, order in orders.items():
                if state.order is order:  # `ordered` may have changed during a query
                    is_truncated = state.internal_id in page.truncated_endpoints
                    for key, count in counts[state].items():
                        is_complete = len(rows[key]) < count and not is_truncated
                        order.apply_fetch(
                            key, rows[key], is_complete, lambda row: self._admit_row(row, future_rows)
                        )
                    self._pending.scheduler.update_queue(state, read_at)  # a batch may now be full
                    if order.refill_keys:
                        self._pending.refill_needed.set()
        for order in orders.values():
            order.end_fetch()

    def _admit_row(self, row: PendingDelivery, future_rows: Collection[PendingDelivery]) -> RowAction:
        pending = self._pending
        if tracked := pending.by_id.get(row.delivery.id):
            if tracked.delivery.run < row.delivery.run:
                return RowAction.BLOCK
            tracked.has_backlog_row = True  # `tracked` may be a duplicate from Kafka
            tracked.release_offset()
            return RowAction.SKIP
        if not pending.reconcile_with_journal(row):
            return RowAction.SKIP
        if row in future_rows:
            return RowAction.BLOCK
        pending.track_delivery(row)
        return RowAction.LOAD

    async def _schedule_next_fetches(self, orders: _Orders, now: int) -> None:
        pending, idle_ids = self._pending, []
        # Compute this set before the queries, because they can miss a row that is committed while they run.
        committed_ids = {
            state.internal_id for state, order in orders.items() if not order.has_rows_invisible_to_fetch
        }
        for internal_id, next_due_at, is_any_due in await backlog.fetch_next_due_times(
            self._pool, [state.internal_id for state in orders], now, HEAD_QUEUES
        ):
            if next_due_at:
                pending.schedule_fetch(pending.endpoints[internal_id], next_due_at)
            if is_any_due:  # the fetch skipped the due row's key because it was in memory, so fetch again
                pending.schedule_fetch(pending.endpoints[internal_id], now + clock.SECOND_MS)
            elif not next_due_at:
                idle_ids.append(internal_id)
        if not idle_ids:
            return
        nonempty_ids = await backlog_order.filter_nonempty_endpoints(self._pool, idle_ids)
        for internal_id in idle_ids:
            state = pending.endpoints[internal_id]
            # Rows can exist although no key has a head row, until `backlog_changed_keys` is processed.
            if internal_id in nonempty_ids:
                pending.schedule_fetch(state, now + clock.SECOND_MS)
            elif (
                internal_id in committed_ids
                and state.due_at is None
                and not orders[state].has_rows_invisible_to_fetch
            ):
                orders[state].may_have_rows = False

    async def convert_rows(self) -> None:
        """Buffer the conversion of one page of rows for each endpoint whose `ordered` option has changed.

        Until all of its rows are converted, an ordered endpoint starts no delivery with a sequence number.
        """
        pending, writer = self._pending, self._pending.backlog
        for state in list(pending.conversions):
            internal_id, version = state.internal_id, state.options_version
            if writer.is_full or writer.commit_count < pending.conversions[state]:
                continue
            if not state.order:
                if has_rows := await backlog_order.has_ordered_rows(self._pool, internal_id):
                    writer.convert_to_unordered(internal_id)
            elif self._has_caught_up():
                page = await backlog_order.fetch_unordered_rows(self._pool, internal_id)
                has_rows = bool(page.deliveries)
                writer.convert_to_ordered(
                    [
                        backlog_order.Conversion(internal_id, delivery.id, *get_order_position(delivery))
                        for delivery, _ in page.deliveries
                    ]
                )
            else:
                continue
            if has_rows or version != state.options_version:
                pending.conversions[state] = writer.request_checkpoint()
            else:
                del pending.conversions[state]
                state.due_at = None
                pending.schedule_fetch(state, clock.get_time_ms())
