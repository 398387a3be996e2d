"""Random records, retractions, crashes and restores, over direct, testnet and composed payments.

`SimulatedLog` fails if reprocessing a record changes its result, so each version has one body.
"""

import os
import random
from collections import Counter
from itertools import count
from typing import get_args

import pytest

from tests.support.payment_producer import BOTH_RECEIPTS, PaymentProducer, build_record
from tests.support.simulated_log import START_TIME, SimulatedLog
from tidings.kinds.payments.event_types import COMPLETED, REFUNDED, Fact, PublishedType

STEPS = [event_type.removeprefix("payment.") for event_type in get_args(PublishedType)]
STEPS += [f"!{fact}" for fact in get_args(Fact)]
STEPS += ["completed", "mint_renewed", "!send_uncertain", "!action_saved", "!closure_proven", "cancelled"] * 3
# In seed 1560, the first transfer is closed without an event while a wrong event has ended the parent.
SEEDS = [*range(int(os.environ.get("TIDINGS_TEST_SEEDS", 100))), 1560]


class RandomRun:
    def __init__(self, seed):
        self.rng, self.legs, self._ids = random.Random(seed), 2 + seed % 2, count()
        self.log = SimulatedLog(self.rng)
        self.payments = {
            "pay": {"policyId": "a"},
            "test": {"policyId": "a", "network": "testnet"},
            "parent": {"policyId": "a"},
        }
        for leg in range(1, self.legs + 1):
            parent = {"paymentId": "parent", "leg": leg, "legs": self.legs}
            self.payments[f"leg{leg}"] = {"policyId": "a", "parent": parent}

    def generate_record(self):
        choose = self.rng.choice
        payment_id = choose(list(self.payments))
        return payment_id, build_record(
            choose(STEPS),
            id=str(next(self._ids)),
            paymentId=payment_id,
            data={"actionId": choose("ab"), "authorizationId": choose("ab"), "renewedFrom": "z"},
            approval=choose([True, False]),
            receipts=choose([BOTH_RECEIPTS, {"source": True}]),
            **self.payments[payment_id],
        )

    def inject_fault(self):
        match self.rng.randrange(20):
            case 0:
                self.log.take_backup()
            case 1 | 2 as fault:
                self.log.crash(restore=fault == 2)

    def list_live_events(self, payment_id):
        return [event for event in self.log.events[payment_id] if event.id not in self.log.retracted_ids]

    def assert_versions_have_no_gaps(self):
        for events in self.log.events.values():
            assert [event.version for event in events] == list(range(1, len(events) + 1))


def summarize_result(result):
    return (
        result.outcome,
        result.reason,
        [(event.subject, event.type, event.policy) for event in result.events],
    )


def remove_retracted_records(run, records, since):
    """Split `records` into those that still count and those that a retraction since `since` has undone."""
    kept, removed, reverted_ids = [], [], set()
    for record in records:
        payment_id, value, result = record
        if result.events and result.events[0].log_append_time >= since:
            reverted_ids.update([payment_id], (event.subject for event in result.events))
        # A closure that only a retracted event kept from the parent was suppressed meanwhile.
        is_closure = payment_id == "leg1" and b"closure_proven" in value and result.reason == "repeated_type"
        if is_closure and "parent" in reverted_ids:
            reverted_ids.add(payment_id)
        (removed if payment_id in reverted_ids else kept).append(record)
    emptied_ids = {id_ for id_ in reverted_ids if not run.list_live_events(id_)}
    route_ids = {id_ for id_ in run.payments if id_ not in ("pay", "test")}
    if route_ids & reverted_ids and not any(map(run.list_live_events, route_ids)):
        emptied_ids |= route_ids
    else:
        emptied_ids.discard("parent")  # its transfers still fix its policy
    removed += [record for record in kept if record[0] in emptied_ids]
    return [record for record in kept if record[0] not in emptied_ids], removed, emptied_ids


def test_after_a_retraction_new_records_are_treated_as_if_the_retracted_ones_had_never_come():
    coverage = Counter()
    for seed in SEEDS:
        run, reference, records, removed = RandomRun(seed), PaymentProducer(), [], []
        for _ in range(4):
            for _ in range(run.rng.randrange(5, 30)):
                is_republished = removed and run.rng.random() < 0.3
                payment_id, value = removed.pop()[:2] if is_republished else run.generate_record()
                result = run.log.publish_payment(value)
                assert summarize_result(result) == summarize_result(reference.publish(value)), (seed, value)
                coverage["republished"] += bool(is_republished and result.events)
                if result.outcome != "rejected":
                    records.append((payment_id, value, result))
                run.inject_fault()
            times = [event.log_append_time for *_, result in records for event in result.events]
            since = run.rng.choice(times or [START_TIME])
            run.log.retract(lambda event, since=since: event.log_append_time >= since)
            records, removed, emptied_ids = remove_retracted_records(run, records, since)
            coverage.update((event.subject, event.type) for *_, result in removed for event in result.events)
            removed = [record for record in removed if record[0] not in emptied_ids]
            for root_id in emptied_ids & {"pay", "test", "parent"}:
                coverage["released", root_id] += 1
                policy = {"policyId": f"policy{since}"}
                for payment_id, members in run.payments.items():
                    if members.get("parent", {"paymentId": payment_id})["paymentId"] == root_id:
                        members |= policy
            reference = PaymentProducer()
            for _, value, result in records:
                # A parent's record that a transfer suppressed is not applied again without that transfer.
                if result.reason not in ("derived_from_transfers", "payment_ended"):
                    reference.publish(value)
            run.inject_fault()
        run.log.crash(restore=True)
        run.assert_versions_have_no_gaps()
    expected_cases = ["republished", *(("released", root_id) for root_id in ("pay", "test", "parent"))]
    expected_cases += [("parent", f"payment.{name}") for name in ("completed", "cancelled", "refunded")]
    expected_cases += [("pay", COMPLETED), ("test", "payment.mint_renewed")]
    assert [case for case in expected_cases if not coverage[case]] == []


@pytest.mark.parametrize("has_records", [True, False])
def test_any_selection_keeps_the_rules_for_the_remaining_events(has_records):
    moved_count = 0
    for seed in range(40):
        run = RandomRun(seed)
        for _ in range(5):
            for _ in range(run.rng.randrange(5, 25)):
                run.log.publish_payment(run.generate_record()[1])
                run.inject_fault()
            events = [event for events in run.log.events.values() for event in events]
            ids = {event.id for event in events if run.rng.random() < 0.4}
            run.log.retract(lambda event, ids=ids: event.id in ids, has_records=has_records)
            for payment_id in run.payments:
                earlier_types = {event.type for event in run.list_live_events(payment_id)[:-1]}
                assert earlier_types.isdisjoint({COMPLETED, REFUNDED}), seed
            if [event.type for event in run.list_live_events("parent")][-1:] == [COMPLETED]:
                is_derived = b"legPaymentId" in bytes(run.list_live_events("parent")[-1].body)
                for leg in range(1, run.legs + 1) if is_derived else ():
                    assert run.list_live_events(f"leg{leg}")[-1].type == COMPLETED, seed
            # A released direct payment becomes a transfer, and the reverse.
            if run.log.events["pay"] and not run.list_live_events("pay"):
                parent = {"paymentId": f"parent{len(events)}", "leg": 1, "legs": 2}
                run.payments["pay"] = {} if "parent" in run.payments["pay"] else {"parent": parent}
                assert run.log.publish_payment(build_record("created", **run.payments["pay"])).events, seed
                moved_count += 1
        run.log.crash(restore=True)
        run.assert_versions_have_no_gaps()
    assert moved_count > 5
