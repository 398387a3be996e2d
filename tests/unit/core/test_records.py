import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.factories import assert_storable, mutated_json
from tidings.core.envelopes import MAX_RECORD_BYTES, unwrap_record
from tidings.core.errors import InvalidRecordError
from tidings.core.json_text import MAX_DEPTH, MEMBERS_DECODER, decode_json
from tidings.core.record_ids import extract_record_ids
from tidings.core.records import is_id

RECORD = '{"projectId": "prj", "id": "é", "data": {"total": 10.10}}'.encode()


def get_error_code(value):
    with pytest.raises(InvalidRecordError) as raised:
        decode_json(MEMBERS_DECODER, unwrap_record(value))
    return raised.value.code


def make_nested_json(depth):
    return b'{"b":{},"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def test_a_record_may_reach_the_size_limit_but_not_exceed_it():
    max_size_record = RECORD.ljust(MAX_RECORD_BYTES)
    assert unwrap_record(max_size_record) == max_size_record
    assert get_error_code(max_size_record + b" ") == "RECORD_TOO_LARGE"


def test_a_record_may_reach_the_depth_limit_but_not_exceed_it():
    assert unwrap_record(make_nested_json(MAX_DEPTH)) == make_nested_json(MAX_DEPTH)
    assert (
        get_error_code(make_nested_json(MAX_DEPTH + 1))
        == get_error_code(b"[" * MAX_RECORD_BYTES)
        == "RECORD_TOO_DEEP"
    )


@pytest.mark.parametrize("record", [{"text": '\\"' + "[" * 200}, {"rows": [{}] * 200}])
def test_brackets_in_strings_and_sibling_containers_do_not_add_depth(record):
    value = json.dumps(record).encode()
    assert unwrap_record(value) == value


def test_a_byte_order_mark_is_dropped():
    assert unwrap_record(codecs.BOM_UTF8 + RECORD) == RECORD


@pytest.mark.parametrize("value", [b"", b"{", b"{} {}", b'{"a":NaN}', b'{"a":"\xff"}', "{}".encode("utf-16")])
def test_invalid_json_or_utf8_is_rejected(value):
    assert get_error_code(value) == "INVALID_JSON"


@pytest.mark.parametrize("payload", [RECORD, json.dumps(RECORD.decode()).encode()], ids=["object", "string"])
def test_a_kafka_connect_envelope_is_removed_and_its_payload_unchanged(payload):
    assert unwrap_record(b'{"schema": {"type": "struct"}, "payload": %s}' % payload) == RECORD


def test_a_payload_in_a_string_is_subject_to_the_depth_limit():
    assert get_error_code(json.dumps({"schema": None, "payload": "[" * 5000}).encode()) == "RECORD_TOO_DEEP"


@pytest.mark.parametrize("value", [b'{"payload":{}}', b'{"schema":1,"payload":{},"type":"t"}'])
def test_a_record_with_its_own_payload_member_is_not_unwrapped(value):
    assert unwrap_record(value) == value


def test_an_id_is_1_to_255_bytes_without_control_characters():
    assert all(map(is_id, ["a", "a b:c", "x" * 255, "é" * 127, "🎉"]))
    assert not any(map(is_id, ["", "x" * 256, "é" * 128, "a\n", "\x00", "é\x00", "\x7f", "\x85", "\ud800"]))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b'{"projectId":"p","paymentId":"pay","id":"1"}', ("project:p", "pay", "1")),
        (b'{"enterpriseId":"e","organizationId":"o","uid":"2"}', ("organization:o", None, "2")),
        (b'{"projectId":"\\u0000","key":"k","id":[]}', (None, "k", None)),
        (b"\xff", (None, None, None)),
    ],
)
def test_a_rejected_record_is_labelled_with_its_valid_ids(value, expected):
    assert extract_record_ids(value) == expected


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    mutated_json({"schema": {}, "payload": RECORD.decode()}) | mutated_json(json.loads(RECORD)) | st.binary()
)
def test_any_bytes_are_unwrapped_or_rejected_and_their_labels_are_storable(value):
    assert_storable(*extract_record_ids(value))
    try:
        decode_json(MEMBERS_DECODER, unwrap_record(value))
    except InvalidRecordError as error:
        assert_storable(error.message)
