"""Listing and withdrawing the cancellations whose `until` is in the future."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.models import PAGE_SIZE, Page, Response, build_page, format_time
from tidings.core import clock
from tidings.core.errors import ConflictError, NotFoundError
from tidings.core.ids import get_min_id, parse_uuid
from tidings.core.markers import Marker, hash_identifier, unescape_type_pattern
from tidings.kafka.broker_clock import measure_clock_offsets
from tidings.kinds.audit.record import Resource
from tidings.runtime import Runtime
from tidings.storage import config_cache, endpoints, markers, tenants
from tidings.storage.pool import Db


class Cancellation(Response, kw_only=True):
    id: str
    created_at: str
    since: str | None
    until: str
    owners: Annotated[
        list[str] | None,
        Meta(description="Owners such as `project:prj_1`. Erased owners are omitted. Null selects all."),
    ]
    endpoint: str | None
    event: str | None
    type: str | None


async def list_cancellations(runtime: Runtime, cursor: str | None = None) -> Page[Cancellation]:
    """List the cancellations that still select newly published events, in order of id."""
    open_markers = await markers.list_open_cancellations(
        runtime.pool, clock.get_time_ms(), cursor or get_min_id(0), PAGE_SIZE + 1
    )
    return build_page(
        await _describe_markers(runtime.pool, open_markers), lambda item: item.id, lambda item: item
    )


async def withdraw_cancellation(runtime: Runtime, cancellation_id: str) -> Cancellation:
    """Set the cancellation's `until` to now. Deliveries of events published earlier stay cancelled."""
    pool = runtime.pool
    [cancellation] = await _describe_markers(pool, [await _get_open_marker(pool, cancellation_id)])
    clock_offsets = await measure_clock_offsets(runtime.settings, runtime.partitions)
    async with config_cache.config_transaction(pool) as tx:
        original = await _get_open_marker(tx, cancellation_id)
        until = min(original.until, clock_offsets.get_max_event_timestamp())
        marker = replace(original, until=until, withdrawn_at=clock.get_time_ms())
        await markers.insert_and_publish_marker(tx, marker)
        owners = list(cancellation.owners or ())
        if marker.endpoint:
            owners += [
                endpoint.owner for endpoint in await endpoints.find_endpoints(tx, internal_id=marker.endpoint)
            ]
        details = {"cancellation_id": marker.id, "until": format_time(until)}
        # The audit target is the endpoint's owner, which was appended last. Without an endpoint, it is the
        # first owner, because an organization sorts before its projects.
        owner = (owners[-1] if marker.endpoint else owners[0]) if owners else None
        target = AuditTarget(owner, Resource("cancellation", marker.id))
        await write_audit_entries(
            tx, runtime.actor, "operator.cancel_withdraw", target, details, owners=owners
        )
    await clock_offsets.wait_until_after(until)
    return replace(cancellation, until=clock.format_rfc3339(until))


async def _get_open_marker(db: Db, cancellation_id: str) -> Marker:
    """Return the marker of the cancellation `cancellation_id`.

    Raises `NotFoundError` if the id is unknown, and `ConflictError` if the cancellation has already ended.
    """
    marker_id = parse_uuid(cancellation_id)
    marker = await markers.get_marker(db, marker_id) if marker_id else None
    if marker is None or marker.action != "cancel":
        raise NotFoundError("cancellation")
    if marker.withdrawn_at is not None or marker.until <= clock.get_time_ms():
        raise ConflictError(
            "CANCELLATION_ENDED",
            f"Cancellation {marker.id} ended at {format_time(marker.until)}. To send the deliveries that it"
            " cancelled, replay the state `cancelled`.",
        )
    return marker


async def _describe_markers(db: Db, cancel_markers: list[Marker]) -> list[Cancellation]:
    has_owners = any(marker.owners for marker in cancel_markers)
    owners_by_hash = (
        {hash_identifier(owner): owner for owner in await tenants.list_erasable_owners(db)}
        if has_owners
        else {}
    )
    cancellations = []
    for marker in cancel_markers:
        endpoint_id = marker.endpoint  # an erased endpoint has no row, so its internal id is shown
        if marker.endpoint and (matches := await endpoints.find_endpoints(db, internal_id=marker.endpoint)):
            endpoint_id = matches[0].id
        owners = sorted(owners_by_hash[hash_] for hash_ in marker.owners or () if hash_ in owners_by_hash)
        cancellations.append(
            Cancellation(
                id=marker.id,
                created_at=clock.format_rfc3339(marker.issued_at),
                since=format_time(marker.since or None),
                until=clock.format_rfc3339(marker.until),
                owners=None if marker.owners is None else owners,
                endpoint=endpoint_id,
                event=marker.event,
                type=marker.type and unescape_type_pattern(marker.type),
            )
        )
    return cancellations
