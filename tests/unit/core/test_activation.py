"""Offsets and timestamps decide whether an event precedes an endpoint's activation."""

import pytest

from tests.support.factories import NOW, make_endpoint
from tidings.core.activation import MAX_CLOCK_SKEW_MS, pack_offsets
from tidings.core.events import Event
from tidings.core.kind import Kind
from tidings.kinds.registry import KINDS

START_OFFSETS = pack_offsets([10, 2**40])


def get_timing_reason(kind_name, record_origin, log_append_time, created_at=None):
    """The endpoint was disabled a minute before `NOW` and activated at `NOW`."""
    kind: Kind = KINDS[kind_name]
    timestamps = {"created_at": NOW, "enabled_at": NOW, "disabled_at": NOW - 60_000}
    event = Event(
        id="e",
        kind=kind_name,
        owner="project:p",
        type="t",
        log_append_time=log_append_time,
        created_at=created_at or log_append_time,
        body=b"{}",
        record_origin=record_origin,
    )
    return kind.get_timing_skip_reason(
        event, make_endpoint(kind, "project:p", start_offsets=START_OFFSETS, **timestamps)
    )


@pytest.mark.parametrize("kind_name", KINDS)
@pytest.mark.parametrize(
    ("record_origin", "skew_ms", "is_sent"),
    [
        ("0:10", -8000, True),
        ("0:9", 8000, False),
        (f"1:{2**40}", -MAX_CLOCK_SKEW_MS, True),
        ("1:10", MAX_CLOCK_SKEW_MS, False),
        ("0:0", MAX_CLOCK_SKEW_MS + 1, True),  # a recreated topic
        ("0:99", -MAX_CLOCK_SKEW_MS - 1, False),
        ("2:0", 0, True),  # a partition with no recorded offset
        ("2:0", -1, False),
        (None, -1, False),
        ("orders", 0, True),  # a malformed origin
        ("orders", -1, False),
        ("0:1:2", 0, True),
        ("-9:0", 0, True),
    ],
)
def test_offsets_decide_near_the_activation_and_timestamps_otherwise(
    kind_name, record_origin, skew_ms, is_sent
):
    assert (get_timing_reason(kind_name, record_origin, NOW + skew_ms) is None) == is_sent


@pytest.mark.parametrize(
    ("kind_name", "created_at", "expected"),
    [
        ("payments", NOW - 25_000, None),
        ("payments", NOW - 25_001, "created_before_endpoint"),
        ("audit", NOW - 20_050, None),
        ("audit", NOW - 30_000, "while_disabled"),
        ("audit", NOW - 1000, "while_disabled"),  # the producer's clock agrees with PostgreSQL's
        ("audit", NOW, None),
    ],
)
def test_a_producer_timestamp_still_applies_while_the_broker_is_behind(kind_name, created_at, expected):
    assert get_timing_reason(kind_name, "0:10", NOW - 20_000, created_at) == expected
