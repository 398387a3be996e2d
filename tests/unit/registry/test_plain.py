"""Records without a schema id, decoded with no registry."""

import json
from dataclasses import astuple, replace

import msgspec
import pytest

from tests.support.serializers import build_consumer_record
from tidings.core.errors import InvalidRecordError
from tidings.kafka.oversized import OversizedRecord
from tidings.registry.decoder import RecordDecoder
from tidings.settings import Settings

DECODER = RecordDecoder(Settings(kafka_brokers=(), database_url=""))
DECIMAL = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}


def test_a_record_keeps_its_digits_headers_and_position():
    headers = [("a", b"old"), ("a", "é".encode()), ("b", None), ("c", b"\xff\x00")]
    record = build_consumer_record(b' {"n": 1.10, "m": 18446744073709551616}\n', b"k", headers)
    assert msgspec.json.encode(DECODER.decode_record(record)).decode() == (
        '{"key":"k","value":{"n": 1.10, "m": 18446744073709551616},"headers":{"a":"é","b":null,"c":"/wA="},'
        '"topic":"orders","partition":3,"offset":7,"timestamp":1800000000000}'
    )


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (None, b"null"),
        (b"", b'""'),
        (b"42", b'"42"'),
        (b'"quoted"', b'"quoted"'),
        (b'{"id": 1}', b'{"id": 1}'),
        (b"{tag}:1", b'"{tag}:1"'),
        (b'a"b\\', rb'"a\"b\\"'),
        ("é".encode(), '"é"'.encode()),
        (b"\xff\x00", b'"/wA="'),
        ((42).to_bytes(8), b'"AAAAAAAAACo="'),
        ((2**24).to_bytes(8), b'"AAAAAAEAAAA="'),
    ],
)
async def test_the_key_of_a_tombstone_is_json_text_or_base64(key, expected):
    await DECODER.load_schemas([record := build_consumer_record(None, key)])
    decoded = DECODER.decode_record(record)
    assert (bytes(decoded.key), bytes(decoded.value)) == (expected, b"null")


@pytest.mark.parametrize(
    ("record", "expected_code"),
    [
        (build_consumer_record(b""), "INVALID_JSON"),
        (build_consumer_record(b"{} {}"), "INVALID_JSON"),
        (build_consumer_record(b'{"a": NaN}'), "INVALID_JSON"),
        (build_consumer_record(b'"\xff"'), "INVALID_JSON"),
        (build_consumer_record(b"\0\0"), "INVALID_JSON"),
        (build_consumer_record('{"a": 1}'.encode("utf-16-be")), "INVALID_JSON"),
        (build_consumer_record(b"[" * 100_000), "RECORD_TOO_DEEP"),
        (build_consumer_record(b"{}", headers=[("__value_schema_id", b"\x01\x02")]), "INVALID_RECORD"),
        (OversizedRecord(*astuple(build_consumer_record(b"{}")), 0), "RECORD_TOO_LARGE"),
        (replace(build_consumer_record(b"{}", b"truncated"), serialized_key_size=2000), "RECORD_TOO_LARGE"),
    ],
)
async def test_an_undecodable_record_is_invalid(record, expected_code):
    await DECODER.load_schemas([record])
    with pytest.raises(InvalidRecordError) as raised:
        DECODER.decode_record(record)
    assert raised.value.code == expected_code


@pytest.mark.parametrize(
    ("schema", "payload", "expected"),
    [
        (DECIMAL, '"A/I="', "10.10"),
        (DECIMAL, "10.10", "10.10"),
        (DECIMAL, "null", "null"),
        (DECIMAL, '"not base64"', '"not base64"'),
        ({"name": "io.debezium.data.VariableScaleDecimal"}, '{"scale":3,"value":"A/I="}', "1.010"),
        ({"type": "array", "items": DECIMAL}, '["/w==",null]', "[-0.01,null]"),
        ({"type": "map", "values": DECIMAL}, '{"a":"A/I="}', '{"a":10.10}'),
        ({"type": "map", "values": DECIMAL}, '[[1,"A/I="]]', "[[1,10.10]]"),
        (
            {"type": "struct", "fields": [DECIMAL | {"field": "a"}, {"type": "bytes", "field": "b"}]},
            '{"a":"A/I=","b":"A/I=","c":1.50}',
            '{"a":10.10,"b":"A/I=","c":1.50}',
        ),
    ],
)
def test_the_decimals_in_a_kafka_connect_envelope_become_numbers(schema, payload, expected):
    envelope = '{"schema":' + json.dumps(schema) + ',"payload":%s}'
    decoded = DECODER.decode_record(build_consumer_record(*[(envelope % payload).encode()] * 2))
    assert bytes(decoded.value) == bytes(decoded.key) == (envelope % expected).encode()
