"""The order and encoding of a message feed, and its cursor."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from tests.support.factories import NOW
from tidings.control.history.poll_cursor import PollCursor, decode_cursor, encode_cursor
from tidings.core.errors import RequestError
from tidings.core.events import Event
from tidings.core.ids import make_time_ordered_id
from tidings.core.message_feed import Segment, build_segments, decode_segments, sort_messages


def make_message(number, timestamp, owner="project:a", type="t", key=None):
    return Event(
        id=make_time_ordered_id(timestamp, str(number)),
        kind="messages",
        owner=owner,
        type=type,
        log_append_time=timestamp,
        created_at=timestamp,
        body=Raw(b"{}"),
        subject=key,
    )


@settings(derandomize=True, max_examples=40, deadline=None)
@given(count=st.integers(0, 450), generator=st.randoms(use_true_random=True))
def test_segments_list_each_message_once_and_each_key_in_order(count, generator):
    events = [
        make_message(
            number,
            NOW + generator.randrange(5),
            generator.choice(["project:a", "project:b"]),
            generator.choice("xyz"),
            generator.choice([None, "k1", "k2"]),
        )
        for number in range(count)
    ]
    for owner in "project:a", "project:b":
        expected = {event.id: event for event in events if event.owner == owner}
        entries = list(
            decode_segments(
                Segment(segment.relative_position, ord(segment.type), segment.entries)
                for segment in build_segments(events)
                if segment.owner == owner
            )
        )
        assert [entry.position for entry in entries] == list(range(1, len(expected) + 1))
        assert {entry.event_id: chr(entry.type_key) for entry in entries} == {
            id_: event.type for id_, event in expected.items()
        }
        for key in "k1", "k2":
            assert [entry.event_id for entry in entries if expected[entry.event_id].subject == key] == [
                id_ for id_, event in expected.items() if event.subject == key
            ]


def test_messages_are_sorted_by_time_unless_that_would_reorder_a_key():
    first, second = make_message(1, NOW + 5, key="k"), make_message(2, NOW, key="k")
    earlier, later = make_message(3, NOW + 1), make_message(4, NOW + 9)
    assert sort_messages([later, first, second, earlier]) == [earlier, first, second, later]


def test_a_cursor_is_valid_only_unchanged_and_for_its_owner():
    cursor = PollCursor().skip_to_time(NOW).skip_to_position(NOW * 1000 + 7)
    text = encode_cursor(cursor, "project:a")
    assert text.replace("-", "").replace("_", "").isalnum()
    assert decode_cursor(text, "project:a") == cursor
    for invalid in text[:-1], text + "A", "B" + text[1:], "é", encode_cursor(cursor, "project:b"):
        with pytest.raises(RequestError, match="`cursor` must be"):
            decode_cursor(invalid, "project:a")
