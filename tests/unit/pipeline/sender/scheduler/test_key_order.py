"""The ordering rule, under random interleavings of reads, responses, checkpoints, fetches and crashes."""

from math import inf

import pytest

from tests.support.order_model import Delivery, OrderModel
from tidings.pipeline.sender.scheduler.key_order import KeyOrder

SEEDS = range(150)


def test_no_delivery_overtakes_an_earlier_one_of_its_key_and_every_delivery_ends():
    assert [seed for seed in SEEDS if not OrderModel(seed).run_until_drained()] == []


class OrderWithoutStoredPrefix(KeyOrder):
    def _persist_queue(self, queue):
        pass


class OrderWithoutUncommittedRows(KeyOrder):
    def _get_min_invisible_sequence(self, key):
        return inf


@pytest.mark.parametrize("order_type", [OrderWithoutStoredPrefix, OrderWithoutUncommittedRows])
def test_the_model_detects_a_broken_invariant(order_type):
    with pytest.raises(AssertionError, match="overtook"):
        for seed in SEEDS:
            OrderModel(seed, order_type=order_type).run_until_drained()


def test_a_key_that_waits_for_a_retry_uses_no_memory_and_holds_no_other_key():
    model = OrderModel(0, event_count=0)
    model.log = [(1, sequence) for sequence in range(1, 1001)] + [(2, 1)]
    model.read_from_kafka()
    model.start_request()
    model.end_request(failure_share=1)
    for _ in range(1100):
        for step in model.read_from_kafka, model.advance_checkpoint, model.advance_fetch:
            step()
        model.start_request()
        model.end_request(failure_share=0)
        assert len(model.in_memory) <= 4
    assert (model.acknowledged, len(model.rows)) == ({(2, 1)}, 1000)
    assert (model.in_memory, model.order.queues, model.order.has_rows_invisible_to_fetch) == ({}, {}, False)


def test_a_delivery_without_a_key_needs_no_fetch():
    order = OrderModel(0).order
    order.may_have_rows = order.is_saturated = True
    delivery = Delivery(7, 0)
    assert order.can_add(delivery, 1)
    order.add(delivery, 0)
    assert (order.queues[7].released, order.refill_keys) == ([delivery], set())
