"""`tidings migrate`: creates or upgrades the tables, and creates the topics and initial checkpoints.

The command also encrypts plaintext endpoint URLs, and reapplies the revocations, cancellations and erasures
that a database restore has reverted.
"""

from contextlib import suppress

import asyncpg
from msgspec import Struct

from tidings.control.auditing import write_audit_entries
from tidings.control.erasure.purge import finish_purges
from tidings.control.installation.encrypt_urls import encrypt_urls
from tidings.control.installation.restore import recover_from_kafka
from tidings.control.kafka_cluster import require_cluster
from tidings.core.offsets import PartitionId
from tidings.kafka import admin as kafka_admin
from tidings.kafka.reader import open_reader
from tidings.kafka.topology import STAGE_TOPICS
from tidings.runtime import Runtime
from tidings.settings import Settings
from tidings.storage import checkpoints, config_changes, kafka_cluster, schema
from tidings.storage.config_lease import wait_for_config_leases
from tidings.storage.pool import Pool, open_pool, transaction
from tidings.storage.sources import list_sources

MAX_DEADLOCK_RETRIES = 10


class HeldEndpoint(Struct, rename="camel"):
    """An endpoint that gets no requests, because a database restore lost its current secret or URL."""

    id: str
    owner: str
    lost_credentials: list[str]


class MigrationResult(Struct, rename="camel"):
    migrations: list[int]
    topics: list[str]
    partitions: int
    held_endpoints: list[HeldEndpoint] = []
    # The names of the sources that are not consumed, because a database restore reverted their definitions.
    held_sources: list[str] = []


async def migrate_installation(settings: Settings) -> MigrationResult:
    async with open_pool(settings, timeout=None) as pool:
        result = await _upgrade_with_retry(pool, settings)
        if result.migrations:
            # After this wait, no process of an earlier release starts work.
            await wait_for_config_leases(pool)
        # Purge now. Otherwise, after a restore, the API would serve erased data until a housekeeper ran.
        runtime = Runtime(settings, pool, result.partitions)
        await recover_from_kafka(runtime)
        await finish_purges(runtime)
        result.held_endpoints = [
            HeldEndpoint(*row) for row in await config_changes.list_endpoints_with_lost_credentials(pool)
        ]
        result.held_sources = [source.name for source in await list_sources(pool) if source.held]
    return result


async def _upgrade_with_retry(pool: Pool, settings: Settings) -> MigrationResult:
    """Run the upgrade, and retry it if it deadlocks with a running process of the previous release."""
    for _ in range(MAX_DEADLOCK_RETRIES):
        with suppress(asyncpg.DeadlockDetectedError):
            return await _upgrade_schema_and_topics(pool, settings)
    return await _upgrade_schema_and_topics(pool, settings)


async def _upgrade_schema_and_topics(pool: Pool, settings: Settings) -> MigrationResult:
    async with transaction(pool) as tx:
        applied_versions = await schema.apply_migrations(tx, settings)
        partitions = await schema.check_database(tx, settings)
        await kafka_cluster.initialize_cluster_id(tx, await require_cluster(tx, settings))
        await encrypt_urls(tx, settings)
        created_topics = await kafka_admin.ensure_topics(settings, partitions)
        async with open_reader(settings) as reader:
            # This call waits until the new topics are readable.
            await reader.get_offset_ranges([PartitionId("markers", 0), PartitionId("configuration", 0)])
            for stage, topics in STAGE_TOPICS.items():
                offset_ranges = await reader.get_offset_ranges(
                    [PartitionId(topic, partition) for topic in topics for partition in range(partitions)]
                )
                await checkpoints.initialize_checkpoints(
                    tx,
                    stage,
                    {
                        partition_id: offset_range.start
                        for partition_id, offset_range in offset_ranges.items()
                    },
                )
        is_new_installation = 1 in applied_versions
        if (applied_versions or created_topics) and not is_new_installation:
            actor = Runtime(settings, pool, partitions).actor
            details = {"migrations": applied_versions, "topics": created_topics}
            await write_audit_entries(tx, actor, "operator.migrate", details=details)
    return MigrationResult(applied_versions, created_topics, partitions)
