"""Applies markers to the database, and recovers from Kafka the markers that a database restore lost."""

import logging
from collections.abc import Collection, Mapping

from tidings.control.auditing import write_audit_entries
from tidings.control.erasure import queries
from tidings.control.erasure.marker_topic import read_marker_topic
from tidings.control.replay import queries as replay_queries
from tidings.core import clock
from tidings.core.markers import Marker, hash_identifier
from tidings.runtime import Runtime
from tidings.storage import config_cache, markers, tenants
from tidings.storage.pool import Connection

# The recovery checkpoint stays at least this far behind the current time. `recover_markers` therefore
# rereads recent records, in case a broker's clock has stepped back.
RECOVERY_OVERLAP_MS = clock.DAY_MS

# This module uses `logging` because CLI commands do not configure structlog. By default, structlog writes to
# stdout, where log lines would mix with the `--json` output.
log = logging.getLogger(__name__)


async def apply_marker(
    tx: Connection, marker: Marker, names: Mapping[str, str], *, heartbeat_at: int = 0
) -> None:
    """Store `marker`, and apply it to the configuration and to the job tables.

    A `stop` marker cancels its replay job. An `erase` marker deletes the tenants or the user that it selects,
    and creates an erasure job with `heartbeat_at`. `purge_erased_data` deletes the history later.

    If `marker` is already stored, this function does nothing, so it does not delete a new tenant that reuses
    an erased id. `names` maps hashes to the owners and user ids that `marker` might select.
    """
    if not await markers.insert_marker(tx, marker):
        return
    if marker.action == "stop":
        await replay_queries.cancel_job(tx, marker.id)
    elif marker.action == "erase":
        await markers.record_erasure_heartbeat(tx, [marker], heartbeat_at)
        if marker.erases_tenants:
            await queries.delete_tenants(tx, [names[hash_] for hash_ in names.keys() & (marker.owners or ())])
        elif marker.actor and marker.actor in names:
            await queries.delete_users(tx, [names[marker.actor]])


async def recover_markers(runtime: Runtime) -> None:
    """Apply the markers that are in Kafka but not in the database, for example after a database restore.

    This function reads from the recovery checkpoint, and then advances the checkpoint.
    """
    checkpoint = await markers.get_recovery_checkpoint(runtime.pool)
    contents = await read_marker_topic(runtime.settings, since=checkpoint)
    for offset, reason in contents.invalid_records:
        log.warning("Skipped the invalid record at offset %d of the markers topic: %s", offset, reason)
    if missing := await markers.find_unstored_markers(runtime.pool, contents.markers):
        async with config_cache.config_transaction(runtime.pool) as tx:
            names = {
                hash_identifier(name): name
                for name in [*await tenants.list_erasable_owners(tx), *await queries.list_user_ids(tx)]
            }
            # Check again under the lock, because another process may have stored the markers concurrently.
            if missing := await markers.find_unstored_markers(tx, missing):
                for marker in missing:
                    await apply_marker(tx, marker, names)
                details = {"markers": len(missing)}
                await write_audit_entries(tx, runtime.actor, "operator.restore_recovery", details=details)
    if next_checkpoint := get_next_recovery_checkpoint(contents.timestamps):
        await markers.advance_recovery_checkpoint(runtime.pool, next_checkpoint)


def get_next_recovery_checkpoint(timestamps: Collection[int]) -> int | None:
    """Return the checkpoint to store after reading records with `timestamps`.

    Return None if the checkpoint would not advance past at least one of the records.
    """
    next_checkpoint = min(max(timestamps, default=0) + 1, clock.get_time_ms() - RECOVERY_OVERLAP_MS)
    return next_checkpoint if timestamps and min(timestamps) < next_checkpoint else None
