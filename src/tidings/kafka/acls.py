"""Lists the ACLs that each role requires, and finds those that the Kafka principal lacks.

Each operation is checked with a request that changes nothing. A broker performs authorization before
validation, so any result other than an authorization error means that the operation is allowed.
"""

import asyncio
from collections.abc import Collection
from typing import Any, NamedTuple

from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import GroupAuthorizationFailedError, TopicAuthorizationFailedError
from aiokafka.protocol.admin import AlterConfigsRequest, CreatePartitionsRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from tidings.core.errors import ConfigurationError
from tidings.core.kafka_login import MSK_IAM_MECHANISM, OAUTH_MECHANISM
from tidings.kafka.topology import STAGE_TOPICS, load_topics
from tidings.settings import Settings

_NONEXISTENT_PARTITION = 2**31 - 1
_REQUEST_TIMEOUT_MS = 5000
_AUTHORIZATION_ERROR_CODES = TopicAuthorizationFailedError.errno, GroupAuthorizationFailedError.errno


class Acl(NamedTuple):
    resource: str  # topic or group
    name: str
    operations: list[str]


def get_required_acls(prefix: str, roles: Collection[str], *, include_optional: bool = True) -> list[Acl]:
    """Return the ACLs that one Kafka principal needs for `roles`. `migrate` and `operator` count as roles.

    No cluster ACL is needed: since Kafka 2.8, Write on a topic allows idempotent writes.
    """
    role_set, topic_acls = set(roles), []
    for name, topic in load_topics().items():
        roles_by_operation = {
            "Describe": role_set,  # every role checks at start-up that all topics exist
            "Read": topic.readers + (topic.optional_readers if include_optional else []),
            "Write": topic.writers,
            "DescribeConfigs": ["housekeeper", "migrate", "operator"],
            "Create": ["migrate"],
            "Alter": ["migrate"],  # adds partitions
            "AlterConfigs": ["migrate"],
        }
        operations = [
            operation
            for operation, allowed_roles in roles_by_operation.items()
            if role_set.intersection(allowed_roles)
        ]
        topic_acls.append(Acl("topic", f"{prefix}.{name}", operations))
    # `operator` and `migrate` need the ACL of the fan-out's consumer group, because they commit its offsets
    # during `tidings position reset` and when adding partitions. The other stages store their checkpoints in
    # PostgreSQL, and their groups' offsets are only a copy.
    groups = [
        stage
        for stage in STAGE_TOPICS
        if stage in role_set or (stage == "fanout" and role_set & {"operator", "migrate"})
    ]
    return topic_acls + [Acl("group", f"{prefix}.{stage}", ["Describe", "Read"]) for stage in groups]


def build_source_topic_acl(topic: str) -> Acl:
    return Acl("topic", topic, ["Describe", "Read"])


def get_source_acls(
    prefix: str, roles: Collection[str], topics: Collection[str], *, writes_audit: bool = True
) -> list[Acl]:
    """Return the additional ACLs that `roles` need to use `topics` as event sources.

    These ACLs are not required at start-up. The sequencer reads a source's topic with no consumer group. The
    API and the CLI read the topic to validate and preview a source.
    """
    if not topics or {"sequencer", "api", "operator"}.isdisjoint(roles):
        return []
    source_acls = [build_source_topic_acl(topic) for topic in sorted(set(topics))]
    if writes_audit and "sequencer" in roles:
        source_acls.append(Acl("topic", f"{prefix}.audit", ["Write"]))
    return source_acls


async def find_missing_role_acls(
    admin: AIOKafkaAdminClient, settings: Settings, roles: Collection[str]
) -> list[Acl]:
    """Return the ACLs that the principal of `admin` lacks, among those that `roles` need at start-up."""
    return await find_missing_acls(
        admin, get_required_acls(settings.topic_prefix, roles, include_optional=False)
    )


async def find_missing_acls(admin: AIOKafkaAdminClient, required: list[Acl]) -> list[Acl]:
    """Return the ACLs in `required` that the principal lacks. Each lists only the denied operations."""

    async def filter_denied_operations(acl: Acl) -> Acl:
        probe = _probe_topic if acl.resource == "topic" else _probe_group
        denied = [
            operation
            for operation in acl.operations
            if await probe(admin, acl.name, operation) in _AUTHORIZATION_ERROR_CODES
        ]
        return acl._replace(operations=denied)

    return [acl for acl in await asyncio.gather(*map(filter_denied_operations, required)) if acl.operations]


async def _probe_topic(admin: AIOKafkaAdminClient, name: str, operation: str) -> Any:
    """Return the error code of a request that needs `operation` on the topic `name`."""
    send = admin._send_request
    match operation:
        case "Describe":
            return (await send(MetadataRequest([name], allow_auto_topic_creation=False))).topics[0][0]
        case "Read":
            request = FetchRequest(0, 0, 1, 0, [(name, [(_NONEXISTENT_PARTITION, 0, 1)])])
            return (await send(request)).topics[0][1][0][1]
        case "Write":
            partitions = [(_NONEXISTENT_PARTITION, _encode_tombstone_batch())]
            request = ProduceRequest(None, -1, _REQUEST_TIMEOUT_MS, [(name, partitions)])
            return (await send(request)).topics[0][1][0][1]
        case "DescribeConfigs":
            [response] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
            return response.resources[0][0]
        case "Create":
            return (await admin.create_topics([NewTopic(name, 1, 1)], validate_only=True)).topic_errors[0][1]
        case "Alter":
            counts = admin._convert_topic_partitions({name: NewPartitions(1)})
            request = CreatePartitionsRequest(counts, _REQUEST_TIMEOUT_MS, validate_only=True)
            return (await admin._send_to_controller(request)).topic_errors[0][1]
        case "AlterConfigs":
            request = AlterConfigsRequest([(ConfigResourceType.TOPIC, name, [])], validate_only=True)
            return (await send(request)).resources[0][0]
    raise ValueError(f"No probe for the topic operation {operation!r}.")


async def _probe_group(admin: AIOKafkaAdminClient, name: str, operation: str) -> Any:
    """Return the error code of a request that needs `operation` on the consumer group `name`."""
    requests = {"Describe": FindCoordinatorRequest(name, 0), "Read": HeartbeatRequest(name, -1, "acl-probe")}
    return (await admin._send_request(requests[operation])).error_code


def _encode_tombstone_batch() -> bytes:
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1024)
    builder.append(0, timestamp=None, key=None, value=None, headers=[])
    return bytes(builder.build())


def summarize_missing_acls(missing_acls: list[Acl]) -> str:
    """Return a phrase that names the first of `missing_acls` and counts the rest."""
    first_acl = missing_acls[0]
    suffix = f", and ACLs on {len(missing_acls) - 1} more topics or groups" if missing_acls[1:] else ""
    return f"{', '.join(first_acl.operations)} on {first_acl.resource} {first_acl.name}{suffix}"


def build_missing_acl_error(settings: Settings, permission: str) -> ConfigurationError:
    return ConfigurationError(
        f"{describe_principal(settings)} lacks {permission}. {get_grant_hint(settings)}"
    )


def get_grant_hint(settings: Settings) -> str:
    if settings.kafka_sasl_mechanism == MSK_IAM_MECHANISM:
        return "Attach the IAM policy that `tidings topics --format iam` prints."
    return "Grant the ACLs that `tidings topics --format acl` lists."


def describe_principal(settings: Settings) -> str:
    """Describe the Kafka principal for the start of an error message. The text names the relevant setting."""
    if settings.kafka_sasl_mechanism == MSK_IAM_MECHANISM:
        return "The AWS identity of TIDINGS_KAFKA_SASL_MECHANISM (AWS_MSK_IAM)"
    if settings.kafka_sasl_mechanism == OAUTH_MECHANISM:
        return f"The subject of the tokens for TIDINGS_KAFKA_USERNAME ({settings.kafka_username})"
    if settings.kafka_username:
        return f"TIDINGS_KAFKA_USERNAME ({settings.kafka_username})"
    if settings.kafka_cert_file:
        return "The principal of TIDINGS_KAFKA_CERT_FILE"
    return "The anonymous principal (TIDINGS_KAFKA_USERNAME is not set)"
