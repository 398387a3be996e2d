"""A stage with an out-of-range checkpoint stops and logs an error, until `tidings position reset`."""

import asyncio

import pytest

from tests.support import fault_injection
from tests.support.operations_log import wait_for_log_entries
from tests.support.waiting import wait_until
from tidings.control.offsets.reset import reset_offsets
from tidings.kafka.topology import STAGE_TOPICS, get_partition
from tidings.runtime import open_runtime
from tidings.storage import checkpoints


async def wait_until_caught_up(engine):
    async def is_caught_up():
        for stage, topics in STAGE_TOPICS.items():
            stored = await checkpoints.read_checkpoints(engine.db, stage)
            for topic in topics:
                if any(
                    stored[partition_id].next_offset != end_offset
                    for partition_id, end_offset in (
                        await fault_injection.get_end_offsets(engine, topic)
                    ).items()
                ):
                    return False
        return True

    await wait_until(is_caught_up, interval=0.5)


async def wait_for_reset_error(engine, stage):
    await wait_until(lambda: f"tidings position reset {stage}" in engine.read_log())


async def test_expired_records_stop_the_sequencer_until_it_is_reset(new_engine, receiver):
    engine, mock_endpoint = await new_engine(partitions=1), receiver.create_endpoint()
    await engine.produce("messages", {}, {}, {})
    await fault_injection.expire_records(engine, "messages")
    run = engine.spawn()
    await wait_for_reset_error(engine, "sequencer")

    preview = await engine.run_cli("position", "reset", "sequencer")
    assert "messages/0 expired 0 3 3 " in " ".join(preview.stdout.split())
    assert "--yes" in preview.stdout
    await run.wait_until_ready("healthz")
    tenant = await engine.create_tenant()
    await tenant.create_message_endpoint(mock_endpoint)
    await engine.produce("messages", tenant.build_message())

    result = await engine.run_cli_json("position", "reset", "sequencer", "--yes")
    assert (result["applied"], [gap["missed"] for gap in result["gaps"]]) == (True, [3])
    await mock_endpoint.wait_for_requests()
    await run.wait_until_ready()
    [entry] = await wait_for_log_entries(engine, operation="operator.position_reset", target="sequencer")
    assert entry["details"]["gaps"] == result["gaps"]
    assert "nothing to reset" in (await engine.run_cli("position", "reset", "sequencer", "--yes")).stdout


@pytest.mark.slow
async def test_deliveries_lost_from_kafka_become_dead_and_replayable_while_others_continue(
    new_engine, receiver
):
    engine, mock_endpoint = (
        await new_engine(partitions=1),
        receiver.create_endpoint((503, {"Retry-After": "600"})),
    )
    _, sender = await asyncio.gather(
        engine.start("api", "sequencer", "fanout", "projector", "housekeeper"), engine.start("sender")
    )
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message("waiting"))
    await wait_until(lambda: engine.db.fetch("select from backlog"), interval=0.1)
    await engine.publish("messages", tenant.build_message("resent"))
    [delivered] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await sender.stop()
    await tenant.key.post(f"/v1/deliveries/{delivered['id']}/resend")
    await wait_until(lambda: engine.db.fetchval("select not exists (select from outbox)"))
    await engine.publish("messages", tenant.build_message("lost"))
    await tenant.wait_for_deliveries(endpoint, "pending", 2)
    await fault_injection.expire_records(engine, "deliveries")
    await engine.publish("messages", tenant.build_message("unread"))
    await tenant.wait_for_deliveries(endpoint, "pending", 3)

    async with open_runtime(engine.settings) as runtime:
        assert (await reset_offsets(runtime, "sender", apply=True)).applied
    engine.spawn("sender")
    await tenant.wait_for_deliveries(endpoint, "dead", 1)
    assert {
        delivery["type"]: (delivery["state"], delivery["reason"])
        for delivery in await tenant.wait_for_deliveries(endpoint)
    } == {
        "waiting": ("pending", None),
        "resent": ("delivered", None),
        "lost": ("dead", "lost_from_log"),
        "unread": ("delivered", None),
    }
    await wait_until(lambda: engine.db.fetch("select from runs where reason = 'lost_from_log'"))
    await engine.operator.post("/admin/v1/replays", {"endpoint": endpoint["id"], "yes": True})
    types = [request.json["type"] for request in await mock_endpoint.wait_for_requests(5)]
    assert (types[:3], sorted(types[3:])) == (["waiting", "resent", "unread"], ["lost", "waiting"])


async def test_recreated_topics_stop_every_stage_and_none_of_their_records_is_skipped(new_engine, receiver):
    engine, mock_endpoint = await new_engine(partitions=2), receiver.create_endpoint()
    await engine.start()
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_payment_webhook(mock_endpoint)

    async def produce_payments(names):
        """Produce to partition 0, which forwards some records. Forwards in a new topic reuse the old
        offsets."""
        await engine.produce("payments", *map(tenant.build_payment, names))

    old_ids, new_ids = [f"old_{n}" for n in range(8)], [f"new_{n}" for n in range(24)]
    assert (
        {get_partition(name, 2) for name in new_ids[:4]}
        == {get_partition(name, 2) for name in old_ids}
        == {0, 1}
    )
    await produce_payments(old_ids)
    await mock_endpoint.wait_for_requests(len(old_ids))
    await wait_until_caught_up(engine)
    await engine.stop()

    for topic in "payments", "events", "deliveries", "attempts":
        await fault_injection.recreate_topic(engine, topic)
    await produce_payments(new_ids)  # so that the old checkpoint is also a valid offset in the new topic
    run = engine.spawn()
    async with open_runtime(engine.settings) as runtime:
        for stage in STAGE_TOPICS:
            await wait_for_reset_error(engine, stage)
        assert len(mock_endpoint.requests) == len(old_ids)
        for stage in STAGE_TOPICS:
            result = await reset_offsets(runtime, stage, apply=True)
            assert {(gap.cause, gap.missed) for gap in result.gaps} == {("recreated", None)}
    await run.wait_until_ready()
    await wait_until(
        lambda: (
            {request.json["data"]["paymentId"] for request in mock_endpoint.requests} == {*old_ids, *new_ids}
        )
    )
    await tenant.wait_for_deliveries(endpoint, "delivered", len(old_ids) + len(new_ids))


async def test_the_fanouts_group_is_moved_past_expired_events(new_engine, receiver):
    engine, mock_endpoint = await new_engine(partitions=1), receiver.create_endpoint()
    _, fanout = await asyncio.gather(engine.start("api", "sequencer", "sender"), engine.start("fanout"))
    tenant = await engine.create_tenant()
    await tenant.create_message_endpoint(mock_endpoint)
    await engine.produce("messages", tenant.build_message("first.one"))
    await mock_endpoint.wait_for_requests()
    await fanout.stop()

    await engine.produce("messages", tenant.build_message("missed.one"))

    async def is_sequenced():
        return any(b"missed.one" in record for record in await engine.read_records("events"))

    await wait_until(is_sequenced)
    await fault_injection.expire_records(engine, "events")
    await engine.produce("messages", tenant.build_message("last.one"))
    stopped = await engine.run_cli("run", "fanout", listen=fanout.listen_address)
    assert stopped.returncode == 1
    assert "tidings position reset fanout" in stopped.stderr

    [gap] = (await engine.run_cli_json("position", "reset", "fanout", "--yes"))["gaps"]
    assert (gap["cause"], gap["missed"] >= 1) == ("expired", True)
    engine.spawn("fanout")
    assert [request.json["type"] for request in await mock_endpoint.wait_for_requests(2)] == [
        "first.one",
        "last.one",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGE_TOPICS)
async def test_a_topic_recreated_under_a_running_stage_stops_it(new_engine, receiver, stage):
    engine, mock_endpoint = await new_engine(partitions=1), receiver.create_endpoint()
    await engine.start()
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_payment_webhook(mock_endpoint)
    await engine.produce("payments", tenant.build_payment("before"))
    await mock_endpoint.wait_for_requests()
    await wait_until_caught_up(engine)
    topic = "attempts" if stage == "projector" else STAGE_TOPICS[stage][0]
    await fault_injection.recreate_topic(engine, topic)
    await engine.produce("payments", tenant.build_payment("after"))
    for consuming_stage in (name for name in STAGE_TOPICS if topic in STAGE_TOPICS[name]):
        await wait_for_reset_error(engine, consuming_stage)
        assert (await engine.run_cli_json("position", "reset", consuming_stage, "--yes"))["applied"]
    await tenant.wait_for_deliveries(endpoint, "delivered", 2)
