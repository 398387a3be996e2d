"""Finds and loads the streams of retracted payments, from stream state, history and the `payments` topic.

A stream consists of one root payment and its child payments, which are called transfers.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

from tidings.control.cancellation import queries
from tidings.control.history.related_payments import find_related_subjects
from tidings.core.envelopes import unwrap_record
from tidings.core.errors import InvalidRecordError
from tidings.core.ids import get_id_timestamp, hash_parts
from tidings.core.records import RecordOrigin, is_id
from tidings.kafka.reader import open_reader
from tidings.kinds.payments.event_types import NAME
from tidings.kinds.payments.parser import parse_observation
from tidings.kinds.payments.record import Observation
from tidings.kinds.payments.retraction_plan import StreamHistory
from tidings.kinds.payments.state import PaymentState, compute_fingerprint, decode_state
from tidings.kinds.payments.state_machine import REPEATED_TYPE
from tidings.kinds.payments.timeline import get_leg_payment_id
from tidings.runtime import Runtime
from tidings.storage import stream_state

# The version and the Kafka position of the latest event that the retraction selects for a payment.
type LatestEvent = tuple[int, RecordOrigin]


async def find_root_payments(
    runtime: Runtime, owner: str, payments: Mapping[str, LatestEvent]
) -> dict[str, str]:
    """Map each of `payments` to the root payment of its stream: its parent, or itself.

    A transfer's events do not contain the parent's id. If the transfer caused one of the parent's events, the
    id is found in the event history. Otherwise it is read from the transfer's Kafka record. If Kafka no
    longer has that record, the transfer is omitted.
    """
    root_ids = await _match_roots(runtime, owner, payments, payments.keys())
    if transfers := {id_: latest for id_, latest in payments.items() if id_ not in root_ids}:
        related_ids = await find_related_subjects(runtime.pool, owner, transfers.keys())
        root_ids |= await _match_roots(runtime, owner, transfers, related_ids)
    origins = {id_: origin for id_, (_, origin) in payments.items() if id_ not in root_ids}
    observations = await read_observations(runtime, origins.values())
    for id_, origin in origins.items():
        if observation := observations.get(origin):
            root_ids[id_] = (observation.record.parent or observation.record).payment_id
    return root_ids


async def _match_roots(
    runtime: Runtime, owner: str, payments: Mapping[str, LatestEvent], candidate_ids: Collection[str]
) -> dict[str, str]:
    """Map each of `payments` to its root payment, if that root is one of `candidate_ids`.

    A candidate matches if its stream state includes the payment's latest selected event.
    """
    ids = {compute_fingerprint(id_): id_ for id_ in payments}
    root_ids = {}
    for root_id, state in (await _load_states(runtime, owner, candidate_ids)).items():
        for fingerprint, payment in (state.sealed_transfers | state.get_payments(root_id)).items():
            id_ = ids.get(fingerprint)
            if id_ and payment.version >= payments[id_][0] and not (payment.is_sealed and id_ in root_ids):
                root_ids[id_] = root_id
    return root_ids


async def _load_states(runtime: Runtime, owner: str, root_ids: Collection[str]) -> dict[str, PaymentState]:
    ids_by_key = {hash_parts(NAME, owner, root_id): root_id for root_id in root_ids}
    states = await stream_state.load_states(runtime.pool, ids_by_key.keys())
    return {ids_by_key[key]: decode_state(state) for key, state in states.items()}


async def load_streams(
    runtime: Runtime, owner: str, selected_ids: Mapping[str, Collection[str]]
) -> list[StreamHistory]:
    """Load the stream of each root payment. `selected_ids` maps a root to its selected payments."""
    pool = runtime.pool
    states = await _load_states(runtime, owner, selected_ids.keys())
    events = await queries.list_payment_events(pool, owner, states.keys())
    transfer_ids = {root_id: set(selected_ids[root_id]) for root_id in states}
    for root_id, root_events in events.items():
        if states[root_id].transfers or states[root_id].sealed_transfers:
            transfer_ids[root_id].update(filter(None, map(get_leg_payment_id, root_events)))
            transfer_ids[root_id] |= await _find_closed_transfer_ids(
                runtime, owner, states[root_id], transfer_ids[root_id], root_events[0].id
            )
    all_ids = {id_ for ids in transfer_ids.values() for id_ in ids if is_id(id_)} | states.keys()
    events |= await queries.list_payment_events(pool, owner, all_ids - states.keys())
    outcomes = await queries.list_payment_outcomes(pool, owner, all_ids)
    ids_by_fingerprint = {compute_fingerprint(id_): id_ for id_ in all_ids}
    return [
        StreamHistory(root_id, state, events, outcomes, ids_by_fingerprint)
        for root_id, state in states.items()
    ]


async def _find_closed_transfer_ids(
    runtime: Runtime, owner: str, state: PaymentState, known_ids: Collection[str], first_event_id: str
) -> set[str]:
    """Return a set with the first transfer's id, if a suppressed record may have cancelled that transfer.

    A suppressed record produces no event, so the transfer's id may appear in no event. This function
    therefore searches the records that were suppressed since `first_event_id`. It returns an empty set if
    `known_ids` already contains the transfer's id.
    """
    transfer = state.transfers[0] if state.transfers else None
    if (
        transfer is None
        or not (transfer.payment.is_closed or transfer.payment.reversions)
        or transfer.id in map(compute_fingerprint, known_ids)
    ):
        return set()
    subjects = await queries.list_suppressed_payments(
        runtime.pool, owner, REPEATED_TYPE.reason, get_id_timestamp(first_event_id)
    )
    return {id_ for id_ in subjects if compute_fingerprint(id_) == transfer.id}


async def read_observations(
    runtime: Runtime, origins: Collection[RecordOrigin]
) -> dict[RecordOrigin, Observation]:
    """Read and parse the payment records at `origins`. A record that Kafka no longer has is omitted."""
    observations: dict[RecordOrigin, Observation] = {}
    if not (requested := set(origins)):
        return observations
    async with open_reader(runtime.settings) as reader:
        async for record in reader.read_at(NAME, {(origin.partition, origin.offset) for origin in requested}):
            # The timestamp differs if the topic has been recreated.
            if (origin := RecordOrigin(record.partition, record.offset, record.timestamp)) in requested:
                with suppress(InvalidRecordError):  # an earlier release had less strict validation
                    observations[origin] = parse_observation(
                        unwrap_record(record.value or b""), origin
                    ).record
    return observations
