"""`tidings cancel --retract`: makes the record ids of cancelled events reusable, and rolls back payments.

The command never writes stream state. It publishes records, and the sequencer changes the state when it
processes them. Event versions and bodies therefore depend only on the Kafka log.

Each step is planned from the current state. Repeating the command completes an interrupted retraction, and
changes nothing after a completed one.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from itertools import batched
from uuid import uuid4

from msgspec.structs import replace

from tidings.control.cancellation import payment_streams, queries
from tidings.control.cancellation.retraction_producer import RetractionProducer
from tidings.control.cancellation.retraction_result import RetractedPayment, RetractionResult
from tidings.control.history.catch_up import wait_for_history
from tidings.control.kafka_cluster import require_cluster
from tidings.control.progress import ProgressCallback, ignore_progress
from tidings.core import clock
from tidings.core.config import split_owner
from tidings.core.deduplication import RELEASE_TTL_MS, get_unique_key_name
from tidings.core.errors import UnavailableError
from tidings.core.events import Event
from tidings.core.key_releases import KeyRelease
from tidings.core.marker_index import Markers
from tidings.core.markers import NO_ENDPOINT, Marker, Selection
from tidings.core.records import RecordOrigin
from tidings.kafka import clients
from tidings.kinds.payments.event_types import CANCELLED
from tidings.kinds.payments.event_types import NAME as PAYMENTS
from tidings.kinds.payments.retraction import Retraction, apply_retraction, list_releases
from tidings.kinds.payments.retraction_plan import StreamHistory
from tidings.kinds.payments.timeline import get_leg_payment_id, get_origin
from tidings.kinds.registry import KINDS
from tidings.runtime import Runtime
from tidings.storage import config_cache, markers
from tidings.storage.pool import Db

CATCH_UP_TIMEOUT_SECONDS = 60
BATCH_SIZE = 500  # the maximum number of payments per query, and of released keys per Kafka record
# A stream (a root payment and its transfers) needs up to three rounds: roll back its state, release its
# unique keys, and verify the result. A record published during the retraction can require another round.
MAX_ROUNDS = 8


class _Retractor:
    """Retracts the events that `marker` selects. If `producer` is None, only computes the result."""

    def __init__(
        self,
        runtime: Runtime,
        marker: Marker,
        stored_markers: Markers,
        producer: RetractionProducer | None,
        on_progress: ProgressCallback,
    ) -> None:
        self._runtime, self._marker, self._markers = runtime, marker, stored_markers
        self._producer, self._on_progress = producer, on_progress
        self._markers.add(marker)
        self._dependent_ids: set[str] = set()
        self._released: set[KeyRelease] = set()
        self._result = RetractionResult()

    async def run(self, owners: Collection[str] | None) -> RetractionResult:
        await self._wait_for_history(KINDS.keys())
        streams = await self._find_streams(await self._scan_events(owners))
        for _ in range(MAX_ROUNDS):
            for owner, selected_ids in streams.items():
                streams[owner] = await self._process_streams(owner, selected_ids)
            if self._producer:
                await self._wait_for_history(self._producer.pop_written_topics())
            if not any(streams.values()):
                self._result.dependent_events = len(self._dependent_ids)
                return self._result
        raise UnavailableError("The selected payments keep changing. Stop their producer.")

    async def _wait_for_history(self, topics: Collection[str]) -> None:
        if self._producer and topics:
            self._on_progress("Waiting for the sequencer and the projector", 0)
            if not await wait_for_history(self._runtime, topics, CATCH_UP_TIMEOUT_SECONDS):
                raise UnavailableError(
                    f"The sequencer or the projector has not caught up in {CATCH_UP_TIMEOUT_SECONDS} s:"
                    " see `tidings status`."
                )

    async def _scan_events(
        self, owners: Collection[str] | None
    ) -> dict[str, dict[str, payment_streams.LatestEvent]]:
        """Make the record ids of the selected non-payment events reusable. Return the payments by owner."""
        payments = defaultdict[str, dict[str, payment_streams.LatestEvent]](dict)
        pool = self._runtime.pool
        async for events in queries.iterate_selected_events(pool, self._marker, owners, self._on_progress):
            self._result.events += len(events)
            for event in events:
                if event.kind == PAYMENTS and (id_ := event.subject) and event.version:
                    latest_events = payments[event.owner]
                    if id_ not in latest_events or event.version > latest_events[id_][0]:
                        latest_events[id_] = event.version, get_origin(event)
            await self._free_record_ids([e for e in events if e.kind != PAYMENTS and e.record_id])
        return payments

    async def _free_record_ids(self, events: list[Event]) -> None:
        if not (self._producer and events):
            return
        superseded_ids = await queries.find_superseded_events(self._runtime.pool, events)
        releases = defaultdict(list)
        for event in events:
            if event.id not in superseded_ids:
                name = get_unique_key_name(event.kind, event.owner, event.record_id or "")
                releases[event.kind, event.owner].append(KeyRelease(name, event.id))
        for (kind, owner), owner_releases in releases.items():
            for batch in batched(owner_releases, BATCH_SIZE, strict=False):
                await self._producer.publish_releases(kind, owner, batch, RELEASE_TTL_MS)

    async def _find_streams(
        self, payments: dict[str, dict[str, payment_streams.LatestEvent]]
    ) -> dict[str, dict[str, list[str]]]:
        """Group the ids in `payments` by root payment. Return `{owner: {root_id: payment_ids}}`."""
        streams: dict[str, dict[str, list[str]]] = {owner: {} for owner in payments}
        for owner, latest_events in payments.items():
            for batch in map(dict, batched(latest_events.items(), BATCH_SIZE, strict=False)):
                root_ids = await payment_streams.find_root_payments(self._runtime, owner, batch)
                for id_ in batch:
                    if id_ in root_ids:
                        streams[owner].setdefault(root_ids[id_], []).append(id_)
                    else:
                        self._result.unresolved.append(RetractedPayment(split_owner(owner)[1], id_))
        return streams

    async def _process_streams(self, owner: str, selected_ids: dict[str, list[str]]) -> dict[str, list[str]]:
        """Run one round for each stream. Return the items of `selected_ids` that need another round."""
        unfinished = {}
        for index, batch in enumerate(batched(selected_ids.items(), BATCH_SIZE, strict=False)):
            self._on_progress("Retracting payments", index * BATCH_SIZE / len(selected_ids))
            streams = await payment_streams.load_streams(self._runtime, owner, dict(batch))
            await self._cancel_dependent_events(streams)
            for root_id in await self._process_batch(owner, streams):
                unfinished[root_id] = selected_ids[root_id]
        return unfinished

    async def _cancel_dependent_events(self, streams: Sequence[StreamHistory]) -> None:
        is_selected_by_marker = partial(self._marker.matches_event, endpoint=NO_ENDPOINT)
        for stream in streams:
            self._dependent_ids.update(
                event.id for event in stream.find_dependent_events(is_selected_by_marker)
            )
        # A dependent event is one that must be retracted together with a selected event. Check the other
        # retractions too, because an interrupted one might not have stored a marker for its dependent events.
        events = [
            event for stream in streams for event in stream.find_dependent_events(self._is_directly_selected)
        ]
        if not (events := [event for event in events if not self._is_retracted(event)]):
            return
        marker = replace(
            self._marker,
            id=str(uuid4()),
            since=0,
            until=max(event.log_append_time for event in events),
            event=None,
            type=None,
            dependent_events=frozenset(event.id for event in events),
        )
        self._markers.add(marker)
        if self._producer:
            async with config_cache.config_transaction(self._runtime.pool) as tx:
                await markers.insert_and_publish_marker(tx, marker)

    async def _process_batch(self, owner: str, streams: Sequence[StreamHistory]) -> set[str]:
        """Publish the next records of `streams`, and return the root payments of the unfinished streams.

        If a stream has nothing left to publish, its reverted payments are added to the result. A preview
        publishes nothing, and adds the reverted payments of every stream.
        """
        origins = {
            origin for stream in streams for origin in stream.list_required_origins(self._is_retracted)
        }
        observations = await payment_streams.read_observations(self._runtime, origins)
        project_id, retractions, releases, unfinished = split_owner(owner)[1], [], [], set()
        for stream in streams:
            changes = stream.plan_changes(self._is_retracted, observations)
            retraction = Retraction(self._marker.id, project_id, stream.root_id, changes)
            new_releases = [
                release
                for release in list_releases(stream.state, owner, stream.root_id)
                if release not in self._released
            ]
            if self._producer and (changes or new_releases):
                retractions += [retraction] if changes else []
                releases += new_releases
                unfinished.add(stream.root_id)
            else:
                # A preview applies `changes` in memory to compute the result. Otherwise `changes` is empty.
                apply_retraction(stream.state, retraction, RecordOrigin(0, 0, clock.get_time_ms()))
                for payment in stream.list_reverted_payments(self._is_selected):
                    self._result.add_payment(project_id, payment)
        if self._producer:
            await self._producer.publish_retractions(retractions)
            await self._producer.publish_releases(PAYMENTS, owner, releases, None)
            self._released.update(releases)
        return unfinished

    def _is_selected(self, event: Event) -> bool:
        return event.id in self._dependent_ids or self._marker.matches_event(event, NO_ENDPOINT)

    def _is_retracted(self, event: Event) -> bool:
        return _is_retracted(self._markers, event)

    def _is_directly_selected(self, event: Event) -> bool:
        """Return True if any retraction selects `event` directly, not as a dependent event."""
        cancellations = self._markers.find_cancellations(event)
        return any(marker.is_retraction and marker.dependent_events is None for marker in cancellations)


async def retract_events(
    runtime: Runtime,
    marker: Marker,
    owners: Collection[str] | None,
    *,
    apply: bool,
    on_progress: ProgressCallback,
) -> RetractionResult:
    """Retract the events that `marker` selects, or only compute the result if `apply` is false.

    `owners` contains the unhashed values of `marker.owners`. If `apply` is true, `marker` must already be
    stored, and any record that is published after this function returns is applied to the rolled-back state.
    """
    config = await config_cache.load_config(runtime.pool, runtime.settings.brand, ["markers"])
    if not apply:
        return await _Retractor(runtime, marker, config.markers, None, on_progress).run(owners)
    await require_cluster(runtime.pool, runtime.settings)
    async with clients.open_producer(runtime.settings) as client:
        producer = RetractionProducer(runtime, client)
        return await _Retractor(runtime, marker, config.markers, producer, on_progress).run(owners)


async def count_ended_payments(
    db: Db, selection: Selection, owners: Collection[str] | None, stored_markers: Markers
) -> int:
    """Count the payments whose final event matches `selection` and is not already retracted."""
    payment_count = 0
    batches = queries.iterate_selected_events(db, selection, owners, ignore_progress, queries.CAN_END_PAYMENT)
    async for events in batches:
        payment_count += sum(
            # `payment.cancelled` is final only for a parent payment whose first transfer caused the event.
            (event.type != CANCELLED or get_leg_payment_id(event) is not None)
            and not _is_retracted(stored_markers, event)
            for event in events
        )
    return payment_count


def _is_retracted(stored_markers: Markers, event: Event) -> bool:
    return any(marker.is_retraction for marker in stored_markers.find_cancellations(event))
