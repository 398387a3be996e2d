"""Resolves an operator's selectors, and scans history for the deliveries that they match."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from tidings.control.history import selection_queries
from tidings.control.models import Name, Request, Time, format_time
from tidings.control.progress import ProgressCallback, get_fraction
from tidings.core import clock
from tidings.core.clock import MAX_TIMESTAMP_MS
from tidings.core.config import Config, Endpoint, format_owner, split_owner
from tidings.core.errors import NotFoundError, RequestError
from tidings.core.events import Event, State
from tidings.core.ids import get_id_timestamp, get_min_id, parse_uuid
from tidings.core.markers import Selection, escape_type_pattern, hash_identifier
from tidings.storage.history_reader import decode_event
from tidings.storage.pool import Db


class Selectors(Request, kw_only=True):
    project: Name | None = None
    organization: Annotated[Name | None, Meta(description="Includes the organization's projects.")] = None
    endpoint: Name | None = None
    event: Name | None = None
    type: Annotated[Name | None, Meta(description="`*` matches any text.")] = None
    since: Time | None = None
    until: Annotated[Time | None, Meta(description="Default: now.")] = None


class Candidate(NamedTuple):
    id: str
    endpoint: str
    state: State
    run: int  # the delivery's latest run number; each manual retry or replay starts a new run
    event: Event  # without its body
    size: int  # the size of the event's uncompressed body, in bytes
    is_backfill: bool = False  # True if history has no delivery of `event` to `endpoint`


class SelectionScan(Struct, frozen=True):
    """A resolved selection. It contains no tenant id in plain text, so it may be stored."""

    selection: Selection
    endpoints: list[str] | None  # internal ids of the endpoints to scan; None scans every endpoint

    @property
    def start(self) -> str:
        return get_min_id(self.selection.since)

    @property
    def end(self) -> str:
        return get_min_id(self.selection.until + 1)

    def clamp_since(self, timestamp_ms: int) -> SelectionScan:
        return SelectionScan(
            replace(self.selection, since=max(self.selection.since, timestamp_ms)), self.endpoints
        )

    def describe_selection(self) -> dict[str, object]:
        """Return the selection's time range, event type and event id, for an audit entry."""
        selection = self.selection
        return {
            "since": format_time(selection.since or None),
            "until": format_time(selection.until),
            "type": selection.type,
            "event_id": selection.event,
        }

    async def scan_window(
        self,
        db: Db,
        states: Collection[State],
        after: str,
        limit: int | None = None,
        max_id: str | None = None,
    ) -> tuple[list[Candidate], str]:
        """Scan the next window (range of delivery ids) after `after`. Return the matches and the next cursor.

        The scan reads at most `limit` deliveries whose state is in `states`. The list of matches may be
        empty. The cursor is at most `max_id`, and equals `self.end` when the scan is complete.
        """
        window_end_id = await selection_queries.get_window_end(db, self.endpoints, after, max_id or self.end)
        rows = await selection_queries.list_window_deliveries(
            db, self.endpoints, states, after, window_end_id, limit
        )
        candidates = (
            Candidate(
                row["delivery"],
                row["target"],
                row["state"],
                row["run"],
                decode_event(row),
                selection_queries.get_body_size(row),
            )
            for row in rows
        )
        selected = [
            candidate
            for candidate in candidates
            if self.selection.matches_event(candidate.event, candidate.endpoint)
        ]
        return selected, rows[-1]["delivery"] if len(rows) == limit else window_end_id

    def iterate_candidates(
        self, db: Db, states: Collection[State], on_progress: ProgressCallback
    ) -> AsyncIterator[Candidate]:
        return self.iterate_windows(lambda after: self.scan_window(db, states, after), on_progress)

    async def iterate_windows(
        self,
        scan_window: Callable[[str], Awaitable[tuple[list[Candidate], str]]],
        on_progress: ProgressCallback,
    ) -> AsyncIterator[Candidate]:
        cursor, first_timestamp = self.start, 0
        while cursor < self.end:
            candidates, cursor = await scan_window(cursor)
            first_timestamp = first_timestamp or get_id_timestamp(cursor)
            on_progress(
                "Searching history",
                get_fraction(first_timestamp, get_id_timestamp(cursor), self.selection.until),
            )
            for candidate in candidates:
                yield candidate


def get_event_owners(endpoint_owners: Collection[str], config: Config) -> set[str]:
    """Return `endpoint_owners`, and the organizations of each enterprise among them."""
    owners = set(endpoint_owners)
    if enterprise_ids := {id_ for owner_type, id_ in map(split_owner, owners) if owner_type == "enterprise"}:
        owners.update(
            format_owner("organization", organization.id)
            for organization in config.organizations.values()
            if organization.enterprise_id in enterprise_ids
        )
    return owners


def resolve_selectors(selectors: Selectors, config: Config, now: int | None = None) -> SelectionScan:
    """Resolve `selectors` against `config`.

    `selectors.until` defaults to `now`, or to the current time if `now` is None. Raises RequestError if a
    selector is unknown, ambiguous or malformed, or if `since` is later than `until`.
    """
    owners = resolve_owners(selectors, config)
    internal_ids = selected_id = None
    if selectors.endpoint:
        selected_id = find_endpoint(selectors.endpoint, owners, config).internal_id
        internal_ids = [selected_id]
    elif owners is not None:
        organization = config.organizations.get(selectors.organization or "")
        # Include the enterprise's endpoints, because they receive some of the organization's events.
        enterprise = format_owner("enterprise", (organization and organization.enterprise_id) or "")
        internal_ids = [
            endpoint.internal_id
            for endpoint in config.endpoints.values()
            if endpoint.owner in owners or endpoint.owner == enterprise
        ]
    since = max(clock.from_datetime(selectors.since), 0) if selectors.since else 0
    until = clock.from_datetime(selectors.until) if selectors.until else now or clock.get_time_ms()
    # A UTC offset can put a time outside the range that RFC 3339 can represent in UTC.
    since, until = min(since, MAX_TIMESTAMP_MS), min(max(until, 0), MAX_TIMESTAMP_MS)
    if since > until:
        raise RequestError(
            "INVALID_REQUEST",
            f"`since` ({format_time(since)}) must not be later than "
            f"`until` ({format_time(until)}), which defaults to now.",
        )
    if event := selectors.event:
        if (event := parse_uuid(event)) is None:
            raise RequestError(
                "INVALID_REQUEST", "`event` must be an event's id, as `tidings trace` shows it."
            )
        since = min(max(since, get_id_timestamp(event)), MAX_TIMESTAMP_MS)
        until = min(until, get_id_timestamp(event))
    selection = Selection(
        since=since,
        until=until,
        owners=None if owners is None else frozenset(map(hash_identifier, owners)),
        endpoint=selected_id,
        event=event,
        type=selectors.type and escape_type_pattern(selectors.type),
    )
    return SelectionScan(selection, internal_ids)


def resolve_owners(selectors: Selectors, config: Config) -> set[str] | None:
    """Return the selected owners, or None if `selectors` has no project or organization.

    Raises NotFoundError if an id is unknown or the project is not in the organization. Returning an empty
    selection instead would look like success.
    """
    owners = None
    if selectors.organization:
        if selectors.organization not in config.organizations:
            raise NotFoundError("organization")
        owners = {format_owner("organization", selectors.organization)} | {
            format_owner("project", project.id)
            for project in config.projects.values()
            if project.organization_id == selectors.organization
        }
    if selectors.project:
        project = format_owner("project", selectors.project)
        if selectors.project not in config.projects or (owners and project not in owners):
            raise NotFoundError("project")
        owners = {project}
    return owners


def find_endpoint(endpoint_id: str, owners: Collection[str] | None, config: Config) -> Endpoint:
    matches = [
        endpoint
        for endpoint in config.endpoints.values()
        if endpoint.id == endpoint_id and (not owners or endpoint.owner in owners)
    ]
    if not matches:
        raise NotFoundError("endpoint")
    if len(matches) > 1:
        raise RequestError(
            "PROJECT_REQUIRED", "Several endpoints have that id. Also give the project or organization."
        )
    return matches[0]
