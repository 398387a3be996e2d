"""The linger that follows the duration of a write."""

import pytest

from tidings.kafka.linger import (
    MAX_READ_LINGER_SECONDS,
    MAX_WRITE_SAMPLE_SECONDS,
    compute_read_linger,
    update_average_write_seconds,
)


@pytest.mark.parametrize("record_count", [0, 1])
def test_a_single_record_does_not_linger(record_count):
    assert compute_read_linger(MAX_WRITE_SAMPLE_SECONDS, record_count) == 0


@pytest.mark.parametrize(
    ("write_seconds", "rate", "expected_seconds"),
    [(0.002, 100, 0), (0.002, 1000, 0.01), (0.004, 4000, 0.045), (0.05, 4000, MAX_READ_LINGER_SECONDS)],
)
@pytest.mark.parametrize("first_record_count", [2, 10_000])
def test_linger_converges_at_a_steady_rate(write_seconds, rate, expected_seconds, first_record_count):
    record_count = first_record_count
    for _ in range(50):
        linger_seconds = compute_read_linger(write_seconds, record_count)
        record_count = round(rate * linger_seconds)
    assert linger_seconds == pytest.approx(expected_seconds, abs=0.001)


def test_average_follows_writes_and_ignores_the_length_of_an_outage():
    average_seconds = 0
    for _ in range(100):
        average_seconds = update_average_write_seconds(average_seconds, 0.002)
    assert average_seconds == pytest.approx(0.002, rel=0.001)
    assert average_seconds < update_average_write_seconds(average_seconds, 30) < 0.01
