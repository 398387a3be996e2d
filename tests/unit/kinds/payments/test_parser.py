import json
from contextlib import suppress

import jsonschema
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.factories import decode_body
from tests.support.payment_producer import (
    BOTH_RECEIPTS,
    NOW,
    ORIGIN,
    PaymentProducer,
    build_record,
    build_transfer_members,
)
from tidings.core.config import ApiKey
from tidings.core.errors import ForbiddenError, InvalidRecordError
from tidings.core.json_text import MEMBERS_DECODER
from tidings.core.records import RecordOrigin
from tidings.kinds.payments.kind import PAYMENTS
from tidings.kinds.payments.record import PaymentRecord

API_KEY = ApiKey(id="key", token_hash=b"", project_id="prj", policy_id="eu", scopes=["events:write"])
FULL_RECORD = build_record(
    "!send_uncertain",
    id="obs-7",
    policyId="eu",
    network="mainnet",
    createdAt="2027-01-15T08:00:00.5+01:00",
    approval=True,
    alreadyMinted=False,
    receipts=BOTH_RECEIPTS,
    submissionState="unknown",
    data={"actionId": "é😀", "amount": 10.5},
    **build_transfer_members(1),
)


def get_rejection(value, origin=ORIGIN):
    with pytest.raises(InvalidRecordError) as caught:
        PAYMENTS.parse_record(value, origin)
    return caught.value


def build_record_with_parent(**members):
    return build_record(parent=build_transfer_members(1)["parent"] | members)


def test_a_transfer_uses_its_parents_stream():
    direct, leg = (
        PAYMENTS.parse_record(build_record(), ORIGIN),
        PAYMENTS.parse_record(build_record(**build_transfer_members(1)), ORIGIN),
    )
    assert (direct.owner, direct.subject, direct.stream) == ("project:prj", "pay", "pay")
    assert (leg.subject, leg.stream) == ("leg1", "parent")


def test_a_missing_id_comes_from_the_header():
    origin = RecordOrigin(0, 0, NOW, header_id="header")
    assert PAYMENTS.parse_record(build_record(), origin).id == "header"
    assert PAYMENTS.parse_record(build_record(id="own"), origin).id == "own"
    assert "`id`" in get_rejection(build_record(), RecordOrigin(0, 0, NOW, header_id="a\0")).message


def test_null_and_unknown_members_count_as_absent(producer):
    nulls = dict.fromkeys(json.loads(FULL_RECORD).keys() - {"projectId", "paymentId"})
    assert producer.send_all("created", outboxRow=7, **nulls).get_event_names() == "created"


@pytest.mark.parametrize(
    ("value", "code", "expected_text"),
    [
        (b"", "INVALID_JSON", "not JSON"),
        (build_record()[:-1], "INVALID_JSON", "not JSON"),
        (b'{"projectId":"\xff"}', "INVALID_JSON", "UTF-8"),
        pytest.param(b'{"x":' + b"[" * 200_000, "RECORD_TOO_DEEP", "deeper", id="deep"),
        (b"[]", "INVALID_RECORD", "object"),
        (b'{"projectId":"p","type":"payment.created"}', "INVALID_RECORD", "paymentId"),
        (b'{"projectId":"p","paymentId":"p"}', "INVALID_RECORD", "`type` and `fact`"),
        (build_record(fact="tracking_error"), "INVALID_RECORD", "`type` and `fact`"),
        (build_record("paid"), "INVALID_RECORD", "payment.paid"),
        (build_record(type="webhook.test"), "INVALID_RECORD", "webhook.test"),
        (build_record("!rumour"), "INVALID_RECORD", "rumour"),
        (build_record(network="devnet"), "INVALID_RECORD", "network"),
        (build_record(data=[]), "INVALID_RECORD", "data"),
        (build_record("!send_uncertain", approval="yes"), "INVALID_RECORD", "approval"),
        (build_record("mint_renewed", data={"authorizationId": "a"}), "INVALID_RECORD", "renewedFrom"),
        (build_record("refunded", network="testnet"), "NOT_ON_NETWORK", "payment.refunded"),
        (build_record("!tracking_error", network="testnet"), "NOT_ON_NETWORK", "mainnet"),
        (build_record_with_parent(leg=0), "INVALID_RECORD", "parent.leg"),
        (build_record_with_parent(leg=3), "INVALID_RECORD", "parent.leg"),
        (build_record_with_parent(legs=4), "INVALID_RECORD", "parent.legs"),
        (build_record_with_parent(paymentId="pay"), "INVALID_RECORD", "its own"),
        (build_record_with_parent(paymentId="a\n"), "INVALID_RECORD", "parent.paymentId"),
        (build_record_with_parent(intermediateWallet="a\n"), "INVALID_RECORD", "intermediateWallet"),
    ],
)
def test_an_unusable_record_is_rejected_with_its_cause(value, code, expected_text):
    error = get_rejection(value)
    assert error.code == code
    assert expected_text in error.message


@pytest.mark.parametrize("name", ["id", "projectId", "paymentId", "policyId", "actionId"])
def test_an_id_is_1_to_255_bytes_without_control_characters(name):
    assert PAYMENTS.parse_record(build_record(**{name: "é" * 127 + "a"}), ORIGIN)
    for invalid_id in ("", "a\0", "é" * 128, "a" * 256, 7.5, 10**255):
        assert name in get_rejection(build_record(**{name: invalid_id})).message


@pytest.mark.parametrize(
    ("created_at", "expected_utc"),
    [
        ("2027-01-15T08:00:00Z", "2027-01-15T08:00:00.000Z"),
        ("2027-01-15t08:00:00.25z", "2027-01-15T08:00:00.250Z"),
        ("2027-01-15 13:30:00+05:30", "2027-01-15T08:00:00.000Z"),
        ("2027-01-15T08:00:00.123456789012-00:00", "2027-01-15T08:00:00.123Z"),
        ("2016-12-31T23:59:60.5Z", "2016-12-31T23:59:59.500Z"),
        ("0001-01-01T00:00:00Z", "0001-01-01T00:00:00.000Z"),
        ("9999-12-31T23:59:59.999Z", "9999-12-31T23:59:59.999Z"),
    ],
)
def test_created_at_is_read_in_any_spelling_and_sent_in_utc(producer, created_at, expected_utc):
    assert decode_body(producer.send("created", createdAt=created_at).events[0])["createdAt"] == expected_utc


@pytest.mark.parametrize(
    ("created_at", "expected_text"),
    [
        ("2027-01-15T08:00:00", "no offset"),
        ("2027-01-15", "RFC 3339"),
        ("2027-02-30T08:00:00Z", "RFC 3339"),
        ("", "RFC 3339"),
        ("0000-01-01T00:00:00Z", "years"),
        ("0001-01-01T00:00:00+23:59", "years"),
        ("9999-12-31T23:59:59-23:59", "years"),
        ("9999-12-31T23:59:59.9999999Z", "years"),
        (NOW, "str"),
    ],
)
def test_an_unusable_created_at_is_rejected_with_its_cause(created_at, expected_text):
    message = get_rejection(build_record(createdAt=created_at)).message
    assert "createdAt" in message
    assert expected_text in message


def test_the_published_schema_accepts_a_full_record_and_rejects_an_unknown_type():
    validator = jsonschema.Draft202012Validator(msgspec.json.schema(PaymentRecord))
    assert validator.is_valid(json.loads(FULL_RECORD))
    assert not validator.is_valid(json.loads(build_record("paid")))


@pytest.mark.parametrize("members", [{}, {"policyId": None}, {"projectId": None}, {"policyId": "eu"}])
def test_an_api_key_adds_its_project_and_policy(producer, members):
    (event,) = producer.publish(PAYMENTS.apply_api_key_scope(build_record(**members), API_KEY)).events
    assert (event.owner, event.policy) == ("project:prj", "eu")


@pytest.mark.parametrize(
    "value",
    [
        build_record(projectId="other"),
        build_record(policyId="default"),
        build_record(policyId=["eu"]),
        build_record(policyId="eu")[:-1] + rb',"policy\u0049d":"default"}',
    ],
)
def test_a_key_cannot_publish_to_another_project_or_policy(value):
    with pytest.raises(ForbiddenError):
        PAYMENTS.apply_api_key_scope(value, API_KEY)


def test_a_key_cannot_add_to_another_policys_payment(producer):
    producer.send("created")
    assert (
        producer.publish(PAYMENTS.apply_api_key_scope(build_record("completed"), API_KEY)).reason
        == "POLICY_MISMATCH"
    )


def test_applying_the_api_key_scope_preserves_the_bytes_of_other_members():
    value = build_record()[:-1] + b',"data":{ "wei" : 18446744073709551617,\n"z":10.10,"a":"\\u00e9"}}'
    scoped_members = MEMBERS_DECODER.decode(PAYMENTS.apply_api_key_scope(value, API_KEY))
    del scoped_members["policyId"]
    assert scoped_members == MEMBERS_DECODER.decode(value)


BYTE_FRAGMENTS = [
    b'"',
    b"\\",
    b"\\u0000",
    b"\\ud800",
    b"\xff",
    b"\xed\xa0\x80",
    b"{",
    b"}",
    b"null",
    b"1e999",
    b"9" * 40,
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["actionId", "\0"]), inner),
    max_leaves=3,
)


def assert_accepted_or_rejected(value):
    """Assert that `value` is rejected with a storable message, or yields events with valid JSON bodies."""
    with suppress(InvalidRecordError, ForbiddenError):
        PAYMENTS.apply_api_key_scope(value, API_KEY)
    try:
        PAYMENTS.parse_record(value, ORIGIN)
    except InvalidRecordError as error:
        assert error.message.encode() and "\0" not in error.message
    else:
        for event in PaymentProducer().publish(value).events:
            assert json.loads(bytes(event.body).decode(errors="replace"))["id"] == event.id


@pytest.mark.parametrize("fragment", BYTE_FRAGMENTS)
def test_a_record_mutated_at_any_byte_is_accepted_or_rejected(fragment):
    for index in range(len(FULL_RECORD)):
        assert_accepted_or_rejected(FULL_RECORD[:index] + fragment + FULL_RECORD[index:])
        assert_accepted_or_rejected(FULL_RECORD[:index] + fragment + FULL_RECORD[index + 1 :])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(sorted(json.loads(FULL_RECORD))), JSON_VALUES, st.binary())
def test_any_value_in_any_member_and_any_bytes_are_accepted_or_rejected(name, value, random_bytes):
    assert_accepted_or_rejected(json.dumps(json.loads(FULL_RECORD) | {name: value}).encode())
    assert_accepted_or_rejected(random_bytes)
