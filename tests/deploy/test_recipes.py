"""Each recipe for producers and for Debezium in the documentation delivers an event to a receiver."""

import asyncio
import json
import os
import re
import sys
from contextlib import ExitStack, asynccontextmanager

import asyncpg
import jgo
import pytest

from tests.deploy.tools import ROOT, fetch_program, get_java_path, get_tool_path, run_command
from tests.support.recipes import read_source_recipe
from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until
from tidings.local.ports import LOOPBACK, find_free_port
from tidings.local.servers import cache
from tidings.local.servers.postgres import Postgres
from tidings.local.servers.process import Process
from tidings.local.servers.steps import run_steps

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

CONNECT = "org.apache.kafka:connect-runtime:4.1.0+org.slf4j:slf4j-simple:1.7.36"
DEBEZIUM = "io.debezium:debezium-connector-postgres:3.3.1.Final"
FRANZ_GO = "github.com/twmb/franz-go/pkg/kgo@v1.22.5"


def read_recipe(language, tenant):
    """Returns the page's code blocks in `language`, rewritten for the tenant's engine and project."""
    page = (ROOT / "docs/how-to/producer-recipes.md").read_text()
    page = page.replace("localhost:9092", tenant.engine.brokers).replace("prj_1", tenant.project)
    page = page.replace('"tidings.', f'"{tenant.engine.prefix}.')
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def run_python(source):
    run_command(sys.executable, source)


def run_java(source):
    run_command(get_java_path(), "-cp", fetch_program(cache.get_kafka_program()) / "*", source)


def run_go(source):
    for arguments in ["mod", "init", "publish"], ["get", FRANZ_GO], ["run", "."]:
        run_command(
            get_tool_path("go"),
            *arguments,
            cwd=source.parent,
            env=os.environ | {"CGO_ENABLED": "0", "GOROOT": ""},
        )


@pytest.mark.parametrize(
    ("language", "file", "execute", "expected_type"),
    [
        ("python", "publish.py", run_python, "invoice.paid"),
        ("java", "Publish.java", run_java, "payment.created"),
        ("go", "publish.go", run_go, "payment.created"),
    ],
    ids=["python", "java", "go"],
)
async def test_a_producers_record_is_delivered(
    engine, receiver, tmp_path, language, file, execute, expected_type
):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await (
        tenant.create_payment_webhook
        if expected_type.startswith("payment.")
        else tenant.create_message_endpoint
    )(mock_endpoint)
    [source] = read_recipe(language, tenant)
    (tmp_path / file).write_text(source)
    await asyncio.to_thread(execute, tmp_path / file)
    [request] = await mock_endpoint.wait_for_requests()
    assert request.json["type"] == expected_type


def start_connect(stack, directory, brokers):
    """Starts a Kafka Connect worker with the Debezium plugin and no setting that the recipe could rely on."""
    plugin, url = directory / "plugins/debezium", f"http://{LOOPBACK}:{find_free_port()}"
    plugin.mkdir(parents=True)
    for jar in jgo.build(DEBEZIUM).all_jars:
        (plugin / jar.name).write_bytes(jar.read_bytes())
    worker = {
        "bootstrap.servers": brokers,
        "listeners": url,
        "plugin.path": "plugins",
        "plugin.discovery": "service_load",
        "offset.storage.file.filename": "offsets",
        "key.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
    }
    (directory / "worker.properties").write_text(
        "".join(f"{name}={value}\n" for name, value in worker.items())
    )
    jars = os.pathsep.join(map(str, jgo.build(CONNECT).all_jars))
    main_class = "org.apache.kafka.connect.cli.ConnectStandalone"
    command = [
        get_java_path(),
        "-Xmx512m",
        "-XX:TieredStopAtLevel=1",
        "-cp",
        jars,
        main_class,
        "worker.properties",
    ]
    process = Process("Kafka Connect", directory / "connect.log")
    stack.callback(lambda: print(process.read_output()[-6000:]))
    stack.callback(process.stop)
    run_steps(process.start_server(command, ready="Kafka Connect started", cwd=directory))
    return url


@asynccontextmanager
async def run_debezium(engine, tmp_path, setup_sql, connector):
    """Yields a connection to a new PostgreSQL server, once `connector` streams its changes."""
    with Postgres(tmp_path / "postgres", settings={"wal_level": "logical"}) as postgres, ExitStack() as stack:
        db = await asyncpg.connect(postgres.url)
        stack.callback(db.terminate)
        await db.execute(setup_sql)
        url = await asyncio.to_thread(start_connect, stack, tmp_path, engine.brokers)
        connector["config"] |= {"database.hostname": LOOPBACK, "database.port": str(postgres.port)}
        async with engine.session.post(f"{url}/connectors", json=connector) as response:
            assert response.status == 201, await response.text()
        await wait_until(
            lambda: db.fetchval("select count(*) from pg_stat_replication where state = 'streaming'"),
            timeout=180,
        )
        yield db


async def test_a_row_in_an_outbox_is_delivered_through_debezium(engine, receiver, tmp_path):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint)
    (setup_sql, publish_sql), [connector] = (
        read_recipe("sql", tenant),
        map(json.loads, read_recipe("json", tenant)),
    )
    async with run_debezium(engine, tmp_path, setup_sql, connector) as db:
        await db.execute(f"begin; {publish_sql.replace('10.10', '1')}\nrollback")
        # Inserting the same row twice simulates the duplicate that a connector restart produces.
        await db.execute("alter table outbox alter id set default '00000000-0000-4000-8000-000000000001'")
        await db.execute(publish_sql)
        await db.execute(publish_sql)
        await db.execute("alter table outbox alter id set default gen_random_uuid()")
        await db.execute(publish_sql.replace("10.10", "20.20"))
        bodies = b"".join(request.body for request in await mock_endpoint.wait_for_requests(2))
        assert sorted(re.findall(rb'"total": ([\d.]+)', bodies)) == [b"10.10", b"20.20"]
        assert sorted(request.json["sequence"] for request in mock_endpoint.requests) == [1, 2]


async def test_a_changed_row_is_delivered_through_debezium_and_a_source(engine, receiver, tmp_path):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint)
    [setup_sql] = read_source_recipe("Debezium", "sql")
    connector, source, documented_update = (
        json.loads(block.replace("prj_1", tenant.project), parse_float=str)
        for block in read_source_recipe("Debezium", "json")
    )
    insert_sql = (
        f"insert into invoices values ('{tenant.project}', %d, 'open', 12345678901234567890.10, 0.075);"
    )
    topic = SourceTopic(engine)
    connector["config"]["topic.prefix"] = prefix = topic.name
    source["topic"] = topic.name = source["topic"].replace("app", prefix)
    async with topic:
        await engine.operator.put(f"/admin/v1/sources/{prefix}", source)
        async with run_debezium(engine, tmp_path, setup_sql + insert_sql % 1, connector) as db:
            await db.execute(insert_sql % 7)
            await db.execute("update invoices set status = 'paid' where id = 7")
            await db.execute("delete from invoices where id = 7")
            requests = await mock_endpoint.wait_for_requests(3)
        preview = await engine.operator.post(f"/admin/v1/sources/{prefix}/preview", source)
        await engine.operator.delete(f"/admin/v1/sources/{prefix}")

    bodies = [json.loads(request.body, parse_float=str) for request in requests]
    assert {(body["type"], body["key"]) for body in bodies} == {("invoice.changed", "invoice-7")}
    assert {body["sequence"]: body["data"] for body in bodies} == {
        1: {"op": "c", "before": None, "after": documented_update["before"]},
        2: documented_update,
        3: {"op": "d", "before": documented_update["after"], "after": None},
    }
    assert all(b'"total":12345678901234567890.10' in request.body for request in requests)
    # The snapshot of the first row and the tombstone are filtered.
    assert sorted(item["outcome"] for item in preview["items"]) == ["filtered"] * 2 + ["mapped"] * 3
