"""Input topics in memory, reduced by the sequencer's own rules, with crashes, restores and retractions."""

from collections import defaultdict
from copy import deepcopy
from itertools import count
from types import SimpleNamespace

import msgspec

from tests.support.unique_key_table import UniqueKeyTable
from tidings.core.config import Config
from tidings.core.deduplication import RELEASE_TTL_MS, get_unique_key_name
from tidings.core.errors import InvalidRecordError
from tidings.core.events import RecordOutcome
from tidings.core.ids import hash_parts, make_time_ordered_id
from tidings.core.key_releases import KeyRelease, encode_release_batch
from tidings.core.records import ReduceResult
from tidings.kafka.buffered_producer import INTERNAL_HEADER
from tidings.kafka.topology import compute_partition
from tidings.kinds.payments.parser import parse_observation
from tidings.kinds.payments.retraction import Retraction, list_releases
from tidings.kinds.payments.retraction_plan import StreamHistory
from tidings.kinds.payments.state import compute_fingerprint, decode_state
from tidings.kinds.registry import KINDS
from tidings.pipeline.sequencer.parser import parse_consumed_record

PARTITION_COUNT = 3
PROJECT, OWNER = "prj", "project:prj"
START_TIME = 1_800_000_000_000


class SimulatedLog:
    """A record with a stream must be appended to the stream's partition, because nothing is forwarded."""

    def __init__(self, rng, kind="payments"):
        self._rng, self._kind = rng, KINDS[kind]
        self._partitions = [[] for _ in range(PARTITION_COUNT)]
        self._timestamps, self._release_ids = count(START_TIME), count()
        self._offsets, self._states = [0] * PARTITION_COUNT, {}
        self._unique_keys = UniqueKeyTable()
        self._first_results = {}  # (partition, offset) -> the record's first result
        self.events = defaultdict(list)  # by subject
        self.outcomes = defaultdict(list)
        self.retracted_ids = set()
        self.root_ids = set()
        self.take_backup()

    def take_backup(self):
        self._backup = deepcopy((self._offsets, self._states, self._unique_keys.values))

    def crash(self, *, restore):
        """Reprocess the log since the backup. Unique keys survive a crash, but not a restore."""
        self._offsets, self._states, unique_keys = deepcopy(self._backup)
        if restore:
            self._unique_keys.values = unique_keys
        self._process_unread()

    def publish(self, value, partition, *, is_internal=False):
        """Append and process a record, and return its result."""
        offset = len(self._partitions[partition])
        self._partitions[partition].append(
            SimpleNamespace(
                topic=self._kind.name,
                partition=partition,
                offset=offset,
                timestamp=next(self._timestamps),
                key=None,
                value=value,
                headers=((INTERNAL_HEADER, b""),) if is_internal else (),
            )
        )
        self._process_unread()
        return self._first_results[partition, offset]

    def publish_payment(self, value):
        record = msgspec.json.decode(value)
        self.root_ids.add(root_id := record.get("parent", record)["paymentId"])
        return self.publish(value, compute_partition(root_id, PARTITION_COUNT))

    def _process_unread(self):
        """Read whole partitions in random order. Fails if a record's result differs from its first one."""
        for partition in self._rng.sample(range(PARTITION_COUNT), PARTITION_COUNT):
            for record in self._partitions[partition][self._offsets[partition] :]:
                consumed = parse_consumed_record(self._kind, record, record.value, PARTITION_COUNT)
                assert consumed.target_partition == partition
                result = self._reduce(consumed)
                if (first_result := self._first_results.get((partition, record.offset))) is None:
                    self._first_results[partition, record.offset] = result
                    self._project(consumed, result)
                else:
                    assert msgspec.json.encode(result) == msgspec.json.encode(first_result)
            self._offsets[partition] = len(self._partitions[partition])

    def _reduce(self, consumed):
        parsed, origin = consumed.parsed, consumed.origin
        if isinstance(parsed, InvalidRecordError):
            return ReduceResult(outcome="rejected", reason=parsed.code)
        try:
            if parsed.resolve_unique_keys:
                parsed = self._unique_keys.resolve(parsed, origin)
            if isinstance(parsed, ReduceResult):
                return parsed
            result = self._kind.reduce_record(self._states.get(consumed.state_key), parsed, origin, Config())
            if parsed.unique_keys_deferred:
                self._unique_keys.resolve(parsed, origin)
        except InvalidRecordError as error:
            return ReduceResult(outcome="rejected", reason=error.code)
        if result.state:
            self._states[consumed.state_key] = result.state
        return result

    def _project(self, consumed, result):
        for event in result.events:
            self.events[event.subject].append(event)
        if not result.events and result.outcome != "rejected":
            origin = consumed.origin
            self.outcomes[consumed.parsed.subject].append(
                RecordOutcome(
                    id=make_time_ordered_id(origin.log_append_time),
                    kind=self._kind.name,
                    record_origin=origin.partition_offset,
                    outcome=result.outcome,
                    reason=result.reason,
                    record_id=consumed.parsed.id,
                )
            )

    def get_state(self, root_id):
        state = self._states.get(hash_parts(self._kind.name, OWNER, root_id))
        return state and decode_state(state)

    def publish_releases(self, releases, ttl_ms=None, partitions=range(PARTITION_COUNT)):
        release_id = str(next(self._release_ids))
        value = encode_release_batch(release_id, OWNER, releases, PARTITION_COUNT, ttl_ms)
        for partition in partitions:
            self.publish(value, partition, is_internal=True)

    def retract_message(self, event, **options):
        name = get_unique_key_name(event.kind, event.owner, event.record_id)
        self.publish_releases([KeyRelease(name, event.id)], RELEASE_TTL_MS, **options)

    def load_stream(self, root_id):
        ids = {compute_fingerprint(id_): id_ for id_ in filter(None, [*self.events, *self.outcomes])}
        return StreamHistory(root_id, self.get_state(root_id), self.events, self.outcomes, ids)

    def plan_retraction(self, root_id, *, has_records=True):
        """Return the stream's next retraction record, or None. Kafka has the records if `has_records`."""
        stream, is_retracted = self.load_stream(root_id), lambda event: event.id in self.retracted_ids
        observations = {
            origin: parse_observation(self._partitions[origin.partition][origin.offset].value, origin).record
            for origin in stream.list_required_origins(is_retracted)
            if has_records
        }
        changes = stream.plan_changes(is_retracted, observations)
        return Retraction("id", PROJECT, root_id, changes) if changes else None

    def publish_retraction(self, retraction):
        partition = compute_partition(retraction.payment_id, PARTITION_COUNT)
        return self.publish(msgspec.json.encode(retraction), partition, is_internal=True)

    def retract(self, is_selected, *, release=True, has_records=True):
        """Take the steps of `tidings cancel --retract`. Without `release`, stop before the last step."""
        root_ids = sorted(filter(self.get_state, self.root_ids))
        self.retracted_ids |= {e.id for events in self.events.values() for e in events if is_selected(e)}
        for root_id in root_ids:
            self.retracted_ids |= {e.id for e in self.load_stream(root_id).find_dependent_events(is_selected)}
        for root_id in root_ids:
            if retraction := self.plan_retraction(root_id, has_records=has_records):
                assert self.publish_retraction(retraction).outcome == "accepted"
                assert self.plan_retraction(root_id) is None
            if release and (releases := list_releases(self.get_state(root_id), OWNER, root_id)):
                self.publish_releases(releases)
