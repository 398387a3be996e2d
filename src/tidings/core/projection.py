"""Reduces topic items to history rows. Reordered or duplicate items give the same result.

A run is one series of attempts for a delivery. Run 0 is the original; each manual retry or replay adds a run.
"""

from typing import Any, NamedTuple, get_args

from tidings.core.events import Attempt, Delivery, DeliveryUpdate, Event, RecordOutcome, State
from tidings.core.marker_index import Markers
from tidings.core.markers import ERASED

# If a delivery has two rows, the row with the higher rank is kept. `delivered` outranks any other state.
# A success on the first attempt of run 0 outranks any other success. Between two such first attempts, the
# earlier attempt ranks higher.
_FIRST_ATTEMPT_RANK = 1 << 62
_SUCCESS_RANK = 1 << 61
_STATE_RANKS = {state: rank for rank, state in enumerate(get_args(State), 1)}

AttemptRow = tuple[Any, ...]  # the first item is the delivery id, and the last is `response_batch_id`


class DeliveryRow(NamedTuple):
    id: str
    event: str
    endpoint: str
    rank: int
    state: State
    reason: str | None
    run: int
    next_at: int | None = None
    # The fields below describe a successful first attempt of run 0. That attempt has no `AttemptRow`.
    at: int | None = None
    trigger: str | None = None
    status: int | None = None
    duration_ms: int | None = None
    peer: str | None = None
    format: str | None = None

    def get_precedence(self) -> tuple[int, int, str]:
        return self.rank, self.next_at or 0, self.reason or ""


def _compute_rank(run: int, attempts: int, state: State) -> int:
    # Within a run, a terminal state outranks `pending`, whatever the value of `attempts`. A fenced sender
    # might have counted more attempts than its replacement. A database index on the `deliveries` table
    # depends on this bit layout.
    progress = (run << 24) + ((state != "pending") << 23) + (attempts << 4) + _STATE_RANKS[state]
    return (_SUCCESS_RANK if state == "delivered" else 0) + progress


def _get_response_batch_id(attempt: Attempt) -> str | None:
    return attempt.batch_id if attempt.response_body else None


class HistoryBatch:
    """The rows that a batch of topic items adds to the history tables."""

    def __init__(self) -> None:
        self.events: dict[str, Event] = {}
        self.record_outcomes: dict[str, RecordOutcome] = {}
        self.deliveries: dict[str, DeliveryRow] = {}
        self.attempts: list[AttemptRow] = []
        self.run_updates: list[DeliveryUpdate] = []  # the updates of resends, manual retries and replays
        self.first_run_delivery_ids: set[str] = set()  # deliveries whose run 0 was created in this batch
        self.erased_event_ids: set[str] = set()
        # Batch id -> an erased delivery's id, for each batch request whose response body must be erased.
        self.erased_batches: dict[str, str] = {}

    def add(self, item: Event | RecordOutcome | Delivery | DeliveryUpdate, markers: Markers) -> None:
        if isinstance(item, DeliveryUpdate):
            if item.run:
                self.run_updates.append(item)
            if item.reason != ERASED:
                self._add_update(item)
            elif item.attempt and (batch_id := _get_response_batch_id(item.attempt)):
                self.erased_batches[batch_id] = item.id
        elif isinstance(item, Delivery):
            if markers.is_erased(item.event):
                self.erased_event_ids.add(item.event.id)
            else:
                self._add_delivery(item)
        elif isinstance(item, Event):
            self.events[item.id] = item
        else:
            self.record_outcomes[item.id] = item

    def add_queued_delivery(self, id_: str, event_id: str, endpoint: str) -> None:
        """Equivalent to `add` for run 0 of a delivery that is neither skipped nor erased."""
        self.first_run_delivery_ids.add(id_)
        if (row := self.deliveries.get(id_)) is None or row.state == "skipped":
            self._merge_row(
                DeliveryRow(id_, event_id, endpoint, _compute_rank(0, 0, "pending"), "pending", None, 0)
            )

    def drop_erased(self, markers: Markers) -> None:
        """Remove erased events and record outcomes.

        Call this method after the last `add`, because a marker may arrive after the items that it erases.
        """
        self.erased_event_ids.update(id_ for id_, event in self.events.items() if markers.is_erased(event))
        for id_ in self.erased_event_ids:
            self.events.pop(id_, None)
        self.record_outcomes = {
            id_: outcome for id_, outcome in self.record_outcomes.items() if not markers.is_erased(outcome)
        }

    def drop_event_deliveries(self, event_ids: set[str]) -> None:
        self.deliveries = {id_: row for id_, row in self.deliveries.items() if row.event not in event_ids}
        self.erased_batches |= {
            row[-1]: row[0] for row in self.attempts if row[-1] and row[0] not in self.deliveries
        }
        self.attempts = [row for row in self.attempts if row[0] in self.deliveries]

    def drop_responses_before(self, min_id: str) -> None:
        """Omit the response body of each attempt whose delivery id is below `min_id`.

        Retention may already have deleted the attempt's event. An erasure finds attempts through their event,
        so it could not erase such a response body later.
        """
        for index, row in enumerate(self.attempts):
            if row[0] < min_id:
                self.attempts[index] = (*row[:-3], None, None, None)
                if batch_id := row[-1]:
                    self.erased_batches[batch_id] = row[0]

    def _add_delivery(self, delivery: Delivery) -> None:
        # A skipped delivery has the lowest rank, because fan-out might run again and queue the delivery.
        state: State = "skipped" if delivery.skipped else "pending"
        if not delivery.run:
            self.first_run_delivery_ids.add(delivery.id)
        rank = 0 if delivery.skipped else _compute_rank(delivery.run, 0, state)
        self._merge_row(
            DeliveryRow(
                delivery.id, delivery.event.id, delivery.endpoint, rank, state, delivery.skipped, delivery.run
            )
        )

    def _add_update(self, update: DeliveryUpdate) -> None:
        ids, attempt = (update.id, update.event, update.endpoint), update.attempt
        if attempt and update.state == "delivered" and update.attempts == 1 and not update.run:
            inline_columns = (
                attempt.trigger,
                attempt.status,
                attempt.duration_ms,
                attempt.peer,
                attempt.format,
            )
            rank = _FIRST_ATTEMPT_RANK - update.at
            return self._merge_row(
                DeliveryRow(
                    update.id,
                    update.event,
                    update.endpoint,
                    rank,
                    update.state,
                    None,
                    0,
                    None,
                    update.at,
                    *inline_columns,
                )
            )
        if attempt:
            attempt_columns = attempt.status, attempt.error, attempt.duration_ms, attempt.peer, attempt.format
            key_columns = update.id, update.run, update.attempts, update.at
            failed_endpoint = update.endpoint if update.run and update.state != "delivered" else None
            response_columns = (
                attempt.response_body,
                attempt.is_exempt_host or None,
                _get_response_batch_id(attempt),
            )
            self.attempts.append(
                (*key_columns, failed_endpoint, attempt.trigger, *attempt_columns, *response_columns)
            )
        rank = _compute_rank(update.run, update.attempts, update.state)
        return self._merge_row(
            DeliveryRow(*ids, rank, update.state, update.reason, update.run, update.next_at)
        )

    def _merge_row(self, row: DeliveryRow) -> None:
        existing_row = self.deliveries.get(row.id)
        if existing_row is None or row.get_precedence() > existing_row.get_precedence():
            self.deliveries[row.id] = row
