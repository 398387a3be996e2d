"""The client library's publishers, against the engine."""

import asyncio
import os
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from tests.support.manual import read_code_blocks
from tests.support.polling import Poller, assert_keys_in_order
from tidings.client import (
    AsyncClient,
    AsyncKafkaPublisher,
    Client,
    Message,
    Parent,
    PaymentRecord,
    PublishError,
)
from tidings.local.ports import find_free_port

FORK_SCRIPT = """
import os
from tidings.client import Client, Message

client = Client(os.environ["TIDINGS_URL"], os.environ["TIDINGS_KEY"])
client.publish(Message(type="t", key="k", data="before"))
if os.fork() == 0:
    client.publish(Message(type="t", key="k", data="child"))
    raise SystemExit
assert os.wait()[1] == 0
client.publish(Message(type="t", key="k", data="after"))
"""


@asynccontextmanager
async def run_faulty_proxy(api, faults):
    """Forwards each request to `api`, and then replaces the response as the next of `faults` says."""

    async def forward(request):
        headers = {"Idempotency-Key": request.headers["Idempotency-Key"]}
        response = await api.call("POST", request.path, await request.read(), headers=headers)
        match faults.pop(0) if faults else None:
            case None:
                return web.Response(status=response.status, body=response.body)
            case "disconnect":
                request.transport.abort()
                return web.Response()
            case status, response_headers:
                return web.Response(status=status, headers=response_headers, text="<html>")

    app = web.Application()
    app.router.add_post("/{path:.*}", forward)
    async with LocalServer(app) as server:
        yield str(server.make_url("/"))


async def run_script(script, tenant):
    environ = os.environ | {
        "TIDINGS_URL": tenant.key.base_url,
        "TIDINGS_KEY": tenant.key.token,
        "TIDINGS_KAFKA_BROKERS": tenant.engine.brokers,
    }
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", script]
    process = await asyncio.to_thread(
        subprocess.run, command, env=environ, capture_output=True, text=True, timeout=120
    )
    assert (process.returncode, process.stderr) == (0, "")


async def test_lost_responses_are_retried_without_duplicates(engine):
    tenant, faults = (
        await engine.create_tenant(),
        ["disconnect", (503, {"Retry-After": "0"}), None, (502, {})],
    )
    messages = [Message(type="t", key="k", data=number) for number in range(1010)]
    async with run_faulty_proxy(tenant.key, faults) as url, AsyncClient(url, tenant.key.token) as client:
        assert await client.publish(*messages) == 1010
        assert faults == []
        for _ in range(2):
            await client.publish(Message(type="t", key="k", data=1010), idempotency_key="call")
        # Without `idempotency_key`, an identical record is a new event.
        await client.publish(messages[0])
    items = await Poller(tenant.key).wait_for_items(1012)
    assert [item["data"] for item in items] == [*range(1011), 0]
    assert_keys_in_order(items)


async def test_a_failure_names_its_cause_and_what_was_published(engine, receiver):
    tenant, message = await engine.create_tenant(), Message(type="t", data=1)

    async def get_error(url, *records, key=tenant.key.token, **options):
        with Client(url, key, **options) as client, pytest.raises(PublishError) as raised:
            await asyncio.to_thread(client.publish, *records)
        return raised.value.code, raised.value.status, raised.value.index, raised.value.published_count

    payment, foreign = (
        PaymentRecord(payment_id="p", type="payment.created"),
        Message("t", project_id="x", data=1),
    )
    assert await get_error(tenant.key.base_url, payment, message, foreign) == ("FORBIDDEN", 403, 2, 1)
    assert await get_error(tenant.key.base_url, message, key="wrong") == ("UNAUTHENTICATED", 401, None, 0)
    closed_url = f"http://127.0.0.1:{find_free_port()}"
    assert await get_error(closed_url, message, timeout_seconds=0.5) == ("UNAVAILABLE", None, None, 0)
    async with run_faulty_proxy(
        tenant.key, [(429, {"Retry-After": "600"}), (302, {"Location": "/x"})]
    ) as url:
        assert await get_error(url, message) == ("UNAVAILABLE", 429, None, 0)
        assert await get_error(url, message) == ("UNEXPECTED_RESPONSE", 302, None, 0)
    tls_url, context = receiver.create_endpoint().url, ssl.create_default_context(cafile=receiver.ca.ca_file)
    assert (await get_error(tls_url, message))[0] == "TLS_FAILED"
    assert (await get_error(tls_url, message, ssl_context=context))[0] == "UNEXPECTED_RESPONSE"


async def test_kafka_records_are_keyed_so_that_none_is_forwarded(engine):
    tenant = await engine.create_tenant()
    transfers = [
        PaymentRecord(
            project_id=tenant.project,
            payment_id=f"leg{n}",
            type="payment.created",
            parent=Parent(f"p{n}", 1, 2),
        )
        for n in range(12)
    ]
    messages = [Message(project_id=tenant.project, type="t", key=f"k{n % 12}", data=n) for n in range(24)]
    async with AsyncKafkaPublisher([engine.brokers], topic_prefix=engine.prefix) as publisher:
        assert await publisher.publish(*transfers, *messages) == 36
    assert_keys_in_order(await Poller(tenant.key).wait_for_items(24))
    for topic, expected_count in ("messages", 24), ("payments", 12):
        values = await engine.read_records(topic)
        assert sum(tenant.project.encode() in value for value in values if value) == expected_count

    async with AsyncKafkaPublisher(f"127.0.0.1:{find_free_port()}") as publisher:
        with pytest.raises(PublishError, match="UNAVAILABLE"):
            await publisher.publish(messages[0])


async def test_a_client_works_in_a_forked_process_and_needs_no_close(engine):
    tenant = await engine.create_tenant()
    await run_script("import warnings; warnings.filterwarnings('ignore', '.*fork')" + FORK_SCRIPT, tenant)
    assert [item["data"] for item in await Poller(tenant.key).wait_for_items(3)] == [
        "before",
        "child",
        "after",
    ]


async def test_the_documented_examples_publish_and_verify(engine, receiver):
    tenant, payments, audit = (
        await engine.create_tenant(),
        receiver.create_endpoint(),
        receiver.create_endpoint(),
    )
    webhook, _ = await asyncio.gather(
        tenant.create_payment_webhook(payments), tenant.create_audit_webhook(audit)
    )
    *publishers, handler = read_code_blocks("how-to/python-client.md", "python")
    script = "\n".join(publishers)
    script = script.replace('project_id="demo"', f"project_id={tenant.project!r}")
    script = script.replace('organization_id="demo"', f"organization_id={tenant.organization!r}")
    await run_script(script.replace('BROKERS"]', f'BROKERS"], topic_prefix={engine.prefix!r}'), tenant)

    items = await Poller(tenant.key).wait_for_items(3)
    assert sorted(item["type"] for item in items) == ["invoice.paid", "invoice.sent", "invoice.voided"]
    assert [request.json["metadata"]["uid"] for request in await audit.wait_for_requests()] == ["8812"]
    [request], namespace = await payments.wait_for_requests(), {}
    exec(handler, namespace)
    assert namespace["handle_webhook"]("whsec_wrong", request.body, request.headers) == 400
    assert namespace["handle_webhook"](webhook["secret"], request.body, request.headers) == 200
    assert namespace["statuses"] == {"pay_9": (1, request.json["data"]["status"])}
