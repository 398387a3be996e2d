"""One step of a replay job.

A step queues a batch of deliveries and advances the job's cursor atomically, so a restart skips no delivery.
The job resends a delivery by starting a new run, which is a numbered series of attempts.
"""

from dataclasses import dataclass, field
from math import ceil

import asyncpg
from msgspec.structs import replace

from tidings.control.history.selection import Candidate
from tidings.control.replay import ordered_scan, preview_queries, queries, resend
from tidings.control.replay.plan import ReplayPlan, decode_plan
from tidings.core import clock
from tidings.core.config import Config
from tidings.core.events import Delivery
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.storage import history_reader
from tidings.storage.pool import Connection

# If `plan.rate` is set, each step queues as many deliveries as the rate allows in this interval.
STEP_INTERVAL_MS = 200
MAX_STEP_BYTES = 4 * 1024 * 1024


@dataclass
class _Batch:
    """The decisions of one step. The dict and the sets contain delivery ids."""

    runs: list[Delivery] = field(default_factory=list)
    pending_ids: set[str] = field(default_factory=set)  # the ids in `runs` whose previous run is unfinished
    withheld: dict[str, str] = field(default_factory=dict)  # the reason for not sending, by delivery id
    deferred: list[Candidate] = field(default_factory=list)
    unvisited: list[Candidate] = field(default_factory=list)  # the candidates left when the batch became full


async def run_step(tx: Connection, job: asyncpg.Record, config: Config, max_deliveries: int, now: int) -> int:
    """Queue up to `max_deliveries` deliveries of `job`, and return the number of runs that were started."""
    plan, job_id, after = decode_plan(job), job["id"], job["cursor"]
    candidates, cursor = await ordered_scan.scan_in_order(tx, plan, config, after, max_deliveries)
    matched_ids = await preview_queries.get_ids(tx, job_id, after, cursor)
    if later_ids := {candidate.id for candidate in candidates if candidate.id > cursor}:
        matched_ids |= later_ids & await preview_queries.get_ids(tx, job_id, cursor, max(later_ids))
    candidates = [item for item in candidates if item.id in matched_ids or plan.allows_uncounted(item)]
    candidate_ids = {candidate.id for candidate in candidates}
    handled_ids = await queries.filter_handled_deliveries(tx, job_id, matched_ids | candidate_ids)
    candidates = [candidate for candidate in candidates if candidate.id not in handled_ids]
    blocked_endpoints = await _find_blocked_endpoints(tx, candidates, plan.rate, config, now)
    blocked_endpoints.update(job["deferred_endpoints"])

    batch = _select_batch(plan, candidates, blocked_endpoints, config, max_deliveries, now)
    queued_ids = await _start_runs(tx, job_id, batch, now)
    await queries.insert_withheld_items(
        tx, job_id, {id_: reason for id_, reason in batch.withheld.items() if id_ in matched_ids}
    )
    # A matched delivery needs no new run if it is already being sent, or has left the selected states.
    tracked_ids = (matched_ids - candidate_ids - handled_ids) | ({run.id for run in batch.runs} - queued_ids)
    tracked_count = await queries.insert_tracked_items(tx, job_id, tracked_ids)

    position = _get_next_position(job, plan, batch, cursor, config)
    if position.is_done:
        await preview_queries.delete_match_set(tx, job_id)
    if plan.rate and queued_ids:
        # If this step started late, catch up by shortening the next delay, by at most STEP_INTERVAL_MS / 2.
        due_at = max(job["due_at"], now - STEP_INTERVAL_MS // 2)
        due_at += round(len(queued_ids) * clock.SECOND_MS / plan.rate)
    else:
        due_at = now + STEP_INTERVAL_MS if batch.deferred else now
    await queries.advance_job(tx, job_id, position, len(queued_ids) + tracked_count, due_at)
    return len(queued_ids)


def _select_batch(
    plan: ReplayPlan,
    candidates: list[Candidate],
    blocked_endpoints: set[str],
    config: Config,
    max_deliveries: int,
    now: int,
) -> _Batch:
    max_runs, size_bytes, batch = max_deliveries, 0, _Batch()
    if plan.rate:
        max_runs = min(max(int(plan.rate * STEP_INTERVAL_MS / clock.SECOND_MS), 1), max_runs)
    for index, candidate in enumerate(candidates):
        if isinstance(run := plan.build_next_run(candidate, config, now), str):
            batch.withheld[candidate.id] = run
        elif candidate.endpoint in blocked_endpoints:
            batch.deferred.append(candidate)
        else:
            batch.runs.append(run)
            if candidate.state == "pending":
                batch.pending_ids.add(run.id)
            size_bytes += candidate.size
            if len(batch.runs) == max_runs or size_bytes >= MAX_STEP_BYTES:
                batch.unvisited = candidates[index + 1 :]
                break
    return batch


async def _start_runs(tx: Connection, job_id: str, batch: _Batch, now: int) -> set[str]:
    """Queue the runs of `batch`, and return their delivery ids.

    A pending delivery gets a new run only if it has a scheduled retry, which the new run replaces. The new
    run keeps the previous run's `issued_at`, so that cancelling the job does not cancel that delivery.
    """
    reserved = await queries.reserve_waiting_retries(
        tx, [run for run in batch.runs if run.id in batch.pending_ids], now
    )
    runs = [run for run in batch.runs if run.id in reserved or run.id not in batch.pending_ids]
    events = await history_reader.get_events(tx, {run.event.id for run in runs})
    # Skip the runs whose event was erased, or dropped by retention, after the scan.
    runs = [
        replace(run, event=events[run.event.id], issued_at=reserved.get(run.id, run.issued_at))
        for run in runs
        if run.event.id in events
    ]
    return await resend.start_runs(tx, runs, job_id)


def _get_next_position(
    job: asyncpg.Record, plan: ReplayPlan, batch: _Batch, scanned_until: str, config: Config
) -> queries.JobPosition:
    cursor = scanned_until
    if batch.unvisited:
        first_id = min(candidate.id for candidate in batch.unvisited)
        last_run_id = batch.runs[-1].id
        # Sorting by version can leave an unvisited id that is lower than the last queued id. In that case,
        # rescan from the start of the unvisited id's millisecond.
        cursor = min(
            cursor, last_run_id if last_run_id < first_id else get_min_id(get_id_timestamp(first_id))
        )
    resume_cursor = job["resume_cursor"] or (job["cursor"] if batch.deferred else None)
    if resume_cursor and cursor >= plan.search.end:
        return queries.JobPosition(resume_cursor, None, (), is_done=False)
    deferred_endpoints = {
        *job["deferred_endpoints"],
        *ordered_scan.filter_ordered_endpoints(batch.deferred, config),
    }
    return queries.JobPosition(cursor, resume_cursor, deferred_endpoints, cursor >= plan.search.end)


async def _find_blocked_endpoints(
    tx: Connection, candidates: list[Candidate], rate: float | None, config: Config, now: int
) -> set[str]:
    """Return the endpoints of `candidates` that are paused, or have at least `rate` replays due at `now`.

    Further replays to these endpoints would later be sent in a burst. The set is empty if `rate` is None.
    """
    if not rate:
        return set()
    internal_ids = {candidate.endpoint for candidate in candidates} & config.endpoints.keys()
    paused = {internal_id for internal_id in internal_ids if config.is_paused(config.endpoints[internal_id])}
    return paused | await queries.find_backlogged_endpoints(tx, internal_ids - paused, now, ceil(rate))
