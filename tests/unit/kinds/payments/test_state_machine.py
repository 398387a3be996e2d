import pytest

from tests.support.payment_producer import BOTH_RECEIPTS, get_outcome

APPROVAL = {"approval": True, "actionId": "approve"}


@pytest.mark.parametrize("fact", ["signature_saved", "wallet_handoff", "action_saved", "tracking_outage"])
@pytest.mark.parametrize("state", ["awaiting_action", "submitted", "requires_attention"])
def test_saving_waiting_for_a_wallet_and_outages_emit_nothing(producer, state, fact):
    assert get_outcome(producer.send_all(state).send(f"!{fact}", actionId="a")) == (
        "accepted",
        "nothing_to_report",
    )


@pytest.mark.parametrize(
    "fact",
    ["broadcast_acknowledged", "funding_broadcast_verified", "source_hash_registered", "envelope_adopted"],
)
def test_submitted_follows_a_known_broadcast(producer, fact):
    assert producer.send_all(f"!signature_saved !wallet_handoff !{fact}").get_event_names() == "submitted"


@pytest.mark.parametrize("fact", ["send_uncertain", "wallet_sequence_used", "tracking_error"])
def test_an_uncertain_send_requires_attention(producer, fact):
    assert (
        producer.send_all(f"awaiting_action !{fact}").get_event_names()
        == "awaiting_action requires_attention"
    )


def test_a_wallet_change_requires_attention_and_names_the_saved_action(producer):
    producer.send("!wallet_change_detected", actionId="fund", submissionState="ready")
    assert producer.get_event_names() == "requires_attention"
    assert (producer.get_last_data()["actionId"], producer.get_last_data()["submissionState"]) == (
        "fund",
        "ready",
    )


@pytest.mark.parametrize(
    "fact", ["destination_failed", "relay_failed", "relay_expired", "relay_submission_unknown"]
)
def test_a_destination_failure_requires_attention_even_after_source_confirmation(producer, fact):
    assert (
        producer.send_all(f"source_confirmed !{fact}").get_event_names()
        == "source_confirmed requires_attention"
    )


@pytest.mark.parametrize("recovery", ["!remint_submitted", "source_confirmed"])
def test_a_remint_leaves_review_like_any_other_recovery(producer, recovery):
    producer.send_all(f"source_confirmed !relay_expired {recovery}")
    assert producer.get_event_names() == "source_confirmed requires_attention source_confirmed"


def test_a_relay_that_failed_as_already_minted_is_no_failure(producer):
    producer.send_all("source_confirmed")
    assert get_outcome(producer.send("!relay_failed", alreadyMinted=True)) == ("accepted", "already_minted")
    assert (
        producer.send_all("!settlement_verified", receipts=BOTH_RECEIPTS).get_event_names()
        == "source_confirmed completed"
    )


def test_a_relay_that_failed_as_already_minted_does_not_end_a_review(producer):
    producer.send_all("!relay_submission_unknown").send_all("!relay_failed", alreadyMinted=True)
    assert producer.get_event_names() == "requires_attention"


def test_the_next_event_after_an_outage_follows_the_next_verified_change(producer):
    producer.send_all("submitted !tracking_outage submitted !tracking_outage source_confirmed")
    assert producer.get_event_names() == "submitted source_confirmed"


def test_a_tracking_error_outlasts_an_outage_and_clears_when_an_observation_succeeds(producer):
    producer.send_all("submitted !tracking_error !tracking_outage !tracking_error")
    assert producer.get_event_names() == "submitted requires_attention"
    assert producer.send_all("submitted").get_event_names() == "submitted requires_attention submitted"


@pytest.mark.parametrize(
    "later_step", ["!broadcast_acknowledged", "awaiting_action", "submitted", "!remint_submitted"]
)
def test_an_uncertain_approval_stays_the_reason_even_once_it_is_known_to_be_sent(producer, later_step):
    producer.send("!send_uncertain", **APPROVAL)
    assert get_outcome(producer.send(later_step, actionId="approve")) == ("suppressed", "approval_uncertain")
    assert (producer.get_event_names(), producer.get_last_data()["actionId"]) == (
        "requires_attention",
        "approve",
    )


def test_saving_a_later_action_ends_the_review_of_an_approval(producer):
    producer.send_all("!send_uncertain", **APPROVAL).send_all(
        "!action_saved !broadcast_acknowledged", actionId="fund"
    )
    assert producer.get_event_names() == "requires_attention awaiting_action submitted"


@pytest.mark.parametrize("action", [{"actionId": "approve"}, {"data": {"actionId": "approve"}}, {}])
def test_saving_no_later_action_does_not_end_that_review(producer, action):
    producer.send_all("!send_uncertain", **APPROVAL).send_all("!action_saved submitted", **action)
    assert producer.get_event_names() == "requires_attention"


def test_an_action_is_the_same_however_its_id_is_escaped(producer):
    producer.send("!send_uncertain", approval=True, actionId="é")  # re-encoded as UTF-8
    producer.send("!action_saved", data={"actionId": "é"})  # kept as an escape
    assert producer.get_event_names() == "requires_attention"


def test_an_uncertain_approval_holds_a_payment_that_was_already_under_review(producer):
    producer.send_all("!wallet_change_detected").send_all("!send_uncertain", **APPROVAL).send_all("submitted")
    assert producer.get_event_names() == "requires_attention"


def test_any_other_uncertain_send_ends_once_the_broadcast_is_known(producer):
    assert (
        producer.send_all("!send_uncertain !broadcast_acknowledged").get_event_names()
        == "requires_attention submitted"
    )


def test_saving_a_later_action_does_not_clear_a_tracking_error(producer):
    producer.send_all("!send_uncertain", **APPROVAL).send_all("!tracking_error !tracking_outage")
    assert producer.send_all("!action_saved", actionId="fund").get_event_names() == "requires_attention"
    assert producer.send_all("submitted").get_event_names() == "requires_attention submitted"


def test_a_tracking_error_can_clear_while_an_approval_holds_the_payment(producer):
    producer.send_all("!send_uncertain", **APPROVAL).send_all("!tracking_error !broadcast_acknowledged")
    assert (
        producer.send_all("!action_saved", actionId="fund").get_event_names()
        == "requires_attention awaiting_action"
    )


@pytest.mark.parametrize("outcome", ["completed", "refunded", "failed", "cancelled"])
def test_an_uncertain_approval_never_hides_an_outcome(producer, outcome):
    assert (
        producer.send_all("!send_uncertain", **APPROVAL).send_all(outcome).get_event_names()
        == f"requires_attention {outcome}"
    )


@pytest.mark.parametrize("later_step", ["requires_attention", "!tracking_error", "!wallet_sequence_used"])
@pytest.mark.parametrize("closure", ["!closure_proven", "cancelled !closure_proven"])
def test_no_attention_follows_a_proof_gated_closure(producer, closure, later_step):
    assert get_outcome(producer.send_all(closure).send(later_step)) == ("suppressed", "payment_closed")
    assert producer.get_event_names() == "cancelled"


def test_a_cancellation_with_a_hash_is_a_proof_gated_closure(producer):
    producer.send("cancelled", data={"cancellationHash": "0x1"})
    assert get_outcome(producer.send("requires_attention")) == ("suppressed", "payment_closed")


def test_a_cancellation_without_proof_can_still_require_attention(producer):
    assert producer.send_all("cancelled !tracking_error").get_event_names() == "cancelled requires_attention"


@pytest.mark.parametrize(
    ("fact", "event"), [("!settlement_verified", "completed"), ("!refund_verified", "refunded")]
)
@pytest.mark.parametrize("receipts", [None, {}, {"source": True}, {"source": False, "settlement": True}])
def test_completion_and_refund_need_both_receipts(producer, fact, event, receipts):
    assert get_outcome(producer.send(fact, receipts=receipts)) == ("suppressed", "receipts_missing")
    assert producer.send_all(fact, receipts=BOTH_RECEIPTS).get_event_names() == event


@pytest.mark.parametrize("end", ["completed", "refunded"])
@pytest.mark.parametrize(
    "later_step",
    ["!wallet_change_detected", "!closure_proven", "submitted", "failed", "completed", "refunded"],
)
def test_no_observation_replaces_a_verified_completion_or_refund(producer, end, later_step):
    assert get_outcome(producer.send_all(end).send(later_step)) == ("suppressed", "payment_ended")
