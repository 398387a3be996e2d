"""`tidings move failover`, to a MirrorMaker 2 mirror and to an empty cluster."""

import asyncio
import json
import re

import pytest
from aiokafka import AIOKafkaProducer

from tests.support.outcomes import wait_for_complete_history
from tests.support.second_cluster import run_documented_step, run_mirror_maker, use_cluster
from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.source_topics import TopicNotFoundError, read_start_offsets

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


async def produce_aborted_record(tenant):
    """A mirror omits the record and its transaction marker, so its offsets are lower."""
    engine, value = tenant.engine, json.dumps(tenant.build_message(data={"n": "aborted"})).encode()
    async with AIOKafkaProducer(bootstrap_servers=engine.brokers, transactional_id=engine.prefix) as producer:
        await producer.begin_transaction()
        await producer.send_and_wait(engine.get_topic_name("messages"), value, partition=0)
        await producer.abort_transaction()


async def count_records(engine, brokers, source_topic):
    """Returns the number of records in each topic of the cluster at `brokers`."""
    current_brokers = engine.brokers
    use_cluster(engine, brokers)
    try:
        async with clients.open_admin_client(engine.settings) as admin:
            names = await kafka_admin.describe_partitions(admin, engine.settings)
        counts = {name: len(await engine.read_records(name)) for name in names}
        return counts | (await read_start_offsets(engine.settings, source_topic, "latest")).offsets
    except TopicNotFoundError:
        return None
    finally:
        use_cluster(engine, current_brokers)


def list_numbers(mock_endpoint, type="invoice.paid"):
    """Returns the sequence and `data.n` of each distinct event. A repeated request has the same id."""
    bodies = {request.id: request.json for request in mock_endpoint.requests}.values()
    return sorted((body.get("sequence") or 0, body["data"]["n"]) for body in bodies if body["type"] == type)


async def test_a_mirror_with_other_offsets_yields_each_event_once_and_its_lag_is_published_again(
    new_engine, receiver, new_brokers, tmp_path
):
    engine = await new_engine(partitions=2)
    old_brokers = engine.brokers
    await engine.start()
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint)
    records = [tenant.build_message(id=f"m{n}", key="k", data={"n": n}) for n in range(4)]
    async with SourceTopic(engine) as topic:
        await topic.put_source({"projectId": tenant.project, "type": "order.placed", "data": "{{value}}"})
        await produce_aborted_record(tenant)
        await engine.produce("messages", records[0], tenant.build_message("no.id", {"n": 0}))
        await topic.produce({"n": 0})
        await mock_endpoint.wait_for_requests(3)
        idle_query = "select bool_and(watermark > last_record_timestamp + 1000) from source_checkpoints"
        await wait_until(lambda: engine.db.fetchval(idle_query))
        await wait_for_complete_history(engine)
        engine.kill()

        await engine.produce("messages", records[1])
        await produce_aborted_record(tenant)
        await engine.produce("messages", records[2])
        await topic.produce({"n": 1})
        expected_counts = await count_records(engine, old_brokers, topic.name)

        async def is_mirrored():
            return await count_records(engine, new_brokers, topic.name) == expected_counts

        with run_mirror_maker(engine, new_brokers, tmp_path, topic.name):
            await wait_until(is_mirrored, timeout=180, interval=2)
        await engine.produce("messages", records[3])  # the mirror never gets it

        preview = await engine.run_cli_json("move", "failover", kafka_brokers=new_brokers)
        assert not preview["applied"]
        assert preview["since"] in await run_documented_step(engine, "move failover", new_brokers)
        use_cluster(engine, new_brokers)
        await engine.start()
        await wait_until(lambda: len({request.id for request in mock_endpoint.requests}) >= 6)
        await engine.produce("messages", *records)
        await wait_until(lambda: (4, 3) in list_numbers(mock_endpoint))
        await wait_for_complete_history(engine)
        assert list_numbers(mock_endpoint) == [(n + 1, n) for n in range(4)]
        assert list_numbers(mock_endpoint, "no.id") == [(0, 0)]
        assert list_numbers(mock_endpoint, "order.placed") == [(0, 0), (0, 1)]
        use_cluster(engine, old_brokers)


async def test_what_is_in_history_is_replayed_after_a_failover_to_an_empty_cluster(
    new_engine, receiver, new_brokers
):
    engine = await new_engine(partitions=1)
    old_brokers = engine.brokers
    _, sequencer, fanout, projector, sender = await asyncio.gather(
        *map(engine.start, ["api", "sequencer", "fanout", "projector", "sender"])
    )
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    records = [tenant.build_message(id=f"m{n}", key="k", data={"n": n}) for n in range(4)]
    await wait_for_complete_history(engine)
    for record, stage, query in zip(
        records[:3],
        [sender, fanout, projector],
        [
            "select count(*) = 1 from deliveries",  # routed, but not sent
            "select count(*) = 2 from events where kind = 'messages'",  # in history, but not routed
            "select count(*) = 3 from unique_keys",  # sequenced, but not in history
        ],
        strict=True,
    ):
        await stage.stop()
        await engine.produce("messages", record)
        await wait_until(lambda query=query: engine.db.fetchval(query))
    await sequencer.stop()
    await engine.produce("messages", records[3])
    await engine.stop()

    [since] = re.findall(r"since (\S+)", await run_documented_step(engine, "move failover", new_brokers))
    use_cluster(engine, new_brokers)
    await engine.start()
    await engine.produce("messages", *records)
    [lost] = await tenant.wait_for_deliveries(endpoint, "dead", 1)
    assert lost["reason"] == "lost_from_log"
    await run_documented_step(engine, "tidings replay", SINCE=since)
    await mock_endpoint.wait_for_requests(3)
    await wait_for_complete_history(engine)
    assert list_numbers(mock_endpoint) == [(1, 0), (2, 1), (4, 3)]
    trace = await engine.operator.get("/admin/v1/trace/m2")
    assert ([record["outcome"] for record in trace["records"]], trace["events"]) == (["duplicate"], [])
    use_cluster(engine, old_brokers)
