"""`tidings migrate` raises the partition count, with work in every stage."""

import asyncio
from itertools import count

import pytest

from tests.support.backups import Backup
from tests.support.fault_injection import expire_records, get_end_offsets
from tests.support.growth import (
    KEYS,
    StepProducer,
    Subscriber,
    assert_feed_complete,
    count_partitions,
    defer_unread_work,
    kill_migrate_at_lock,
    run_migrate_and_kill,
    run_until_caught_up,
    wait_for_empty_backlog,
)
from tests.support.manual import read_code_blocks, run_shell
from tests.support.operations_log import wait_for_log_entries
from tests.support.order_checker import get_position
from tests.support.outcomes import wait_for_complete_history
from tests.support.polling import Poller
from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until
from tidings.client import AsyncKafkaPublisher, Message
from tidings.control.installation.rebuild import rebuild_history
from tidings.core.activation import pack_offsets
from tidings.core.errors import FencedError
from tidings.kafka.topology import compute_partition
from tidings.local.ports import find_free_port
from tidings.runtime import Runtime
from tidings.storage import partition_growth
from tidings.storage.outbox import _RELAY_LOCK

RETRY_DELAYS = ",".join(["2"] * 500)
PAGE = "how-to/add-partitions.md"


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_work_in_every_stage_survives_a_migrate_that_is_killed_at_each_step(new_engine, receiver):
    engine = await new_engine(message_retry_delays=RETRY_DELAYS, payment_retry_delays=RETRY_DELAYS)
    await engine.start()
    tenant = await engine.create_tenant()
    plain, retrying = Subscriber(receiver), Subscriber(receiver, is_failing=True)
    ordered, ordered_payments = Subscriber(receiver), Subscriber(receiver)
    ordered_retrying = Subscriber(receiver, is_failing=True)
    paused = [Subscriber(receiver) for _ in range(6)]  # enough for some to change partition, and some not to
    endpoints = await asyncio.gather(
        *(tenant.create_message_endpoint(each.mock_endpoint, ordered=True) for each in paused),
        *(tenant.create_message_endpoint(each.mock_endpoint) for each in (plain, retrying)),
        *(tenant.create_message_endpoint(s.mock_endpoint, ordered=True) for s in (ordered, ordered_retrying)),
        tenant.create_payment_webhook(ordered_payments.mock_endpoint, ordered=True),
    )
    paused_paths = [f"/v1/endpoints/{endpoint['id']}" for endpoint in endpoints[: len(paused)]]
    await asyncio.gather(*(tenant.key.post(f"{path}/pause") for path in paused_paths))
    producer, poller = StepProducer(engine, tenant), Poller(tenant.key)
    await producer.publish_steps()
    await ordered.assert_complete(producer.step)
    await assert_feed_complete(poller, producer.step)
    await wait_until(lambda: engine.db.fetchval("select count(*) > 0 from backlog_events"))
    await wait_for_complete_history(engine)
    engine.kill()
    # As if the senders had died before any checkpoint, so that only the journal shows what was delivered.
    await engine.db.execute("update checkpoints set next_offset = 0, saved_at = 0 where stage = 'sender'")
    delivered_steps, earlier_request_count = producer.step, len(ordered.mock_endpoint.requests)

    await producer.publish_steps()  # these stay in `deliveries`
    await run_until_caught_up(engine, sequencer=["messages", "payments"], fanout=["events"])
    await producer.publish_steps()  # these stay in `events`
    await run_until_caught_up(engine, sequencer=["messages", "payments"])
    await defer_unread_work(engine, tenant)
    await producer.publish_steps()  # these stay in the input topics

    await kill_migrate_at_lock(engine, "fencing the roles", f"select pg_advisory_xact_lock({_RELAY_LOCK})")
    await producer.publish_steps()
    async with run_migrate_and_kill(engine):
        await wait_until(lambda: "adding partitions" in engine.read_log())

        async def has_new_partitions():
            return await count_partitions(engine, "messages") == 8

        await wait_until(has_new_partitions)
    for step, lock_statement in {
        "draining the sequencer": "lock stream_state in share mode",
        "draining the fan-out": "lock deferred_ranges in share mode",
        "draining the projector": "lock message_feeds in share mode",
        "draining the sender": "lock backlog in share mode",
        "moving the backlog": "select from partition_growth for update",
    }.items():
        await producer.publish_steps(1)  # the keys have moved, and their older records are unread
        await kill_migrate_at_lock(engine, step, lock_statement)
        assert await partition_growth.get_counts(engine.db) == (4, 8)
    assert "growth from 4 to 8 partitions is unfinished" in (await engine.run_cli("doctor")).stdout
    assert (await engine.run_cli_json("migrate", partitions=None))["partitions"] == 8

    rows = await engine.db.fetch("select distinct endpoint, partition from backlog")
    assert len(rows) == len(endpoints)
    assert all(partition == compute_partition(endpoint, 8) for endpoint, partition in rows)
    start_offsets = await engine.db.fetch("select start_offsets from endpoints")
    assert {packed[4 * 8 :] for (packed,) in start_offsets} == {pack_offsets([0] * 4)}
    with pytest.raises(FencedError, match="from 4 to 8"):
        await rebuild_history(Runtime(engine.settings, engine.db, 4), apply=True)
    await producer.publish_steps()
    engine.environ["TIDINGS_PARTITIONS"] = "8"
    await engine.start()
    await ordered.assert_complete(producer.step)
    later_requests = ordered.mock_endpoint.requests[earlier_request_count:]
    assert min(request.json["sequence"] for request in later_requests) == delivered_steps + 1
    assert not any(each.mock_endpoint.requests for each in paused)
    retrying.is_failing = ordered_retrying.is_failing = False
    await asyncio.gather(*(tenant.key.post(f"{path}/resume") for path in paused_paths))
    ordered_subscribers = ordered, ordered_payments, ordered_retrying, *paused
    for subscriber in plain, retrying, *ordered_subscribers:
        await subscriber.assert_complete(producer.step)
    assert [subscriber.checker.violations for subscriber in ordered_subscribers] == [[]] * 9
    await assert_feed_complete(poller, producer.step)
    await wait_for_empty_backlog(engine)
    await wait_for_complete_history(engine)
    [entry] = await wait_for_log_entries(engine, operation="operator.partitions_add")
    assert entry["details"] == {"from": 4, "to": 8}
    assert not await engine.db.fetch("select * from record_outcomes")
    assert await engine.db.fetchval("select array_agg(distinct state) from deliveries") == ["delivered"]
    assert "crashed" not in engine.read_log()


@pytest.fixture
async def source_topic(new_engine):
    async with SourceTopic(await new_engine()) as topic:
        yield topic


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_the_how_to_grows_a_running_engine_twice_and_an_earlier_backup_still_restores(
    source_topic, receiver, tmp_path
):
    engine = source_topic.engine
    run = await engine.start()
    tenant, subscriber = await engine.create_tenant(), Subscriber(receiver)
    await tenant.create_message_endpoint(subscriber.mock_endpoint, ordered=True)
    source_tenant, source_subscriber = await engine.create_tenant(), Subscriber(receiver)
    await source_tenant.create_message_endpoint(source_subscriber.mock_endpoint, ordered=True)
    await source_topic.put_source(source_tenant.build_message(key="{{value.key}}", data="{{value}}"))
    poller, published_steps, stop = Poller(tenant.key), 0, asyncio.Event()

    async def publish_continuously():
        nonlocal published_steps
        async with AsyncKafkaPublisher(engine.brokers, topic_prefix=engine.prefix) as publisher:
            for step in count(1):
                members = {"project_id": tenant.project, "type": "invoice.paid", "data": {"step": step}}
                await publisher.publish(*(Message(key=key, **members) for key in KEYS))
                await source_topic.produce(*({"key": key, "step": step} for key in KEYS))
                published_steps = step
                if stop.is_set():
                    return
                await asyncio.sleep(2)  # sets the rate

    async def wait_for_next_step():
        step = published_steps + 1
        await wait_until(lambda: all((key, step) in subscriber.acknowledged for key in KEYS), timeout=90)
        await run.wait_until_ready()
        await poller.read_to_end()

    grow, check, add_input_partitions, grow_again = read_code_blocks(PAGE, "sh")
    outputs = read_code_blocks(PAGE, "text")
    publisher_task = asyncio.create_task(publish_continuously())
    try:
        await wait_for_next_step()
        backup = await Backup.create(engine, tmp_path / "dump")
        assert await run_shell(grow, engine.environ) == outputs[0]
        await wait_for_next_step()
        assert "TIDINGS_PARTITIONS is 4, but this installation has 8 partitions" in engine.read_log()
        assert await run_shell(check, engine.build_environ(partitions=8)) == outputs[1]

        assert await run_shell(add_input_partitions, engine.environ) == outputs[2]
        assert (await count_partitions(engine, "messages"), await count_partitions(engine, "events")) == (
            12,
            8,
        )
        engine.environ["TIDINGS_PARTITIONS"] = "12"

        async def has_producer_moved():
            return any(end for key, end in (await get_end_offsets(engine, "messages")).items() if key[1] >= 8)

        await wait_until(has_producer_moved, interval=0.5)
        await engine.produce("messages", b"not JSON", partition=11)
        assert await run_shell(grow_again, engine.environ) == "Partitions raised from 8 to 12.\n"
        await wait_for_next_step()
    finally:
        stop.set()
        await publisher_task
    await subscriber.assert_complete(published_steps)
    await source_subscriber.assert_complete(published_steps)
    await assert_feed_complete(poller, published_steps)
    assert "not JSON" in (await engine.run_cli("rejects", "--export")).stdout

    engine.kill()
    await backup.restore()
    assert "cannot be lowered" in (await engine.run_cli("migrate", partitions=4)).stderr
    assert await partition_growth.get_counts(engine.db) == (4, 8)  # no role starts on the old count
    assert (await engine.run_cli_json("migrate", partitions=None))["partitions"] == 12
    await engine.start()
    await assert_feed_complete(restored_poller := Poller(tenant.key), published_steps)
    assert sorted(restored_poller.items, key=get_position) == sorted(poller.items, key=get_position)
    await wait_for_complete_history(engine)
    await wait_for_empty_backlog(engine)
    for each in subscriber, source_subscriber:
        await each.assert_complete(published_steps)
        assert each.checker.violations == []
    assert await engine.db.fetchval("select count(*) from events where kind = 'messages'") == 2 * len(
        poller.items
    )
    assert "crashed" not in engine.read_log()


async def test_a_count_that_cannot_work_is_refused_and_nothing_is_fenced(new_engine):
    engine = await new_engine(partitions=2)
    await engine.produce("messages", b"{}")
    await expire_records(engine, "messages")
    lower, unset, lost_offset, lower_role, higher_role = await asyncio.gather(
        engine.run_cli("migrate", partitions=1),
        engine.run_cli_json("migrate", partitions=None),
        engine.run_cli("migrate", partitions=3),
        engine.run_cli("run", "housekeeper", partitions=1),
        engine.run_cli("run", "housekeeper", partitions=3, listen=f"127.0.0.1:{find_free_port()}"),
    )
    for result in lower, lower_role:
        assert "TIDINGS_PARTITIONS is 1, but this installation has 2 partitions" in result.stderr
    assert "has 2 partitions. Run `tidings migrate`" in higher_role.stderr
    assert "tidings position reset sequencer" in lost_offset.stderr
    assert [result.returncode for result in (lower, lost_offset, lower_role, higher_role)] == [1] * 4
    assert unset["partitions"] == await count_partitions(engine, "messages") == 2
    assert await partition_growth.get_counts(engine.db) == (2, None)
