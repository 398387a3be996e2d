"""The ids under which a rejected record is stored."""

import json

import pytest

from tidings.core.record_ids import extract_record_ids

ID_MEMBERS = b'"projectId": "prj", "key": 1042, "id": "m1"'
LARGE_RECORD = b'{"data": {"id": "nested", "text": "%b"}, %b}' % (b"x" * 300_000, ID_MEMBERS)


@pytest.mark.parametrize(
    "value",
    [
        LARGE_RECORD,
        json.dumps(LARGE_RECORD.decode()).encode(),
        b'\x00\x00\x00\x00\x07{"schema": {}, "payload": %b}' % LARGE_RECORD,
        b'{"schema": {}, "payload": {%b, "data": "trunc' % ID_MEMBERS,
        b'{%b, "data": {"id": "trunc' % ID_MEMBERS,
        b'{"data": [NaN, "\xff"], "\xff": NaN, %b}' % ID_MEMBERS,
        b'{"data": %b%b, %b}' % (b"[" * 500, b"]" * 500, ID_MEMBERS),
        b'{"project_id": "prj", "key": "1042", "id": "m1", "ID": "other"}',
    ],
    ids=["large", "string", "envelopes", "truncated envelope", "truncated", "invalid", "deep", "misspelled"],
)
def test_top_level_ids_are_found_in_an_invalid_record(value):
    assert extract_record_ids(value, "header", b"kafka-key") == ("project:prj", "1042", "m1")


@pytest.mark.parametrize(
    ("key", "subject"),
    [(b"pay_1", "pay_1"), (b'"pay_1"', "pay_1"), (b"\xff\x00", "ff00"), (b"x" * 256, None), (b"", None)],
)
def test_the_kafka_key_and_header_are_the_defaults(key, subject):
    assert extract_record_ids(b"junk", "header", key) == (None, subject, "header")
