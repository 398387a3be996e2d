"""The shortcut for a body with one record."""

import random

import pytest

from tidings.control.publishing.validation import split_request_body
from tidings.core.documents import is_single_record, split_document
from tidings.core.envelopes import MAX_RECORD_BYTES
from tidings.core.errors import InvalidRecordError
from tidings.core.json_text import MAX_DEPTH

FRAGMENTS = [*(bytes([byte]) for byte in b'{}[],:"\\ \n\r1\xff\x0c'), b'"a":', b"{}", b"NaN", "é".encode()]


def build_nested_record(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


def build_padded_record(size_bytes):
    return b'{"a":"%b"}' % (b"x" * (size_bytes - 8))


def test_shortcut_accepts_only_what_the_scanner_yields_unchanged():
    generator, accepted_count = random.Random(0), 0
    for _ in range(5000):
        document = bytearray(b'{"a":{"b":[1,"c"]},"d":"e"}')
        for _ in range(generator.randint(1, 2)):
            offset = generator.randint(0, len(document))
            document[offset : offset + generator.randint(0, 1)] = generator.choice(FRAGMENTS)
        if is_single_record(document := bytes(document)):
            accepted_count += 1
            assert list(split_document(document)) == [(1, document)]
    assert 100 < accepted_count < 4900


def test_body_with_one_record_has_the_same_limits():
    for record in build_nested_record(MAX_DEPTH), build_padded_record(MAX_RECORD_BYTES):
        assert split_request_body(record + b"\r\n") == [record]
    for record, expected_code in [
        (build_nested_record(MAX_DEPTH + 1), "RECORD_TOO_DEEP"),
        (build_nested_record(40_000), "RECORD_TOO_DEEP"),
        (build_padded_record(MAX_RECORD_BYTES + 1), "RECORD_TOO_LARGE"),
    ]:
        with pytest.raises(InvalidRecordError) as raised:
            split_request_body(record)
        assert (raised.value.code, raised.value.index) == (expected_code, 0)
