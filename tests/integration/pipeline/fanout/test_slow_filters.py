"""A tenant whose filters are slow is deferred: it delays no other tenant, and loses nothing."""

import asyncio
import json
import random

import pytest

from tests.support.outcomes import wait_for_complete_history
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.pipeline.fanout.deferred_ranges import DeferredRanges, get_first_position
from tidings.storage import checkpoints, deferred_ranges
from tidings.storage.deferred_ranges import Range, RangeChange, RangeKey

SLOW_FILTER = {"data": [{"$or": [{"$gt": index} for index in range(1, 200)]}]}
SLOW_DATA = [0] * 120  # just within the step limit of SLOW_FILTER, and matches nothing
SLOW_EVENT_COUNT = 150


async def test_another_tenant_overtakes_a_tenant_with_slow_filters(engine, receiver):
    slow_tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    unused, plain, other = (receiver.create_endpoint() for _ in range(3))
    *slow_endpoints, _, _ = await asyncio.gather(
        *(slow_tenant.create_message_endpoint(unused, filter=SLOW_FILTER) for _ in range(10)),
        slow_tenant.create_message_endpoint(plain),
        other_tenant.create_message_endpoint(other, filter={"data": 1}),
    )
    await engine.publish("messages", *[slow_tenant.build_message(data=SLOW_DATA)] * 500)
    await plain.wait_for_requests(1)
    await engine.publish("messages", *[other_tenant.build_message(data=1)] * 8)
    await other.wait_for_requests(8)
    assert len(plain.requests) < 250
    await asyncio.gather(*(slow_tenant.key.delete(f"/v1/endpoints/{item['id']}") for item in slow_endpoints))
    assert len({request.id for request in await plain.wait_for_requests(500)}) == 500
    assert not unused.requests


@pytest.mark.slow
async def test_slow_filters_delay_only_their_tenant_across_a_crash_and_a_handover(new_engine, receiver):
    engine = await new_engine(partitions=1)
    await engine.start("api", "sequencer", "sender", "projector", "housekeeper")
    slow_tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    unused, plain, other = (receiver.create_endpoint() for _ in range(3))
    *slow_endpoints, other_endpoint = await asyncio.gather(
        *(slow_tenant.create_message_endpoint(unused, filter=SLOW_FILTER) for _ in range(40)),
        other_tenant.create_message_endpoint(other, filter={"data": 1}, template={"first": "{{data}}"}),
    )
    await slow_tenant.create_message_endpoint(plain)
    fanout = await engine.start("fanout")
    messages = [slow_tenant.build_message(data=SLOW_DATA, key="k")] * SLOW_EVENT_COUNT
    await engine.publish("messages", *messages)
    await wait_until(lambda: deferred_ranges.read_ranges(engine.db))
    published_at = clock.get_time_ms()
    await engine.publish("messages", other_tenant.build_message(data=1))
    await other.wait_for_requests(1)
    assert len(plain.requests) < SLOW_EVENT_COUNT  # the other tenant's later event overtook these

    # Once the group has committed every event, only the stored range can resume the slow tenant.
    async def has_committed_all_events():
        [checkpoint] = (await checkpoints.read_checkpoints(engine.db, "fanout")).values()
        return checkpoint.next_offset == len(await engine.read_records("events")) and checkpoint

    assert ((await wait_until(has_committed_all_events, interval=0.5)).watermark or 0) < published_at
    fanout.kill()
    assert await deferred_ranges.read_ranges(engine.db)
    fanout = await engine.start("fanout")
    await plain.wait_for_requests(len(plain.requests) + 1)
    await engine.start("fanout")  # a second member, to which the partition is handed over
    assert await fanout.stop() == 0
    await asyncio.gather(
        *(
            slow_tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"filter": {"data": 1}})
            for endpoint in slow_endpoints
        )
    )
    await engine.publish("messages", slow_tenant.build_message(key="k"))
    await plain.wait_for_requests(1, lambda request: request.json["sequence"] > SLOW_EVENT_COUNT)
    await wait_for_complete_history(engine)
    assert not await deferred_ranges.read_ranges(engine.db)
    groups = [group for value in await engine.read_records("deliveries") for group in json.loads(value)]
    versions = [group["event"]["version"] for group in groups if "version" in group["event"]]
    assert list(dict.fromkeys(versions)) == list(range(1, SLOW_EVENT_COUNT + 2))
    assert len(groups) - len(versions) == 1  # the other tenant's event was not routed again
    assert not unused.requests

    [delivery] = await other_tenant.wait_for_deliveries(other_endpoint, "delivered", 1)
    await other_tenant.key.patch(f"/v1/endpoints/{other_endpoint['id']}", {"template": {"second": 2}})
    await engine.db.execute("update deliveries set format = null")
    await engine.run_cli_json("rebuild", "--yes")
    assert (await other_tenant.key.get(f"/v1/deliveries/{delivery['id']}"))["body"] == '{"first":1}'


async def test_the_table_and_the_memory_agree_on_any_sequence_of_changes(engine):
    async def flush():
        pass

    rng, deferred, key = random.Random(1), DeferredRanges(engine.db), RangeKey(9999, "unassigned")
    head = 0
    for _ in range(300):
        if span := deferred.ranges.get(key) if rng.random() < 0.6 else None:
            start = span.start + rng.choice([0, 0, 0, 1, -1])  # a stale process may report any span
            deferred.mark_routed(key, Range(start, start + rng.randint(1, 4)))
        else:
            head += rng.randint(-1, 3)
            deferred.mark_skipped(key, head)
        expected = deferred.ranges.get(key)
        if rng.random() < 0.2:
            await deferred.save(flush)
            assert (await deferred.load()).get(key) == expected
        elif rng.random() < 0.1:
            await deferred.load()
        assert deferred.ranges.get(key) == expected
    await engine.db.execute("delete from deferred_ranges where partition = $1", key.partition)


async def test_a_stored_range_that_kafka_does_not_have_is_dropped(engine):
    start = get_first_position(10**9)
    change = RangeChange(RangeKey(0, "recreated topic"), Range(start, start + 5), is_routed=False)
    await deferred_ranges.apply_changes(engine.db, [change])

    async def is_dropped():
        return change.key not in await deferred_ranges.read_ranges(engine.db)

    await wait_until(is_dropped, interval=0.2)
    assert "deferred events are no longer in Kafka" in engine.read_log()
