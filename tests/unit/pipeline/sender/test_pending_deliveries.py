"""The sender's in-memory state: what is queued, what moves to the backlog, and what is evicted."""

import asyncio
from time import monotonic
from types import SimpleNamespace

import pytest
from msgspec import Raw
from msgspec.structs import replace

from tests.support.factories import make_endpoint
from tidings.core.endpoint_options import BatchOptions, EndpointOptions
from tidings.core.events import Attempt, Delivery, DeliveryUpdate, Event
from tidings.core.ids import get_min_id
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kinds.messages.kind import MESSAGES
from tidings.pipeline.sender import suspension
from tidings.pipeline.sender.backlog_reader import BacklogReader
from tidings.pipeline.sender.journal import Journal
from tidings.pipeline.sender.pending_deliveries import MAX_WAITING_SLOTS, PendingDeliveries
from tidings.pipeline.sender.queue_trimming import trim_queues
from tidings.pipeline.sender.scheduler.congestion_window import IDLE_RESET_SECONDS
from tidings.pipeline.sender.state import SLOT_BYTES, PendingDelivery, UncommittedRecord, build_update
from tidings.storage import backlog
from tidings.storage.backlog_pages import Page
from tidings.storage.config_cache import ConfigCache


def make_pending(state, id_="d", body_size=2, **fields):
    body = Raw(b"1" * body_size)
    event = Event(
        id="e", kind="messages", owner="project:p", type="t", log_append_time=0, created_at=0, body=body
    )
    delivery = Delivery(id=id_, endpoint=state.internal_id, generation=0, expires_at=0, event=event)
    return PendingDelivery(delivery, state, monotonic(), **fields)


def write_attempt(journal, status, state, generation=0):
    attempt = Attempt(trigger="event", duration_ms=1, status=status)
    ids = {"id": "d", "event": "e", "endpoint": "k"}
    journal.write_update(
        DeliveryUpdate(**ids, generation=generation, at=1, state=state, attempts=1, attempt=attempt)
    )


@pytest.fixture
def config_cache():
    config_cache = ConfigCache(None, "Tidings")
    config_cache.config.add_endpoint(make_endpoint(MESSAGES, "project:p", "k"))
    return config_cache


@pytest.fixture
def journal(config_cache):
    return Journal(BufferedProducer(None, None), config_cache, 1)


@pytest.fixture
def pending(journal, config_cache):
    return PendingDeliveries(journal, config_cache, 1)


@pytest.mark.parametrize(("generation", "is_disabled"), [(0, True), (1, False)])
async def test_a_generation_rolled_back_by_a_restore_disables_no_endpoint(journal, generation, is_disabled):
    write_attempt(journal, 410, "dead", generation)
    assert journal.is_endpoint_disabled("k", 0) == is_disabled


@pytest.mark.parametrize(("failure_count", "expected"), [(0, set()), (1, set()), (2, {"k"})])
async def test_a_success_is_a_recovery_only_after_several_failures(journal, failure_count, expected):
    for _ in range(failure_count):
        write_attempt(journal, 503, "pending")
    write_attempt(journal, 200, "delivered")
    assert journal.pop_recovered_endpoints() == expected


async def test_an_endpoint_that_drains_its_backlog_leaves_memory_for_a_probe_of_another(pending):
    draining, failing = pending.get_endpoint("draining"), pending.get_endpoint("down")
    failing.breaker.failure_count = 1
    for index in range(MAX_WAITING_SLOTS // 2):
        pending.add_from_backlog(make_pending(draining, str(index), is_from_backlog=True))
    pending.schedule_fetch(failing, 1)
    assert BacklogReader(None, SimpleNamespace(pending_deliveries=pending), [0]).plan_fetch(2).keys() == {
        "down"
    }


async def test_a_paused_endpoint_keeps_no_delivery_in_memory(pending):
    state = pending.get_endpoint("k")
    state.is_paused = True
    pending.add_from_kafka(delivery := make_pending(state))
    assert (state.waiting_count, delivery.has_backlog_row) == (0, True)


async def test_a_large_body_takes_several_slots(pending):
    state = pending.get_endpoint("k")
    assert [make_pending(state, body_size=size).slot_count for size in (2, SLOT_BYTES * 7)] == [1, 8]


async def test_a_delivery_releases_its_record_once_and_the_last_frees_the_bodies(pending):
    record = UncommittedRecord(0, 0, 0, pending_count=2)
    first, second = record.deliveries[:] = [
        make_pending(pending.get_endpoint("k"), record=record) for _ in "ab"
    ]
    first.release_offset()
    first.release_offset()
    assert (record.pending_count, len(record.deliveries)) == (1, 2)
    second.release_offset()
    assert (record.pending_count, record.deliveries) == (0, [])


async def test_an_idle_endpoint_is_evicted_with_its_credentials(pending):
    now = monotonic() + IDLE_RESET_SECONDS + 1
    pending.get_endpoint("idle")
    pending.add_from_kafka(make_pending(pending.get_endpoint("waiting")))
    pending.schedule_fetch(pending.get_endpoint("stored"), 1)
    pending.get_endpoint("rate-limited").next_start_at = now + 1
    pending.drop_idle_endpoints(now)
    assert pending.endpoints.keys() == {"waiting", "stored", "rate-limited"}


async def test_a_deleted_endpoints_health_is_evicted(journal, config_cache):
    write_attempt(journal, 200, "delivered")
    journal.take_snapshot()
    journal.drop_deleted_endpoints()
    assert journal.health.keys() == {"k"}
    config_cache.config.remove_endpoint("k")
    journal.drop_deleted_endpoints()
    assert not journal.health


def add_backlog_deliveries(pending, state, count):
    for index in range(count):
        pending.add_from_backlog(make_pending(state, str(index), has_backlog_row=True, is_from_backlog=True))


@pytest.mark.parametrize(
    ("hold_seconds", "stall_seconds", "expected_count"), [(0, 0, 50), (0.5, 0, 50), (60, 0, 0), (0, 5, 0)]
)
async def test_a_held_or_stalled_endpoint_releases_its_prefetched_rows(
    pending, hold_seconds, stall_seconds, expected_count
):
    state, now = pending.get_endpoint("k"), monotonic()
    state.in_flight_count = state.window.size
    state.held_until, state.active_at = now + hold_seconds, now - stall_seconds
    add_backlog_deliveries(pending, state, 50)
    trim_queues(pending, False, now)
    assert pending.backlog_slot_count == expected_count


async def test_stalled_endpoints_share_the_fetch_budget_of_probed_endpoints(pending):
    first, second, healthy = map(pending.get_endpoint, ["first", "second", "healthy"])
    for state in first, second:
        state.in_flight_count, state.active_at = 1, monotonic() - 5
    add_backlog_deliveries(pending, first, MAX_WAITING_SLOTS // 2)
    pending.schedule_fetch(second, 1)
    pending.schedule_fetch(healthy, 1)
    reader = BacklogReader(None, SimpleNamespace(pending_deliveries=pending), [0])
    assert reader.plan_fetch(2).keys() == {"healthy"}


async def test_a_revalidation_requested_during_a_query_does_not_shrink_the_range(pending, monkeypatch):
    reader = BacklogReader(None, SimpleNamespace(pending_deliveries=pending), [0])

    async def fetch_empty_page(*_):
        reader.schedule_revalidation("k", get_min_id(5))
        return Page([], set(), [])

    monkeypatch.setattr(backlog, "fetch_page", fetch_empty_page)
    reader.schedule_revalidation("k", get_min_id(9))
    await reader._revalidate_page()
    assert reader._unchecked_ranges == {"k": (get_min_id(0), get_min_id(9))}


async def test_only_a_gap_between_ticks_is_a_suspension(monkeypatch):
    times, last_tick = [0], asyncio.Event()
    monkeypatch.setattr(suspension, "monotonic", lambda: times[-1])
    monkeypatch.setattr(suspension, "TICK_INTERVAL_SECONDS", 0)

    def advance_clock():
        times.append(times[-1] + 1)
        if times[-1] == 15:
            last_tick.set()
        return not last_tick.is_set()

    detector = suspension.SuspensionDetector()
    detector.run_while(advance_clock)
    await last_tick.wait()
    assert detector.detect_last_suspension(15) < 0
    assert detector.detect_last_suspension(20) == 20


@pytest.fixture
def ordered_state(pending, config_cache):
    options = EndpointOptions(ordered=True, batch=BatchOptions(max_events=10, max_wait_ms=0))
    config_cache.config.add_endpoint(
        replace(make_endpoint(MESSAGES, "project:p", "ordered"), options=options)
    )
    return pending.get_endpoint("ordered")


def make_keyed_pending(state, sequence, run=0):
    delivery = make_pending(state, str(sequence)).delivery
    event = replace(delivery.event, id=str(sequence), subject="key", version=sequence)
    return PendingDelivery(replace(delivery, event=event, run=run), state, monotonic())


async def test_a_replay_moves_the_unstarted_later_deliveries_of_its_key_to_the_backlog(
    pending, ordered_state
):
    later_deliveries = [make_keyed_pending(ordered_state, sequence) for sequence in (5, 6)]
    for delivery in *later_deliveries, make_keyed_pending(ordered_state, 2, run=1):
        pending.add_from_kafka(delivery)
    assert pending.start_request() is None
    assert [delivery.has_backlog_row for delivery in later_deliveries] == [True, True]
    assert (pending.by_id, pending.kafka_slot_count, ordered_state.batching.waiting_bytes) == ({}, 0, 0)


async def test_each_delivery_of_a_failed_ordered_batch_is_stored_with_its_retry_time(pending, ordered_state):
    retry_at, deliveries = 5000, [make_keyed_pending(ordered_state, sequence) for sequence in (1, 2)]
    for delivery in deliveries:
        pending.add_from_kafka(delivery)
    assert pending.start_request().deliveries == deliveries
    for delivery in deliveries:
        delivery.attempt_count = 1
    for delivery in deliveries:
        pending.record_update(delivery, build_update(delivery, 1, "pending", None, retry_at, None))
    pending.backlog.take_snapshot()
    assert set(pending.backlog.pop_due_times(0)) == {("ordered", retry_at)}
