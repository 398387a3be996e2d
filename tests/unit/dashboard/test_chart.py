from hypothesis import given, settings
from hypothesis import strategies as st

from tidings.control.history.attempt_samples import AttemptSample
from tidings.core.clock import DAY_MS, SECOND_MS
from tidings.dashboard.chart import MAX_BARS, AttemptStats, build_chart


def test_no_attempts_make_no_chart():
    assert build_chart([]) is None


def test_chart_aggregates_outcomes_and_latency():
    result = build_chart([AttemptSample(DAY_MS + index, index > 10, index) for index in range(1, 101)])
    assert result.step_ms == SECOND_MS
    assert result.total == result.bars[-1] == AttemptStats(successes=90, failures=10, median_ms=50, p95_ms=95)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 3650 * DAY_MS), min_size=1, max_size=20))
def test_each_attempt_is_in_the_bar_of_its_time(times):
    result = build_chart([AttemptSample(at, True, 1) for at in times])
    assert len(result.bars) <= MAX_BARS
    assert result.bars[0].attempts and result.bars[-1].attempts
    starts = [result.start_ms + index * result.step_ms for index in range(len(result.bars))]
    assert [bar.attempts for bar in result.bars] == [
        sum(start <= at < start + result.step_ms for at in times) for start in starts
    ]
    assert result.total.attempts == sum(bar.attempts for bar in result.bars) == len(times)
