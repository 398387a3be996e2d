"""When a batch starts, and how many deliveries it takes."""

from dataclasses import dataclass

import pytest

from tidings.pipeline.sender.scheduler.batching import BACKLOG_LINGER_SECONDS, MAX_BATCH_BYTES, Batching
from tidings.pipeline.sender.scheduler.endpoint_queue import EndpointQueue
from tidings.pipeline.sender.scheduler.fair_scheduler import FairScheduler


@dataclass(eq=False)
class Delivery:
    read_at: float = 100
    body_size: int = 10
    slot_count: float = 1 / 16
    is_replay: bool = False


def make_scheduler(from_kafka=(), from_backlog=(), **fields):
    scheduler, queue = FairScheduler(), EndpointQueue("endpoint", **fields)
    queue.from_kafka.extend(from_kafka)
    queue.from_backlog.extend(from_backlog)
    queue.set_batching(Batching(max_events=4, max_wait_seconds=5))
    scheduler.update_queue(queue, 100)
    return scheduler


def start_batches(scheduler, now):
    return [len(request.deliveries) for request in iter(lambda: scheduler.start_request(now), None)]


def test_full_batches_start_at_once_and_the_remainder_at_its_oldest_deliverys_deadline():
    scheduler = make_scheduler([Delivery(read_at=91 + index) for index in range(10)])
    assert (start_batches(scheduler, 100), scheduler.used_slots, scheduler.wake_at) == ([4, 4], 2, 104)
    assert (start_batches(scheduler, 103.9), start_batches(scheduler, 104)) == ([], [2])


def test_a_batch_that_reaches_the_byte_limit_does_not_wait():
    scheduler = make_scheduler([Delivery(body_size=MAX_BATCH_BYTES // 2) for _ in range(3)])
    assert start_batches(scheduler, 100) == [2]


def test_the_rate_limit_counts_requests():
    scheduler = make_scheduler([Delivery() for _ in range(12)], rate_limit=1)
    assert [start_batches(scheduler, now) for now in (100, 100.5, 101)] == [[4], [], [4]]


@pytest.mark.parametrize(
    ("has_due_backlog", "start_at"), [(False, 100), (True, 100 + BACKLOG_LINGER_SECONDS)]
)
def test_a_stored_delivery_waits_only_while_more_rows_are_loading(has_due_backlog, start_at):
    scheduler = make_scheduler([Delivery()], [Delivery()], has_due_backlog=has_due_backlog)
    assert scheduler.wake_at == (start_at if has_due_backlog else None)
    assert start_batches(scheduler, start_at) == [2]


def test_the_limit_halves_after_a_413_and_recovers_only_through_full_batches():
    batching, limits = Batching(max_events=100, max_wait_seconds=0), []
    for count in 100, 100, 9, 2:
        batching.record_too_large(count)
        limits.append(batching.limit)
    assert limits == [50, 50, 4, 1]
    while batching.limit < 50:
        batching.record_success(batching.limit)
    for _ in range(100):
        batching.record_success(49)
    assert batching.limit < 52
    for _ in range(100):
        batching.record_success(100)
    assert batching.limit == 100
