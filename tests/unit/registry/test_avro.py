"""Avro payloads become JSON. fastavro writes them."""

import io
import json
import random
import struct
import tracemalloc
import uuid
from base64 import b64encode
from datetime import UTC, date, datetime, time
from decimal import Decimal

import fastavro
import pytest

from tidings.core.errors import InvalidRecordError
from tidings.registry.cursor import PayloadError, SchemaError
from tidings.registry.schemas import Schema, compile_schema


def encode_datum(schema, datum):
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, datum)
    return buffer.getvalue()


def decode_payload(schema, payload, **references):
    texts = {name: json.dumps(reference) for name, reference in references.items()}
    return bytes(compile_schema(Schema("AVRO", json.dumps(schema), texts))(payload)).decode()


def build_record_schema(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields.items()]}


def build_logical_schema(type_name, logical_type, **attributes):
    return {"type": type_name, "logicalType": logical_type, **attributes}


INSTANT = datetime(2027, 1, 4, 10, 0, 0, 120_000, UTC)
UUID = uuid.UUID("3f2b6c1e-8d4a-4f6b-9a2e-7c5d1b0e4a93")
LONG_DECIMAL = "-1234567890123456789012345678901234.5600"
VARIABLE_SCALE = build_record_schema("VariableScaleDecimal", scale="int", value="bytes") | {
    "connect.name": "io.debezium.data.VariableScaleDecimal"
}
CONNECT_DECIMAL = {
    "type": "bytes",
    "connect.name": "org.apache.kafka.connect.data.Decimal",
    "connect.parameters": {"scale": "2"},
}
LINKED_LIST = build_record_schema("Node", next=["null", "Node"])


@pytest.mark.parametrize(
    ("schema", "datum", "expected"),
    [
        ("long", 2**63 - 1, "9223372036854775807"),
        ("long", -(2**63), "-9223372036854775808"),
        ("float", 0.1, "0.1"),
        ("float", float("inf"), '"Infinity"'),
        ("double", float("nan"), '"NaN"'),
        ("double", float("-inf"), '"-Infinity"'),
        (["null", "bytes"], b"\xff\x00", '"/wA="'),
        (["null", "string"], None, "null"),
        (["null", "long", "string"], "é", '"é"'),
        ({"type": "enum", "name": "E", "symbols": ["A", "B"]}, "B", '"B"'),
        (
            build_logical_schema("bytes", "decimal", precision=38, scale=4),
            Decimal(LONG_DECIMAL),
            LONG_DECIMAL,
        ),
        (build_logical_schema("bytes", "decimal", precision=9, scale=3), Decimal("-0.005"), "-0.005"),
        (build_logical_schema("bytes", "decimal", precision=9), Decimal(0), "0"),
        (
            build_logical_schema("fixed", "decimal", name="F", size=8, precision=9, scale=2),
            Decimal("-10.10"),
            "-10.10",
        ),
        (build_logical_schema("bytes", "big-decimal"), b"\x04\x03\xf2\x04", "10.10"),
        (CONNECT_DECIMAL, b"\x03\xf2", "10.10"),
        (["null", VARIABLE_SCALE], {"scale": 3, "value": b"\x03\xf2"}, "1.010"),
        (VARIABLE_SCALE, {"scale": -2, "value": b"\x05"}, "5E+2"),
        (VARIABLE_SCALE, {"scale": 2**31 - 1, "value": b"\x05"}, "5E-2147483647"),
        (build_logical_schema("int", "date"), date(1969, 12, 31), '"1969-12-31"'),
        (build_logical_schema("int", "date"), 2**31 - 1, "2147483647"),
        (build_logical_schema("int", "time-millis"), time(1, 2, 3), '"01:02:03.000"'),
        (build_logical_schema("long", "time-micros"), time(23, 59, 59, 5), '"23:59:59.000005"'),
        (build_logical_schema("long", "timestamp-millis"), INSTANT, '"2027-01-04T10:00:00.120Z"'),
        (build_logical_schema("long", "timestamp-micros"), -1, '"1969-12-31T23:59:59.999999Z"'),
        (build_logical_schema("long", "timestamp-nanos"), 1, '"1970-01-01T00:00:00.000000001Z"'),
        (build_logical_schema("long", "local-timestamp-millis"), 1, '"1970-01-01T00:00:00.001"'),
        (build_logical_schema("long", "timestamp-millis"), 2**63 - 1, "9223372036854775807"),
        (build_logical_schema("string", "uuid"), UUID, f'"{UUID}"'),
        (build_logical_schema("fixed", "uuid", name="U", size=16), UUID.bytes, f'"{UUID}"'),
        (
            build_logical_schema("fixed", "duration", name="D", size=12),
            struct.pack("<3I", 1, 2, 3),
            '{"months":1,"days":2,"milliseconds":3}',
        ),
        (build_logical_schema("string", "date"), "today", '"today"'),
        (LINKED_LIST, {"next": {"next": None}}, '{"next":{"next":null}}'),
    ],
)
def test_a_value_has_its_documented_json(schema, datum, expected):
    assert decode_payload(schema, encode_datum(schema, datum)) == expected


def test_top_level_bytes_have_no_length():
    assert decode_payload("bytes", b"\xff\x00") == '"/wA="'


def test_a_block_may_carry_its_size():
    assert decode_payload({"type": "array", "items": "int"}, b"\x03\x04\x02\x04\x02\x06\x00") == "[1,2,3]"


def test_names_resolve_through_namespaces_and_references():
    currency = {"type": "enum", "name": "shop.Currency", "symbols": ["USD", "EUR"]}
    money = build_record_schema("Money", currency="Currency") | {"namespace": "shop"}
    local = {"type": "fixed", "name": "Currency", "size": 1}
    order = build_record_schema("sales.Order", total="shop.Money", first=local, second="Currency")
    decoded = decode_payload(order, b"\x02ab", currency=currency, money=money)
    assert decoded == '{"total":{"currency":"EUR"},"first":"YQ==","second":"Yg=="}'


def generate_case(rng, depth=0):
    """Returns a random schema, and a function that generates a datum of it."""
    name = f"T{rng.getrandbits(48)}"
    kind = rng.choice(["record", "array", "map", "union"] * (depth < 4) + ["scalar"] * depth)
    if kind == "scalar":
        return rng.choice(
            [
                ("boolean", lambda: rng.random() < 0.5),
                ("long", lambda: rng.getrandbits(rng.randrange(64)) * rng.choice([1, -1])),
                ("double", lambda: rng.uniform(-1, 1) * 10 ** rng.randrange(-30, 30)),
                ("string", lambda: "".join(rng.choices('a"\\\n\0é😀', k=rng.randrange(70)))),
                ("bytes", lambda: rng.randbytes(rng.randrange(5))),
                ({"type": "enum", "name": name, "symbols": ["A", "B"]}, lambda: rng.choice("AB")),
            ]
        )
    if kind == "record":
        cases = {f"f{index}": generate_case(rng, depth + 1) for index in range(rng.randrange(5))}
        schema = build_record_schema(name, **{field: case[0] for field, case in cases.items()})
        return schema, lambda: {field: case[1]() for field, case in cases.items()}
    child, generate = generate_case(rng, depth + 1)
    if kind == "array":
        return {"type": "array", "items": child}, lambda: [generate() for _ in range(rng.randrange(4))]
    if kind == "map":
        return {"type": "map", "values": child}, lambda: {k: generate() for k in "abc"[: rng.randrange(4)]}
    return child if isinstance(child, list) else ["null", child], lambda: rng.choice([None, generate()])


def test_random_data_decodes_to_what_was_written_and_corrupt_data_raises_only_expected_errors():
    rng, error_count = random.Random(23), 0
    for _ in range(400):
        schema, generate = generate_case(rng)
        payload = encode_datum(schema, datum := generate())
        expected = json.loads(json.dumps(datum, default=lambda data: b64encode(data).decode()))
        assert json.loads(decode_payload(schema, payload)) == expected
        index = rng.randrange(len(payload) + 1)
        try:
            json.loads(decode_payload(schema, payload[:index] + rng.randbytes(2) + payload[index + 1 :]))
        except PayloadError, InvalidRecordError:
            error_count += 1
    assert error_count > 200


def test_a_float_keeps_its_32_bits():
    rng = random.Random(23)
    for payload in [b"\xff\xff\x7f\x7f", b"\x01\0\0\0", *(rng.randbytes(4) for _ in range(2000))]:
        if not isinstance(number := json.loads(decode_payload("float", payload)), str):
            assert struct.pack("<f", number) == payload


HUGE_LENGTH = encode_datum("long", 2**60)
WIDE_RECORD = build_record_schema("Wide", **{f"f{index}": "null" for index in range(1000)})


@pytest.mark.parametrize(
    ("schema", "payload", "expected"),
    [
        ({"type": "array", "items": "null"}, HUGE_LENGTH, "too many JSON values"),
        ({"type": "array", "items": WIDE_RECORD}, encode_datum("long", 10**5), "too many JSON values"),
        ("string", HUGE_LENGTH, "a length exceeds the payload"),
        ("string", b"\x01", "a length exceeds the payload"),
        ("string", b"\x02\xff", "not UTF-8"),
        ("long", b"\xff" * 100_000, "longer than 10 bytes"),
        ("long", b"", "truncated"),
        ("long", b"\x02\x02", "bytes remain"),
        (["null", "long"], b"\x01\x02", "out of range"),
        (CONNECT_DECIMAL, encode_datum("bytes", b"\x01" * 2000), "a decimal is longer"),
        (LINKED_LIST, b"\x02" * 64 + b"\x00", "nested deeper"),
        (LINKED_LIST, b"\x02" * 1_000_000, "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_payload_is_refused_in_bounded_memory(schema, payload, expected):
    tracemalloc.start()
    try:
        with pytest.raises((PayloadError, InvalidRecordError), match=expected):
            decode_payload(schema, payload)
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("text", ["{", "5", '"Missing"', '{"type": "record"}', '{"type": "array"}'])
def test_an_invalid_schema_is_refused(text):
    with pytest.raises(SchemaError):
        compile_schema(Schema("AVRO", text, {}))
