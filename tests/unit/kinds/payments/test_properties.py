"""Invariants for any sequence of types and facts, over direct, testnet and composed payments together."""

import random
from itertools import pairwise
from typing import get_args

import msgspec
import pytest

from tests.support.payment_producer import (
    BOTH_RECEIPTS,
    PaymentProducer,
    build_record,
    build_transfer_members,
)
from tidings.kinds.payments import reducer as payments_reducer
from tidings.kinds.payments.event_types import Fact, PublishedType

STEPS = [event_type.removeprefix("payment.") for event_type in get_args(PublishedType)]
STEPS += [f"!{fact}" for fact in get_args(Fact)] + ["completed", "mint_renewed"] * 4
SUBJECTS = ["pay", "test", "parent", "leg1", "leg2", "leg3"]


def generate_records(seed):
    choose, legs = random.Random(seed).choice, 2 + seed % 2
    payments = [{"paymentId": "pay"}, {"paymentId": "test", "network": "testnet"}, {"paymentId": "parent"}]
    payments += [build_transfer_members(leg, legs) for leg in range(1, legs + 1)]
    records = [build_record("created", id="first", **build_transfer_members(1, legs))]
    for index in range(choose(range(20, 90))):
        data = {"actionId": choose("ab"), "authorizationId": choose("ab"), "renewedFrom": "z"}
        flags = {"approval": choose([True, False]), "alreadyMinted": choose([True, False])}
        flags["receipts"] = choose([BOTH_RECEIPTS, {"source": True}])
        records.append(build_record(choose(STEPS), id=str(index), data=data, **flags, **choose(payments)))
    return legs, records


def publish_all(records):
    producer = PaymentProducer()
    for value in records:
        producer.publish(value)
    return producer


@pytest.fixture(scope="module")
def runs():
    return [(legs, records, publish_all(records)) for legs, records in map(generate_records, range(250))]


@pytest.fixture(scope="module")
def streams(runs):
    return [producer.get_bodies(subject) for _, _, producer in runs for subject in SUBJECTS]


def test_versions_have_no_gaps(streams):
    for stream in streams:
        assert [body["version"] for body in stream] == list(range(1, len(stream) + 1))


def test_nothing_follows_a_completion_or_a_refund(streams):
    followed = {body["type"] for stream in streams for body in stream[:-1]}
    assert followed.isdisjoint({"payment.completed", "payment.refunded"})


def test_only_a_renewal_ever_follows_its_own_type(streams):
    repeats = {
        previous["type"]
        for stream in streams
        for previous, current in pairwise(stream)
        if previous["type"] == current["type"]
    }
    assert repeats == {"payment.mint_renewed"}


def test_no_two_events_share_an_id(runs):
    for _, _, producer in runs:
        assert len({event.id for event in producer.events}) == len(producer.events)


def test_a_parent_completes_when_all_its_transfers_have_unless_it_had_ended(runs):
    completed = set()
    for legs, _, producer in runs:
        all_completed = all(
            producer.get_event_names(f"leg{leg + 1}").endswith("completed") for leg in range(legs)
        )
        if producer.get_event_names("parent").endswith("completed"):
            assert all_completed
            completed.add(legs)
        elif all_completed:
            assert producer.get_event_names("parent").endswith(("cancelled", "refunded"))
    assert completed == {2, 3}


def test_republished_records_change_nothing(runs):
    for seed, (_, records, original) in enumerate(runs):
        start, stop = sorted(random.Random(seed).sample(range(len(records)), 2))
        resent = publish_all(records[:stop] + records[start:] + records)
        assert resent.states == original.states
        assert [(event.subject, event.version, event.type, event.record_id) for event in resent.events] == [
            (event.subject, event.version, event.type, event.record_id) for event in original.events
        ]


def test_serializing_the_stream_state_between_records_does_not_change_the_events(runs, monkeypatch):
    monkeypatch.setattr(payments_reducer, "decode_state", lambda state: state)
    monkeypatch.setattr(payments_reducer, "_encode_state", lambda state: state)
    for _, records, resumed in runs:
        assert msgspec.json.encode(publish_all(records).events) == msgspec.json.encode(resumed.events)
