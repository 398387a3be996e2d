"""An index of markers (cancellations and erasures). It finds an event's markers without a full scan."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tidings.core.events import Delivery, Event, RecordOutcome
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.core.markers import AUDIT_KIND, NO_ENDPOINT, Marker, hash_identifier
from tidings.core.period_index import PeriodIndex


class MarkerSummary(NamedTuple):
    """Summarizes the markers that could match an endpoint's deliveries."""

    added_count: int  # increases whenever one of these markers is added or replaced
    issued_at: int  # the latest `Marker.issued_at`
    until: int  # the latest `Marker.until`


type _Key = tuple[str | int, ...]

_ANY_OWNER = "*"  # replaces the owner hash in an index key if the marker's `owners` is None
_NO_OWNER = ""  # replaces the owner hash in an index key if the record has no owner
_NULL_HASH = hash_identifier("")  # the hash of an absent subject or actor


def _get_index_keys(marker: Marker) -> list[_Key]:
    """Return the index keys of `marker`. The marker's most selective member determines the keys."""
    if marker.action == "stop":
        return [("replay", marker.issued_at)]
    if marker.event is not None:
        return [("event", marker.event)]
    if marker.dependent_events is not None:
        return [("event", event_id) for event_id in marker.dependent_events]
    if marker.subjects is not None:
        owners = [_ANY_OWNER] if marker.owners is None else [*marker.owners, _NO_OWNER]
        return [("subject", owner, subject) for owner in owners for subject in marker.subjects]
    if marker.actor is not None:
        return [("actor", marker.actor)]
    if marker.endpoint is not None:
        return [("endpoint", marker.endpoint)]
    return [("owner", owner) for owner in ([_ANY_OWNER] if marker.owners is None else marker.owners)]


def _get_lookup_keys(id_: str, owner: str | None, subject: str | None, actor: str | None) -> list[_Key]:
    """Return the index keys of the markers that could match a record with these identifiers.

    The `endpoint` and `replay` keys depend on a delivery, and are not included.
    """
    hashes = (
        hash_identifier(owner) if owner else _NO_OWNER,
        hash_identifier(subject or ""),
        hash_identifier(actor or ""),
    )
    return [("event", id_), *_get_lookup_keys_for_hashes(*hashes)]


def _get_lookup_keys_for_hashes(owner_hash: str, subject_hash: str, actor_hash: str) -> list[_Key]:
    """Return the `subject`, `actor` and `owner` index keys for identifiers that are already hashed."""
    return [
        ("subject", owner_hash, subject_hash),
        ("subject", _ANY_OWNER, subject_hash),
        ("actor", actor_hash),
        ("owner", owner_hash),
        ("owner", _ANY_OWNER),
    ]


def _get_summary_keys(marker: Marker) -> list[_Key]:
    """Return the keys of the summaries that include `marker`. Each key denotes a set of endpoints."""
    if marker.endpoint is not None:
        return [("endpoint", marker.endpoint)]
    if marker.owners is None:
        # Only audit events have an actor. A project's endpoints never receive audit events.
        is_audit_only = marker.actor is not None or marker.event_kind == AUDIT_KIND
        return [("audit",) if is_audit_only else ("all",)]
    keys: list[_Key] = [("owner", owner) for owner in marker.owners]
    # An enterprise's endpoints receive the events of the enterprise's organizations. Any of `marker.owners`
    # could be an organization, because a hash does not show the owner's type.
    return [*keys, ("enterprise",)] if marker.event_kind in (None, AUDIT_KIND) else keys


class Markers:
    """An index of markers. A lookup reads only the markers whose selectors and `until` could match."""

    def __init__(self, markers: Iterable[Marker] = ()) -> None:
        self._markers_by_id: dict[str, Marker] = {}
        self._erasures = PeriodIndex[_Key, Marker]()
        self._cancellations = PeriodIndex[_Key, Marker]()  # actions `cancel` and `stop`
        self._summaries: dict[_Key, MarkerSummary] = {}
        # `_max_until` is the highest `until` ever added. `_max_erasure_until` counts only erasures. A record
        # with a higher timestamp needs no index lookup.
        self._max_until = self._max_erasure_until = -1
        self.erased_id_bound = get_min_id(0)  # an id at or above this bound cannot match an erasure
        for marker in markers:
            self.add(marker)

    def __len__(self) -> int:
        return len(self._markers_by_id)

    def add(self, marker: Marker) -> None:
        """Add `marker`, replacing any marker with the same id."""
        if previous := self._markers_by_id.get(marker.id):
            self._get_index(previous).remove(_get_index_keys(previous), previous)
        self._markers_by_id[marker.id] = marker
        self._get_index(marker).add(_get_index_keys(marker), marker)
        self._max_until = max(self._max_until, marker.until)
        if marker.action == "erase":
            self._max_erasure_until = max(self._max_erasure_until, marker.until)
            self.erased_id_bound = get_min_id(self._max_erasure_until + 1)
        for key in _get_summary_keys(marker):
            count, issued_at, until = self._summaries.get(key, (0, 0, 0))
            self._summaries[key] = MarkerSummary(
                count + 1, max(issued_at, marker.issued_at), max(until, marker.until)
            )

    def _get_index(self, marker: Marker) -> PeriodIndex[_Key, Marker]:
        return self._erasures if marker.action == "erase" else self._cancellations

    def find_terminating_marker(self, delivery: Delivery) -> Marker | None:
        """Return a marker that terminates `delivery`, or None. Erasures take precedence."""
        event = delivery.event
        if event.log_append_time > self._max_until:
            return None
        keys = _get_lookup_keys(event.id, event.owner, event.subject, event.actor)
        keys += ("endpoint", delivery.endpoint), ("replay", delivery.issued_at)
        for index in self._erasures, self._cancellations:
            for marker in index.find(keys, event.log_append_time):
                if marker.terminates_delivery(delivery):
                    return marker
        return None

    def find_cancellations(self, event: Event) -> Iterator[Marker]:
        """Yield the cancellations that apply to `event` for every endpoint. `event.body` is not read."""
        if event.log_append_time <= self._max_until:
            keys = _get_lookup_keys(event.id, event.owner, event.subject, event.actor)
            for marker in self._cancellations.find(keys, event.log_append_time):
                if marker.matches_event(event, NO_ENDPOINT):
                    yield marker

    def is_cancelled(self, event: Event) -> bool:
        """Return True if the operator cancelled `event` for every endpoint. The polling API omits it."""
        return any(self.find_cancellations(event))

    def is_erased(self, item: Event | RecordOutcome) -> bool:
        if item.id >= self.erased_id_bound:
            return False
        actor = item.actor if isinstance(item, Event) else None
        return any(self.find_erasures(item.id, item.kind, item.owner, item.subject, actor))

    def find_erasures(
        self, id_: str, kind: str, owner: str | None, subject: str | None, actor: str | None = None
    ) -> Iterator[Marker]:
        """Yield the erasures that cover the event or record outcome with these members."""
        timestamp_ms = get_id_timestamp(id_)
        for marker in self._erasures.find(_get_lookup_keys(id_, owner, subject, actor), timestamp_ms):
            if marker.matches_record(id_, timestamp_ms, kind, owner, subject, actor):
                yield marker

    @property
    def has_erasures(self) -> bool:
        return self._max_erasure_until >= 0

    def get_max_erasure_until(
        self, kind: str, owner_hash: str, subject_hash: str | None, actor_hash: str | None, *, before: int
    ) -> int:
        """Return the latest `until` among the erasures that match `kind` and the hashes, or 0 if none match.

        An erasure is ignored if its `until` is at or after `before`, or if it selects a single event.
        """
        subject_hash, actor_hash = subject_hash or _NULL_HASH, actor_hash or _NULL_HASH
        last_until = 0
        for key in _get_lookup_keys_for_hashes(owner_hash, subject_hash, actor_hash):
            for marker in self._erasures.find_before(key, before):
                if (
                    marker.event_kind in (None, kind)
                    and (marker.owners is None or owner_hash in marker.owners)
                    and marker.actor in (None, actor_hash)
                ):
                    last_until = max(last_until, marker.until)
                    break
        return last_until

    def summarize_for_endpoint(self, internal_id: str, owner: str) -> MarkerSummary | None:
        """Summarize the markers that could match the endpoint's deliveries. Return None if there are none."""
        keys: list[_Key] = [("all",), ("endpoint", internal_id), ("owner", hash_identifier(owner))]
        if not owner.startswith("project:"):
            keys.append(("audit",))
        if owner.startswith("enterprise:"):
            keys.append(("enterprise",))
        if not (summaries := [self._summaries[key] for key in keys if key in self._summaries]):
            return None
        added_counts, issue_times, until_times = zip(*summaries, strict=True)
        return MarkerSummary(sum(added_counts), max(issue_times), max(until_times))
