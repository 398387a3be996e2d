"""Applies endpoints' filters to the replay candidates that were never queued."""

import asyncio
from collections import defaultdict
from itertools import batched

from tidings.control.history.selection import Candidate
from tidings.core.config import Config, Endpoint
from tidings.core.routing import evaluate_filters
from tidings.storage import history_reader
from tidings.storage.pool import Db

EVENTS_PER_QUERY = 64  # limits one query's result to 16 MiB of event bodies


async def drop_filtered_candidates(db: Db, candidates: list[Candidate], config: Config) -> list[Candidate]:
    """Return `candidates`, omitting each skipped or backfilled one that fails its endpoint's current filter.

    The other candidates were already filtered when they were queued, so they are not filtered again.
    """
    endpoints_by_event: dict[str, list[Endpoint]] = defaultdict(list)
    for candidate in candidates:
        endpoint = config.endpoints.get(candidate.endpoint)
        if (
            endpoint
            and endpoint.options.filter
            and candidate.state == "skipped"
            and not candidate.event.endpoint
        ):
            endpoints_by_event[candidate.event.id].append(endpoint)
    excluded: set[tuple[str, str]] = set()
    for event_ids in batched(endpoints_by_event, EVENTS_PER_QUERY, strict=False):
        events = await history_reader.get_events(db, event_ids)
        exclusions = (
            (event.id, internal_id)
            for event in events.values()
            for internal_id, reason in evaluate_filters(event, endpoints_by_event[event.id])
            if reason
        )
        await asyncio.to_thread(excluded.update, exclusions)  # slow filters must not block the event loop
    return [candidate for candidate in candidates if (candidate.event.id, candidate.endpoint) not in excluded]
