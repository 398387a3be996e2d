"""The fault run's order check passes on permitted repeats, and fails on an event that overtakes another."""

import json

import pytest

from tests.chaos.checker import CheckResult, check_order
from tests.chaos.receivers import BATCH, ORDERED, Endpoint, Receivers
from tests.support.receiver import HANG, Request


def find_violations(options, requests):
    """`requests` has a (list of sequence numbers, response) pair for each request of the key `k`."""
    receivers, check_result = Receivers(), CheckResult()
    receivers.endpoints.append(endpoint := Endpoint("e", "messages", None, options=options))
    for steps, endpoint.response in requests:
        items = [{"id": f"id-{step}", "key": "k", "sequence": step, "data": {"step": step}} for step in steps]
        body = json.dumps(items if "batch" in options else items[0]).encode()
        receivers.handle_request(endpoint, Request(0, "/", {"webhook-id": items[0]["id"]}, body))
    check_order(check_result, receivers)
    return [case for cases in check_result.violated_invariants.values() for case in cases]


@pytest.mark.parametrize(
    ("options", "requests", "expected"),
    [
        (ORDERED, [([step], 200) for step in (1, 2, 3, 2, 3, 4)], []),
        (ORDERED, [([1], 500), ([1], 200), ([2], 200)], []),
        (ORDERED, [([1], 200), ([3], 200), ([2], 200)], [("e", "k", 3, 2)]),
        (ORDERED, [([1], 500), ([2], 200)], [("e", "k", 2, 1)]),
        (ORDERED, [([1], HANG), ([2], 500)], [("e", "k", 2, 1)]),
        (ORDERED | BATCH, [([1, 2], 500), ([1, 2, 3], 200), ([3, 4], 200)], []),
        (ORDERED | BATCH, [([2, 1], 200)], [("e", "k", 2, 1)]),
        (ORDERED | BATCH, [([1, 2], 500), ([3], 200)], [("e", "k", 3, 1)]),
    ],
)
def test_the_check_reports_exactly_the_events_that_overtake(options, requests, expected):
    assert find_violations(options, requests) == expected
