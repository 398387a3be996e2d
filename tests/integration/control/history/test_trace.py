"""`trace`, `status` and `rejects`, through the API and the CLI."""

import asyncio
import json

import pytest
from aiokafka import AIOKafkaProducer
from click.testing import CliRunner

from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.cli import main
from tidings.control.history.trace import trace_record
from tidings.core import clock
from tidings.runtime import Runtime


async def wait_for_trace(engine, id_, predicate=lambda trace: True):
    async def get_matching_trace():
        response = await engine.operator.call("GET", f"/admin/v1/trace/{id_}")
        return response.status == 200 and predicate(response.json) and response.json

    return await wait_until(get_matching_trace, interval=0.1)


def get_deliveries(trace):
    return [delivery for event in trace["events"] for delivery in event["deliveries"]]


async def test_trace_by_payment_id_shows_each_record_outcome_and_delivery_state(engine, receiver):
    tenant, payment, started_at = (
        await engine.create_tenant(),
        make_unique_id("pay"),
        clock.format_rfc3339(clock.get_time_ms()),
    )
    mock_endpoints = (
        receiver.create_endpoint(500),
        receiver.create_endpoint(default_response=(503, {"Retry-After": "3600"})),
        receiver.create_endpoint(own_origin=True),
    )
    healthy, busy, unapproved = await asyncio.gather(*map(tenant.create_payment_webhook, mock_endpoints))
    await engine.produce(
        "payments",
        tenant.build_payment(payment, id="first"),
        tenant.build_payment(payment, id="first"),
        tenant.build_payment(payment, id="again"),
        tenant.build_payment(payment, "teleported", id="odd"),
    )
    await wait_for_trace(
        engine,
        payment,
        lambda trace: (
            len(trace["records"]) == 4
            and trace["asOf"] > started_at
            and sum(len(delivery["attempts"]) for delivery in get_deliveries(trace)) == 3
        ),
    )
    trace = await engine.run_cli_json("trace", payment, "--body")
    assert [(record["id"], record["outcome"]) for record in trace["records"]] == [
        ("first", "accepted"),
        ("first", "duplicate"),
        ("again", "suppressed"),
        ("odd", "rejected"),
    ]
    assert all(record["reason"] for record in trace["records"][1:])
    [event], by_endpoint = (
        trace["events"],
        {delivery["endpointId"]: delivery for delivery in get_deliveries(trace)},
    )
    assert event["body"].encode() == mock_endpoints[0].requests[0].body
    sent, waiting, skipped = (by_endpoint[webhook["id"]] for webhook in (healthy, busy, unapproved))
    assert (sent["state"], [attempt["status"] for attempt in sent["attempts"]]) == ("delivered", [500, 200])
    assert sent["attempts"][1]["peer"].startswith("127.0.0.1")
    assert (waiting["state"], waiting["reason"]) == ("pending", "retry_scheduled")
    assert waiting["nextAttemptAt"] > clock.format_rfc3339(clock.get_time_ms() + 50 * clock.MINUTE_MS)
    assert (skipped["state"], skipped["reason"]) == ("skipped", "awaiting_activation")

    for id_ in event["id"], sent["id"].upper():
        assert [item["id"] for item in (await wait_for_trace(engine, id_))["events"]] == [event["id"]]
    output = (await engine.run_cli("trace", payment)).stdout
    for expected_text in (
        "suppressed",
        "not approved",
        waiting["nextAttemptAt"],
        "127.0.0.1",
        " ms",
        "complete as of",
    ):
        assert expected_text in output


async def test_trace_by_webhook_id_explains_an_event_without_deliveries(engine):
    tenant, uid = await engine.create_tenant(), make_unique_id("uid")
    await engine.publish("audit", tenant.build_audit_record(uid=uid))
    [event] = (await wait_for_trace(engine, f"msg_audit_{uid}"))["events"]
    assert (event["deliveries"], event["reason"]) == ([], "no_endpoint_in_scope")


async def test_a_record_without_an_id_is_traced_by_its_position(engine):
    tenant = await engine.create_tenant()
    async with AIOKafkaProducer(bootstrap_servers=engine.brokers) as producer:
        metadata = await producer.send_and_wait(
            engine.get_topic_name("messages"), json.dumps(tenant.build_message()).encode()
        )

    async def get_events():
        runtime = Runtime(engine.settings, engine.db, 4)
        return (
            await trace_record(runtime, "messages", metadata.partition, metadata.offset, metadata.timestamp)
        ).events

    assert [event.owner for event in await wait_until(get_events)] == [f"project:{tenant.project}"]


async def test_paused_delivery_appears_in_trace_and_in_status_backlogs(engine, receiver):
    tenant, key = await engine.create_tenant(), make_unique_id("key")
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/pause")
    await engine.publish("messages", *[tenant.build_message(key=key)] * 120)
    trace = await wait_for_trace(engine, key, lambda trace: len(get_deliveries(trace)) == 120)
    assert {(delivery["state"], delivery["reason"]) for delivery in get_deliveries(trace)} == {
        ("pending", "paused")
    }

    async def has_expected_backlog():
        backlogs = (await engine.operator.get("/admin/v1/status"))["backlogs"]
        return any(
            (backlog["endpointId"], backlog["size"], backlog["paused"]) == (endpoint["id"], 120, True)
            for backlog in backlogs
        )

    await wait_until(has_expected_backlog)
    status = await engine.run_cli_json("status")
    assert [stage["name"] for stage in status["stages"] if stage["lagSeconds"] < 60] == [
        "sequencer",
        "fanout",
        "sender",
        "projector",
    ]
    assert status["deliveries"]["pending"] >= 120
    assert endpoint["id"] in (await engine.run_cli("status")).stdout
    await tenant.key.delete(f"/v1/endpoints/{endpoint['id']}")


async def test_rejects_are_paginated_and_producer_text_is_escaped(engine):
    tenant, key = await engine.create_tenant(), f"[red]{make_unique_id('k')}[:x]:smile:\u202e"
    await engine.produce(
        "messages", *[tenant.build_message(7, id=f"r{index}", key=key) for index in range(3)]
    )
    await wait_for_trace(engine, key, lambda trace: len(trace["records"]) == 3)
    first = await engine.operator.get("/admin/v1/rejects", projectId=tenant.project, limit=2)
    rest = await engine.run_cli_json(
        "rejects", "--project", tenant.project, "--since", "1h", "--cursor", first["nextCursor"]
    )
    assert sorted(item["id"] for item in first["items"] + rest["items"]) == ["r0", "r1", "r2"]
    assert (rest["items"][0]["code"], rest["nextCursor"]) == ("INVALID_RECORD", None)
    assert key[:-1] + r"\u202e" in (await engine.run_cli("rejects", "--project", tenant.project)).stdout


async def test_trace_requires_the_operator_and_returns_not_found_for_an_unknown_id(engine):
    process = await engine.run_cli("trace", "nothing\x1b")
    assert (process.returncode, "That id is not in history" in process.stderr) == (1, True)
    assert (await engine.operator.call("GET", "/admin/v1/trace/nothing")).status == 404
    assert (await (await engine.create_tenant()).key.call("GET", "/admin/v1/trace/nothing")).status == 403


@pytest.mark.parametrize(
    "command_line",
    [
        "cancel",
        "pause",
        "pause --all --project p",
        "erase",
        "erase --payment p",
        "erase --actor a --payment p",
        "replay --state waiting",
        "replay --rate 0",
        "replay --rate nan",
        "replay --since yesterday",
        "replay --json status",
        "replay --project p cancel job",
        "dashboard --user=",
        "rebuild --since 2026-01-01T00:00:00",
    ],
)
def test_usage_error_exits_with_status_2(command_line):
    assert CliRunner().invoke(main, command_line.split()).exit_code == 2
