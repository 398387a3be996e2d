"""Splitting the body of an HTTP publish into records."""

import codecs
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.factories import mutated_json
from tidings.control.publishing.validation import MAX_RECORDS, split_request_body
from tidings.core.envelopes import MAX_RECORD_BYTES
from tidings.core.errors import RequestError
from tidings.core.json_text import MAX_DEPTH

FIRST, SECOND = b'{"data": {\r\n "total": 10.10\r\n}}', '{"data": "]} \\" é"}'.encode()
BOM = codecs.BOM_UTF8
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('"\\[]{}, é', max_size=4),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text('"\\}', max_size=2), children, max_size=3)
    ),
    max_leaves=6,
)


def get_error(body):
    with pytest.raises(RequestError) as raised:
        split_request_body(body)
    return raised.value


@pytest.mark.parametrize(
    "template",
    [b"%b\n%b\n", BOM + b"%b\r\n" + BOM + b"%b\r\n", b"%b" + BOM + b"%b", b"[%b]\n[ ]" + BOM + b"[%b]"],
    ids=["json lines", "joined files", "no final newline", "joined arrays"],
)
def test_records_are_split_byte_for_byte(template):
    assert split_request_body(template % (FIRST, SECOND)) == [FIRST, SECOND]


@pytest.mark.parametrize(("prefix", "item"), [(b"[", b"1,"), (b"", b"1\n"), (b"", b"{}"), (b"", b"[1]")])
def test_excess_records_are_rejected_without_reading_the_rest(prefix, item):
    assert (
        len(split_request_body(prefix + item * (MAX_RECORDS - 1) + (b"1]" if prefix else item)))
        == MAX_RECORDS
    )
    body = prefix + item * (16 * 1024 * 1024 // len(item)) + b"not JSON"
    tracemalloc.start()
    try:
        code, (_, peak_bytes) = get_error(body).code, tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert code == "TOO_MANY_RECORDS" and peak_bytes < len(body) / 10


def test_a_record_may_reach_the_depth_and_size_limits_but_not_exceed_them():
    deepest = b'{"a":' * MAX_DEPTH + b"1" + b"}" * MAX_DEPTH
    largest = b'"%b"' % (b"x" * (MAX_RECORD_BYTES - 2))
    assert split_request_body(b"[%b,%b]" % (deepest, largest)) == [deepest, largest]
    for record, code in [
        (b'{"a":%b}' % deepest, "RECORD_TOO_DEEP"),
        (b"[" * 100_000, "RECORD_TOO_DEEP"),
        (b'"x' + largest[1:], "RECORD_TOO_LARGE"),
        (b'{"a":"%b"}' % ("é" * MAX_RECORD_BYTES).encode(), "RECORD_TOO_LARGE"),
        *(
            (b'{"a":[%b%b0]}' % (b" " * shift, b"true,-1.5e3," * 30_000), "RECORD_TOO_LARGE")
            for shift in range(12)
        ),
    ]:
        error = get_error(b"[{},%b]" % record)
        assert (error.code, error.index) == (code, 1)


def test_a_non_finite_number_is_named_with_its_line():
    message = get_error(b'{}\n{"total": NaN}').message
    assert message.startswith("Line 2:") and "`NaN`" in message


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(JSON_VALUES, max_size=3), st.sampled_from([None, 1]))
def test_splitting_an_array_agrees_with_the_json_module(items, indent):
    assert [
        json.loads(value) for value in split_request_body(json.dumps(items, indent=indent).encode())
    ] == items


@settings(derandomize=True, deadline=None, max_examples=100)
@given(mutated_json([{"data": [1, "a"]}, {"id": "\\"}]))
def test_a_mutated_body_is_rejected_or_split_into_json(body):
    try:
        values = split_request_body(body)
    except RequestError as error:
        assert error.code == "INVALID_JSON"
    else:
        for value in values:
            json.loads(value)
