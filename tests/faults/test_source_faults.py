"""A source across crashes, a database restore, and changes to its topic."""

import confluent_kafka
import msgspec
import pytest
from confluent_kafka.admin import AdminClient

from tests.support.backups import Backup
from tests.support.engine import Engine
from tests.support.secured_broker import SecuredKafka
from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until
from tidings.storage import sources

pytestmark = pytest.mark.slow

TEMPLATE = {"projectId": "prj_1", "type": "order.placed", "key": "{{key}}", "data": "{{value}}"}


async def wait_for_events(engine, expected_values):
    """Waits for the event of the last of `expected_values`, and checks every event's sequence and value."""
    events = {}

    async def has_last_value():
        for value in await engine.read_records("events"):
            items = msgspec.json.decode(value)
            events.update({item["id"]: item["body"] for item in items if item["kind"] == "event"})
        return any(body["data"] == expected_values[-1] for body in events.values())

    await wait_until(has_last_value, interval=0.5)
    assert sorted((body["sequence"], body["data"]) for body in events.values()) == list(
        enumerate(expected_values, 1)
    )


async def wait_for_offset(engine, source, expected_offset):
    async def has_expected_offset():
        return (await sources.get_offsets(engine.db, source))[0] == expected_offset

    await wait_until(has_expected_offset)


async def test_records_that_are_read_again_yield_no_event_even_after_their_ids_have_expired(
    new_engine, tmp_path
):
    engine = await new_engine(partitions=2)
    async with SourceTopic(engine) as topic:
        source = await topic.put_source(TEMPLATE)
        backup = await Backup.create(engine, tmp_path / "dump")
        await engine.start("sequencer")
        await topic.produce(1, b"not JSON", 2)
        await wait_for_events(engine, [1, 2])
        await engine.stop()
        assert (await sources.get_offsets(engine.db, source))[0] == 3  # a stop saves a checkpoint

        # The state after a crash before the source's checkpoint, followed by a stop of more than a day.
        await engine.db.execute("update source_checkpoints set next_offset = 0; delete from unique_keys")
        await topic.produce(3)
        await engine.start("sequencer")
        await wait_for_events(engine, [1, 2, 3])
        assert len(await engine.read_records("messages")) == 7
        assert len(await engine.read_records("rejects")) == 1
        await engine.stop()

        await backup.restore()
        await topic.produce(4)
        await engine.start("sequencer")
        await wait_for_events(engine, [1, 2, 3, 4])
        assert b'"duplicate"' not in b"".join(await engine.read_records("events"))
        await engine.stop()


async def test_a_source_follows_added_partitions_a_recreated_topic_and_expired_offsets(new_engine):
    engine = await new_engine(partitions=2)
    async with SourceTopic(engine, 1) as topic:
        source = await topic.put_source(TEMPLATE)
        await engine.start("sequencer")
        await topic.produce(1, timestamp_ms=1)
        await wait_for_events(engine, [1])
        await topic.add_partition()
        await topic.produce(2, partition=1)
        await wait_for_events(engine, [1, 2])

        async def has_error():
            return (await topic.get_state()).error == f"Kafka has no topic {topic.name}."

        await topic.delete()
        await wait_until(has_error)
        await engine.stop()
        assert await topic.get_partition_count() == 0  # the source's consumer did not auto-create the topic

        # The new topic is longer than the old one, and has the same timestamps. Only its id differs.
        await topic.create()
        await topic.produce(3, 4, timestamp_ms=1)
        await engine.start("sequencer")
        await wait_for_events(engine, [1, 2, 3, 4])
        await engine.stop()

        await topic.produce(5, 6, 7)
        admin = AdminClient({"bootstrap.servers": engine.brokers})
        for future in admin.delete_records([confluent_kafka.TopicPartition(topic.name, 0, 4)]).values():
            future.result()
        await engine.start("sequencer")
        await wait_for_events(engine, [1, 2, 3, 4, 7])
        await wait_for_offset(engine, source, 5)

        async def get_state_when_caught_up():
            return (state := await topic.get_state()).lag == 0 and state

        state = await wait_until(get_state_when_caught_up)
        assert (state.expired_count, state.error) == (2, None)
        assert '"crashed"' not in engine.read_log()


async def test_a_source_waits_for_each_acl_that_it_lacks(servers, receiver, tmp_path):
    with SecuredKafka(tmp_path) as kafka:
        async with (
            Engine((kafka.bootstrap, servers[1]), receiver, partitions=1) as engine,
            SourceTopic(engine, 1) as topic,
        ):

            async def grant_acl(topic_name, operation):
                await kafka.grant_acls(
                    f'kafka-acls.sh "$@" --add --allow-principal User:sequencer --topic {topic_name}'
                    f" --operation {operation}"
                )

            async def wait_for_error(*fragments):
                async def has_error():
                    error = (await topic.get_state()).error or ""
                    return all(fragment in error for fragment in fragments)

                await wait_until(has_error)

            login = await kafka.create_login("sequencer")
            role_acls = await engine.run_cli("topics", "--format", "acl", "--role", "sequencer", **login)
            await kafka.grant_acls(role_acls.stdout)
            await topic.put_source({"organizationId": "org_1", "operation": "release.create"}, kind="audit")
            await topic.produce({})
            await engine.start("sequencer", **login)
            await wait_for_error("lacks Describe or Read", topic.name)
            await grant_acl(topic.name, "Describe")
            await wait_for_error("lacks an ACL", topic.name)
            await grant_acl(topic.name, "Read")
            await wait_for_error("TopicAuthorizationFailedError")
            await grant_acl(engine.get_topic_name("audit"), "Write")
            [value] = await wait_until(lambda: engine.read_records("events"), interval=0.5)
            assert [item["type"] for item in msgspec.json.decode(value)] == ["release.create"]
            assert "restarting" not in engine.read_log()


async def test_an_erasure_covers_a_reject_whose_value_could_not_be_decoded(engine):
    tenant = await engine.create_tenant()

    async def list_subjects():
        page = await engine.operator.get("/admin/v1/rejects", projectId=tenant.project)
        return sorted(item["subject"] for item in page["items"])

    async with SourceTopic(engine) as topic:
        await topic.put_source(TEMPLATE | {"projectId": tenant.project, "key": "user-{{key}}"})
        await topic.produce(b"not JSON", key=b"erased")
        await topic.produce(b"not JSON", key=b"kept")

        async def has_both_rejects():
            return await list_subjects() == ["user-erased", "user-kept"]

        await wait_until(has_both_rejects)
    await engine.run_cli_json("erase", "--project", tenant.project, "--key", "user-erased", "--yes")
    assert await list_subjects() == ["user-kept"]
