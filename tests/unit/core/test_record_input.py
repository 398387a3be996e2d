"""The spellings and envelopes in which producers send records of each kind."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.factories import (
    assert_storable,
    decode_body,
    get_rejection,
    mutated_json,
    parse_record,
    reduce_record,
    reduce_to_event,
)
from tidings.core.config import ApiKey
from tidings.core.envelopes import unwrap_record
from tidings.core.errors import InvalidRecordError, RequestError
from tidings.core.kind import Kind
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.payments.kind import PAYMENTS

MESSAGE = {"projectId": "prj", "type": "invoice.paid", "data": {"payload": "é"}}
PAYMENT = {"projectId": "prj", "paymentId": "pay", "type": "payment.submitted"}
ENTRY = {"organizationId": "org", "operation": "release.create"}
RECORDS = [(MESSAGES, MESSAGE), (PAYMENTS, PAYMENT), (AUDIT, ENTRY)]
KIND_NAMES = [kind.name for kind, _ in RECORDS]
API_KEY = ApiKey("k", b"", "1042", "7", ["events:write"])
SCHEMA_ID_HEADER, SCHEMA_GUID_HEADER = b"\x00\x00\x00\x00\x07", b"\x01" + bytes(range(240, 256))


def encode_json(value):
    return json.dumps(value).encode()


ENVELOPES = {
    "string": lambda value: encode_json(value.decode(errors="replace")),
    "indented string": lambda value: b" " + encode_json("\n " + value.decode(errors="replace")),
    "schema id": lambda value: SCHEMA_ID_HEADER + value,
    "schema guid": lambda value: SCHEMA_GUID_HEADER + value,
    "schema id and string": lambda value: SCHEMA_ID_HEADER + encode_json(value.decode(errors="replace")),
    "connect": lambda value: b'{"schema":null,"payload":%b}' % value,
}


@pytest.mark.parametrize("number", [0, -5, 1042, 2**64, 10**254])
def test_an_integer_id_is_equivalent_to_its_digits(number):
    def build_records(id_, parent_id):
        parent = {"paymentId": parent_id, "leg": 1, "legs": 2, "intermediateWallet": id_}
        payment_ids = dict.fromkeys(("projectId", "paymentId", "id", "policyId", "actionId"), id_)
        return [
            (MESSAGES, MESSAGE | dict.fromkeys(("projectId", "id", "key"), id_)),
            (PAYMENTS, PAYMENT | payment_ids | {"parent": parent}),
            (AUDIT, ENTRY | {"organizationId": id_, "uid": id_, "actor": {"uid": id_}}),
        ]

    for numeric, textual in zip(build_records(number, 1), build_records(str(number), "1"), strict=True):
        assert reduce_record(*numeric) == reduce_record(*textual)
    assert decode_body(reduce_to_event(MESSAGES, MESSAGE | {"key": number}))["key"] == str(number)


@pytest.mark.parametrize("number", ["1.5", "1e3", "true", "9" * 256, "9" * 5000], ids=lambda text: text[:5])
def test_a_fraction_or_an_overlong_integer_id_is_rejected_by_name(number):
    for (kind, record), name in zip(RECORDS, ("key", "paymentId", "uid"), strict=True):
        value = encode_json(record | {name: "NUMBER"}).replace(b'"NUMBER"', number.encode())
        assert name in get_rejection(kind, value).message


def test_an_api_key_accepts_its_own_ids_as_integers():
    assert (
        parse_record(
            MESSAGES, MESSAGES.apply_api_key_scope(encode_json(MESSAGE | {"projectId": 1042}), API_KEY)
        ).owner
        == "project:1042"
    )
    value = PAYMENTS.apply_api_key_scope(encode_json(PAYMENT | {"projectId": 1042, "policyId": 7}), API_KEY)
    assert reduce_to_event(PAYMENTS, value).policy == "7"


@pytest.mark.parametrize("envelope", ENVELOPES)
def test_an_envelope_is_removed(envelope):
    for _, record in RECORDS:
        assert unwrap_record(ENVELOPES[envelope](encode_json(record))).strip() == encode_json(record)


def test_the_number_of_envelopes_is_limited():
    value = encode_json(MESSAGE)
    for _ in range(4):
        value = ENVELOPES["string"](value)
    assert unwrap_record(value) == encode_json(MESSAGE)
    assert "4 envelopes" in get_rejection(MESSAGES, ENVELOPES["string"](value)).message


@pytest.mark.parametrize("header", [SCHEMA_ID_HEADER, SCHEMA_GUID_HEADER], ids=["id", "guid"])
@pytest.mark.parametrize(
    "payload", [b"\x06prj\x02\xff", b"\x00\x0a\x03prj", b'"project-id-17-long', b"{\x02", b""]
)
def test_avro_or_protobuf_is_rejected_by_name(header, payload):
    assert "Avro and Protobuf" in get_rejection(MESSAGES, header + payload).message


@pytest.mark.parametrize("literal", ["NaN", "Infinity", "-Infinity"])
@pytest.mark.parametrize(("kind", "record"), RECORDS, ids=KIND_NAMES)
def test_a_non_finite_number_is_named(kind, record, literal):
    error = get_rejection(kind, record | {"data": {"total": float(literal)}})
    assert error.code == "INVALID_JSON" and f"`{literal}`" in error.message


def test_nan_inside_a_string_is_not_reported_as_the_cause():
    assert "NaN" not in get_rejection(MESSAGES, b'{"data": "[NaN]", oops}').message


@pytest.mark.parametrize(
    ("kind", "record", "misspelled", "expected"),
    [
        (PAYMENTS, PAYMENT, "policyID", "policyId"),
        (PAYMENTS, PAYMENT | {"policyId": None}, "policy_id", "policyId"),
        (PAYMENTS, PAYMENT, "Parent", "parent"),
        (PAYMENTS, {"paymentId": "pay", "type": "payment.created"}, "PROJECT_ID", "projectId"),
        (MESSAGES, {"type": "t", "data": 1}, "project_id", "projectId"),
        (MESSAGES, {"projectId": "prj", "data": 1}, "Type", "type"),
        (AUDIT, {"enterpriseId": "ent", "operation": "o"}, "organization_id", "organizationId"),
        (AUDIT, {"operation": "o"}, "EnterpriseID", "enterpriseId"),
        (AUDIT, ENTRY, "Scheduled", "scheduled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_misspelled_routing_member_is_rejected_by_name(kind, record, misspelled, expected):
    message = get_rejection(kind, record | {misspelled: "eu"}).message
    assert f"`{misspelled}`" in message and f"`{expected}`" in message


@pytest.mark.parametrize(
    ("kind", "misspelled"), [(PAYMENTS, "policy_id"), (PAYMENTS, "projectID"), (MESSAGES, "project_id")]
)
def test_an_api_key_scope_does_not_override_a_misspelled_member(kind: Kind, misspelled):
    with pytest.raises(InvalidRecordError, match=misspelled):
        kind.apply_api_key_scope(
            encode_json({"paymentId": "pay", "type": "payment.created", misspelled: "eu"}), API_KEY
        )


def test_a_similar_member_that_does_not_affect_routing_is_ignored():
    assert reduce_to_event(PAYMENTS, PAYMENT | {"policyId": "eu", "policy_id": "us"}).policy == "eu"
    assert reduce_to_event(PAYMENTS, PAYMENT | {"policy_id": None, "created_at": 1}).policy == "default"
    assert reduce_to_event(AUDIT, ENTRY | {"enterprise_id": "ent"}).owner == "organization:org"


@pytest.mark.parametrize(("kind", "record"), RECORDS, ids=KIND_NAMES)
@settings(derandomize=True, deadline=None, max_examples=100)
@given(data=st.data())
def test_a_mutated_record_in_any_envelopes_is_rejected_or_reduced(kind: Kind, record, data):
    value = data.draw(mutated_json(record | {"id": 7}))
    for envelope in data.draw(st.lists(st.sampled_from(sorted(ENVELOPES)), max_size=3)):
        value = ENVELOPES[envelope](value)
    try:
        unwrapped = unwrap_record(value)
        with suppress(RequestError):
            kind.apply_api_key_scope(unwrapped, API_KEY)
        events = reduce_record(kind, value).events
    except InvalidRecordError as error:
        assert_storable(error.message)
    else:
        assert isinstance(decode_body(events[0]), dict)
        assert unwrap_record(unwrapped) == unwrapped  # an HTTP publish unwraps, and so does the sequencer
