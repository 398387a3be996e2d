"""The operator saves, previews and deletes sources over the API and the CLI."""

import asyncio
import codecs
import json

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition

from tests.support.source_topics import SourceTopic
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.kafka import clients
from tidings.storage import sources

RECORD = {"projectId": "{{value.tenant}}", "type": "order.{{value.status}}", "data": "{{value}}"}
EXACT_NUMBER = "12345678901234567890.10"


@pytest.fixture
async def topic(engine):
    async with SourceTopic(engine) as source_topic:
        yield source_topic


def build_body(topic_name, **members):
    return {"topic": topic_name, "kind": "messages", "record": RECORD} | members


async def test_a_source_keeps_its_digits_and_its_position_until_it_is_deleted(engine, topic):
    operator, path = engine.operator, f"/admin/v1/sources/{topic.name}"
    await topic.produce(None, None)
    body = build_body(topic.name, filter={"value": {"total": "NUMBER"}}, record=RECORD | {"data": "NUMBER"})
    created = await operator.call("PUT", path, json.dumps(body).replace('"NUMBER"', EXACT_NUMBER).encode())
    for response in created, await operator.call("GET", path):
        assert response.body.count(EXACT_NUMBER.encode()) == 2
        assert (response.json["start"], response.json["version"]) == ("latest", 1)
    assert topic.name in [item["name"] for item in (await operator.get("/admin/v1/sources"))["items"]]

    edited = await operator.put(path, build_body(topic.name, start="earliest", filter={}))
    assert (edited["filter"], edited["record"], edited["version"]) == (None, RECORD, 2)
    stored = await sources.get_source(engine.db, topic.name)
    assert await sources.get_offsets(engine.db, stored) == {0: 2, 1: 0}

    await operator.delete(path)
    for method in "GET", "DELETE":
        assert (await operator.call(method, path)).status_and_code == (404, "NOT_FOUND")


async def test_save_and_preview_refuse_the_same_definitions_and_create_no_topic(engine, topic):
    missing_topic = make_unique_id("missing")
    payment = {"projectId": "a", "paymentId": "{{key}}", "type": "{{value.type}}"}
    cases = [
        ("a", build_body(missing_topic), f"`topic` is `{missing_topic}`, but Kafka has no such topic"),
        ("a", build_body(engine.get_topic_name("messages")), "this installation's own topics"),
        ("a", build_body("__consumer_offsets"), "internal to Kafka"),
        ("a", build_body("two words"), "`topic` must be"),
        ("a", build_body(topic.name, kind="orders"), "$.kind"),
        ("a", build_body(topic.name, start="now"), "$.start"),
        ("a", build_body(topic.name, filter={"status": "paid"}), "`filter.status`"),
        ("a", build_body(topic.name, filter=[]), "`filter` must be an object"),
        ("a", build_body(topic.name, kind="payments", record=payment), "`record.id` is required"),
        ("a:b", build_body(topic.name), "`name` must be"),
    ]
    for name, body, expected_message in cases:
        for method, suffix in ("PUT", ""), ("POST", "/preview"):
            response = await engine.operator.call(method, f"/admin/v1/sources/{name}{suffix}", body)
            assert response.status_and_code == (400, "INVALID_REQUEST"), body
            assert expected_message in response.json["error"]["message"]
    assert await sources.get_source(engine.db, "a") is None
    async with clients.open_admin_client(engine.settings) as admin:
        assert missing_topic not in await admin.list_topics()


async def test_a_preview_explains_each_of_the_last_records(engine, topic):
    path = f"/admin/v1/sources/{topic.name}"
    body = build_body(topic.name, filter={"value": {"status": {"$neq": "draft"}}})
    assert await engine.operator.post(f"{path}/preview", body) == {"items": []}
    await topic.produce(*[{"tenant": "prj_1", "status": "old"}] * 12, partition=1, timestamp_ms=1 << 40)
    paid = b'{"tenant": "prj_1", "status": "paid", "total": %b}' % EXACT_NUMBER.encode()
    await topic.produce(paid, {"status": "draft"}, {"status": "paid"}, b"not JSON", None)

    response = await engine.operator.call("POST", f"{path}/preview", body)
    *older, mapped, filtered, invalid, undecodable, tombstone = response.json["items"]
    assert [(item["partition"], item["offset"]) for item in older] == [(1, offset) for offset in range(7, 12)]
    assert (mapped["outcome"], mapped["record"]["type"]) == ("mapped", "order.paid")
    assert mapped["id"].startswith(f"{topic.name}:0:0:")
    assert response.body.count(EXACT_NUMBER.encode()) == 2  # in `input` and in `record`
    assert (filtered["outcome"], filtered["input"]["key"]) == ("filtered", "key")
    assert "`value.status.$neq`" in filtered["reason"]
    assert (invalid["outcome"], invalid["record"]["projectId"]) == ("rejected", None)
    assert "projectId" in invalid["reason"]
    assert (undecodable["code"], undecodable["input"]) == ("INVALID_JSON", None)
    assert (tombstone["outcome"], "`tombstones`" in tombstone["reason"]) == ("filtered", True)
    assert (await engine.operator.call("GET", path)).status == 404


async def test_a_preview_finds_the_records_before_an_aborted_transaction(engine, topic):
    await topic.produce({"tenant": "prj_1", "status": "paid"})
    async with AIOKafkaProducer(bootstrap_servers=engine.brokers, transactional_id=topic.name) as producer:
        await producer.begin_transaction()
        await asyncio.gather(*[await producer.send(topic.name, b"{}", partition=0) for _ in range(20)])
        await producer.abort_transaction()

    async def has_abort_marker():
        async with clients.open_consumer(engine.settings) as consumer:
            [end_offset] = (await consumer.end_offsets([TopicPartition(topic.name, 0)])).values()
        return end_offset == 22

    await wait_until(has_abort_marker)
    preview = await engine.operator.post("/admin/v1/sources/a/preview", build_body(topic.name))
    assert [(item["offset"], item["outcome"]) for item in preview["items"]] == [(0, "mapped")]


@pytest.mark.slow
async def test_the_cli_manages_a_source_from_a_file_with_a_bom_and_crlf(engine, topic, tmp_path):
    async def run_command(*arguments, **options):
        result = await engine.run_cli(*arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    body = build_body(topic.name, filter={"value": {"total": {"$lt": "NUMBER"}}})
    text = json.dumps(body, indent=2).replace('"NUMBER"', EXACT_NUMBER).replace("\n", "\r\n")
    (file := tmp_path / "source.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    await topic.produce({"tenant": "prj_1", "status": "paid", "total": 1})
    await run_command("sources", "put", topic.name, file)
    definition, status, acls, dry_run = await asyncio.gather(
        run_command("sources", "get", topic.name),
        run_command("status"),
        run_command("topics", "--format", "acl", "--role", "sequencer"),
        run_command("sources", "delete", topic.name),
    )
    assert EXACT_NUMBER in definition
    assert topic.name in status
    assert f"--topic {topic.name} --operation Describe --operation Read\n" in acls
    assert "Add --yes" in dry_run
    preview, _ = await asyncio.gather(
        run_command("sources", "preview", topic.name, "-", stdin=definition.encode()),
        run_command("sources", "delete", topic.name, "--yes"),
    )
    assert preview.startswith('0:0  mapped    {"projectId":"prj_1","type":"order.paid"')
    assert await sources.get_source(engine.db, topic.name) is None
