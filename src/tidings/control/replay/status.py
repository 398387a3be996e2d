"""Describes replay jobs: their scope, author, progress and results."""

import asyncio
from collections.abc import Collection
from time import monotonic

import asyncpg

from tidings.control.history.selection import SelectionScan
from tidings.control.models import PAGE_SIZE, Page, build_page
from tidings.control.progress import ProgressCallback, get_fraction, ignore_progress
from tidings.control.replay import outcomes, queries
from tidings.control.replay.models import WAITING, Replay, ReplayAuthor, ReplayScope
from tidings.control.replay.plan import ReplayPlan, decode_plan
from tidings.core import clock
from tidings.core.config import Config, format_owner, split_owner
from tidings.core.errors import NotFoundError
from tidings.core.ids import parse_uuid
from tidings.core.markers import hash_identifier, unescape_type_pattern
from tidings.runtime import Runtime
from tidings.storage import history_reader

DELETED = "(deleted)"


class _OwnerIndex:
    """Maps a plan's owner hashes back to ids. Hashing is slow, so all the jobs on a page share one index."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._ids_by_hash: dict[str, dict[str, str]] = {}  # by owner type

    def find_selected_owner(self, search: SelectionScan, owner_hashes: Collection[str]) -> tuple[str, str]:
        """Return the type and the id of the selected project or organization."""
        owner_types = ["organization"]  # multiple hashes mean that an organization was selected
        if len(owner_hashes) == 1:
            owner_types.insert(0, "project")
            for endpoint in filter(None, map(self._config.endpoints.get, search.endpoints or ())):
                if hash_identifier(endpoint.owner) in owner_hashes:
                    return split_owner(endpoint.owner)
        for owner_type in owner_types:
            ids_by_hash = self._get_ids_by_hash(owner_type)
            if matching_hashes := ids_by_hash.keys() & owner_hashes:
                return owner_type, ids_by_hash[matching_hashes.pop()]
        return owner_types[0], DELETED

    def _get_ids_by_hash(self, owner_type: str) -> dict[str, str]:
        if owner_type not in self._ids_by_hash:
            ids = self._config.projects if owner_type == "project" else self._config.organizations
            self._ids_by_hash[owner_type] = {
                hash_identifier(format_owner(owner_type, id_)): id_ for id_ in ids
            }
        return self._ids_by_hash[owner_type]


def describe_plan(
    plan: ReplayPlan,
    target_endpoints: Collection[str],
    config: Config,
    owner_index: _OwnerIndex | None = None,
) -> Replay:
    """Return the preview of `plan`, without a token."""
    endpoints = filter(None, map(config.endpoints.get, target_endpoints))
    return Replay(
        job_id=None,
        state="preview",
        matched=sum(plan.by_state.values()),
        by_state=plan.by_state,
        backfilled=plan.backfill_count,
        withheld=plan.withheld,
        queued=0,
        rate=plan.rate,
        created_at=clock.format_rfc3339(plan.issued_at),
        since=clock.format_rfc3339(plan.search.selection.since),
        until=clock.format_rfc3339(plan.search.selection.until),
        scope=_describe_scope(plan.search, config, owner_index or _OwnerIndex(config)),
        states=plan.states,
        backfill=plan.backfill,
        author=None,
        paused=any(map(config.is_paused, endpoints)),
    )


def describe_job(
    row: asyncpg.Record, config: Config, *, for_operator: bool, owner_index: _OwnerIndex | None = None
) -> Replay:
    """Return the job without its results. An operator's name is shown only if `for_operator` is true."""
    job = describe_plan(decode_plan(row), row["target_endpoints"], config, owner_index)
    job.job_id, job.state, job.queued = row["id"], row["state"], row["queued"]
    if author_type := row["author_type"]:
        is_name_visible = for_operator or author_type != "operator"
        job.author = ReplayAuthor(author_type, row["author_name"] if is_name_visible else None)
    return job


def _describe_scope(search: SelectionScan, config: Config, owner_index: _OwnerIndex) -> ReplayScope:
    selection = search.selection
    scope = ReplayScope(event=selection.event, type=selection.type and unescape_type_pattern(selection.type))
    if selection.endpoint:
        endpoint = config.endpoints.get(selection.endpoint)
        scope.endpoint = endpoint.id if endpoint else DELETED
    if selection.owners:
        setattr(scope, *owner_index.find_selected_owner(search, selection.owners))
    return scope


async def require_job(runtime: Runtime, job_id: str) -> asyncpg.Record:
    if (job_uuid := parse_uuid(job_id)) and (row := await queries.get_job(runtime.pool, job_uuid)):
        return row
    raise NotFoundError("replay job")


async def get_status(runtime: Runtime, config: Config, job_id: str, *, for_operator: bool = True) -> Replay:
    """Return the job with `outcomes` and `not_sent`, without an access check."""
    # Read the job first: if it has stopped, the results then include every delivery that it has queued.
    row = await require_job(runtime, job_id)
    job = describe_job(row, config, for_operator=for_operator)
    results = await outcomes.count_results(runtime.pool, row["id"])
    not_sent = results.withheld + results.unsent_runs
    if job.state != "running":
        reason = "replay_cancelled" if job.state == "cancelled" else "no_longer_selected"
        not_sent[reason] += max(job.matched - job.queued - results.withheld.total(), 0)
    job.outcomes, job.not_sent = dict(results.outcomes), dict(+not_sent)
    return job


async def list_jobs(
    runtime: Runtime,
    config: Config,
    cursor: str | None = None,
    *,
    endpoint: str | None = None,
    for_operator: bool = True,
    limit: int = PAGE_SIZE,
) -> Page[Replay]:
    """Return a page of jobs without results, newest first. `endpoint` selects a tenant's own jobs."""
    before = parse_uuid(cursor or "") or history_reader.MAX_ID
    owner_index = _OwnerIndex(config)
    return build_page(
        await queries.list_jobs(runtime.pool, endpoint, before, limit + 1),
        lambda row: row["id"],
        lambda row: describe_job(row, config, for_operator=for_operator, owner_index=owner_index),
        limit,
    )


async def wait_for_job(
    runtime: Runtime, config: Config, job_id: str, on_progress: ProgressCallback = ignore_progress
) -> Replay:
    """Wait until the job has stopped running and has no WAITING deliveries. Return the job's status."""
    while True:
        started_at = monotonic()
        job = await get_status(runtime, config, job_id)
        waiting_count = (job.outcomes or {}).get(WAITING, 0)
        if job.state != "running" and not waiting_count:
            return job
        on_progress("Replaying", get_fraction(0, job.queued - waiting_count, job.matched))
        # Back off in proportion to the duration of `get_status`.
        await asyncio.sleep(0.3 + 4 * (monotonic() - started_at))
