"""Checks that the target of an erasure exists, so that a mistyped id does not look like success."""

from contextlib import aclosing

from tidings.control.erasure import queries
from tidings.control.erasure.plan import SUBJECT_KINDS, Target, build_plan
from tidings.control.erasure.purge import iterate_ids_to_erase
from tidings.control.history.catch_up import wait_for_history
from tidings.control.progress import ProgressCallback
from tidings.core.clock import MAX_TIMESTAMP_MS
from tidings.core.config import format_owner
from tidings.core.errors import RequestError
from tidings.core.ids import hash_parts
from tidings.core.markers import AUDIT_KIND, hash_identifier
from tidings.kinds.registry import KINDS
from tidings.runtime import Runtime
from tidings.storage import markers, stream_state
from tidings.storage.pool import Pool


class UnknownTargetError(RequestError):
    status = 404

    def __init__(self, message: str) -> None:
        super().__init__("NOT_FOUND", f"{message} Nothing was erased.")


async def verify_target(runtime: Runtime, target: Target, on_progress: ProgressCallback) -> bool:
    """Return True if `target` is found in the configuration or in history.

    If it is not found, raise `UnknownTargetError`, with one exception: return False if `target` is a payment,
    key or actor and history has not caught up with Kafka. Such a target may exist only in records that have
    not been consumed yet, so an error could block a valid erasure.
    """
    pool, scope = runtime.pool, target.scope
    # Even a known payment needs up-to-date history, so that the erasure finds all of its transfers.
    if scope != "payment" and await _is_known_without_history(pool, target):
        return True
    input_topic = AUDIT_KIND if target.actor else SUBJECT_KINDS.get(scope)
    is_history_current = await wait_for_history(runtime, [input_topic] if input_topic else KINDS.keys())
    if await _is_in_history(pool, target, on_progress):
        return True
    if target.payment and await _is_in_history(
        pool, Target(project=target.project, key=target.id), on_progress
    ):
        raise UnknownTargetError(
            f"Project `{target.project}` has no payment `{target.id}`, but it has a message key with that"
            " value. To erase those messages, use --key."
        )
    if await _is_known_without_history(pool, target):
        return True
    if input_topic and not is_history_current:
        return False
    location = f" in project `{target.project}`" if scope in SUBJECT_KINDS else ""
    unread_note = "" if is_history_current else " Some records are still unread: see `tidings status`."
    raise UnknownTargetError(f"No {scope} `{target.id}` is known{location}.{unread_note}")


async def _is_known_without_history(pool: Pool, target: Target) -> bool:
    """Return True if the target is registered, has sequencer state, or was erased before."""
    if target.actor:
        erasures = await markers.find_erasures_containing(pool, hash_identifier(target.id))
        return any(marker.actor for marker in erasures) or await queries.has_user(pool, target.id)
    if kind := SUBJECT_KINDS.get(target.scope):
        owner = format_owner("project", str(target.project))
        return bool(await stream_state.load_states(pool, [hash_parts(kind, owner, target.id)])) or any(
            marker.event_kind == kind and marker.owners == frozenset({hash_identifier(owner)})
            for marker in await markers.find_erasures_containing(pool, hash_identifier(target.id))
        )
    owner = format_owner(target.scope, target.id)
    return bool(
        await queries.find_tenants(pool, owner)
        or await markers.find_erasures_containing(pool, hash_identifier(owner))
    )


async def _is_in_history(pool: Pool, target: Target, on_progress: ProgressCallback) -> bool:
    plan = await build_plan(pool, target, MAX_TIMESTAMP_MS, ())
    for table in "events", "record_outcomes":
        async with aclosing(
            iterate_ids_to_erase(pool, table, plan.markers, plan.subjects or None, on_progress)
        ) as batches:
            async for ids in batches:
                if ids:
                    return True
    return False
