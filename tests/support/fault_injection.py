"""Injects faults into an engine's topics: misconfiguration, expiry, deletion and recreation."""

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tests.support.waiting import wait_until
from tidings.control.installation.migrate import migrate_installation
from tidings.core.offsets import PartitionId
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.reader import open_reader


async def configure_topic(engine, topic, changes):
    name = engine.get_topic_name(topic)
    async with clients.open_admin_client(engine.settings) as admin:
        _, overrides = await kafka_admin.describe_topic_config(admin, name)
        await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, name, overrides | changes)])

        async def is_applied():
            return changes.items() <= (await kafka_admin.describe_topic_config(admin, name))[0].items()

        await wait_until(is_applied)


async def get_end_offsets(engine, topic):
    async with open_reader(engine.settings) as reader:
        return await reader.get_end_offsets(
            [PartitionId(topic, partition) for partition in range(engine.settings.partitions)]
        )


async def expire_records(engine, topic):
    """Delete every record of `topic`, as retention would."""
    deletions = {
        TopicPartition(engine.get_topic_name(topic), partition_id.partition): RecordsToDelete(end_offset)
        for partition_id, end_offset in (await get_end_offsets(engine, topic)).items()
    }
    async with clients.open_admin_client(engine.settings) as admin:
        await admin.delete_records(deletions)


async def delete_topic(engine, topic):
    async with clients.open_admin_client(engine.settings) as admin:
        await admin.delete_topics([engine.get_topic_name(topic)])

        async def is_deleted():
            return topic not in await kafka_admin.describe_partitions(admin, engine.settings)

        await wait_until(is_deleted)


async def recreate_topic(engine, topic):
    await delete_topic(engine, topic)
    await migrate_installation(engine.settings)
