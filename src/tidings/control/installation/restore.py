"""Repairs a restored database from Kafka. Every role runs this at start-up, and so does `tidings migrate`."""

import asyncio
import logging
from typing import NamedTuple

import msgspec

from tidings.control.auditing import write_audit_entries
from tidings.control.erasure.recovery import get_next_recovery_checkpoint, recover_markers
from tidings.core import clock
from tidings.core.config_changes import ConfigChange, decode_config_change, select_latest_changes
from tidings.core.format_version import reject_newer_format
from tidings.core.offsets import PartitionId
from tidings.core.partition_growth import BARRIER_KEY, Barrier, decode_barrier, find_recorded_target
from tidings.kafka.reader import open_reader
from tidings.runtime import Runtime
from tidings.settings import Settings
from tidings.storage import config_changes, kafka_cluster, partition_growth
from tidings.storage.config_cache import config_transaction

TOPIC = "configuration"
PRUNE_INTERVAL_SECONDS = 3600
MAX_RELAY_DELAY_MS = 31 * clock.DAY_MS  # the maximum delay between a change and its publication to Kafka

log = logging.getLogger(__name__)  # not structlog, which CLI commands do not configure


async def recover_from_kafka(runtime: Runtime) -> None:
    """Apply the revocations, cancellations and erasures that are in Kafka but not in the database."""
    await recover_config_changes(runtime)
    # Apply erasures last, because a recovered configuration change may pause a tenant that was later erased.
    await recover_markers(runtime)


async def recover_config_changes(runtime: Runtime) -> None:
    pool = runtime.pool
    checkpoint = await config_changes.get_recovery_checkpoint(pool)
    changes, barriers, timestamps = await read_configuration_topic(runtime.settings, since=checkpoint)
    cluster = await kafka_cluster.get_state(pool)
    if cluster.is_moving:
        barriers = []
    elif barriers and cluster.moved_at >= checkpoint:
        # Ignore the barriers from before the move to this Kafka cluster. They were mirrored from the old
        # cluster, so they contain that cluster's offsets.
        barriers = (await read_configuration_topic(runtime.settings, since=cluster.moved_at + 1)).barriers
    if target_count := find_recorded_target(barriers, runtime.partitions):
        # The database was restored to a time before a partition count increase. Fence every worker until
        # `tidings migrate` has repeated the increase.
        await partition_growth.begin_growth(pool, runtime.partitions, target_count)
    # Skip the changes from long before `checkpoint`. They are already applied, but their
    # `config_change_times` rows may be pruned. Such a change is read here only if its record received a later
    # timestamp when it was copied to another Kafka cluster.
    changes = [change for change in changes if change.changed_at >= checkpoint - MAX_RELAY_DELAY_MS]
    if changes and await config_changes.find_unapplied_changes(pool, changes):
        async with config_transaction(pool) as tx:
            # Check again under the lock, because every role may be doing the same.
            unapplied = await config_changes.find_unapplied_changes(tx, changes)
            await config_changes.apply_changes(tx, unapplied)
            if unapplied:
                details = {"configuration_changes": len(unapplied)}
                await write_audit_entries(tx, runtime.actor, "operator.restore_recovery", details=details)
        if unapplied:
            log.warning("Applied %d configuration changes that the database had lost.", len(unapplied))
    if next_checkpoint := get_next_recovery_checkpoint(timestamps):
        await config_changes.advance_recovery_checkpoint(pool, next_checkpoint)


async def run_prune_loop(runtime: Runtime) -> None:
    """Periodically advance the recovery checkpoint, and prune `config_change_times`.

    A row is deleted once recovery no longer reads the Kafka record of its change.
    """
    while True:
        await asyncio.sleep(PRUNE_INTERVAL_SECONDS)
        await recover_config_changes(runtime)
        checkpoint = await config_changes.get_recovery_checkpoint(runtime.pool)
        await config_changes.delete_change_times(runtime.pool, checkpoint - MAX_RELAY_DELAY_MS)


class ConfigurationTopicContents(NamedTuple):
    changes: list[ConfigChange]  # the latest change to each database row
    barriers: list[Barrier]
    timestamps: list[int]  # the timestamp of every record that was read


async def read_configuration_topic(settings: Settings, since: int) -> ConfigurationTopicContents:
    changes, barriers, timestamps = [], [], []
    async with open_reader(settings) as reader:
        async for records in reader.read_since({PartitionId(TOPIC, 0): since}):
            for record in records:
                timestamps.append(record.timestamp)
                try:
                    if record.key == BARRIER_KEY:
                        barriers.append(decode_barrier(record.value or b""))
                    else:
                        changes.append(decode_config_change(record.value or b""))
                except msgspec.DecodeError, UnicodeError, RecursionError:
                    reject_newer_format(TOPIC, record.value or b"")
                    log.warning(
                        "Skipped the invalid record at offset %d of the %s topic.", record.offset, TOPIC
                    )
    return ConfigurationTopicContents(select_latest_changes(changes), barriers, timestamps)
