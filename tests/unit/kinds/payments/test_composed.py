import pytest

from tests.support.payment_producer import BOTH_RECEIPTS, build_transfer_members, get_outcome

LIFECYCLE = "created awaiting_action submitted source_confirmed completed"


def test_a_two_step_route_makes_one_parent_stream(producer):
    producer.send_all("created preparing awaiting_action", paymentId="parent")
    producer.send_all(LIFECYCLE, **build_transfer_members(1)).send_all(LIFECYCLE, **build_transfer_members(2))
    assert producer.get_event_names("parent") == (
        "created preparing awaiting_action submitted source_confirmed "
        "intermediate_received second_leg_submitted completed"
    )
    assert producer.get_event_names("leg1") == producer.get_event_names("leg2") == LIFECYCLE


def test_a_three_step_route_adds_two_milestones(producer):
    for leg in (1, 2, 3):
        producer.send_all("submitted completed", **build_transfer_members(leg, 3))
    assert [
        (body["type"], body["data"]["status"], body["data"]["leg"]) for body in producer.get_bodies("parent")
    ] == [
        ("payment.submitted", "SUBMITTED", 1),
        ("payment.intermediate_received", "INTERMEDIATE_RECEIVED", 1),
        ("payment.second_leg_submitted", "SECOND_LEG_SUBMITTED", 2),
        ("payment.second_intermediate_received", "SECOND_INTERMEDIATE_RECEIVED", 2),
        ("payment.third_leg_submitted", "THIRD_LEG_SUBMITTED", 3),
        ("payment.completed", "COMPLETED", 3),
    ]


def test_parent_events_identify_the_transfer_and_count_separately(producer):
    producer.send_all("created preparing", paymentId="parent").send(
        "submitted", actionId="a", **build_transfer_members(2)
    )
    assert producer.get_last_data("leg2") == {
        "paymentId": "leg2",
        "status": "SUBMITTED",
        "version": 1,
        "actionId": "a",
    }
    assert producer.get_last_data("parent") == {
        "paymentId": "parent",
        "status": "SECOND_LEG_SUBMITTED",
        "version": 3,
        "legPaymentId": "leg2",
        "leg": 2,
        "intermediateWallet": "0xabc",
        "actionId": "a",
    }


def test_data_never_replaces_the_transfers_identity_in_a_parent_event(producer):
    forged = dict.fromkeys(["paymentId", "legPaymentId", "leg", "intermediateWallet"], "forged")
    producer.send("submitted", data=forged, **build_transfer_members(1))
    assert "forged" not in producer.get_last_data("parent").values()


def test_the_parent_completes_only_once_every_transfer_has_settled(producer):
    producer.send_all("completed", **build_transfer_members(3, 3)).send_all(
        "completed", **build_transfer_members(1, 3)
    )
    producer.send("!settlement_verified", receipts={"source": True}, **build_transfer_members(2, 3))
    assert producer.get_event_names("parent") == "intermediate_received"
    producer.send("!settlement_verified", receipts=BOTH_RECEIPTS, **build_transfer_members(2, 3))
    assert (
        producer.get_event_names("parent") == "intermediate_received second_intermediate_received completed"
    )


@pytest.mark.parametrize("step", ["completed", "!settlement_verified", "refunded", "submitted"])
def test_funds_related_types_from_the_parents_own_records_are_suppressed(producer, step):
    result = producer.send_all("created", **build_transfer_members(1)).send(
        step, paymentId="parent", receipts=BOTH_RECEIPTS
    )
    assert get_outcome(result) == ("suppressed", "derived_from_transfers")


def test_a_producer_cannot_send_a_parent_milestone(producer):
    assert get_outcome(producer.send("intermediate_received")) == ("rejected", "INVALID_RECORD")


def test_refreshing_a_settled_transfer_never_repeats_its_milestone(producer):
    producer.send_all("completed", **build_transfer_members(1)).send_all(
        "submitted", **build_transfer_members(2)
    ).send_all(LIFECYCLE, **build_transfer_members(1))
    assert producer.get_event_names("parent") == "intermediate_received second_leg_submitted"


def test_refreshing_an_unchanged_transfer_emits_no_parent_event(producer):
    producer.send_all("source_confirmed", **build_transfer_members(1)).send_all(
        "submitted", **build_transfer_members(2)
    )
    assert get_outcome(producer.send("source_confirmed", **build_transfer_members(1))) == (
        "suppressed",
        "repeated_type",
    )


def test_no_parent_event_follows_completion(producer):
    producer.send_all("completed", **build_transfer_members(1)).send_all(
        "completed !tracking_error", **build_transfer_members(2)
    )
    assert get_outcome(producer.send("preparing", paymentId="parent")) == ("suppressed", "payment_ended")
    assert producer.get_event_names("parent") == "intermediate_received completed"


def test_a_later_uncertain_send_appears_only_on_the_transfers_own_stream(producer):
    producer.send("!send_uncertain", approval=True, actionId="approve", **build_transfer_members(1))
    producer.send_all("!action_saved !send_uncertain", actionId="fund", **build_transfer_members(1))
    assert producer.get_event_names("leg1") == "requires_attention awaiting_action requires_attention"
    assert producer.get_event_names("parent") == "requires_attention"
    assert (producer.get_last_data("leg1")["actionId"], producer.get_last_data("parent")["actionId"]) == (
        "fund",
        "approve",
    )


@pytest.mark.parametrize(
    ("leg", "milestone"), [(1, "source_confirmed"), (2, "second_leg_submitted"), (3, "third_leg_submitted")]
)
def test_recovery_is_a_milestone_after_which_attention_is_reported_again(producer, leg, milestone):
    producer.send_all(
        "source_confirmed !relay_failed !remint_submitted !relay_expired", **build_transfer_members(leg, 3)
    )
    assert (
        producer.get_event_names("parent") == f"{milestone} requires_attention {milestone} requires_attention"
    )


def test_each_transfer_can_put_the_parent_under_review(producer):
    producer.send_all("!send_uncertain completed", **build_transfer_members(1)).send_all(
        "!send_uncertain", **build_transfer_members(2)
    )
    assert producer.get_event_names("parent") == "requires_attention intermediate_received requires_attention"


def test_the_parent_never_repeats_its_current_type(producer):
    producer.send_all("!tracking_error", **build_transfer_members(1)).send_all(
        "!tracking_error", **build_transfer_members(2)
    )
    assert producer.get_event_names("parent") == "requires_attention"


@pytest.mark.parametrize("leg", [1, 2])
@pytest.mark.parametrize("outcome", ["failed", "refunded"])
def test_a_failure_or_refund_of_any_transfer_reaches_the_parent(producer, leg, outcome):
    assert producer.send_all(outcome, **build_transfer_members(leg)).get_event_names("parent") == outcome


@pytest.mark.parametrize(
    ("before", "parent"),
    [
        ("submitted", "submitted cancelled"),
        ("submitted !tracking_error", "submitted requires_attention cancelled"),
    ],
)
def test_closing_the_first_transfer_shows_attention_then_cancelled_on_its_own_stream(
    producer, before, parent
):
    producer.send_all(f"{before} !closure_proven !closure_proven", **build_transfer_members(1))
    assert producer.get_event_names("leg1") == "submitted requires_attention cancelled"
    assert producer.get_event_names("parent") == parent


def test_closing_the_first_transfer_ends_the_parent_stream(producer):
    producer.send_all("!closure_proven completed", **build_transfer_members(1)).send_all(
        LIFECYCLE, **build_transfer_members(2)
    )
    assert producer.send_all("preparing", paymentId="parent").get_event_names("parent") == "cancelled"
    assert producer.get_event_names("leg2") == LIFECYCLE


def test_only_proof_about_the_first_transfer_cancels_the_parent(producer):
    producer.send_all("!closure_proven", **build_transfer_members(2)).send_all(
        "cancelled", **build_transfer_members(1)
    )
    assert producer.get_event_names("parent") == ""
    assert (
        producer.send_all("!closure_proven", **build_transfer_members(1)).get_event_names("parent")
        == "cancelled"
    )
    assert producer.get_event_names("leg1") == producer.get_event_names("leg2") == "cancelled"


def test_a_testnet_parent_gets_only_types_that_testnet_has(producer):
    for leg in (1, 2):
        producer.send_all("source_pending completed", network="testnet", **build_transfer_members(leg))
    assert (producer.get_event_names("parent"), producer.get_last_data("parent")["status"]) == (
        "completed",
        "completed",
    )


def test_transfers_inherit_the_parents_policy_and_network_and_cannot_contradict_them(producer):
    producer.send("created", paymentId="parent", policyId="eu", network="testnet")
    assert get_outcome(producer.send("created", policyId="us", **build_transfer_members(1))) == (
        "rejected",
        "POLICY_MISMATCH",
    )
    assert get_outcome(producer.send("created", network="mainnet", **build_transfer_members(1))) == (
        "rejected",
        "NETWORK_MISMATCH",
    )
    (event,) = producer.send("created", **build_transfer_members(1)).events
    assert (event.policy, producer.get_last_data("leg1")["network"]) == ("eu", "testnet")


@pytest.mark.parametrize(
    "members",
    [
        {"paymentId": "leg1"},
        {"paymentId": "leg1", "parent": {"paymentId": "other", "leg": 1, "legs": 2}},
        build_transfer_members(2) | {"paymentId": "leg1"},
        build_transfer_members(1) | {"paymentId": "intruder"},
        build_transfer_members(1, 3),
        build_transfer_members(2, 3),
    ],
)
def test_a_record_that_omits_or_contradicts_the_route_is_rejected(producer, members):
    producer.send("created", **build_transfer_members(1))
    assert get_outcome(producer.send("submitted", **members)) == ("rejected", "PARENT_MISMATCH")


def test_a_transfer_cannot_be_a_parent(producer):
    producer.send("created", **build_transfer_members(1))
    nested = {"paymentId": "inner", "parent": build_transfer_members(1)["parent"] | {"paymentId": "leg1"}}
    assert get_outcome(producer.send("submitted", **nested)) == ("rejected", "PARENT_MISMATCH")


def test_a_parent_and_its_transfers_each_have_their_own_ids(producer):
    for members in ({"paymentId": "parent"}, build_transfer_members(1), build_transfer_members(2)):
        assert producer.send("created", id="1", **members).events
