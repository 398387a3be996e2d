"""`tidings move begin` and `finish`, between two Kafka clusters."""

import asyncio
import json
import re
from collections import defaultdict

import pytest
from aiokafka import AIOKafkaProducer

from tests.support.backups import Backup
from tests.support.engine import COMMAND
from tests.support.manual import read_code_blocks
from tests.support.outcomes import find_tables_containing, wait_for_complete_history
from tests.support.second_cluster import PAGE, run_documented_step, use_cluster
from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until
from tidings.control.installation.migrate import migrate_installation
from tidings.control.outbox_relay import relay_batch
from tidings.core import clock
from tidings.core.errors import ConfigurationError, FencedError, UnavailableError
from tidings.kafka import admin as kafka_admin
from tidings.kafka.topology import load_topics
from tidings.move import cutover, drain, planned
from tidings.move.cutover import MoveError
from tidings.runtime import open_runtime
from tidings.settings import read_settings

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PAYMENT_IDS = [f"pay_{index}" for index in range(8)]
PAYMENT_TYPES = "created", "submitted", "source_confirmed", "completed"


async def call_with_runtime(engine, function, *arguments, **overrides):
    async with open_runtime(read_settings(engine.build_environ(**overrides)), size=8) as runtime:
        return await function(runtime, *arguments)


async def produce_round(tenant, index):
    """Produces each payment's record number `index`, and a message, to partition 0. Most are forwarded."""
    payments = [tenant.build_payment(id_, PAYMENT_TYPES[index], id=f"{id_}-{index}") for id_ in PAYMENT_IDS]
    await tenant.engine.produce("payments", *payments)
    await tenant.engine.produce("messages", tenant.build_message(id=f"m{index}", key="k", data={"n": index}))


async def kill_once(engine, arguments, query):
    """Starts `tidings <arguments>`, and kills it as soon as `query` returns true."""
    process = await asyncio.create_subprocess_exec(*COMMAND, *arguments, env=engine.environ)
    try:
        await wait_until(lambda: engine.db.fetchval(query), interval=0.01)
    finally:
        process.kill()
    assert await process.wait() == -9


async def test_versions_continue_and_waiting_retries_are_delivered(
    new_engine, receiver, new_brokers, monkeypatch
):
    engine = await new_engine(payment_retry_delays=",".join(["10"] * 8), partitions=2)
    old_brokers = engine.brokers
    await engine.start()
    tenant, failing_tenant = await engine.create_tenant(), await engine.create_tenant()
    payments, messages, orders = (receiver.create_endpoint() for _ in range(3))
    failing = receiver.create_endpoint(default_response=500)
    await tenant.create_payment_webhook(payments)
    await failing_tenant.create_payment_webhook(failing)
    await tenant.create_message_endpoint(messages, ordered=True, types=["invoice.paid"])
    async with SourceTopic(engine) as topic:
        await topic.put_source({"projectId": tenant.project, "type": "order.placed", "data": "{{value}}"})
        await engine.produce("messages", {"projectId": tenant.project, "id": "old-reject"}, partition=1)
        await produce_round(tenant, 0)
        await payments.wait_for_requests(len(PAYMENT_IDS))
        # This endpoint's start offsets are above those of its records in the new cluster.
        await tenant.create_message_endpoint(orders, types=["order.placed"])
        await topic.produce({"n": 0})
        await engine.publish("payments", failing_tenant.build_payment())
        await asyncio.gather(failing.wait_for_requests(), orders.wait_for_requests())
        await wait_for_complete_history(engine)
        await engine.stop()

        # Leave round 1 sequenced but not routed, and round 2 unread. The API is left running.
        api, sequencer = await asyncio.gather(engine.start("api"), engine.start("sequencer"))
        await produce_round(tenant, 1)
        await wait_until(lambda: has_record(engine, "events", b'"m1"'))
        await sequencer.stop()
        await produce_round(tenant, 2)
        await kill_once(engine, ["move", "begin"], "select is_moving from installation")
        refused = await engine.run_cli("move", "finish", kafka_brokers=new_brokers)
        assert (refused.returncode, "is not drained" in refused.stderr) == (1, True)
        assert "is drained" in await run_documented_step(engine, "move begin")
        assert "A move to another Kafka cluster has begun" in engine.read_log()
        await api.stop()

        # Interrupt `finish` after its writes to Kafka.
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(cutover.kafka_cluster, "switch_cluster", None)
            await call_with_runtime(engine, planned.finish_move, "earliest", kafka_brokers=new_brokers)
        assert "now uses the cluster" in await run_documented_step(engine, "move finish", new_brokers)
        assert "already uses the cluster" in await run_documented_step(engine, "move finish", new_brokers)
        with pytest.raises(ConfigurationError, match="offsets belong to"):
            await migrate_installation(engine.settings)

        use_cluster(engine, new_brokers)
        failing.default_response, failed_count = 200, len(failing.requests)
        await topic.create()
        await topic.produce({"n": 1})
        await engine.produce("messages", {"projectId": tenant.project, "id": "new-reject"}, partition=1)
        await engine.start()
        await produce_round(tenant, 2)  # duplicates
        await produce_round(tenant, 3)
        await payments.wait_for_requests(4 * len(PAYMENT_IDS))
        await asyncio.gather(messages.wait_for_requests(4), orders.wait_for_requests(2))
        await failing.wait_for_requests(failed_count + 1)
        await wait_for_complete_history(engine)

        streams = defaultdict(list)
        for body in (request.json for request in payments.requests):
            streams[body["data"]["paymentId"]].append(
                (body["version"], body["type"].removeprefix("payment."))
            )
        for id_ in PAYMENT_IDS:
            assert sorted(streams[id_]) == list(enumerate(PAYMENT_TYPES, 1))
        assert [(r.json["sequence"], r.json["data"]["n"]) for r in messages.requests] == [
            (index + 1, index) for index in range(4)
        ]
        assert [request.json["data"]["n"] for request in orders.requests] == [0, 1]
        assert len({request.id for request in failing.requests}) == 1
        await wait_until(lambda: engine.db.fetchval("select bool_and(state = 'delivered') from deliveries"))

        # Both rejects have one position. The old one must not be exported with the new one's value.
        query = "select array_agg(distinct record_origin) from record_outcomes where outcome = 'rejected'"
        assert await engine.db.fetchval(query) == ["1:0"]
        assert (await engine.run_cli("rejects", "--id", "old-reject", "--export")).stdout == ""
        exported = await engine.run_cli("rejects", "--export")
        assert json.loads(exported.stdout)["id"] == "new-reject"

        rebuild = await engine.run_cli_json("rebuild", "--yes")
        assert (rebuild["removed"], rebuild["added"]) == (0, 0)
        trace = await engine.operator.get("/admin/v1/trace/pay_0")
        assert [record["outcome"] for record in trace["records"]].count("accepted") == 4
        use_cluster(engine, old_brokers)


def test_the_documented_delete_command_names_every_topic():
    [script] = [block for block in read_code_blocks(PAGE, "sh") if "--delete" in block]
    assert set(re.search(r"\((.+)\)", script)[1].split("|")) == load_topics().keys()


async def has_record(engine, topic, text):
    return any(text in (value or b"") for value in await engine.read_records(topic))


async def test_erasures_and_revocations_survive_restoring_a_backup_from_before_the_move(
    new_engine, new_brokers, tmp_path
):
    engine = await new_engine(partitions=1)
    old_brokers = engine.brokers
    await engine.start()
    tenant = await engine.create_tenant()
    await engine.publish("payments", tenant.build_payment("pay_erased"))
    await wait_until(lambda: find_tables_containing(engine, "pay_erased"))
    await wait_for_complete_history(engine)
    backup = await Backup.create(engine, tmp_path / "dump")
    await engine.operator.delete(f"/admin/v1/keys/{tenant.key.id}")
    erasure = {"project": tenant.project, "payment": "pay_erased", "yes": True}
    await engine.operator.post("/admin/v1/erasures", erasure)
    await engine.stop()
    await call_with_runtime(engine, planned.begin_move)
    await call_with_runtime(engine, planned.finish_move, None, kafka_brokers=new_brokers)

    use_cluster(engine, new_brokers)
    await backup.restore()
    is_revoked_query = "select deleted from api_keys where id = $1"
    assert not await engine.db.fetchval(is_revoked_query, tenant.key.id)
    assert await find_tables_containing(engine, "pay_erased")
    assert "offsets belong to" in (await engine.run_cli("run", "sequencer")).stderr
    await engine.run_cli_json("move", "failover", "--yes")
    assert await engine.db.fetchval(is_revoked_query, tenant.key.id)
    assert await find_tables_containing(engine, "pay_erased") == set()
    use_cluster(engine, old_brokers)


async def test_a_move_is_refused_unless_it_is_safe(new_engine, new_brokers, monkeypatch):
    engine = await new_engine(partitions=1)
    old_brokers, record = engine.brokers, {"projectId": "p", "type": "a"}

    async def assert_refused(function, *arguments, match, **overrides):
        with pytest.raises(MoveError, match=match):
            await call_with_runtime(engine, function, *arguments, **overrides)

    async with SourceTopic(engine) as topic:
        await topic.put_source({"projectId": "p", "type": "a"})
        await call_with_runtime(engine, planned.begin_move)
        await assert_refused(planned.finish_move, None, match="needs --sources", kafka_brokers=new_brokers)
        await assert_refused(planned.finish_move, "latest", match="still names the old cluster")
        with pytest.raises(UnavailableError, match="tidings move cancel"):
            await migrate_installation(engine.settings)
        await engine.db.execute("insert into outbox (topic, key, value) values ('audit', '', '{}')")
        with pytest.raises(FencedError):
            await call_with_runtime(engine, relay_batch, None)
        assert await engine.run_cli_json("move", "cancel") == {"cancelled": True}
        await migrate_installation(engine.settings)
        await topic.produce({})
        await assert_refused(planned.begin_move, match="has unread records")

    producer = AIOKafkaProducer(bootstrap_servers=old_brokers, transactional_id=engine.prefix)
    async with producer, producer.transaction():
        await producer.send_and_wait(engine.get_topic_name("messages"), json.dumps(record).encode())
        await assert_refused(planned.begin_move, match="has an open transaction")

    async def produce_during_drain(*_):
        await engine.produce("messages", record)

    with monkeypatch.context() as patch:
        patch.setattr(drain, "apply_journal", produce_during_drain)
        await assert_refused(planned.begin_move, match="messages is still being written to")
    await assert_refused(planned.finish_move, None, match="is not drained", kafka_brokers=new_brokers)

    use_cluster(engine, new_brokers)
    await kafka_admin.ensure_topics(engine.settings, 1)
    await engine.produce("messages", record)
    use_cluster(engine, old_brokers)
    await call_with_runtime(engine, planned.begin_move)
    await assert_refused(planned.finish_move, None, match="already has records", kafka_brokers=new_brokers)
    async with open_runtime(engine.settings) as runtime, cutover.lock_move(runtime):
        await assert_refused(planned.cancel_move, match="Another `tidings move`")


@pytest.mark.parametrize(("age_days", "expected_count"), [(40, 1), (0, 0)])
async def test_a_copied_removal_from_before_the_recovery_checkpoint_is_not_applied_again(
    new_engine, age_days, expected_count
):
    """The member was removed, and later added again. The time of the removal has been pruned since."""
    engine, now = await new_engine(partitions=1), clock.get_time_ms()
    await engine.db.execute("insert into members values ('organization:o', 'u', 'owner')")
    await engine.db.execute("update marker_recovery set config_recovered_before = $1", now - clock.DAY_MS)
    row_id = await engine.db.fetchval("select hash_row_key('members', '{organization:o, u}')")
    removal = {"table": "members", "rowId": row_id, "changedAt": now - age_days * clock.DAY_MS}
    await engine.produce("configuration", removal)
    await migrate_installation(engine.settings)
    assert await engine.db.fetchval("select count(*) from members") == expected_count
