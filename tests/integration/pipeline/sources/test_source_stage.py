"""Sources on the shared engine: mapping, rejects, and the isolation of a broken source."""

import asyncio
import io
import json

import msgspec
from aiokafka import AIOKafkaProducer

from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until
from tidings.control.history.reject_export import export_rejects
from tidings.control.history.rejects import RejectFilter, RejectQuery, list_rejects
from tidings.core.sources import Source, TopicOffsets
from tidings.kafka import clients
from tidings.runtime import Runtime
from tidings.storage import sources
from tidings.storage.config_cache import config_transaction

TRACEPARENT = b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def build_template(tenant, **members):
    return {
        "projectId": tenant.project,
        "type": "order.placed",
        "key": "{{key}}",
        "data": "{{value}}",
    } | members


async def create_endpoint(engine):
    tenant, mock_endpoint = await engine.create_tenant(), engine.receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint, ordered=True)
    return tenant, mock_endpoint


async def produce_in_transaction(topic, value, *, commit):
    async with AIOKafkaProducer(
        bootstrap_servers=topic.engine.brokers, transactional_id=topic.name
    ) as producer:
        await producer.begin_transaction()
        await producer.send_and_wait(topic.name, value, b"key", partition=0)
        await (producer.commit_transaction() if commit else producer.abort_transaction())


async def test_two_sources_on_one_topic_deliver_each_committed_record_after_their_start(engine):
    tenant, mock_endpoint = await create_endpoint(engine)
    async with SourceTopic(
        engine, **{"cleanup.policy": "compact", "message.timestamp.after.max.ms": str(2**63 - 1)}
    ) as topic:
        await topic.produce({"n": 0})
        await asyncio.gather(
            topic.put_source(build_template(tenant), filter={"value": {"n": {"$neq": 2}}}),
            topic.put_source(
                build_template(tenant, type="order.copied", key="copy"),
                f"{topic.name}.copy",
                start="earliest",
                tombstones=True,
            ),
        )
        await topic.produce({"n": 1}, {"n": 2}, None, timestamp_ms=1, headers=[("traceparent", TRACEPARENT)])
        await produce_in_transaction(topic, b'{"n": -1}', commit=False)
        await produce_in_transaction(topic, b'{"n": 3}', commit=True)
        await topic.produce({"n": 4}, timestamp_ms=-1)
        await topic.produce({"n": 5}, timestamp_ms=2**60)

        bodies = [request.json for request in await mock_endpoint.wait_for_requests(11)]
        assert [(body["sequence"], body["data"]["n"]) for body in bodies if body["key"] == "key"] == [
            (1, 1),
            (2, 3),
            (3, 4),
            (4, 5),
        ]
        copies = [body["data"] and body["data"]["n"] for body in bodies if body["key"] == "copy"]
        assert copies == [0, 1, 2, None, 3, 4, 5]

    async with clients.open_consumer(engine.settings) as consumer:
        consumer.assign([clients.get_topic_partition(engine.settings, ("messages", n)) for n in range(4)])
        await consumer.seek_to_beginning()

        async def find_traced_record():
            records = [
                record for batch in (await consumer.getmany(timeout_ms=100)).values() for record in batch
            ]
            return next(
                (r for r in records if tenant.project.encode() in (r.value or b"") and b'"n": 1}' in r.value),
                None,
            )

        headers = dict((await wait_until(find_traced_record)).headers)
    assert "traceparent" not in headers  # tracing is off
    assert "tidings-origin" not in headers


async def test_an_unmappable_record_is_a_reject_with_its_source_and_position(engine):
    tenant, mock_endpoint = await create_endpoint(engine)
    runtime = Runtime(engine.settings, engine.db, 4)
    async with SourceTopic(engine) as topic:
        await topic.put_source(build_template(tenant, type="{{value.type}}"))
        await topic.produce(
            b"not JSON",
            {"type": "tidings.endpoint.disabled"},
            {"type": "large", "text": "x" * 300_000},
            b'{"text": "%b"}' % (b"x" * 20_000_000),
            {"type": "valid"},
            partition=1,
            headers=[("tidings-internal", b"")],
        )
        [request] = await mock_endpoint.wait_for_requests()
        assert (request.json["type"], request.json["sequence"]) == ("valid", 1)

        async def list_all_rejects():
            items = (await list_rejects(runtime, RejectQuery(project_id=tenant.project))).items
            return len(items) == 4 and sorted(items, key=lambda item: item.offset)

        rejects = await wait_until(list_all_rejects)
    assert [(item.offset, item.code) for item in rejects] == [
        (0, "INVALID_JSON"),
        (1, "RESERVED_TYPE"),
        (2, "RECORD_TOO_LARGE"),
        (3, "RECORD_TOO_LARGE"),
    ]
    assert {(item.source, item.topic, item.partition, item.subject) for item in rejects} == {
        (topic.name, topic.name, 1, "key")
    }
    summary = await export_rejects(runtime, RejectFilter(project_id=tenant.project), output := io.BytesIO())
    undecodable, reserved, *_ = map(json.loads, output.getvalue().splitlines())
    assert (summary.counts, undecodable) == ({"messages": 4}, {"unparsed": "not JSON"})
    assert (reserved["id"], reserved["type"]) == (rejects[1].id, "tidings.endpoint.disabled")
    topic_rejects = map(msgspec.json.decode, await engine.read_records("rejects"))
    assert sorted(item["offset"] for item in topic_rejects if item.get("source") == topic.name) == [
        0,
        1,
        2,
        3,
    ]


async def test_a_broken_source_waits_and_stops_no_other(engine):
    tenant = await engine.create_tenant()
    payment_endpoint, audit_endpoint = engine.receiver.create_endpoint(), engine.receiver.create_endpoint()
    await asyncio.gather(
        tenant.create_payment_webhook(payment_endpoint), tenant.create_audit_webhook(audit_endpoint)
    )
    async with SourceTopic(engine) as topic:
        missing_topic = f"{topic.name}-missing"
        broken_topics = {
            f"{topic.name}-a": missing_topic,
            f"{topic.name}-b": engine.get_topic_name("messages"),
        }
        async with config_transaction(engine.db) as tx:
            for name, topic_name in broken_topics.items():
                await sources.put_source(
                    tx, Source(name=name, topic=topic_name, kind="messages", record="{}"), TopicOffsets()
                )
        try:
            await asyncio.gather(
                topic.put_source(tenant.build_payment("{{key}}", id="{{value.id}}"), kind="payments"),
                topic.put_source(tenant.build_audit_record(), f"{topic.name}.audit", "audit"),
            )
            await topic.produce({}, key=b"pay_without_id")
            await topic.produce({"id": 1}, key=b"pay_1")
            [request] = await payment_endpoint.wait_for_requests()
            assert b"pay_1" in request.body
            assert len({request.id for request in await audit_endpoint.wait_for_requests(2)}) == 2

            async def get_errors():
                errors = [(await topic.get_state(name)).error for name in broken_topics]
                return all(errors) and errors

            assert await wait_until(get_errors) == [
                f"Kafka has no topic {missing_topic}.",
                f"A source cannot read {engine.get_topic_name('messages')}, which is a topic of Tidings.",
            ]
            async with engine.session.get(f"{engine.runs[0].base_url}/readyz") as response:
                assert response.status == 200
            async with engine.session.get(f"{engine.runs[0].base_url}/metrics") as response:
                lines = (await response.text()).splitlines()
            assert f'tidings_source_waiting{{source="{topic.name}-a"}} 1.0' in lines
            assert f'tidings_source_waiting{{source="{topic.name}"}} 0.0' in lines
            for outcome in "mapped", "rejected":
                assert (
                    f'tidings_source_records_total{{outcome="{outcome}",source="{topic.name}"}} 1.0' in lines
                )
        finally:
            async with config_transaction(engine.db) as tx:
                for name in broken_topics:
                    await sources.delete_source(tx, name)
