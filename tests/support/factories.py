"""Factories and helpers for tests of the rules that do no I/O."""

import json
import time
from functools import cache

from hypothesis import strategies as st
from standardwebhooks import Webhook

from tidings.core.config import Config, Endpoint
from tidings.core.envelopes import unwrap_record
from tidings.core.errors import InvalidRecordError
from tidings.core.kind import Kind
from tidings.core.records import RecordOrigin
from tidings.core.signing import generate_secret

NOW = 1_792_180_800_000
RECORD_ORIGIN = RecordOrigin(0, 7, NOW)


def make_endpoint(kind: Kind, owner, internal_id="e1", **fields):
    if fields.get("types") is not None:
        fields["types"] = frozenset(fields["types"])
    return Endpoint(
        internal_id=internal_id,
        id=f"id-{internal_id}",
        kind=kind.name,
        owner=owner,
        url="https://hooks.example.com/secret-path?secret-query",
        origin="https://hooks.example.com",
        encrypted_credentials=b"",
        **fields,
    )


def parse_record(kind: Kind, record, origin=RECORD_ORIGIN):
    value = record if isinstance(record, bytes) else json.dumps(record).encode()
    return kind.parse_record(unwrap_record(value), origin)


def reduce_record(kind: Kind, record, origin=RECORD_ORIGIN, config=None, stream_state=None):
    return kind.reduce_record(stream_state, parse_record(kind, record, origin), origin, config or Config())


def reduce_to_event(kind: Kind, record, origin=RECORD_ORIGIN, config=None):
    (event,) = reduce_record(kind, record, origin, config).events
    return event


def decode_body(event):
    return json.loads(bytes(event.body))


def get_rejection(kind: Kind, record, origin=RECORD_ORIGIN):
    try:
        parse_record(kind, record, origin)
    except InvalidRecordError as error:
        return error
    raise AssertionError("The record was accepted.")


def verify_body(kind: Kind, event):
    """Sign the body of `event`, and return it as verified and parsed by the Standard Webhooks library."""
    secret, body = generate_secret(), bytes(event.body)
    headers = kind.sign_request([secret], event.webhook_id or event.id, int(time.time()), body)
    return Webhook(secret).verify(body, headers)


@cache
def _get_edge_values():
    texts = ["", " ", "\x00", "\ud800", "a.b", "é", "\x85", "\u2028", "x" * 256, "::1", "tidings.x"]
    return st.sampled_from(
        [None, True, 0, -1, 1.5, 2**64, 10**300, [], {}, [None], [{}], {"\x00": 1}, *texts]
    )


@st.composite
def mutated_json(draw, record):
    """Generate the JSON of `record` with values replaced at any depth, or with some bytes replaced."""

    def mutate_value(value):
        if not value or not isinstance(value, dict | list) or draw(st.integers(0, 9)) == 9:
            return draw(_get_edge_values() | st.text(max_size=8))
        copy = value.copy()
        index = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        copy[index] = mutate_value(value[index])
        return copy

    for _ in range(draw(st.integers(0, 2))):
        record = mutate_value(record)
    value = json.dumps(record).encode()
    if draw(st.booleans()):
        return value
    start = draw(st.integers(0, len(value)))
    return value[:start] + draw(st.binary(max_size=3)) + value[start + draw(st.integers(0, 3)) :]


def assert_storable(*texts):
    """PostgreSQL's `text` accepts neither a NUL nor a lone surrogate, on which `encode` raises."""
    assert not any(b"\x00" in text.encode() for text in texts if isinstance(text, str))
