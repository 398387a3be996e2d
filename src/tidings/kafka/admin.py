"""Creates and reconciles the topics of the topology, and reads and commits consumer group offsets."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    BrokerResponseError,
    CommitFailedError,
    InvalidConfigurationError,
    InvalidRequestError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    for_code,
)

from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.core.offsets import PartitionId
from tidings.kafka import acls, clients
from tidings.kafka.topology import MIN_INSYNC_REPLICAS, Topic, load_topics
from tidings.settings import Settings

_DYNAMIC_TOPIC_CONFIG = 1  # the ConfigSource of a setting that is overridden on the topic
_REQUIRED_CONFIG_KEYS = ("message.timestamp.type", "cleanup.policy")
_CONFIG_ERROR_CODES = InvalidConfigurationError.errno, InvalidRequestError.errno, PolicyViolationError.errno
_METADATA_POLL_COUNT = 300
_METADATA_POLL_INTERVAL_SECONDS = 0.1

type _TopicResult = tuple[str, int, str | None]  # topic name, error code and error message


async def describe_partitions(
    admin: AIOKafkaAdminClient, settings: Settings
) -> dict[str, list[dict[str, Any]]]:
    """Return the partition metadata of each existing topic of the topology, by unprefixed name.

    The request asks for all topics, because a request that names a topic could auto-create that topic.
    """
    partitions_by_topic = {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}
    return {
        name: partitions
        for name in load_topics()
        if (partitions := partitions_by_topic.get(clients.get_topic_name(settings, name)))
    }


async def require_topics(settings: Settings, role: str = "operator") -> None:
    """Raise ConfigurationError unless every topic exists and the Kafka principal has the ACLs of `role`."""
    async with clients.open_admin_client(settings) as admin:
        if missing_acls := await acls.find_missing_role_acls(admin, settings, [role]):
            raise acls.build_missing_acl_error(settings, acls.summarize_missing_acls(missing_acls))
        if missing_topics := load_topics().keys() - await describe_partitions(admin, settings):
            name = clients.get_topic_name(settings, min(missing_topics))
            raise ConfigurationError(
                f"Kafka at TIDINGS_KAFKA_BROKERS has no topic {name}. Run `tidings migrate`."
            )


async def describe_topic_config(
    admin: AIOKafkaAdminClient, name: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the effective settings of the topic `name`, and its topic-level overrides.

    A broker may omit any setting. Redpanda, for example, omits min.insync.replicas.
    """
    [response] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
    [(code, message, _, _, entries)] = response.resources
    _raise_for_error_code(name, code, message)
    entries = [(key, value, source) for key, value, _, source, *_ in entries if value is not None]
    effective = {key: value for key, value, _ in entries}
    overrides = {key: value for key, value, source in entries if source == _DYNAMIC_TOPIC_CONFIG}
    return effective, overrides


async def ensure_topics(settings: Settings, partition_count: int) -> list[str]:
    """Create the missing topics and return their names.

    Existing topics are updated by `_reconcile_topic`, because a producer may have auto-created them.
    Partitions are added until each topic has its declared count. That count defaults to `partition_count`.
    """
    async with clients.open_admin_client(settings) as admin:
        existing_topics = await describe_partitions(admin, settings)
        replica_count = settings.replication or min(3, len((await admin.describe_cluster())["brokers"]))
        created_names = []
        for short_name, topic in load_topics().items():
            name = clients.get_topic_name(settings, short_name)
            target_count = topic.partitions or partition_count
            if short_name not in existing_topics and await _create_topic(
                admin, name, target_count, replica_count, topic
            ):
                created_names.append(name)
                continue
            partitions = existing_topics.get(short_name) or await _wait_for_partitions(
                admin, settings, short_name
            )
            await _reconcile_topic(
                admin, name, topic, min(len(partition["replicas"]) for partition in partitions)
            )
            if target_count > len(partitions):
                await admin.create_partitions({name: NewPartitions(target_count)})
        await _wait_for_leaders(admin, settings, partition_count)
    return created_names


async def validate_partition_count(settings: Settings, partition_count: int) -> None:
    """Raise ConfigurationError if Kafka would refuse to add the partitions that `partition_count` needs."""
    async with clients.open_admin_client(settings) as admin:
        new_partitions = {
            clients.get_topic_name(settings, name): NewPartitions(partition_count)
            for name, partitions in (await describe_partitions(admin, settings)).items()
            if load_topics()[name].partitions is None and len(partitions) < partition_count
        }
        try:
            if new_partitions:
                await admin.create_partitions(new_partitions, validate_only=True)
        except BrokerResponseError as error:
            raise ConfigurationError(f"Kafka refuses TIDINGS_PARTITIONS={partition_count}: {error}") from None


async def add_partitions(settings: Settings, topics: Collection[str], partition_count: int) -> None:
    """Add partitions to each of `topics` that has fewer than `partition_count`."""
    async with clients.open_admin_client(settings) as admin:
        existing_topics = await describe_partitions(admin, settings)
        for topic in topics:
            if len(existing_topics[topic]) < partition_count:
                name = clients.get_topic_name(settings, topic)
                await admin.create_partitions({name: NewPartitions(partition_count)})


async def _create_topic(
    admin: AIOKafkaAdminClient, name: str, partition_count: int, replica_count: int, topic: Topic
) -> bool:
    """Create the topic. Return False if it already exists, as when a producer has just auto-created it."""

    async def create(config: dict[str, str]) -> _TopicResult:
        new_topic = NewTopic(name, partition_count, replica_count, topic_configs=config)
        result: _TopicResult = (await admin.create_topics([new_topic])).topic_errors[0]
        return result

    return await _apply_config(create, topic.build_config(replica_count)) == 0


async def _reconcile_topic(admin: AIOKafkaAdminClient, name: str, topic: Topic, replica_count: int) -> None:
    """Apply the declared settings of `topic` to the existing topic `name`.

    Existing topic-level overrides are preserved, except for the keys in _REQUIRED_CONFIG_KEYS.
    """
    effective, overrides = await describe_topic_config(admin, name)
    declared = topic.build_config(replica_count)
    if effective.get(MIN_INSYNC_REPLICAS) in (None, declared[MIN_INSYNC_REPLICAS]):
        # Do not set a redundant topic-level override, because it would become stale if replicas were added.
        del declared[MIN_INSYNC_REPLICAS]
    desired = declared | overrides | {key: declared[key] for key in _REQUIRED_CONFIG_KEYS}

    async def alter(config: dict[str, str]) -> _TopicResult:
        if config.items() <= effective.items():
            return name, 0, None
        [response] = await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, name, config)])
        [(code, message, *_)] = response.resources
        return name, code, message

    await _apply_config(alter, desired)


async def _apply_config(
    send: Callable[[dict[str, str]], Awaitable[_TopicResult]], config: dict[str, str]
) -> int:
    """Call `send(config)`. Return the error code if it is 0 or TOPIC_ALREADY_EXISTS, and raise otherwise.

    If the broker rejects `config`, retry without min.insync.replicas, which MSK Serverless manages itself.
    """
    result = await send(config)
    if result[1] in _CONFIG_ERROR_CODES and MIN_INSYNC_REPLICAS in config:
        result = await send({key: value for key, value in config.items() if key != MIN_INSYNC_REPLICAS})
    _raise_for_error_code(*result)
    return result[1]


async def _wait_for_partitions(
    admin: AIOKafkaAdminClient, settings: Settings, topic: str
) -> list[dict[str, Any]]:
    for _ in range(_METADATA_POLL_COUNT):
        if partitions := (await describe_partitions(admin, settings)).get(topic):
            return partitions
        await asyncio.sleep(_METADATA_POLL_INTERVAL_SECONDS)
    raise UnavailableError(
        f"Topic {clients.get_topic_name(settings, topic)} exists, but is not in Kafka's metadata."
    )


async def _wait_for_leaders(admin: AIOKafkaAdminClient, settings: Settings, partition_count: int) -> None:
    for _ in range(_METADATA_POLL_COUNT):
        partitions_by_topic = await describe_partitions(admin, settings)
        if all(
            sum(partition["leader"] >= 0 for partition in partitions_by_topic.get(name, ()))
            >= (topic.partitions or partition_count)
            for name, topic in load_topics().items()
        ):
            return
        await asyncio.sleep(_METADATA_POLL_INTERVAL_SECONDS)
    raise UnavailableError(f"Some partitions of the {settings.topic_prefix}.* topics have no leader.")


def _raise_for_error_code(name: str, code: int, message: str | None) -> None:
    if not code or code == TopicAlreadyExistsError.errno:
        return
    if code == TopicAuthorizationFailedError.errno:
        raise TopicAuthorizationFailedError(name)
    error_name = for_code(code).__name__
    hint = " Check TIDINGS_REPLICATION." if "Replication" in error_name else ""
    raise ConfigurationError(f"Kafka refused topic {name}: {message or error_name}{hint}")


async def get_group_offsets(
    admin: AIOKafkaAdminClient, settings: Settings, stage: str
) -> dict[PartitionId, int]:
    committed = await admin.list_consumer_group_offsets(clients.get_group_name(settings, stage))
    prefix = clients.get_topic_name(settings, "")
    return {
        PartitionId(tp.topic.removeprefix(prefix), tp.partition): committed_offset.offset
        for tp, committed_offset in committed.items()
        if committed_offset.offset >= 0
    }


async def commit_group_offsets(settings: Settings, stage: str, offsets: Mapping[PartitionId, int]) -> None:
    """Commit `offsets` for the group of `stage`. Raises UnavailableError if the group has members."""
    topic_offsets = {
        clients.get_topic_partition(settings, partition_id): offset
        for partition_id, offset in offsets.items()
    }
    async with clients.open_consumer(settings, stage) as consumer:
        consumer.assign(list(topic_offsets))
        consumer.pause(*topic_offsets)
        for tp, offset in topic_offsets.items():
            consumer.seek(tp, offset)
        try:
            await consumer.commit(topic_offsets)
        except CommitFailedError:
            raise UnavailableError(
                f"The {stage}'s offsets cannot be set while it is running. Stop every {stage} first."
            ) from None
