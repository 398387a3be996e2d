"""The projector's buffering of new deliveries' rows."""

from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from tidings.core.events import Delivery, Event
from tidings.pipeline.projector import write_buffer
from tidings.pipeline.projector.write_buffer import WriteBuffer


def make_deliveries(delivery_ids, log_append_time):
    event = Event(
        id="e",
        kind="messages",
        owner="",
        type="t",
        log_append_time=log_append_time,
        created_at=0,
        body=Raw(b"1"),
    )
    return [
        Delivery(id=delivery_id, endpoint="endpoint", generation=0, expires_at=0, event=event)
        for delivery_id in delivery_ids
    ]


def get_delivery_ids(rows):
    return [delivery_id for delivery_id, _, _ in rows]


def test_a_record_stays_buffered_until_its_deliveries_are_popped_or_expire():
    buffer = WriteBuffer()
    buffer.add_deliveries(0, 7, 100, make_deliveries("ab", 100))
    buffer.add_deliveries(0, 8, 200, make_deliveries("c", 200))
    buffer.pop_delivery("b")
    assert (get_delivery_ids(buffer.pop_expired(99)), buffer.get_first_buffered_offsets(0).get(None)) == (
        [],
        (7, 100),
    )
    assert (get_delivery_ids(buffer.pop_expired(100)), buffer.get_first_buffered_offsets(0).get(None)) == (
        ["a"],
        (8, 200),
    )
    buffer.pop_delivery("c")
    assert (get_delivery_ids(buffer.pop_expired(0)), buffer.get_first_buffered_offsets(0).get(None)) == (
        [],
        None,
    )


def test_a_deferred_tenants_rows_have_their_own_cutoff_and_offset():
    buffer = WriteBuffer()
    buffer.add_deliveries(0, 9, 100, make_deliveries("a", 100))
    buffer.add_deliveries(0, 2, 50, make_deliveries("b", 50), "tenant")
    assert buffer.get_first_buffered_offsets(0) == {None: (9, 100), "tenant": (2, 50)}
    assert get_delivery_ids(buffer.pop_expired(100, 49)) == ["a"]
    assert buffer.get_first_buffered_offsets(0) == {"tenant": (2, 50)}
    assert get_delivery_ids(buffer.pop_expired(100, 50)) == ["b"]


def test_the_oldest_rows_are_evicted_when_the_buffer_is_full(monkeypatch):
    monkeypatch.setattr(write_buffer, "MAX_BUFFERED_ROWS", 2)
    buffer = WriteBuffer()
    for offset, id_ in enumerate("abc"):
        buffer.add_deliveries(0, offset, 100, make_deliveries(id_, 100))
    assert get_delivery_ids(buffer.pop_expired(0)) == ["a"]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "pop", "expire"]), st.lists(st.sampled_from("abcde"), max_size=4))
    )
)
def test_every_delivery_is_returned_and_the_offset_never_passes_a_buffered_one(steps):
    buffer, pending_ids = WriteBuffer(), set()
    for now, (step, delivery_ids) in enumerate(steps):
        if step == "add":
            pending_ids.update(delivery_ids)
            buffer.add_deliveries(0, now, now, make_deliveries(delivery_ids, now))
        else:
            pending_ids -= set(
                get_delivery_ids(
                    filter(None, map(buffer.pop_delivery, delivery_ids))
                    if step == "pop"
                    else buffer.pop_expired(now - 3)
                )
            )
        assert buffer.get_first_buffered_offsets(0).get(None) or not pending_ids
    assert set(get_delivery_ids(buffer.pop_expired(inf))) == pending_ids
