from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidings.core.clock import DAY_MS, from_datetime
from tidings.egress.retry_after import parse_delay_ms

NOW = from_datetime(datetime(2027, 1, 2, 8, 0, tzinfo=UTC))
DATE = "Sat, 02 Jan 2027 08:02:00 GMT"


@pytest.mark.parametrize(
    ("value", "delay_ms"),
    [
        *[(value, 120_000) for value in ("120", " 120\t", "0" * 40 + "120", DATE)],
        ("Saturday, 02-Jan-27 08:02:00 GMT", 120_000),
        ("Sat Jan  2 08:02:00 2027", 120_000),
        ("Sat, 02 Jan 2027 08:01:60 GMT", 120_000),
        ("Sat, 02 Jan 2027 09:02:00 +0100", 120_000),
        ("0", 0),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 0),
        *[
            (value, DAY_MS)
            for value in ("86400", "86401", "9" * 30, "1" * 5000, "Fri, 31 Dec 9999 23:59:60 GMT")
        ],
        *[(value, None) for value in ("", "-5", "+5", "1e3", "1_0", "nan", "inf", "²", "١٢")],
        ("Sat, 32 Jan 2027 08:02:00 GMT", None),
        (f"Sat, 02 Jan {'9' * 30} 08:02:00 GMT", None),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_seconds_and_dates_are_parsed_and_capped_and_invalid_values_are_ignored(value, delay_ms):
    assert parse_delay_ms(value, NOW) == delay_ms


TOKENS = st.sampled_from([*DATE.split(), "02-Jan-27", "+9999", "-", ",", ":", "1.2.3", "0", "9" * 20])


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.text() | st.lists(TOKENS | st.text(max_size=2), max_size=8).map(" ".join))
def test_any_text_gives_none_or_a_delay_of_at_most_a_day(value):
    delay_ms = parse_delay_ms(value, NOW)
    assert delay_ms is None or 0 <= delay_ms <= DAY_MS


@pytest.mark.parametrize(
    ("value", "expected_ms"),
    [
        *[("600.5", 600_500), ("1.5", 1500), (".5", 500), ("600.", 600_000), ("0." + "0" * 5000, 0)],
        *[("1, 2", 2000), ("120,120", 120_000), (f"{DATE}, {DATE}", 120_000), (f"5, {DATE}, x", 120_000)],
        *[("2027-01-02T08:02:00Z", 120_000), ("2027-01-02T09:02:00+01:00", 120_000)],
        *[(f"{NOW // 1000 + 8}.25", 8250), ("999999999", DAY_MS), ("1000000000", 0)],
        *[(".", None), ("1.2.3", None), (",", None)],
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_nonstandard_forms_are_parsed(value, expected_ms):
    assert parse_delay_ms(value, NOW) == expected_ms


@settings(derandomize=True, deadline=None)
@given(st.integers(-10 * 86_400, 10 * 86_400), st.sampled_from([1, 10**3, 10**6, 10**9]))
def test_a_unix_time_in_any_unit_is_an_absolute_time(offset_seconds, units_per_second):
    value = (NOW // 1000 + offset_seconds) * units_per_second
    assert parse_delay_ms(str(value), NOW) == max(0, min(offset_seconds * 1000, DAY_MS))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2 * DAY_MS), min_size=1, max_size=4))
def test_the_longest_of_several_fractional_delays_applies(delays_ms):
    value = ", ".join(f"{delay_ms / 1000:.3f}" for delay_ms in delays_ms)
    assert parse_delay_ms(value, NOW) == min(max(delays_ms), DAY_MS)
