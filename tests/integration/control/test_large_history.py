"""The memory use of `rebuild` and of an unthrottled `replay` does not grow with the delivery count."""

import asyncio
import json
import os
from contextlib import suppress
from subprocess import PIPE
from uuid import uuid4

import msgspec
import psutil
import pytest

from tests.support.engine import COMMAND
from tests.support.history import seed_history
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.core.events import Attempt, Delivery, DeliveryUpdate, Event
from tidings.core.ids import make_delivery_id, make_time_ordered_id
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.tasks import run_until_first_completes

LARGE_COUNT = int(os.environ.get("TIDINGS_TEST_DELIVERIES", 120_000))
SMALL_COUNT = LARGE_COUNT // 6
MIB = 2**20
MAX_GROWTH_BYTES = 10 * MIB  # less than the ids alone of 100,000 deliveries would take
BODY = msgspec.Raw(json.dumps({"note": "x" * 300}))

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


async def measure_peak_rss(pid, awaitable):
    """Return the result of `awaitable`, and the peak RSS of process `pid` while it ran."""
    process, task, peak_bytes = psutil.Process(pid), asyncio.ensure_future(awaitable), 0
    while not task.done():
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        await asyncio.wait([task], timeout=0.01)
    return task.result(), peak_bytes


async def run_command(engine, *arguments):
    """Run a command with `--yes --json`. Returns its parsed output and its peak RSS."""
    process = await asyncio.create_subprocess_exec(
        *COMMAND, *arguments, "--yes", "--json", env=engine.environ, stdout=PIPE
    )
    try:
        (stdout, _), peak_bytes = await measure_peak_rss(process.pid, process.communicate())
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0
    return json.loads(stdout), peak_bytes


async def produce_history_records(engine, count):
    """Produce the records that the stages write for `count` messages, each delivered on its first attempt."""
    endpoint, attempt = str(uuid4()), Attempt(trigger="event", duration_ms=1, status=200)
    event_fields = {"kind": "messages", "owner": "project:p", "type": "invoice.paid", "body": BODY}

    async def write(producer):
        for index in range(count):
            now = clock.get_time_ms()
            event = Event(
                id=make_time_ordered_id(now, str(index)), log_append_time=now, created_at=now, **event_fields
            )
            delivery_fields = {
                "id": make_delivery_id(event.id, endpoint),
                "endpoint": endpoint,
                "generation": 0,
            }
            for topic, item in {
                "events": event,
                "deliveries": Delivery(**delivery_fields, expires_at=now + clock.DAY_MS, event=event),
                "attempts": DeliveryUpdate(
                    **delivery_fields, event=event.id, at=now, state="delivered", attempts=1, attempt=attempt
                ),
            }.items():
                producer.send_aggregated(topic, index % engine.settings.partitions, msgspec.json.encode(item))
            if index % 1000 == 999:
                await producer.flush()
        await producer.flush()

    async with clients.open_producer(engine.settings) as kafka_producer:
        producer = BufferedProducer(kafka_producer, engine.settings)
        await run_until_first_completes(write(producer), producer.run())


async def measure_rebuild_peaks(new_engine, count):
    engine = await new_engine()
    await produce_history_records(engine, count)
    result, peak_bytes = await run_command(engine, "rebuild")
    assert (result["deliveries"], result["added"]) == (count, 2 * count)
    return {"rebuild": peak_bytes}


async def measure_replay_peaks(new_engine, receiver, count):
    """Replay to a paused endpoint, so that every delivery accumulates in the backlog and none in memory."""
    engine = await new_engine()
    run = await engine.start("api", "sender", "housekeeper")
    endpoint = (await (await engine.create_tenant()).create_payment_webhook(receiver.create_endpoint()))["id"]
    await engine.run_cli_json("pause", "--endpoint", endpoint)
    await seed_history(engine.db, endpoint, count, delivered="false")
    await engine.db.execute("analyze", timeout=600)

    async def replay():
        job, peak_bytes = await run_command(engine, "replay", "--endpoint", endpoint)
        assert job["matched"] == count
        query = "select count(*) = $1 from backlog"
        await wait_until(lambda: engine.db.fetchval(query, count), timeout=600, interval=0.5)
        return peak_bytes

    [housekeeper] = run.get_workers("housekeeper")
    command_peak, housekeeper_peak = await measure_peak_rss(housekeeper.pid, replay())
    await engine.stop()
    return {"replay, the command": command_peak, "replay, the housekeeper": housekeeper_peak}


def assert_constant_memory(small_peaks, large_peaks):
    for name in small_peaks:
        print(
            f"{name}: {small_peaks[name] / MIB:.1f} MiB at {SMALL_COUNT:,},"
            f" {large_peaks[name] / MIB:.1f} MiB at {LARGE_COUNT:,}"
        )
    assert [
        name for name in small_peaks if not 0 < large_peaks[name] < small_peaks[name] + MAX_GROWTH_BYTES
    ] == []


async def test_a_rebuild_runs_in_constant_memory(new_engine):
    assert_constant_memory(
        *[await measure_rebuild_peaks(new_engine, count) for count in (SMALL_COUNT, LARGE_COUNT)]
    )


async def test_an_unthrottled_replay_runs_in_constant_memory(new_engine, receiver):
    assert_constant_memory(
        *[await measure_replay_peaks(new_engine, receiver, count) for count in (SMALL_COUNT, LARGE_COUNT)]
    )
