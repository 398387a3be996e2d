"""The client library's records, batching and verification."""

import json
import subprocess
import sys
import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from msgspec import Raw

from tests.support.factories import get_rejection
from tidings.client import (
    AuditRecord,
    Client,
    InvalidRecordError,
    KafkaPublisher,
    Message,
    Parent,
    PaymentRecord,
    VerificationError,
    verify_payment_event,
)
from tidings.client.http import split_into_batches
from tidings.client.records import EncodedRecord, encode_record
from tidings.kinds.payments.signing import build_signature_headers

EVENT = {
    "id": "e1",
    "type": "payment.of_a_newer_release",
    "version": 1,
    "createdAt": "2027-01-01T00:00:00.000Z",
    "projectId": "p",
    "data": {"version": 1, "amount": "2.50"},
}


def test_importing_the_libraries_loads_no_server_dependency():
    script = """if True:
        import sys, tidings.testing
        assert "aiohttp" not in sys.modules
        import tidings.client
        assert not {"faust", "asyncpg"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_python_values_are_encoded_exactly_and_absent_members_are_omitted():
    data = {"a": Decimal("10.10"), "b": Raw(b"[1.0, null]"), "c": None, "d": 2**70}
    assert encode_record(Message(type="t", key="k", data=data)) == (
        "messages",
        "k",
        b'{"type":"t","key":"k","data":{"a":10.10,"b":[1.0, null],"c":null,"d":1180591620717411303424}}',
    )
    transfer = PaymentRecord(
        payment_id="leg",
        type="payment.created",
        created_at=datetime(2027, 1, 1, tzinfo=UTC),
        parent=Parent("parent", 1, 2),
    )
    topic, key, value = encode_record(transfer)
    assert (topic, key, json.loads(value)["createdAt"]) == ("payments", "parent", "2027-01-01T00:00:00Z")


@pytest.mark.parametrize(
    ("record_type", "members"),
    [
        (Message, {"project_id": "p", "type": "a.*", "data": 1}),
        (Message, {"project_id": "p", "type": "tidings.x", "data": 1}),
        (Message, {"project_id": "", "type": "t", "data": 1}),
        (Message, {"project_id": "p", "type": "t", "data": 1, "key": 1.5}),
        (PaymentRecord, {"project_id": "p", "payment_id": "1"}),
        (PaymentRecord, {"project_id": "p", "payment_id": "1", "type": "payment.misspelt"}),
        (AuditRecord, {"operation": "a.b"}),
        (AuditRecord, {"operation": "a.b", "organization_id": "o", "ip": "x"}),
    ],
)
def test_a_constructor_raises_the_engines_rejection(record_type, members):
    with pytest.raises(InvalidRecordError) as raised:
        record_type(**members)
    expected = get_rejection(record_type.kind, {name.replace("_id", "Id"): members[name] for name in members})
    assert (raised.value.code, raised.value.message) == (expected.code, expected.message)


@pytest.mark.parametrize(
    ("data", "code"),
    [
        ({"a": [(float("nan"),)]}, "INVALID_JSON"),
        (Decimal("Infinity"), "INVALID_JSON"),
        (object(), "INVALID_JSON"),
        ("\ud800", "INVALID_JSON"),
        (Raw(b"{"), "INVALID_JSON"),
        ("x" * 300_000, "RECORD_TOO_LARGE"),
    ],
    ids=["nan", "infinite decimal", "object", "surrogate", "malformed raw", "large"],
)
def test_data_that_json_or_the_engine_cannot_hold_is_rejected(data, code):
    with pytest.raises(InvalidRecordError) as raised:
        Message(type="t", data=data)
    assert raised.value.code == code


def test_batches_keep_the_order_and_respect_the_limits():
    small, large, audit = (
        EncodedRecord(topic, None, b"x" * size) for topic, size in [("m", 1), ("m", 250_000), ("a", 1)]
    )
    records = [*[small] * 1001, audit, *[large] * 5]
    batches = list(split_into_batches(records))
    assert list(map(len, batches)) == [1000, 1, 1, 4, 1]
    assert [record for batch in batches for record in batch] == records


def test_invalid_arguments_are_rejected_before_any_connection():
    for url, key, name in ("127.0.0.1:1", "k", "url"), ("http://127.0.0.1:1", " ", "key"):
        with pytest.raises(ValueError, match=f"`{name}` must"):
            Client(url, key)
    with KafkaPublisher("127.0.0.1:1") as publisher:
        with pytest.raises(InvalidRecordError, match="projectId") as raised:
            publisher.publish(Message(project_id="p", type="t", data=1), Message(type="t", data=1))
        assert raised.value.index == 1
        with pytest.raises(TypeError, match="not list"):
            publisher.publish([])


def test_only_an_authentic_and_recent_payment_event_is_returned():
    body, now = json.dumps(EVENT).encode(), int(time.time())

    def sign(secret="s", id_="e1", timestamp=now, body=body):
        return build_signature_headers([secret], id_, timestamp, body)

    event = verify_payment_event("s", body.decode(), {name.lower(): value for name, value in sign().items()})
    assert (event.id, event.type, event.data) == ("e1", EVENT["type"], EVENT["data"])
    for arguments in [
        ("s", body + b" ", sign()),
        ("s", body, sign(secret="other")),
        ("", body, sign(secret="")),
        ("s", body, sign(timestamp=now - 400)),
        ("s", body, sign(timestamp=now + 400)),
        ("s", body, sign(id_="e2")),
        ("s", b"[]", sign(body=b"[]")),
        ("s", body, sign() | {"X-Route-Signature": "é"}),
        ("s", body, {}),
    ]:
        with pytest.raises(VerificationError):
            verify_payment_event(*arguments)
