"""Protobuf payloads become JSON. Classes that protoc compiled from the same text write them."""

import json
import random
import sys
from types import SimpleNamespace

import pytest

from tests.support.serializers import compile_proto
from tidings.core.errors import InvalidRecordError, UnavailableError
from tidings.registry.cursor import PayloadError, SchemaError
from tidings.registry.protobuf import parsing
from tidings.registry.schemas import Schema, compile_schema

IMPORTS = {"shop/address.proto": 'syntax = "proto3"; package shop.geo; message Address { string city = 1; }'}
ORDER = """
syntax = "proto3"; // a comment
package shop;
import "confluent/type/decimal.proto";
import "google/protobuf/any.proto";
import "google/protobuf/duration.proto";
import "google/protobuf/field_mask.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "google/type/money.proto";
import public "shop/address.proto";
option go_package = "example.com//shop";
message Order {
  int64 id = /* a comment within a declaration */ 1;
  uint64 unsigned_id = 2 [json_name = "other"];
  string note = 3;
  bytes blob = 4;
  float ratio = 5;
  double weight = 6;
  bool is_paid = 7;
  Status status = 8;
  optional sint32 discount = 9;
  repeated Line lines = 10;
  map<string, Line> by_sku = 11;
  map<bool, Status> by_flag = 12;
  map<int64, string> by_id = 13;
  oneof payment { string card = 14; fixed64 account = 15; }
  geo.Address address = 16;
  confluent.type.Decimal total = 17;
  google.protobuf.Timestamp created_at = 18;
  google.protobuf.Duration age = 19;
  google.protobuf.Int64Value count = 20;
  google.protobuf.Struct extra = 21;
  google.protobuf.Any detail = 22;
  google.protobuf.FieldMask mask = 23;
  google.type.Money fee = 24;
  Order parent = 25;
  repeated double samples = 26;
  reserved 30 to 40;
  enum Status { option allow_alias = true; DRAFT = 0; PAID = 1; SETTLED = 1; VOID = -1; }
  message Line { string sku = 1; }
}
message Other { message First {} message Second { int32 number = 1; } }
service Orders { rpc Get(Order) returns (Order); }
"""


@pytest.fixture(scope="module")
def order_class():
    return compile_proto(ORDER, IMPORTS)("shop.Order")


@pytest.fixture(scope="module")
def decode_body():
    decode = compile_schema(Schema("PROTOBUF", ORDER, IMPORTS))
    return lambda body: bytes(decode(body)).decode()


def decode_text_schema(text, body):
    return bytes(compile_schema(Schema("PROTOBUF", text, {}))(body)).decode()


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("id", -(2**63), "-9223372036854775808"),
        ("unsigned_id", 2**64 - 1, "18446744073709551615"),
        ("blob", b"\xff\x00", '"/wA="'),
        ("ratio", 0.1, "0.1"),
        ("weight", float("nan"), '"NaN"'),
        ("samples", [1.5, float("-inf")], '[1.5,"-Infinity"]'),
        ("status", "SETTLED", '"PAID"'),
        ("status", "VOID", '"VOID"'),
        ("status", 9, "9"),
        ("discount", 0, "0"),
        ("account", 0, "0"),
        ("lines", [{"sku": "é"}, {}], '[{"sku":"é"},{"sku":""}]'),
        ("by_sku", {"b": {}, "a": {"sku": "a"}}, '{"a":{"sku":"a"},"b":{"sku":""}}'),
        ("by_flag", {True: 1}, '{"true":"PAID"}'),
        ("by_id", {2**63 - 1: "x"}, '{"9223372036854775807":"x"}'),
        ("address", {"city": "Oslo"}, '{"city":"Oslo"}'),
        ("total", {"value": (-(10**30) - 10).to_bytes(14, signed=True), "scale": 2}, f"-{10**28}.10"),
        ("total", {}, "0"),
        ("created_at", {"seconds": 1799056800}, '"2027-01-04T10:00:00.000Z"'),
        ("created_at", {"seconds": -1, "nanos": 5}, '"1969-12-31T23:59:59.000000005Z"'),
        ("created_at", {"seconds": 2**62}, f'{{"seconds":{2**62},"nanos":0}}'),
        ("age", {"nanos": -500_000_000}, '"-0.5s"'),
        ("age", {"seconds": 100}, '"100s"'),
        ("count", {}, "0"),
        ("extra", {"a": [1.5, None, False, ""], "b": {}}, '{"a":[1.5,null,false,""],"b":{}}'),
        ("mask", {"paths": ["a_b"]}, '["a_b"]'),
        ("fee", {"currency_code": "USD", "units": 3}, '{"currency_code":"USD","units":3,"nanos":0}'),
        (
            "detail",
            {"type_url": "x/shop.Order.Line", "value": b"\n\x01a"},
            '{"@type":"x/shop.Order.Line","value":{"sku":"a"}}',
        ),
        ("detail", {"type_url": "x/Unknown", "value": b"\xff\x00"}, '{"@type":"x/Unknown","value":"/wA="}'),
    ],
)
def test_a_value_has_its_documented_json(order_class, decode_body, field, value, expected):
    document = decode_body(b"\0" + order_class(**{field: value}).SerializeToString())
    assert f'"{field}":{expected},' in document[:-1] + ","


def test_an_unset_field_is_null_if_it_has_presence_and_its_default_otherwise(order_class, decode_body):
    scalars = {"id": 0, "unsigned_id": 0, "note": "", "blob": "", "ratio": 0, "weight": 0, "is_paid": False}
    others = {"status": "DRAFT", "lines": [], "samples": [], "by_sku": {}, "by_flag": {}, "by_id": {}}
    unknown_field = b"\xa0\x06\x01"
    expected = dict.fromkeys(order_class.DESCRIPTOR.fields_by_name) | scalars | others
    assert json.loads(decode_body(b"\0" + unknown_field)) == expected


def test_message_indexes_select_a_nested_type(decode_body):
    assert decode_body(b"\x04\x02\x02" + b"\x08\x07") == '{"number":7}'
    assert decode_body(b"\x04\x00\x00" + b"\n\x01a") == '{"sku":"a"}'  # maps are not counted
    for indexes in b"\x02\x04", b"\x02\x01", b"\x01\x00", b"\xfe\xff\xff\xff\x0f" + b"\x00" * 9, b"":
        with pytest.raises(PayloadError):
            decode_body(indexes)


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        (
            """message M { required int32 a = 1; optional string b = 2 [default = "x"];
               repeated group Item = 3 { optional int32 c = 4; } extensions 9; }""",
            {"a": 0, "item": [{"c": 1}]},
            '{"a":0,"b":null,"item":[{"c":1}]}',
        ),
        (
            """edition = "2023"; message M { int32 a = 1; int32 b = 2 [features.field_presence = IMPLICIT];
               N c = 3 [features.message_encoding = DELIMITED]; } message N { int32 d = 1; }""",
            {"c": {"d": 1}},
            '{"a":null,"b":0,"c":{"d":1}}',
        ),
        (
            """syntax = "proto3"; message M { VariableScaleDecimal a = 1;
               message VariableScaleDecimal { int32 scale = 1; bytes value = 2; } }""",
            {"a": {"scale": 2, "value": b"\x03\xf2"}},
            '{"a":10.10}',
        ),
    ],
    ids=["proto2", "editions", "debezium"],
)
def test_other_syntaxes_are_decoded(text, fields, expected):
    assert (
        decode_text_schema(text, b"\0" + compile_proto(text)("M")(**fields).SerializeToString()) == expected
    )


def test_text_that_protoc_refuses_is_decoded():
    text = """syntax = "proto3"; import "confluent/meta.proto";
        message M {
          repeated .M.TagsEntry tags = 1 [(confluent.field_meta) = {params: [{key: "a", value: "b"}]}];
          message TagsEntry { option map_entry = true; string key = 1; string value = 2; }
        }"""
    assert decode_text_schema(text, b"\0\n\x06\n\x01a\x12\x01b") == '{"tags":{"a":"b"}}'


@pytest.mark.parametrize("text", ["message M {", "message M { optional Missing a = 1; }", "AAAA", "#"])
def test_an_invalid_schema_is_refused(text, capfd):
    with pytest.raises(SchemaError):
        compile_schema(Schema("PROTOBUF", text, {}))
    assert capfd.readouterr().err == ""


def test_a_corrupt_payload_raises_only_expected_errors(order_class, decode_body):
    order = order_class(
        id=5, lines=[{"sku": "a"}], extra={"a": [1]}, total={"scale": 2}, created_at={"nanos": 1}
    )
    order.detail.Pack(order_class(by_sku={"a": {}}, age={"seconds": 1}))
    payload, rng, error_count = order.SerializeToString(), random.Random(23), 0
    for _ in range(3000):
        index = rng.randrange(len(payload))
        try:
            json.loads(decode_body(b"\0" + payload[:index] + rng.randbytes(1) + payload[index + 1 :]))
        except PayloadError:
            error_count += 1
    assert 0 < error_count < 3000


def test_depth_and_expansion_are_limited_but_a_long_string_is_not(order_class, decode_body):
    order = innermost = order_class()
    for _ in range(70):
        innermost = innermost.parent
    innermost.id = 1
    with pytest.raises(InvalidRecordError, match="nested deeper"):
        decode_body(b"\0" + order.SerializeToString())
    with pytest.raises(InvalidRecordError, match="too many JSON values"):
        decode_body(b"\0" + b"\x52\x00" * 130_000)  # empty `lines`
    large = order_class(note="x" * 10**6, weight=1, ratio=1, id=1, lines=[{"sku": "a"}] * 1000)
    decoded = json.loads(decode_body(b"\0" + large.SerializeToString()))
    assert (decoded["note"], decoded["lines"]) == (large.note, [{"sku": "a"}] * 1000)


def test_many_empty_messages_of_a_wide_type_never_reach_the_parser(monkeypatch):
    parsed_payloads = []
    monkeypatch.setattr(
        parsing, "GetMessageClass", lambda _: SimpleNamespace(FromString=parsed_payloads.append)
    )
    fields = "".join(f"optional string f{number} = {number};" for number in range(2, 60))
    with pytest.raises(InvalidRecordError, match="too many JSON values"):
        decode_text_schema(f"message M {{ repeated M m = 1; {fields} }}", b"\0" + b"\n\0" * 500_000)
    assert parsed_payloads == []


def test_a_missing_extra_is_unavailable_and_names_the_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tidings.registry.protobuf.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "proto_schema_parser", None)
    with pytest.raises(UnavailableError, match="`protobuf` extra"):
        compile_schema(Schema("PROTOBUF", "message M {}", {}))
