"""The pollers' check reports each kind of violation."""

import pytest

from tests.chaos.load import ExpectedRequest
from tests.chaos.polling import find_violations

A1, A2, B1 = (ExpectedRequest("project", key, step) for key, step in [("a", 1), ("a", 2), ("b", 1)])
FOREIGN = ExpectedRequest("project", "c", 1)


@pytest.mark.parametrize(
    ("polled", "expected"),
    [
        ([A1, B1, A2], {}),
        ([A1, A2], {"a poller got every acknowledged message": [B1]}),
        ([A1, A2, B1, A2], {"a poller got no message twice": [A2]}),
        ([A1, A2, B1, FOREIGN], {"a poller got only its project's messages": [FOREIGN]}),
        ([A2, A1, B1], {"a poller got each key's messages in order": [A2, A1]}),
    ],
    ids=["valid", "skipped", "repeated", "foreign", "reordered"],
)
def test_the_check_reports_exactly_the_violated_invariant(polled, expected):
    violations = find_violations({A1, A2, B1}, {A1, A2, B1}, polled)
    assert {invariant: cases for invariant, cases in violations.items() if cases} == expected
