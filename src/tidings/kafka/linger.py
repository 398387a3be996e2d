"""Computes the linger: a delay that enlarges batches. Large batches amortize a Kafka request's fixed cost."""

from math import exp, log2
from time import monotonic

LOW_RATE = 250  # items per second; at this rate or lower, the linger is `min_seconds`
HIGH_RATE = 2000  # items per second; at this rate or higher, the linger is `max_seconds`
_RATE_TIME_CONSTANT_SECONDS = 0.5  # the time constant of the rate's moving average

# Each time the record count doubles, the read linger grows by this multiple of the average write duration.
LINGER_FACTOR_PER_DOUBLING = 1.5
MAX_READ_LINGER_SECONDS = 0.2
MAX_WRITE_SAMPLE_SECONDS = 0.05  # so that one write during a broker outage does not dominate the average
_WRITE_SAMPLE_WEIGHT = 1 / 8


def update_average_write_seconds(average_seconds: float, sample_seconds: float) -> float:
    """Return the moving average of write durations, after a write that took `sample_seconds`."""
    sample_seconds = min(sample_seconds, MAX_WRITE_SAMPLE_SECONDS)
    return average_seconds + (sample_seconds - average_seconds) * _WRITE_SAMPLE_WEIGHT


def compute_read_linger(write_seconds: float, record_count: int) -> float:
    """Return the linger after a read of `record_count` records, for a stage that writes after each read.

    `write_seconds` is the average duration of a write. That duration includes CPU scheduling delays, so
    batches grow when the machine is busy. The linger is proportional to the logarithm of `record_count`, so
    it is 0 for one record.
    """
    return min(LINGER_FACTOR_PER_DOUBLING * write_seconds * log2(record_count or 1), MAX_READ_LINGER_SECONDS)


class AdaptiveLinger:
    """Interpolates the linger from the item rate.

    The batch size is not used as the input, because the batch size depends on the linger.
    """

    def __init__(self, *, min_seconds: float = 0, max_seconds: float = 0) -> None:
        self._min_seconds, self._max_seconds = min_seconds, max(min_seconds, max_seconds)
        self._rate = 0.0
        self._updated_at = monotonic()

    def compute_linger(self, item_count: int) -> float:
        """Add `item_count` to the measured rate, and return the linger in seconds."""
        now = monotonic()
        self._rate = (
            self._rate * exp((self._updated_at - now) / _RATE_TIME_CONSTANT_SECONDS)
            + item_count / _RATE_TIME_CONSTANT_SECONDS
        )
        self._updated_at = now
        load = min(max((self._rate - LOW_RATE) / (HIGH_RATE - LOW_RATE), 0), 1)
        return self._min_seconds + (self._max_seconds - self._min_seconds) * load
