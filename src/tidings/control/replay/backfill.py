"""Finds the events that match an endpoint's current configuration but have no delivery to that endpoint."""

from itertools import groupby

from tidings.control.history import selection_queries
from tidings.control.history.selection import Candidate, SelectionScan, get_event_owners
from tidings.core.config import Config
from tidings.core.ids import get_delivery_id_range, make_delivery_id
from tidings.kinds.messages.event_types import matches_type
from tidings.kinds.registry import KINDS
from tidings.storage.history_reader import decode_event
from tidings.storage.pool import Db

WINDOW_SIZE = 500  # the approximate limit on both the events and the candidates in one scan window


async def scan_window(
    db: Db, search: SelectionScan, config: Config, after: str, issued_at: int
) -> tuple[list[Candidate], str]:
    """Return the backfill candidates in the next window after the id `after`, and the window's last id.

    Events that were appended after `issued_at` are excluded. If `search.endpoints` is None, endpoints that
    were created after `issued_at` are also excluded.
    """
    internal_ids = None if search.endpoints is None else set(search.endpoints)
    owners = None
    if internal_ids is not None:
        endpoints = filter(None, map(config.endpoints.get, internal_ids))
        owners = get_event_owners({endpoint.owner for endpoint in endpoints}, config)
    rows, window_end = await selection_queries.list_window_events(db, owners, after, search.end, WINDOW_SIZE)
    candidates: list[Candidate] = []
    # Events that share an id prefix have interleaved delivery ids, so they must all be in the same window.
    for (_, group_end), group in groupby(rows, lambda row: get_delivery_id_range(row["id"])):
        for row in group:
            event, size = decode_event(row), selection_queries.get_body_size(row)
            kind = KINDS[event.kind]
            candidates += (
                Candidate(delivery_id, endpoint.internal_id, "skipped", 0, event, size, is_backfill=True)
                for endpoint in kind.find_candidate_endpoints(event, config)
                if (
                    endpoint.created_at <= issued_at
                    if internal_ids is None
                    else endpoint.internal_id in internal_ids
                )
                and event.log_append_time <= issued_at
                and matches_type(endpoint.types, event.type)
                and search.selection.matches_event(event, endpoint.internal_id)
                and (delivery_id := make_delivery_id(event.id, endpoint.internal_id)) > after
            )
        if len(candidates) >= WINDOW_SIZE:
            window_end = group_end
            break
    routed_ids = await selection_queries.filter_routed_deliveries(db, [item.id for item in candidates])
    return [candidate for candidate in candidates if candidate.id not in routed_ids], window_end
