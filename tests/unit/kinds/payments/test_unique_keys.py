"""What a payment's unique keys fix, and what a rejection or an erasure leaves unset."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.payment_producer import NOW, PaymentProducer, build_record, build_transfer_members

OWNER = "project:prj"
PAYMENT_IDS = st.sampled_from("abc")
PARENTS = st.fixed_dictionaries(
    {"paymentId": PAYMENT_IDS, "leg": st.integers(1, 2), "legs": st.integers(2, 3)}
)
RECORDS = st.builds(
    build_record,
    st.sampled_from(["created", "submitted", "completed", "attesting", "!tracking_error"]),
    paymentId=PAYMENT_IDS,
    parent=st.none() | PARENTS,
    policyId=st.sampled_from([None, None, "eu", "default"]),
    network=st.sampled_from([None, None, "testnet"]),
)


def summarize_result(result):
    return result.outcome, [
        (event.subject, event.type, event.version, event.policy) for event in result.events
    ]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(RECORDS, min_size=3, max_size=10))
def test_a_rejected_record_changes_no_unique_key_and_no_stream_state(values):
    producer = PaymentProducer()
    for value in values:
        state = dict(producer.unique_keys.values), dict(producer.states)
        if producer.publish(value).outcome == "rejected":
            assert (producer.unique_keys.values, producer.states) == state


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(RECORDS, min_size=3, max_size=10),
    st.integers(0, 10),
    st.none() | st.sets(PAYMENT_IDS, min_size=1),
)
def test_reprocessing_gives_the_same_results_though_later_unique_keys_are_stored(
    values, erased_index, subjects
):
    first, second = PaymentProducer(), PaymentProducer()
    first.unique_keys.add_erasure(NOW + erased_index, OWNER, subjects)
    second.unique_keys = first.unique_keys
    results = [
        [summarize_result(producer.publish(value, NOW + index)) for index, value in enumerate(values)]
        for producer in (first, second)
    ]
    assert results[0] == results[1]


def test_only_the_versions_of_an_erased_composed_payment_continue(producer):
    for leg in 1, 2:
        producer.send("completed", id="r1", policyId="eu", **build_transfer_members(leg))
    producer.unique_keys.add_erasure(NOW, OWNER, ["parent", "leg1", "leg2"])

    result = producer.publish(
        build_record("submitted", id="r1", **build_transfer_members(1, legs=3)), NOW + 1
    )

    assert summarize_result(result)[1] == [
        ("leg1", "payment.submitted", 2, "default"),
        ("parent", "payment.submitted", 3, "default"),
    ]
    assert producer.publish(build_record(paymentId="leg2"), NOW + 1).events


def test_erasing_a_transfer_alone_resets_only_that_transfer(producer):
    for leg in 1, 2:
        producer.send("created", **build_transfer_members(leg))
    producer.unique_keys.add_erasure(NOW, OWNER, ["leg1"])
    results = [producer.publish(build_record(**build_transfer_members(leg)), NOW + 1) for leg in (1, 2)]
    assert [result.outcome for result in results] == ["accepted", "suppressed"]


def test_an_erased_record_that_arrives_late_does_not_end_the_new_payment(producer):
    producer.unique_keys.add_erasure(NOW, OWNER)
    producer.publish(build_record("created"), NOW + 1)
    producer.publish(build_record("completed"), NOW)
    producer.publish(build_record("submitted"), NOW + 2)
    assert producer.get_event_names() == "created submitted"
