"""Runs `KeyOrder` against a model of Kafka, the backlog and a receiver, in a random interleaving."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass
from math import inf

from tidings.pipeline.sender.scheduler.key_order import FetchLimits, KeyOrder, RowAction

MAX_WAITING_PER_KEY = 3


@dataclass(eq=False)
class Delivery:
    order_key: int
    sequence: int
    has_backlog_row: bool = False

    @property
    def position(self):
        return self.order_key, self.sequence


class OrderModel:
    """Asserts at each request that every earlier delivery of its key has been acknowledged.

    A checkpoint and a fetch each take several steps, so that any other step can happen during them.
    """

    def __init__(self, seed, key_count=4, event_count=60, order_type=KeyOrder):
        self._rng, self._order_type = random.Random(seed), order_type
        sequences = defaultdict(int)
        self._max_batch_size = self._rng.choice((1, 1, 4))
        self.log = []  # the positions in the `deliveries` topic
        for _ in range(event_count):
            sequences[key := self._rng.randrange(key_count)] += 1
            self.log.append((key, sequences[key]))
        self.acknowledged = set()
        self.rows = {}  # the committed backlog: position -> whether the row is due
        self._committed_offset = 0
        self._journal = {}  # position -> whether the delivery has ended; survives a crash
        self.restart()

    def restart(self):
        self.order = self._order_type(self)
        self.order.may_have_rows = bool(self.rows)
        self.in_memory, self._ready, self._in_flight = {}, deque(), []
        self._offset = self._committed_offset
        self._unsaved, self._saving = {}, {}  # position -> whether the row is due, or None to delete it
        self._checkpoint, self._fetch = self._run_checkpoints(), self._run_fetches()

    def release_delivery(self, delivery):
        self._ready.append(delivery)

    def persist_delivery(self, delivery):
        self._unsaved.setdefault(delivery.position, True)
        delivery.has_backlog_row = True

    def evict_delivery(self, delivery):
        del self.in_memory[delivery.position]
        if not delivery.has_backlog_row:
            self.persist_delivery(delivery)

    def withdraw_delivery(self, delivery):
        if is_queued := delivery in self._ready:
            self._ready.remove(delivery)
        return is_queued

    def replay_delivery(self):
        if not self.acknowledged:
            return
        position = self._rng.choice(sorted(self.acknowledged))
        self.acknowledged.remove(position)
        del self._journal[position]
        self._unsaved[position] = True
        self.order.record_stored(Delivery(*position, has_backlog_row=True))

    def read_from_kafka(self):
        if self._offset == len(self.log):
            return
        delivery = Delivery(*self.log[self._offset])
        self._offset += 1
        if delivery.position in self.in_memory or self._journal.get(delivery.position):
            return
        if self._rng.random() < 0.85 and self.order.can_add(delivery, MAX_WAITING_PER_KEY):
            self.in_memory[delivery.position] = delivery
            self.order.add(delivery, 0)
        else:
            self.persist_delivery(delivery)
            self.order.record_stored(delivery)

    def start_request(self):
        if not self._ready:
            return
        batch = [self._ready.popleft()]
        while len(batch) < self._max_batch_size and (delivery := self.order.take_next(batch[-1])):
            batch.append(delivery)
        key = batch[0].order_key
        assert all(other[0].order_key != key for other in self._in_flight), f"{batch} is concurrent"
        sent = set(self.acknowledged)
        for delivery in batch:
            assert all((key, earlier) in sent for earlier in range(1, delivery.sequence)), (
                f"{delivery} overtook"
            )
            sent.add(delivery.position)
        if len(batch) > 1 and self._rng.random() < 0.2:  # the last delivery does not fit
            self.order.requeue(batch.pop())
        self._in_flight.append(batch)

    def end_request(self, failure_share=0.25):
        if not self._in_flight:
            return
        batch = self._in_flight.pop(self._rng.randrange(len(self._in_flight)))
        if len(batch) > 1 and self._rng.random() < 0.2:  # a 413
            for delivery in reversed(batch):
                self.order.requeue(delivery)
            return
        has_failed = self._rng.random() < failure_share
        for delivery in batch:
            del self.in_memory[delivery.position]
            if has_failed:
                self._unsaved[delivery.position], delivery.has_backlog_row = False, True
                self.order.record_stored(delivery)
            else:
                self.acknowledged.add(delivery.position)
                self._journal[delivery.position] = True
                if delivery.has_backlog_row:
                    self._unsaved[delivery.position] = None
                self.order.finish(delivery, 0)

    def trim_queues(self):
        if self._ready and self._rng.random() < 0.5:
            self.evict_delivery(delivery := self._ready.pop())
            self.order.record_stored(delivery)
        else:
            self.order.evict_waiting(self._rng.randrange(3))

    def advance_time(self):
        self.rows = dict.fromkeys(self.rows, True)

    def advance_checkpoint(self):
        next(self._checkpoint)

    def advance_fetch(self):
        next(self._fetch)

    def _run_checkpoints(self):
        while True:
            self._saving, self._unsaved = self._unsaved, {}
            self.order.begin_checkpoint()
            unstored = (item.position for item in self.in_memory.values() if not item.has_backlog_row)
            offset = min(map(self.log.index, unstored), default=self._offset)
            yield
            self.rows = {
                key: is_due for key, is_due in (self.rows | self._saving).items() if is_due is not None
            }
            self._committed_offset = offset
            yield
            self._saving = {}
            self.order.commit_checkpoint()
            yield

    def _run_fetches(self):
        while True:
            limits = FetchLimits(self._rng.randint(1, 4), self._rng.randrange(6), MAX_WAITING_PER_KEY, -inf)
            heads = {key: self.rows[key, sequence] for key, sequence in sorted(self.rows, reverse=True)}
            due_keys = [key for key, is_due in heads.items() if is_due and key not in self.order.queues]
            self.order.is_saturated = len(due_keys) >= limits.first_rows
            yield
            counts = self.order.begin_fetch(due_keys[: limits.first_rows], limits, 0)
            starts = {key: int(self.order.queues[key].bound) for key in counts}
            yield
            rows = dict(self.rows)
            yield
            for key, count in counts.items():
                positions = sorted(item for item in rows if item[0] == key and item[1] >= starts[key])[:count]
                self.order.apply_fetch(
                    key,
                    [Delivery(*position, has_backlog_row=True) for position in positions],
                    len(positions) < count,
                    lambda row, rows=rows: self._admit_row(row, rows[row.position]),
                )
            self.order.end_fetch()
            yield

    def _admit_row(self, row, is_due):
        if tracked := self.in_memory.get(row.position):
            tracked.has_backlog_row = True
            return RowAction.SKIP
        if self._journal.get(row.position):
            self._unsaved[row.position] = None
            return RowAction.SKIP
        if not is_due:
            return RowAction.BLOCK
        self.in_memory[row.position] = row
        return RowAction.LOAD

    def run_until_drained(self, max_step_count=20_000):
        """Return True if every delivery was acknowledged, and nothing is left in memory or in the backlog."""
        weights = {
            self.read_from_kafka: self._rng.uniform(2, 20),
            self.start_request: self._rng.uniform(2, 20),
            self.end_request: self._rng.uniform(2, 20),
            self.advance_checkpoint: self._rng.uniform(2, 10),
            self.advance_fetch: self._rng.uniform(2, 20),
            self.advance_time: 2,
            self.trim_queues: self._rng.choice((0, 0.5)),
            self.restart: self._rng.choice((0, 0.3)),
        }
        # The model does not store a replay in Kafka, so a replay would not survive a restart.
        weights[self.replay_delivery] = 0 if weights[self.restart] else self._rng.choice((0, 1))
        for step in self._rng.choices(list(weights), list(weights.values()), k=1000):
            step()
        del weights[self.trim_queues], weights[self.restart], weights[self.replay_delivery]
        for _ in range(max_step_count):
            self._rng.choice(list(weights))()
            assert self.order.waiting_count == sum(len(queue.waiting) for queue in self.order.queues.values())
            if len(self.acknowledged) == len(self.log) and not (
                self.rows or self.order.queues or self.in_memory
            ):
                return True
        return False
