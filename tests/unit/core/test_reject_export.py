"""A rejected record becomes one line of JSON, with its id and its values' bytes."""

import json

import pytest

from tidings.core.envelopes import MAX_RECORD_BYTES
from tidings.core.reject_export import format_export_line

OVERSIZED = b'{"data":"%b"}' % (b"x" * MAX_RECORD_BYTES)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b'{"data": {"total": 10.10}}', b'{"id":"7","data":{"total": 10.10}}'),
        (b'{"id": null, "data": 1e3}', b'{"id":"7","data":1e3}'),
        (b'{"id": 7, "data": 1}', b'{"id": 7, "data": 1}'),
        (b'{"id": "", "data": 1}', b'{"id": "", "data": 1}'),
        (b'{\r\n  "id": "7",\n  "data": "a\\n  b"\n}\n', b'{"id": "7","data": "a\\n  b"}'),
        (b'\xef\xbb\xbf{"id":"7"}', b'{"id":"7"}'),
        (b'\x00\x00\x00\x00\x07{"id":"7"}', b'{"id":"7"}'),
        (b'{"schema": {}, "payload": "{\\"data\\": 1}"}', b'{"id":"7","data":1}'),
        pytest.param(OVERSIZED, b'{"id":"7",' + OVERSIZED[1:], id="oversized"),
        (b'{"data": \n', b'{"id":"7","unparsed":"{\\"data\\": \\n"}'),
        (b"[1]", b'{"id":"7","unparsed":"[1]"}'),
        (b'{"data": "\xff"}', b'{"id":"7","unparsedBase64":"eyJkYXRhIjogIv8ifQ=="}'),
    ],
)
def test_a_record_is_exported_as_one_line_with_its_id(value, expected):
    assert format_export_line(value, "id", "7") == expected + b"\n"


def test_a_record_without_an_id_gets_none():
    assert format_export_line(b'{"data": 1}', "id", None) == b'{"data": 1}\n'


def test_a_record_that_is_too_deep_is_exported_as_text():
    value = b'{"data":%b}' % (b"[" * 100_000 + b"]" * 100_000)
    assert json.loads(format_export_line(value, "uid", "a")) == {"uid": "a", "unparsed": value.decode()}
