"""`tidings cancel`: publishes a marker, which is a rule that tells the engine which deliveries to cancel."""

from typing import Annotated
from uuid import uuid4

from msgspec import Meta
from msgspec.structs import asdict, replace

from tidings.control import idempotency
from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.auth.principals import Caller
from tidings.control.cancellation.current_config import get_or_load_config
from tidings.control.cancellation.retract import count_ended_payments, retract_events
from tidings.control.cancellation.retraction_result import RetractionResult
from tidings.control.history.catch_up import get_history_watermark
from tidings.control.history.selection import Selectors, resolve_owners, resolve_selectors
from tidings.control.models import Response, format_time
from tidings.control.progress import ProgressCallback, ignore_progress
from tidings.core import clock
from tidings.core.errors import ConfigurationError, RequestError, UnavailableError
from tidings.core.markers import Marker
from tidings.kafka.broker_clock import MAX_CLOCK_SKEW_MS, measure_clock_offsets
from tidings.runtime import Runtime
from tidings.storage import config_cache, markers


class CancelResult(Response):
    id: Annotated[str | None, Meta(description="Null in a preview.")]
    matched: Annotated[
        int,
        Meta(description="The number of matching pending deliveries. Events still in Kafka are not counted."),
    ]
    as_of: str | None
    since: Annotated[str | None, Meta(description="Null if the period has no start.")]
    until: str
    open: Annotated[
        bool, Meta(description="True if `until` is in the future, so the cancellation can be withdrawn.")
    ]
    ended_payments: Annotated[
        int, Meta(description="The payments that a selected event has ended. `retract` reopens them.")
    ] = 0
    retraction: Annotated[RetractionResult | None, Meta(description="Null without `retract`.")] = None


async def cancel_deliveries(
    runtime: Runtime,
    selectors: Selectors,
    *,
    apply: bool = False,
    retract: bool = False,
    on_progress: ProgressCallback = ignore_progress,
    caller: Caller | None = None,
) -> CancelResult:
    """Cancel the deliveries that match `selectors`, or only count the matches if `apply` is false.

    If `apply` is true, no request starts for a selected delivery after this function returns. The guarantee
    includes events that are still unread in Kafka. Such a delivery is sent only if a later replay explicitly
    selects deliveries in the state `cancelled`.

    If `retract` is true, the selected events are also retracted, and no replay can send them.
    """
    if not any(asdict(selectors).values()):
        raise RequestError("INVALID_REQUEST", "Specify at least one selector.")
    if retract:
        await _check_retraction(selectors, caller)
    pool = runtime.pool
    config = await get_or_load_config(runtime, caller)
    clock_offsets = None
    if apply and (retract or not selectors.until):
        try:
            clock_offsets = await measure_clock_offsets(runtime.settings, runtime.partitions)
        except UnavailableError as error:
            condition = "an explicit `until` and no `retract`" if retract else "an explicit `until`"
            raise UnavailableError(f"{error} With {condition}, a cancellation does not need Kafka.") from None
    search = resolve_selectors(
        selectors, config, clock_offsets.get_max_event_timestamp() if clock_offsets else None
    )
    since, until = search.selection.since, search.selection.until
    watermark = await get_history_watermark(runtime)
    matched_count = 0
    selected_owners = resolve_owners(selectors, config)
    owners = {endpoint.owner for endpoint in config.endpoints.values()}.intersection(selected_owners or ())
    async for candidate in search.iterate_candidates(pool, ["pending"], on_progress):
        matched_count += 1
        owners.add(candidate.event.owner)
    is_open = selectors.until is not None and until > clock.get_time_ms()
    # Allow for clock skew. A retry of a retraction passes the first attempt's `until`, which was read from
    # the Kafka brokers' clocks.
    if retract and selectors.until and until > clock.get_time_ms() + MAX_CLOCK_SKEW_MS:
        raise RequestError("INVALID_REQUEST", "With `retract`, `until` must not be in the future.")
    preview = CancelResult(
        None,
        matched_count,
        format_time(watermark),
        format_time(since or None),
        clock.format_rfc3339(until),
        is_open and not retract,
    )
    if not retract and not selectors.endpoint:
        preview.ended_payments = await count_ended_payments(
            pool, search.selection, selected_owners, config.markers
        )
    marker = Marker(
        id=str(uuid4()),
        action="cancel",
        issued_at=clock.get_time_ms(),
        is_retraction=retract,
        **asdict(search.selection),
    )
    if not apply:
        if retract:
            preview.retraction = await retract_events(
                runtime, marker, selected_owners, apply=False, on_progress=on_progress
            )
        return preview
    result = replace(preview, id=marker.id)
    async with config_cache.config_transaction(pool) as tx:
        if caller and not retract:
            await idempotency.claim_key(caller, tx, result)
        await markers.insert_and_publish_marker(tx, marker)
        await write_audit_entries(
            tx,
            runtime.actor,
            "operator.cancel",
            AuditTarget.for_selection(config, marker.endpoint, selectors.project, selectors.organization),
            {"cancellation_id": marker.id, "retract": retract or None, **search.describe_selection()},
            owners=owners,
        )
    if clock_offsets:
        await clock_offsets.wait_until_after(until)
    if retract:
        result.retraction = await _apply_retraction(runtime, marker, selected_owners, on_progress)
        if caller:
            # Omit payment ids and record ids from the stored response, because data erasure cannot delete it.
            counts = replace(result.retraction, payments=[], suppressed=[], unresolved=[])
            await idempotency.claim_key(caller, pool, replace(result, retraction=counts))
    return result


async def _check_retraction(selectors: Selectors, caller: Caller | None) -> None:
    if selectors.endpoint:
        raise RequestError(
            "INVALID_REQUEST",
            "`retract` applies to every endpoint, so it cannot be combined with `endpoint`.",
        )
    # The idempotency key is stored only after the retraction completes, so a retry can finish an interrupted
    # one. A retry of a completed retraction is rejected: `until` defaults to the current time, so the retry
    # would also retract the corrected events that were published in the meantime.
    if caller and await idempotency.get_stored_response(caller) is not None:
        raise idempotency.build_key_reused_error()


async def _apply_retraction(
    runtime: Runtime, marker: Marker, owners: set[str] | None, on_progress: ProgressCallback
) -> RetractionResult:
    try:
        return await retract_events(runtime, marker, owners, apply=True, on_progress=on_progress)
    except (UnavailableError, ConfigurationError) as error:
        raise type(error)(
            f"{error} The events are cancelled, but the retraction is incomplete. Repeat it with `since`"
            f" {format_time(marker.since)} and `until` {format_time(marker.until)} before you publish"
            " corrected records."
        ) from None
