"""Scans for replay candidates. For an ordered endpoint, returns each ordering key's events in version order.

History is scanned by id, which differs from version order in two ways. Ids of the same millisecond are in
hash order. Also, an earlier version can have a later timestamp if a key's records span several partitions.
"""

from collections import defaultdict, deque
from collections.abc import Collection

from msgspec.structs import replace

from tidings.control.history.selection import Candidate
from tidings.control.replay import queries
from tidings.control.replay.plan import ReplayPlan
from tidings.core.config import Config
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.storage.pool import Db


def filter_ordered_endpoints(candidates: Collection[Candidate], config: Config) -> set[str]:
    endpoints = (config.endpoints.get(internal_id) for internal_id in {item.endpoint for item in candidates})
    return {endpoint.internal_id for endpoint in endpoints if endpoint and endpoint.options.ordered}


async def scan_in_order(
    db: Db, plan: ReplayPlan, config: Config, after: str, limit: int
) -> tuple[list[Candidate], str]:
    """Return the next candidates, in the order in which to queue them, and the cursor after them.

    If any candidate's endpoint is ordered, the scan continues to the end of the cursor's millisecond. The
    result then also includes the earlier versions of those candidates, even if their ids are past the cursor.
    """
    candidates, cursor = await plan.scan_window(db, config, after, limit)
    if not filter_ordered_endpoints(candidates, config):
        return candidates, cursor
    remainder = _clamp_until(plan, get_id_timestamp(cursor))
    while cursor < remainder.search.end:
        window, cursor = await remainder.scan_window(db, config, cursor)
        candidates += window
    candidates += await _scan_earlier_versions(db, plan, config, candidates, cursor)
    return _sort_keys_by_version(candidates), cursor


def _clamp_until(plan: ReplayPlan, timestamp_ms: int) -> ReplayPlan:
    selection = replace(plan.search.selection, until=min(timestamp_ms, plan.search.selection.until))
    return replace(plan, search=replace(plan.search, selection=selection))


def _get_key(candidate: Candidate) -> tuple[str, str | None]:
    return candidate.endpoint, candidate.event.subject


def _get_version(candidate: Candidate) -> int:
    return candidate.event.version or 0


async def _scan_earlier_versions(
    db: Db, plan: ReplayPlan, config: Config, candidates: Collection[Candidate], after: str
) -> list[Candidate]:
    """Return the candidates after the id `after` that must be sent before one of `candidates`."""
    ordered_endpoints = filter_ordered_endpoints(candidates, config)
    latest_events = {
        _get_key(item): item.event
        for item in sorted(candidates, key=_get_version)
        if item.endpoint in ordered_endpoints and item.event.subject
    }
    id_range = await queries.find_earlier_version_range(db, latest_events.values(), after, plan.search.end)
    if id_range is None:
        return []
    first_timestamp, last_timestamp = map(get_id_timestamp, id_range)
    remainder, cursor = _clamp_until(plan, last_timestamp), get_min_id(first_timestamp)
    earlier_versions: list[Candidate] = []
    while cursor < remainder.search.end:
        window, cursor = await remainder.scan_window(db, config, cursor)
        earlier_versions += (
            item
            for item in window
            if (latest := latest_events.get(_get_key(item))) and _get_version(item) < (latest.version or 0)
        )
    return earlier_versions


def _sort_keys_by_version(candidates: list[Candidate]) -> list[Candidate]:
    """Sort the `candidates` of each key by version. Each key keeps the list indexes that it occupied."""
    queues = defaultdict[tuple[str, str | None], deque[Candidate]](deque)
    for candidate in sorted(candidates, key=_get_version):
        queues[_get_key(candidate)].append(candidate)
    return [queues[_get_key(candidate)].popleft() for candidate in candidates]
