"""The stored definition of a replay job: which deliveries it selects, and which of them may be sent."""

from collections import Counter

import asyncpg
import msgspec
from msgspec import Struct

from tidings.control.history.catch_up import get_history_watermark
from tidings.control.history.selection import Candidate, SelectionScan
from tidings.control.progress import ProgressCallback
from tidings.control.replay import backfill, preview_queries, queries
from tidings.control.replay.filtering import drop_filtered_candidates
from tidings.control.replay.models import ReplayableState
from tidings.core import clock
from tidings.core.config import Config
from tidings.core.events import Delivery, State
from tidings.core.routing import get_skip_reason
from tidings.kinds.registry import KINDS
from tidings.runtime import Runtime
from tidings.storage.pool import Db


class ReplayPlan(Struct, kw_only=True):
    search: SelectionScan
    states: tuple[ReplayableState, ...]
    rate: float | None
    issued_at: int
    backfill: bool = False
    by_state: dict[State, int] = {}  # counts of the deliveries that will be sent, by state
    withheld: dict[str, int] = {}  # counts of the selected deliveries that will not be sent, by reason
    backfill_count: int = 0
    # A match set is the stored set of delivery ids that `count_candidates` selected. A job that was created
    # by release 0.1 has none, and sends every delivery that `search` finds.
    has_match_set: bool = False
    is_previewed: bool = False  # True if the job may send only the deliveries in its match set

    async def scan_window(
        self, db: Db, config: Config, after: str, limit: int | None = None
    ) -> tuple[list[Candidate], str]:
        """Return the result of `SelectionScan.scan_window`, with any backfill candidates merged by id."""
        if not self.backfill:
            routed, cursor = await self.search.scan_window(db, self.states, after, limit)
            return await drop_filtered_candidates(db, routed, config), cursor
        unrouted, window_end = await backfill.scan_window(db, self.search, config, after, self.issued_at)
        routed, cursor = await self.search.scan_window(db, self.states, after, limit, window_end)
        # Deduplicate by id, because a delivery may be written to history between the two scans.
        candidates = {candidate.id: candidate for candidate in (*unrouted, *routed) if candidate.id <= cursor}
        merged = [candidates[id_] for id_ in sorted(candidates)]
        return await drop_filtered_candidates(db, merged, config), cursor

    async def count_candidates(
        self,
        runtime: Runtime,
        config: Config,
        match_set: str,
        preview_id: str | None,
        on_progress: ProgressCallback,
    ) -> set[str]:
        """Store the ids of the deliveries to send as `match_set`, and set the counts of this plan.

        If `preview_id` is set, a delivery is omitted unless that preview counted it. Returns the internal ids
        of the target endpoints.
        """
        pool, watermark, subscription_times = runtime.pool, 0, {}
        if self.backfill:
            watermark = await get_history_watermark(runtime) or 0
            subscription_times = await queries.get_subscription_times(pool, self.search.endpoints, watermark)

        async def scan_previewed_window(after: str) -> tuple[list[Candidate], str]:
            candidates, cursor = await self.scan_window(pool, config, after)
            if preview_id and candidates:
                previewed_ids = await preview_queries.get_ids(pool, preview_id, after, cursor)
                candidates = [candidate for candidate in candidates if candidate.id in previewed_ids]
            return candidates, cursor

        by_state, withheld, target_endpoints, chunk = Counter[State](), Counter[str](), set(), []
        async for candidate in self.search.iterate_windows(scan_previewed_window, on_progress):
            if candidate.is_backfill and candidate.event.log_append_time >= subscription_times.get(
                candidate.endpoint, watermark
            ):
                continue  # live traffic whose delivery is not yet in history
            if isinstance(run := self.build_next_run(candidate, config, self.issued_at), str):
                withheld[run] += 1
                continue
            by_state[candidate.state] += 1
            self.backfill_count += candidate.is_backfill
            target_endpoints.add(run.endpoint)
            chunk.append(candidate.id)
            if len(chunk) == preview_queries.CHUNK_SIZE:
                await preview_queries.insert_chunk(pool, match_set, chunk)
                chunk = []
        await preview_queries.insert_chunk(pool, match_set, chunk)
        self.by_state, self.withheld = dict(by_state), dict(withheld)
        self.has_match_set, self.is_previewed = True, preview_id is not None
        return target_endpoints

    def allows_uncounted(self, candidate: Candidate) -> bool:
        """Return True if the job may send `candidate` although it is not in the match set.

        The match set of a backfill omits events that were still in transit when `count_candidates` ran.
        """
        return not self.has_match_set or (candidate.is_backfill and not self.is_previewed)

    def build_next_run(self, candidate: Candidate, config: Config, now: int) -> Delivery | str:
        """Return the `Delivery` that resends `candidate`, or the reason why `candidate` must not be sent."""
        if (endpoint := config.endpoints.get(candidate.endpoint)) is None:
            return "endpoint_deleted"
        kind = KINDS[candidate.event.kind]
        if reason := get_skip_reason(kind, candidate.event, endpoint, config):
            return reason
        run = Delivery(
            id=candidate.id,
            endpoint=endpoint.internal_id,
            generation=endpoint.generation,
            expires_at=now + kind.ttl_ms,
            event=candidate.event,
            trigger="replay",
            run=candidate.run + 1,
            # With `issued_at=0`, every cancellation applies to the run. With `self.issued_at`, the
            # cancellations before that time do not apply.
            issued_at=self.issued_at if "cancelled" in self.states and not candidate.is_backfill else 0,
        )
        if marker := config.markers.find_terminating_marker(run):
            return marker.outcome[1]
        run.issued_at = self.issued_at
        return run


def get_retention_start(runtime: Runtime, now: int) -> int:
    """Return the earliest event time that a replay or a resend can select.

    Earlier events remain until their whole day is deleted, but their deliveries are no longer updated.
    """
    return now - runtime.settings.max_retention_days * clock.DAY_MS


def decode_plan(row: asyncpg.Record) -> ReplayPlan:
    return msgspec.json.decode(row["plan"], type=ReplayPlan)
