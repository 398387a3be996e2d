"""The rules of a retraction that depend on an exact order of records."""

import random

import msgspec
import pytest

from tests.support.payment_producer import build_record, build_transfer_members, get_outcome
from tests.support.simulated_log import SimulatedLog

LEG_1, LEG_2 = build_transfer_members(1), build_transfer_members(2)


@pytest.fixture
def log():
    return SimulatedLog(random.Random(0))


def send(log, step, **members):
    return log.publish_payment(build_record(step, **members))


def describe_events(result):
    return [(e.subject, e.version, e.type.removeprefix("payment.")) for e in result.events]


def select_record(record_id):
    return lambda event: event.record_id == record_id


def test_retracting_an_earlier_event_frees_only_its_id_until_the_later_ones_are_retracted_too(log):
    for step in "created", "preparing", "submitted":
        send(log, step, id=step)
    log.retract(select_record("preparing"))
    assert get_outcome(send(log, "submitted", id="preparing")) == ("suppressed", "repeated_type")
    assert get_outcome(send(log, "failed", id="submitted")) == ("duplicate", "repeated_id")
    log.retract(select_record("submitted"))
    assert get_outcome(send(log, "created")) == ("suppressed", "repeated_type")
    assert describe_events(send(log, "preparing", id="preparing")) == [("pay", 4, "preparing")]


def test_repeating_a_retraction_keeps_the_corrected_record(log):
    send(log, "created")
    [wrong] = send(log, "completed", id="outcome").events
    for expected_events in [("pay", 3, "failed")], []:
        log.retract(lambda event: event.id == wrong.id)
        assert describe_events(send(log, "failed", id="outcome")) == expected_events
    assert log.outcomes["pay"][-1].reason == "repeated_id"


def test_a_rollback_is_ignored_if_another_event_comes_first(log):
    send(log, "created")
    log.retracted_ids.add(send(log, "submitted").events[0].id)
    retraction = log.plan_retraction("pay")
    send(log, "completed")
    assert get_outcome(log.publish_retraction(retraction)) == ("suppressed", "retraction_outdated")
    assert get_outcome(send(log, "failed")) == ("suppressed", "payment_ended")


def test_a_record_that_is_suppressed_between_the_plan_and_the_rollback_gets_its_id_back(log):
    send(log, "created")
    log.retracted_ids.add(send(log, "completed", id="wrong").events[0].id)
    retraction = log.plan_retraction("pay")
    send(log, "failed", id="right")
    log.publish_retraction(retraction)
    log.retract(select_record("wrong"))
    [reverted] = log.load_stream("pay").list_reverted_payments(select_record("wrong"))
    assert [outcome.record_id for outcome in reverted.outcomes] == ["right"]
    assert describe_events(send(log, "failed", id="right")) == [("pay", 3, "failed")]


def test_a_producer_cannot_publish_a_retraction(log):
    send(log, "created")
    log.retracted_ids.add(send(log, "completed").events[0].id)
    value = msgspec.json.encode(log.plan_retraction("pay"))
    assert get_outcome(log.publish(value, 0)) == ("rejected", "INVALID_RECORD")


@pytest.mark.parametrize("members", [{"paymentId": "leg1"}, LEG_1])
def test_a_payment_with_no_event_left_is_suppressed_until_its_release_and_can_then_change_parent(
    log, members
):
    send(log, "created", paymentId="parent")
    send(log, "created", id="wrong", **members)
    log.retract(select_record("wrong"), release=False)
    assert get_outcome(send(log, "preparing", **members)) == ("suppressed", "retraction_in_progress")
    log.retract(select_record("wrong"))
    parent = {"paymentId": "other", "leg": 2, "legs": 3}
    result = send(log, "source_pending", paymentId="leg1", parent=parent, network="testnet", policyId="eu")
    assert describe_events(result) == [("leg1", 2, "source_pending")]
    assert get_outcome(send(log, "preparing", **members)) == ("rejected", "PARENT_MISMATCH")


def test_a_retracted_transfer_frees_its_leg_but_not_the_policy_of_its_route(log):
    send(log, "created", paymentId="parent")
    send(log, "created", id="wrong", **LEG_1)
    log.retract(select_record("wrong"))
    assert get_outcome(send(log, "created", policyId="eu", **LEG_1)) == ("rejected", "POLICY_MISMATCH")
    assert send(log, "created", **LEG_1 | {"paymentId": "replacement"}).events
    assert get_outcome(send(log, "created", **LEG_1)) == ("rejected", "PARENT_MISMATCH")
    assert describe_events(send(log, "created", paymentId="leg1")) == [("leg1", 2, "created")]


def test_retracting_one_transfers_completion_retracts_the_parents_but_not_the_other_transfers(log):
    send(log, "created", **LEG_1)
    [wrong, _] = send(log, "completed", **LEG_1).events
    send(log, "completed", **LEG_2)
    log.retract(lambda event: event.id == wrong.id)
    assert {event.id for event in log.events["parent"]} <= log.retracted_ids
    assert describe_events(send(log, "completed", **LEG_1)) == [
        ("leg1", 3, "completed"),
        ("parent", 3, "intermediate_received"),
        ("parent", 4, "completed"),
    ]


def test_a_payment_whose_earlier_events_have_left_history_is_reopened_but_keeps_its_policy(log):
    send(log, "created", policyId="eu")
    send(log, "completed", id="wrong")
    del log.events["pay"][0]
    log.retract(select_record("wrong"))
    assert get_outcome(send(log, "failed", policyId="us")) == ("rejected", "POLICY_MISMATCH")
    assert describe_events(send(log, "failed")) == [("pay", 3, "failed")]


def list_unapplied_ids(log, record_id):
    reverted = log.load_stream("parent").list_reverted_payments(select_record(record_id))
    return {payment.id: [outcome.record_id for outcome in payment.outcomes] for payment in reverted}


@pytest.mark.parametrize("is_closed_after_the_plan", [False, True])
def test_a_closure_that_a_wrong_event_kept_from_the_parent_is_listed_and_can_be_published_again(
    log, is_closed_after_the_plan
):
    send(log, "cancelled", **LEG_1)
    send(log, "created", **LEG_2)
    log.retracted_ids |= {event.id for event in send(log, "refunded", id="wrong", **LEG_2).events}
    early_plan = log.plan_retraction("parent")
    assert get_outcome(send(log, "!closure_proven", id="closure", **LEG_1)) == ("suppressed", "repeated_type")
    if is_closed_after_the_plan:
        log.publish_retraction(early_plan)
    log.retract(select_record("wrong"))
    assert list_unapplied_ids(log, "wrong") == {"parent": [], "leg1": ["closure"], "leg2": []}
    assert describe_events(send(log, "preparing", paymentId="parent")) == [("parent", 2, "preparing")]
    assert describe_events(send(log, "!closure_proven", id="closure", **LEG_1)) == [
        ("parent", 3, "cancelled")
    ]
    log.retract(select_record("wrong"))
    assert get_outcome(send(log, "failed", paymentId="parent")) == ("suppressed", "payment_ended")


@pytest.mark.parametrize("earlier_steps", [[], ["created"]])
def test_retracting_the_closure_of_an_already_cancelled_parent_lists_and_frees_its_suppressed_records(
    log, earlier_steps
):
    for step in earlier_steps:
        send(log, step, **LEG_1)
    send(log, "cancelled", paymentId="parent", id="own")
    assert {event.subject for event in send(log, "!closure_proven", id="wrong", **LEG_1).events} == {"leg1"}
    assert get_outcome(send(log, "failed", paymentId="parent", id="right")) == ("suppressed", "payment_ended")
    log.retract(select_record("wrong"))
    assert list_unapplied_ids(log, "wrong") == {"parent": ["right"], "leg1": []}
    assert get_outcome(send(log, "failed", paymentId="parent", id="own")) == ("duplicate", "repeated_id")
    assert describe_events(send(log, "failed", paymentId="parent", id="right")) == [("parent", 2, "failed")]
