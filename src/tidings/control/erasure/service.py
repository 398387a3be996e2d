"""`tidings erase`: erases an organization, a project, a payment, a message key or an actor."""

from collections.abc import Collection
from typing import Annotated

from aiokafka.errors import TopicAuthorizationFailedError
from msgspec import Meta
from msgspec.structs import replace

from tidings.control import idempotency, outbox_relay
from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.auth.principals import Caller
from tidings.control.erasure import queries
from tidings.control.erasure.plan import ErasurePlan, Scope, Target, build_import_entry_markers, build_plan
from tidings.control.erasure.purge import iterate_ids_to_erase, purge_erased_data
from tidings.control.erasure.recovery import apply_marker, recover_markers
from tidings.control.erasure.verification import verify_target
from tidings.control.kafka_cluster import require_cluster
from tidings.control.models import Response, format_time
from tidings.control.progress import ProgressCallback, ignore_progress
from tidings.core import clock
from tidings.core.config import format_owner
from tidings.core.errors import RequestError
from tidings.core.markers import Marker, hash_identifier
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.broker_clock import measure_clock_offsets
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.topology import load_topics
from tidings.kinds.audit.catalogue import OPERATIONS_ORGANIZATION_ID
from tidings.kinds.audit.record import Actor, Resource
from tidings.runtime import Runtime
from tidings.settings import Settings
from tidings.storage import config_cache, markers
from tidings.storage.pool import Connection, Pool
from tidings.tasks import run_until_first_completes

# An erasure's `until` is its start time plus this period, to cover records that were in flight to Kafka.
GRACE_PERIOD_MS = clock.SECOND_MS
# The assumed `segment.ms` if the broker reports none. Kafka defaults to 7 days, and Redpanda to 14 days.
DEFAULT_SEGMENT_MS = 14 * clock.DAY_MS


class ErasureResult(Response, kw_only=True):
    id: Annotated[str | None, Meta(description="Null in a preview.")]
    scope: Scope
    events: int
    endpoints: int
    payments: Annotated[
        list[str],
        Meta(description="The erased payment ids, including a composed payment's parent and transfers."),
    ]
    until: Annotated[str, Meta(description="Records published after this time are not erased.")]
    kafka_expires_at: Annotated[
        str | None, Meta(description="Null if a topic's retention is unlimited, or cannot be read.")
    ]
    verified: Annotated[
        bool, Meta(description="False if the target was not found, but may be in unconsumed Kafka records.")
    ]


async def erase_target(
    runtime: Runtime,
    target: Target,
    *,
    apply: bool = False,
    on_progress: ProgressCallback = ignore_progress,
    caller: Caller | None = None,
) -> ErasureResult:
    """Erase `target`, or only count its data if `apply` is false. `caller` is set in an HTTP request.

    The target need not be registered, since a producer may publish with any id.
    """
    pool, scope = runtime.pool, target.scope
    if target.organization == OPERATIONS_ORGANIZATION_ID:
        raise RequestError(
            "INVALID_REQUEST", f"`{target.organization}` holds the operations log, which cannot be erased."
        )
    retention_ms = await _get_max_retention_ms(runtime.settings)
    if apply:
        await recover_markers(runtime)
    is_verified = await verify_target(runtime, target, on_progress)
    import_entry_markers = await build_import_entry_markers(pool, target)
    plan = await build_plan(pool, target, clock.get_time_ms() + GRACE_PERIOD_MS, import_entry_markers)
    # If the request has an idempotency key, its response is stored before the purge runs. The events must
    # therefore be counted first.
    is_counted_first = not apply or bool(caller and caller.idempotency_key)
    preview = ErasureResult(
        id=None,
        scope=scope,
        events=await _count_events(pool, plan, on_progress) if is_counted_first else 0,
        endpoints=await queries.count_endpoints(pool, plan.tenants),
        payments=[],
        until=clock.format_rfc3339(plan.markers[0].until),
        kafka_expires_at=format_time(retention_ms and clock.get_time_ms() + retention_ms),
        verified=is_verified,
    )
    result = preview
    if apply:
        plan, result = await _publish_markers(runtime, target, import_entry_markers, preview, caller)
        event_count = await purge_erased_data(runtime, plan.markers, plan.subjects or None, on_progress)
        result = result if is_counted_first else replace(result, events=event_count)
    return replace(result, payments=sorted(plan.subjects) if target.payment else [])


async def _count_events(pool: Pool, plan: ErasurePlan, on_progress: ProgressCallback) -> int:
    batches = iterate_ids_to_erase(pool, "events", plan.markers, plan.subjects or None, on_progress)
    return sum([len(ids) async for ids in batches])


async def _publish_markers(
    runtime: Runtime,
    target: Target,
    import_entry_markers: Collection[Marker],
    preview: ErasureResult,
    caller: Caller | None,
) -> tuple[ErasurePlan, ErasureResult]:
    """Store and publish the markers for `target`. Return their plan, and `preview` with `id` and `until` set.

    When this function returns, the markers are in Kafka and in effect in every stage, and the current time is
    later than their `until` timestamp.
    """
    results: list[tuple[ErasurePlan, ErasureResult]] = []

    async def store_and_publish(producer: BufferedProducer | None) -> None:
        # Existing outbox rows must reach Kafka before the markers' `until`.
        await outbox_relay.flush_outbox(runtime, producer)
        clock_offsets = await measure_clock_offsets(runtime.settings, runtime.partitions)
        async with config_cache.config_transaction(runtime.pool) as tx:
            # Build the plan under the lock, so that the organization's projects cannot change before commit.
            plan = await build_plan(
                tx, target, clock_offsets.get_max_event_timestamp() + GRACE_PERIOD_MS, import_entry_markers
            )
            result = replace(
                preview, id=plan.markers[0].id, until=clock.format_rfc3339(plan.markers[0].until)
            )
            if caller:
                await idempotency.claim_key(caller, tx, result)  # `result.payments` is still empty
            await _write_audit_entry(tx, runtime.actor, target, plan.markers[0])
            names = {hash_identifier(name): name for name in [*plan.tenants, target.id]}
            for marker in plan.markers:
                await apply_marker(tx, marker, names, heartbeat_at=clock.get_time_ms())
                await markers.publish_marker(tx, marker)
        results.append((plan, result))
        await outbox_relay.flush_outbox(runtime, producer)
        await clock_offsets.wait_until_after(plan.markers[0].until)

    if caller:  # the `api` role has no ACL to write the outbox's topics, so the housekeeper relays the rows
        await store_and_publish(None)
    else:
        await require_cluster(runtime.pool, runtime.settings)
        async with clients.open_producer(runtime.settings) as kafka_producer:
            producer = BufferedProducer(kafka_producer, runtime.settings)
            await run_until_first_completes(store_and_publish(producer), producer.run())
    return results[0]


async def _write_audit_entry(tx: Connection, actor: Actor, target: Target, marker: Marker) -> None:
    """Add an `operator.erase` entry to the operations log.

    If `target.project` is a registered project, also add the entry to its organization's audit log. The entry
    outlives the erased data, so it identifies `target` only by hashes, as the marker does.
    """
    owners = [format_owner("project", target.project)] if target.project else []
    details = {
        "erasure_id": marker.id,
        "scope": target.scope,
        "target_hash": hash_identifier(target.id),
        "project_hash": target.project and hash_identifier(target.project),
    }
    audit_target = AuditTarget(resource=Resource("erasure", marker.id))
    await write_audit_entries(tx, actor, "operator.erase", audit_target, details, owners=owners)


async def _get_max_retention_ms(settings: Settings) -> int | None:
    """Return the longest time that Kafka can retain a record.

    Return None if a topic has no time limit. Also return None if the Kafka principal lacks DescribeConfigs,
    which is optional for the `api` role.

    The result is the largest `retention.ms` + `segment.ms` of any topic except `markers`. `segment.ms` is
    added because Kafka deletes only whole segments, once their last record is older than `retention.ms`.
    """
    max_retention_ms = 0
    async with clients.open_admin_client(settings) as admin:
        for name in load_topics().keys() - {"markers"}:
            try:
                config, _ = await kafka_admin.describe_topic_config(
                    admin, clients.get_topic_name(settings, name)
                )
            except TopicAuthorizationFailedError:
                return None
            retention_ms = int(config.get("retention.ms", -1))
            if retention_ms < 0 or "delete" not in config.get("cleanup.policy", "delete"):
                return None
            max_retention_ms = max(
                max_retention_ms, retention_ms + int(config.get("segment.ms", DEFAULT_SEGMENT_MS))
            )
    return max_retention_ms
