"""Message types are free text, and `*` in a pattern matches any text."""

from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.factories import decode_body, reduce_to_event
from tidings.kinds.messages.event_types import check_patterns, matches_type
from tidings.kinds.messages.kind import MESSAGES


@pytest.mark.parametrize(
    "name", ["orders/create", "Order Paid", "v1:user[0]?", "a..b", "commande.payée", "注文", "x" * 255]
)
def test_any_text_is_a_type_and_a_pattern_that_matches_it(name):
    event = reduce_to_event(MESSAGES, {"projectId": "prj", "type": name, "data": {}})
    assert event.type == decode_body(event)["type"] == name
    check_patterns([name])
    assert matches_type([name], name)


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("orders/*", "orders/create", True),
        ("*.created", "user.created", True),
        ("*.created", "user.created.v2", False),
        ("a.*.b", "a.b", False),
        ("*[0]?", "user[0]?", True),
        ("*[0]?", "user0x", False),
        ("*.failing", "tidings.endpoint.failing", False),
        ("*a" * 126 + "*b*", "a" * 255, False),
    ],
)
def test_a_wildcard_matches_any_text_at_any_position(pattern, name, expected):
    check_patterns([pattern])
    assert matches_type([pattern], name) is expected


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("ab*", min_size=1, max_size=7), st.text("ab", min_size=1, max_size=7))
def test_matching_agrees_with_fnmatch(pattern, name):
    assert matches_type([pattern], name) == fnmatchcase(name, pattern)
