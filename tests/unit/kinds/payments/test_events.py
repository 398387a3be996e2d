import json
from uuid import UUID

import jsonschema
import msgspec
import pytest

from tests.support.factories import decode_body
from tests.support.payment_producer import (
    NOW,
    PaymentProducer,
    build_record,
    build_transfer_members,
    get_outcome,
)
from tidings.kinds.payments.body import PaymentEvent

MAINNET = {
    "created": "DRAFT",
    "preparing": "PREPARING",
    "awaiting_action": "AWAITING_ACTION",
    "submitted": "SUBMITTED",
    "source_confirmed": "SOURCE_CONFIRMED",
    "requires_attention": "REQUIRES_ATTENTION",
    "completed": "COMPLETED",
    "refunded": "REFUNDED",
    "failed": "FAILED",
    "cancelled": "CANCELLED",
}
TESTNET = {
    "awaiting_action",
    "approval_confirmed",
    "source_pending",
    "attesting",
    "awaiting_destination",
    "destination_pending",
    "completed",
    "source_reverted",
    "destination_failed",
    "cancelled",
}


def build_renewal_members(authorization):
    return {"network": "testnet", "data": {"authorizationId": authorization, "renewedFrom": "old"}}


def test_the_envelope_has_an_id_type_version_time_project_and_small_data(producer):
    (event,) = producer.send("created").events
    assert decode_body(event) == {
        "id": str(UUID(event.id)),
        "type": "payment.created",
        "version": 1,
        "createdAt": "2027-01-15T08:00:00.000Z",
        "projectId": "prj",
        "data": {"paymentId": "pay", "status": "DRAFT", "version": 1},
    }


def test_an_event_is_labelled_for_routing_and_tracing(producer):
    producer.send("created", policyId="eu")
    (event,) = producer.send("preparing", id="obs-2", createdAt="2027-01-15T07:59:59Z").events
    assert (event.kind, event.owner, event.policy) == ("payments", "project:prj", "eu")
    assert (event.subject, event.version, event.record_id, event.record_origin) == ("pay", 2, "obs-2", "0:1")
    assert (event.log_append_time, event.created_at) == (NOW, NOW - 1000)


@pytest.mark.parametrize(("event_name", "status"), MAINNET.items())
def test_each_mainnet_type_has_its_status(producer, event_name, status):
    assert producer.send_all(event_name).get_last_data() == {
        "paymentId": "pay",
        "status": status,
        "version": 1,
    }


@pytest.mark.parametrize("event_name", sorted(TESTNET))
def test_a_testnet_event_is_named_after_its_status_and_carries_the_network(producer, event_name):
    producer.send_all("created", network="testnet").send_all(event_name)
    assert [body["data"] for body in producer.get_bodies()] == [
        {"paymentId": "pay", "status": "draft", "version": 1, "network": "testnet"},
        {"paymentId": "pay", "status": event_name, "version": 2, "network": "testnet"},
    ]


@pytest.mark.parametrize(
    ("network", "step"),
    [("mainnet", event_name) for event_name in sorted(TESTNET - MAINNET.keys() | {"mint_renewed"})]
    + [
        ("testnet", event_name)
        for event_name in sorted(MAINNET.keys() - TESTNET - {"created"} | {"!tracking_error"})
    ],
)
def test_a_type_or_fact_that_the_inherited_network_lacks_is_rejected(producer, network, step):
    producer.send("created", network=network)
    assert get_outcome(producer.send(step, data=build_renewal_members("a")["data"])) == (
        "rejected",
        "NOT_ON_NETWORK",
    )


def test_a_renewed_mint_names_both_authorizations_and_has_no_status(producer):
    data = {"authorizationId": "new", "renewedFrom": "old"}
    producer.send("mint_renewed", network="testnet", data=data | {"status": "mine"})
    assert producer.get_last_data() == {"paymentId": "pay", "version": 1, "network": "testnet", **data}


def test_consecutive_renewals_are_each_sent(producer):
    for authorization in "abc":
        producer.send("mint_renewed", **build_renewal_members(authorization))
    assert [body["data"]["authorizationId"] for body in producer.get_bodies()] == ["a", "b", "c"]


def test_a_repeated_renewal_is_emitted_once(producer):
    producer.send("mint_renewed", **build_renewal_members("a"))
    assert get_outcome(producer.send("mint_renewed", **build_renewal_members("a"))) == (
        "suppressed",
        "repeated_authorization",
    )


def test_a_proof_gated_testnet_close_carries_its_hash_instead_of_the_network(producer):
    producer.send("cancelled", network="testnet", data={"cancellationHash": "0x1", "network": "testnet"})
    assert producer.get_last_data() == {
        "paymentId": "pay",
        "status": "cancelled",
        "version": 1,
        "cancellationHash": "0x1",
    }


def test_a_null_cancellation_hash_proves_nothing(producer):
    producer.send("cancelled", network="testnet", data={"cancellationHash": None})
    assert producer.get_last_data()["network"] == "testnet"


@pytest.mark.parametrize("nested", [True, False])
def test_a_submission_carries_its_action_and_submission_state(producer, nested):
    action = {"actionId": "act_1", "submissionState": "acknowledged"}
    producer.send("!broadcast_acknowledged", **({"data": action} if nested else action))
    assert producer.get_last_data() == {"paymentId": "pay", "status": "SUBMITTED", "version": 1, **action}


def test_data_keeps_its_digits_and_escapes(producer):
    members = rb'"wei":18446744073709551617,"amount":10.10,"far":1E999,"deep":{"b": [-0.0, "\u0000\u00e9"]}'
    (event,) = producer.publish(build_record()[:-1] + b',"data":{' + members + b"}}").events
    assert members in bytes(event.body)


def test_data_never_replaces_what_the_engine_sets(producer):
    forged = dict.fromkeys(["paymentId", "status", "version", "network"], "forged")
    (event,) = producer.send("created", network="testnet", data=forged).events
    assert b"forged" not in bytes(event.body)


def test_versions_ignore_the_producers_own_revision_numbers(producer):
    producer.send("created", version=9, data={"version": 9})
    producer.send("preparing", version=4, data={"version": 4})
    assert [(body["version"], body["data"]["version"]) for body in producer.get_bodies()] == [(1, 1), (2, 2)]


def test_each_payment_of_each_project_has_its_own_version_counter(producer):
    for members in ({}, {"paymentId": "other"}, {"projectId": "other"}):
        producer.send("created", id="same", **members)
    assert [event.version for event in producer.events] == [1, 1, 1]
    assert len({event.id for event in producer.events}) == 3


@pytest.mark.parametrize("network", ["mainnet", "testnet"])
def test_a_repeat_of_the_current_type_is_suppressed(producer, network):
    producer.send("awaiting_action", network=network)
    assert get_outcome(producer.send("awaiting_action")) == ("suppressed", "repeated_type")


def test_returning_to_an_earlier_state_is_a_new_event_with_a_higher_version(producer):
    producer.send_all("submitted requires_attention submitted")
    assert producer.get_event_names() == "submitted requires_attention submitted"
    assert producer.get_last_data()["version"] == 3


def test_a_payment_first_seen_in_a_late_state_is_not_backfilled(producer):
    assert producer.send_all("source_confirmed").get_event_names() == "source_confirmed"


def test_a_repeated_id_yields_nothing_whatever_came_between(producer):
    producer.send("submitted", id="1")
    producer.send("requires_attention", id="2")
    assert get_outcome(producer.send("submitted", id="1")) == ("duplicate", "repeated_id")


def test_the_id_of_a_suppressed_record_is_remembered_too(producer):
    producer.send_all("submitted").send_all("submitted", id="again").send_all("source_confirmed")
    assert get_outcome(producer.send("submitted", id="again")) == ("duplicate", "repeated_id")


def test_exactly_the_last_thousand_ids_are_remembered(producer):
    for index in range(1001):
        producer.send("!tracking_outage", id=str(index))
    assert producer.send("submitted", id="1").outcome == "duplicate"
    assert producer.send("submitted", id="0").events


def test_a_rejected_record_can_be_corrected_under_the_same_id(producer):
    producer.send_all("created").send_all("submitted", id="1", policyId="wrong").send_all("submitted", id="1")
    assert producer.get_event_names() == "created submitted"


def test_the_first_record_defaults_to_the_default_policy(producer):
    assert producer.send("created").events[0].policy == "default"


@pytest.mark.parametrize("first", ["created", "!signature_saved"])
@pytest.mark.parametrize(
    ("later", "code"),
    [
        ({"policyId": "eu"}, "POLICY_MISMATCH"),
        ({"network": "testnet"}, "NETWORK_MISMATCH"),
        ({"parent": build_transfer_members(1)["parent"]}, "PARENT_MISMATCH"),
    ],
)
def test_the_first_record_fixes_policy_network_and_parent(producer, first, later, code):
    assert get_outcome(producer.send_all(first).send("cancelled", **later)) == ("rejected", code)


def test_the_stream_state_contains_no_producer_text_except_the_policy(producer):
    parent = {"paymentId": "PRIVATE-parent", "leg": 1, "legs": 2, "intermediateWallet": "PRIVATE-wallet"}
    names = {"id": "PRIVATE-id", "projectId": "PRIVATE-project", "paymentId": "PRIVATE-payment"}
    producer.send("!send_uncertain", approval=True, actionId="PRIVATE-action", parent=parent, **names)
    producer.send("mint_renewed", **build_renewal_members("PRIVATE-authorization"))
    assert len(producer.states) == 2
    assert b"PRIVATE" not in b"".join(producer.states.values())


def test_every_kind_of_body_fits_the_published_schema():
    producer = (
        PaymentProducer()
        .send_all("created submitted")
        .send_all("submitted completed", **build_transfer_members(1))
    )
    producer.send("mint_renewed", paymentId="test", **build_renewal_members("a"))
    validator = jsonschema.Draft202012Validator(msgspec.json.schema(PaymentEvent))
    assert len(producer.events) == 7
    for event in producer.events:
        validator.validate(json.loads(bytes(event.body)))
