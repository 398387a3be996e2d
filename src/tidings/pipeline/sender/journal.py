"""The journal: writes every delivery update to the `attempts` topic, and derives endpoint health from it.

The sender's state is its last checkpoint plus the journal. A new partition owner reads the journal's tail. So
after a crash, it resends only the requests that were in flight or whose results were not yet journaled.
"""

from collections.abc import Mapping

import msgspec
import structlog

from tidings.core import clock
from tidings.core.cache import TwoGenerationCache
from tidings.core.config import Config
from tidings.core.endpoint_health import Health, HealthTransition
from tidings.core.events import Attempt, DeliveryUpdate
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.codecs import decode_attempts
from tidings.kafka.reader import Reader
from tidings.kafka.topology import get_partition
from tidings.kinds.registry import KINDS
from tidings.pipeline.stage import SnapshotWriter
from tidings.storage import endpoint_health, outbox
from tidings.storage.config_cache import ConfigCache
from tidings.storage.pool import Connection, Pool

DEDUPLICATION_CACHE_SIZE = 75_000  # deliveries
RECOVERY_LOOKBACK_MS = 15 * clock.SECOND_MS  # recovery starts reading this long before the last checkpoint
# The maximum time from the end of an attempt to its record's timestamp, including clock skew.
MAX_JOURNAL_DELAY_MS = 5 * clock.MINUTE_MS
# After a database restore, the journal can be days ahead of the checkpoint. Recovery reads at most this many
# bytes, to bound its memory use and duration.
MAX_RECOVERY_BYTES = 256 * 1024 * 1024
# If a success follows at least this many consecutive failures, the endpoint's pending retries are sent early.
MIN_OUTAGE_ATTEMPTS = 2

# The run number (incremented by each manual retry or replay), the attempt count in that run, and the time of
# the next attempt (None if the delivery has finished).
DeliveryState = tuple[int, int, int | None]
_FINISHED_ON_FIRST_ATTEMPT: DeliveryState = (0, 1, None)

_encode = msgspec.json.Encoder().encode
log = structlog.get_logger()


class Journal:
    def __init__(self, producer: BufferedProducer, config_cache: ConfigCache, partition_count: int) -> None:
        self._producer, self._config_cache, self._partition_count = producer, config_cache, partition_count
        self._delivery_states: TwoGenerationCache[str, DeliveryState] = TwoGenerationCache(
            DEDUPLICATION_CACHE_SIZE
        )
        self.health: dict[str, Health] = {}
        self._changed_endpoints: set[str] = set()  # internal ids whose health changed since the last snapshot
        self._recovered_endpoints: set[str] = set()
        self._transitions: list[tuple[HealthTransition, str, Health]] = []

    async def recover_state(
        self, pool: Pool, reader: Reader, checkpoints: Mapping[PartitionId, Checkpoint]
    ) -> None:
        """Load the endpoint health of the partitions in `checkpoints`, and replay the journal's tail.

        The replay stops after MAX_RECOVERY_BYTES.
        """
        assigned_partitions = {partition_id.partition for partition_id in checkpoints}
        start_times = {
            PartitionId("attempts", partition_id.partition): checkpoint.saved_at - RECOVERY_LOOKBACK_MS
            for partition_id, checkpoint in checkpoints.items()
            if partition_id.partition < self._partition_count
        }
        self.health = await endpoint_health.load_health(
            pool,
            lambda internal_id: get_partition(internal_id, self._partition_count) in assigned_partitions,
            min(start_times.values(), default=0) - MAX_JOURNAL_DELAY_MS,
        )
        counted_until = {internal_id: health.counted_until for internal_id, health in self.health.items()}
        await self._config_cache.wait_for_config()
        remaining_bytes = MAX_RECOVERY_BYTES
        async for records in reader.read_since(start_times):
            remaining_bytes -= sum(len(record.value or b"") for record in records)
            if remaining_bytes < 0:
                return
            for record in records:
                for update in decode_attempts(record.value or b"[]"):
                    self._cache_delivery_state(update)
                    attempt = update.attempt
                    if attempt and update.at + attempt.duration_ms > counted_until.get(update.endpoint, 0):
                        self._update_health(update, attempt)

    def write_update(self, update: DeliveryUpdate) -> None:
        self._producer.send_aggregated(
            "attempts", get_partition(update.endpoint, self._partition_count), _encode(update)
        )
        self._cache_delivery_state(update)
        if update.attempt:
            self._update_health(update, update.attempt)

    def get_delivery_state(self, delivery_id: str) -> DeliveryState | None:
        """Return the last journaled state of `delivery_id`, or None if it is not cached."""
        return self._delivery_states.get(delivery_id)

    def _cache_delivery_state(self, update: DeliveryUpdate) -> None:
        state = update.run, update.attempts, update.next_at
        self._delivery_states.put(
            update.id, _FINISHED_ON_FIRST_ATTEMPT if state == _FINISHED_ON_FIRST_ATTEMPT else state
        )

    def _update_health(self, update: DeliveryUpdate, attempt: Attempt) -> None:
        if not update.is_counted:
            return
        internal_id = update.endpoint
        endpoint = self._config_cache.config.endpoints.get(internal_id)
        # After a database restore, `update.generation` can be greater than the restored endpoint's.
        if endpoint is None or update.generation > endpoint.generation:
            return
        if (health := self.health.get(internal_id)) is None:
            health = self.health[internal_id] = Health()
        self._changed_endpoints.add(internal_id)
        kind = KINDS[endpoint.kind]
        if (
            health.consecutive_failed_attempts >= MIN_OUTAGE_ATTEMPTS
            and update.state == "delivered"
            and not kind.has_fixed_schedule
        ):
            self._recovered_endpoints.add(internal_id)
        if transition := health.record_attempt(update, attempt, kind.disable_rule):
            self._transitions.append((transition, internal_id, msgspec.structs.replace(health)))

    def pop_recovered_endpoints(self) -> set[str]:
        """Return the internal ids of the endpoints that have recovered since the last call.

        An endpoint recovers when a success follows at least MIN_OUTAGE_ATTEMPTS consecutive failures. An
        endpoint is omitted if its kind sets `has_fixed_schedule`.
        """
        recovered, self._recovered_endpoints = self._recovered_endpoints, set()
        return recovered

    def drop_deleted_endpoints(self) -> None:
        endpoints = self._config_cache.config.endpoints
        for internal_id in self.health.keys() - self._changed_endpoints:
            if internal_id not in endpoints:
                del self.health[internal_id]

    def is_endpoint_disabled(self, internal_id: str, generation: int) -> bool:
        """Return True if failures have disabled the endpoint in `generation` or a later generation.

        The configuration shows the endpoint as disabled only after the next checkpoint.
        """
        health = self.health.get(internal_id)
        return health is not None and health.disabled and health.generation >= generation

    def take_transitions(self) -> SnapshotWriter | None:
        """Return a writer for the health transitions since the last call, or None if there are none."""
        transitions, self._transitions = self._transitions, []

        async def write_transitions(tx: Connection) -> None:
            for transition, internal_id, health in transitions:
                await _apply_transition(tx, transition, internal_id, health, self._config_cache.config)

        return write_transitions if transitions else None

    def take_snapshot(self) -> SnapshotWriter | None:
        changed_health = {
            internal_id: msgspec.structs.replace(self.health[internal_id])
            for internal_id in self._changed_endpoints
        }
        write_transitions, self._changed_endpoints = self.take_transitions(), set()

        async def write_health(tx: Connection) -> None:
            if write_transitions:
                await write_transitions(tx)
            await endpoint_health.save_health(tx, changed_health)

        return write_health if changed_health else None


async def _apply_transition(
    tx: Connection, transition: HealthTransition, internal_id: str, health: Health, config: Config
) -> None:
    if (endpoint := config.endpoints.get(internal_id)) is None:
        return
    if transition == "disabled" and not await endpoint_health.disable_endpoint(
        tx, internal_id, health.generation
    ):
        return
    log.info(f"endpoint {transition}", endpoint=endpoint.id, owner=endpoint.owner)
    await outbox.add_records(
        tx, KINDS[endpoint.kind].build_health_events(transition, endpoint, health, config)
    )
