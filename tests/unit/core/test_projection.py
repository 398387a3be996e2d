"""The projection of topic items into history rows."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from tidings.core.events import Attempt, Delivery, DeliveryUpdate, Event
from tidings.core.ids import make_time_ordered_id
from tidings.core.marker_index import Markers
from tidings.core.markers import ERASED, Marker
from tidings.core.projection import HistoryBatch

EVENT = Event(
    id=make_time_ordered_id(5),
    kind="messages",
    owner="o",
    type="t",
    log_append_time=5,
    created_at=5,
    body=Raw(b"1"),
)


def make_delivery(run=0, skipped=None):
    return Delivery(id="d", endpoint="k", generation=0, expires_at=9, event=EVENT, run=run, skipped=skipped)


def make_update(state, attempts=1, run=0, at=10, reason=None):
    status = {"delivered": 200, "pending": 500, "dead": 500}.get(state)
    attempt = status and Attempt(trigger="event", duration_ms=1, status=status)
    ids = {"id": "d", "event": EVENT.id, "endpoint": "k", "generation": 0}
    next_at = at + 1 if state == "pending" else None
    return DeliveryUpdate(
        **ids,
        at=at,
        state=state,
        attempts=attempts,
        run=run,
        reason=reason,
        next_at=next_at,
        attempt=attempt,
    )


def project_items(items, markers=None):
    history = HistoryBatch()
    for item in items:
        history.add(item, markers or Markers())
    return history


@pytest.mark.parametrize(
    ("items", "state", "run"),
    [
        ([make_delivery()], "pending", 0),
        ([make_delivery(skipped="not_subscribed"), make_delivery()], "pending", 0),
        ([make_delivery(), make_update("pending"), make_update("dead", 2)], "dead", 0),
        ([make_update("dead", 8), make_delivery(run=1)], "pending", 1),
        ([make_update("delivered", 2), make_delivery(run=1), make_update("dead", 8, run=1)], "delivered", 0),
        (
            [make_update("pending", 3), make_update("expired", 2)],
            "expired",
            0,
        ),  # a fenced sender counted more attempts
        ([make_update("dead", 3), make_update("delivered", 2)], "delivered", 0),
    ],
)
def test_a_delivery_has_the_state_of_its_latest_run_unless_it_was_ever_delivered(items, state, run):
    for ordered_items in items, items[::-1]:
        [row] = project_items(ordered_items).deliveries.values()
        assert (row.state, row.run) == (state, run)


def test_a_first_attempt_success_is_stored_in_one_row_and_the_earliest_is_kept():
    history = project_items(
        [
            make_delivery(),
            make_update("delivered", at=20),
            make_update("delivered", at=10),
            make_update("delivered", at=30),
        ]
    )
    assert (history.deliveries["d"].at, history.deliveries["d"].status, history.attempts) == (10, 200, [])


@pytest.mark.parametrize(
    "earlier_items",
    [[], [make_delivery(skipped="why")], [make_update("pending")], [make_update("delivered")]],
)
def test_a_buffered_delivery_produces_the_same_row(earlier_items):
    buffered_history = project_items(earlier_items)
    buffered_history.add_queued_delivery("d", EVENT.id, "k")
    assert buffered_history.deliveries == project_items([*earlier_items, make_delivery()]).deliveries


def test_an_erased_delivery_produces_no_row():
    markers = Markers()
    markers.add(Marker(id="m", action="erase", issued_at=6, until=6))
    assert not project_items([make_delivery(), make_update("cancelled", reason=ERASED)], markers).deliveries


RUNS = st.integers(0, 3)
STATES = st.sampled_from(["pending", "delivered", "dead", "disabled", "expired", "cancelled", "skipped"])
ITEMS = st.builds(make_delivery, RUNS) | st.builds(
    make_update, STATES, st.integers(1, 300), RUNS, st.integers(1, 2**42)
)


@settings(derandomize=True, deadline=None)
@given(st.lists(ITEMS, min_size=1, max_size=8), st.randoms(use_true_random=True))
def test_neither_order_nor_duplicates_change_the_result(items, random):
    history, shuffled_history = project_items(items), project_items(random.sample(items * 2, 2 * len(items)))
    assert history.deliveries == shuffled_history.deliveries
    assert set(history.attempts) == set(shuffled_history.attempts)
    row = history.deliveries["d"]
    assert (row.state == "delivered") == any(getattr(item, "state", "") == "delivered" for item in items)
    assert 0 <= row.rank < 2**63
