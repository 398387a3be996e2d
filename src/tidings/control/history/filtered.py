"""Finds the filter that excluded an event, by evaluating the endpoint's past filters again."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import NamedTuple

from tidings.core.events import Event
from tidings.core.filter_operators import StepLimitError
from tidings.core.filters import Document, Filter
from tidings.storage import option_versions
from tidings.storage.pool import Db

# After this timeout, `FilterHistory` stops evaluating filters, and assumes that they exclude the event.
EVALUATION_TIMEOUT_SECONDS = 2


class FilterVersion(NamedTuple):
    endpoint: str
    source: str
    created_at: int
    replaced_at: int | None


class FilterMismatch(NamedTuple):
    source: str  # the filter's JSON
    condition: str | None  # the path of the first condition that failed; None if not evaluated
    is_unchanged: bool  # True if the filter was evaluated, predates the event, and is still in effect


class FilterHistory:
    def __init__(self, versions: Iterable[FilterVersion] = ()) -> None:
        """`versions` must be ordered oldest first."""
        self._versions: dict[str, list[FilterVersion]] = defaultdict(list)
        for version in versions:
            self._versions[version.endpoint].append(version)
        self._filters: dict[str, Filter] = {}  # by source
        self._parsed: tuple[str, Document] | None = None  # the id and parsed body of the last evaluated event
        self._deadline = monotonic() + EVALUATION_TIMEOUT_SECONDS

    def has_versions(self) -> bool:
        return bool(self._versions)

    def find_mismatch(self, event: Event, internal_id: str, includes_later: bool) -> FilterMismatch | None:
        """Evaluate the filter that the endpoint had at the time of `event`, and return any mismatch.

        If that finds no mismatch and `includes_later` is True, also evaluate the later filters, oldest first.
        """
        event_time = event.log_append_time
        versions = (
            version
            for version in self._versions.get(internal_id, ())
            if (version.replaced_at or event_time) >= event_time
            and (includes_later or version.created_at <= event_time)
        )
        for _, source, created_at, replaced_at in islice(versions, option_versions.MAX_FILTER_VERSIONS):
            if monotonic() > self._deadline:
                return FilterMismatch(source, None, is_unchanged=False)
            if self._parsed is None or self._parsed[0] != event.id:
                self._parsed = event.id, Document(event.body)
            if source not in self._filters:
                self._filters[source] = Filter(source)
            # Exceeding the step limit is not a mismatch. Fan-out records that case as a delivery with the
            # reason `filter_limit_exceeded`.
            with suppress(StepLimitError):
                if condition := self._filters[source].find_mismatch(self._parsed[1]):
                    return FilterMismatch(source, condition, replaced_at is None and created_at <= event_time)
        return None


async def load_filter_history(
    db: Db, internal_ids: Collection[str], events: Iterable[Event]
) -> FilterHistory:
    rows = await option_versions.list_filters(db, internal_ids, {event.log_append_time for event in events})
    return FilterHistory(FilterVersion(*row) for row in rows)
