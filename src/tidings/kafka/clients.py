"""Creates every aiokafka client except Faust's, overriding the default options that can lose records."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.errors import (
    GroupAuthorizationFailedError,
    KafkaConnectionError,
    KafkaError,
    TopicAuthorizationFailedError,
)

from tidings.core.errors import UnavailableError
from tidings.core.offsets import PartitionId
from tidings.kafka import acls, authentication, bounded_fetcher, connection_errors, reauthentication
from tidings.settings import Settings

SESSION_TIMEOUT_SECONDS = 6  # the lowest value that a broker allows by default (group.min.session.timeout.ms)
MAX_BATCH_BYTES = 512 * 1024
_STOP_TIMEOUT_SECONDS = 2

bounded_fetcher.install()
reauthentication.install()


def get_topic_name(settings: Settings, topic: str) -> str:
    return f"{settings.topic_prefix}.{topic}"


def get_topic_partition(settings: Settings, partition_id: tuple[str, int]) -> TopicPartition:
    return TopicPartition(get_topic_name(settings, partition_id[0]), partition_id[1])


def map_topic_partitions(
    settings: Settings, partition_ids: Iterable[PartitionId]
) -> dict[TopicPartition, PartitionId]:
    return {get_topic_partition(settings, partition_id): partition_id for partition_id in partition_ids}


def get_group_name(settings: Settings, stage: str) -> str:
    return f"{settings.topic_prefix}.{stage}"


def _build_client_options(settings: Settings) -> dict[str, Any]:
    return {
        "bootstrap_servers": list(settings.kafka_brokers),
        "request_timeout_ms": 10_000,  # limits the wait for an unresponsive broker
        "metadata_max_age_ms": 15_000,
        **authentication.build_connection_options(settings),
    }


@asynccontextmanager
async def _run_client(
    settings: Settings, start: Awaitable[None], stop: Callable[[], Awaitable[None]]
) -> AsyncIterator[None]:
    try:
        try:
            with connection_errors.suppress_client_logs():
                await start
        except KafkaConnectionError:
            raise await connection_errors.diagnose_bootstrap_failure(settings) from None
        except KafkaError as error:
            raise UnavailableError(f"Kafka does not answer at TIDINGS_KAFKA_BROKERS: {error}") from None
        yield
    except (TopicAuthorizationFailedError, GroupAuthorizationFailedError) as error:
        raise acls.build_missing_acl_error(settings, f"an ACL ({error})") from None
    finally:
        with suppress(TimeoutError, KafkaError):  # stop() blocks while the broker is unreachable
            await asyncio.wait_for(stop(), _STOP_TIMEOUT_SECONDS)


@asynccontextmanager
async def open_producer(settings: Settings) -> AsyncIterator[AIOKafkaProducer]:
    client = AIOKafkaProducer(
        **_build_client_options(settings),
        acks="all",
        enable_idempotence=True,
        compression_type="zstd",
        max_batch_size=MAX_BATCH_BYTES,
    )
    async with _run_client(settings, client.start(), client.stop):
        yield client


@asynccontextmanager
async def open_consumer(
    settings: Settings,
    stage: str | None = None,
    *,
    isolation_level: str = "read_committed",
    fetch_max_wait_ms: int | None = None,
) -> AsyncIterator[AIOKafkaConsumer]:
    """Yield a started consumer in the group of `stage`. If `stage` is None, the consumer has no group."""
    client = AIOKafkaConsumer(
        **_build_client_options(settings),
        group_id=stage and get_group_name(settings, stage),
        enable_auto_commit=False,
        auto_offset_reset="none",
        isolation_level=isolation_level,
        # Assigns the same partition numbers of every topic to one process.
        partition_assignment_strategy=[RangePartitionAssignor],
        session_timeout_ms=SESSION_TIMEOUT_SECONDS * 1000,
        heartbeat_interval_ms=1000,
        rebalance_timeout_ms=30_000,
        fetch_max_wait_ms=fetch_max_wait_ms or (1000 if stage else 50),
        max_partition_fetch_bytes=MAX_BATCH_BYTES,
        fetch_max_bytes=8 * 1024 * 1024,
    )
    async with _run_client(settings, client.start(), client.stop):
        yield client


@asynccontextmanager
async def open_admin_client(settings: Settings) -> AsyncIterator[AIOKafkaAdminClient]:
    client = AIOKafkaAdminClient(**_build_client_options(settings))
    async with _run_client(settings, client.start(), client.close):
        yield client
