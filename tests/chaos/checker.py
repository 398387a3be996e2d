"""Compares the acknowledged records, the requests that receivers got, and the history tables.

It uses none of the engine's code: it reads the tables by SQL, and the topics with another Kafka client.
"""

import asyncio
import hashlib
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import asyncpg
import confluent_kafka
import msgspec

from tidings.storage.event_bodies import decode_body

READ_TIMEOUT_SECONDS = 300


@dataclass
class CheckResult:
    """The violations of each invariant, and totals for the report."""

    violations: dict = field(default_factory=dict)
    created_count: int = 0
    states: dict = field(default_factory=dict)
    failed_attempts: int = 0

    def record_violations(self, invariant, violations):
        self.violations[invariant] = list(violations)

    @property
    def violated_invariants(self):
        return {invariant: cases for invariant, cases in self.violations.items() if cases}

    def format_lines(self):
        for invariant, cases in self.violations.items():
            yield (
                f"BROKEN {invariant}: {len(cases):,} cases, such as {cases[:2]}"
                if cases
                else f"ok     {invariant}"
            )


class _Event(msgspec.Struct):
    id: str


class _DeliveryGroup(msgspec.Struct):
    event: _Event
    endpoints: list[list]


def _read_delivery_ids(engine):
    """Returns the event id and endpoint id of each delivery in the topic."""
    topic = engine.get_topic_name("deliveries")
    ids = set()
    decode = msgspec.json.Decoder(list[_DeliveryGroup]).decode
    settings = {"group.id": "checker", "enable.auto.commit": False, "enable.partition.eof": True}
    consumer = confluent_kafka.Consumer({"bootstrap.servers": engine.brokers, **settings})
    try:
        unread_partitions = set(consumer.list_topics(topic, timeout=30).topics[topic].partitions)
        consumer.assign([confluent_kafka.TopicPartition(topic, n, 0) for n in unread_partitions])
        deadline = time.monotonic() + READ_TIMEOUT_SECONDS
        while unread_partitions:
            assert time.monotonic() < deadline, "the checker timed out reading the deliveries topic"
            for record in consumer.consume(500, 0.5):
                if record.error() is None:
                    ids.update(
                        f"{group.event.id} {endpoint}"
                        for group in decode(record.value())
                        for endpoint, *_ in group.endpoints
                    )
                elif record.error().code() == confluent_kafka.KafkaError._PARTITION_EOF:
                    unread_partitions.discard(record.partition())
    finally:
        consumer.close()
    return ids


async def _stream_rows(engine, query, *arguments):
    async with engine.db.acquire() as connection, connection.transaction():
        async for row in connection.cursor(query, *arguments, prefetch=20_000, timeout=READ_TIMEOUT_SECONDS):
            yield row


def check_order(check_result, receivers):
    check_result.record_violations(
        "no ordered endpoint received an event while an earlier one of its key was owed",
        (
            (endpoint.name, *violation)
            for endpoint in receivers.endpoints
            for violation in endpoint.order_checker.violations
        ),
    )


def _check_receivers(check_result, load, receivers):
    first_requests, versions = receivers.first_requests, defaultdict(list)
    check_result.record_violations(
        "every acknowledged record arrived", load.acknowledged - receivers.accepted_at.keys()
    )
    check_result.record_violations(
        "no endpoint received an event outside its scope", first_requests.keys() - set(load.published)
    )
    check_result.record_violations("each version has one id and one body", receivers.inconsistent)
    ids = Counter(received.id for received in first_requests.values())
    check_result.record_violations(
        "no two events share an id", (id_ for id_, count in ids.items() if count > 1)
    )
    check_result.record_violations(
        "versions follow the order published",
        (expected for expected in first_requests if first_requests[expected].version != expected.step),
    )
    for expected, received in first_requests.items():
        versions[expected.subject].append(received.version)
    check_result.record_violations(
        "versions run from 1 to n",
        (item for item in versions.items() if sorted(item[1]) != list(range(1, len(item[1]) + 1))),
    )


async def _check_history(check_result, engine, receivers):
    names = {endpoint.id: endpoint.name for endpoint in receivers.endpoints}
    unmatched, mismatched, overcharged = dict(receivers.first_requests), [], []
    overloaded_intervals = [asyncpg.Range(*interval) for interval in receivers.overloaded_intervals]
    query = """
        select p.id, coalesce(e.subject, e.record_id), coalesce(e.version, 1), d.state,
            coalesce(e.webhook_id, e.id::text), e.body, coalesce(a.failed, 0)
        from deliveries d join endpoints p on p.internal_id = d.endpoint left join events e on e.id = d.event
        left join (
            select id, count(*) as failed from attempts
            where status <> 200
                or (status is null and not int8range(at, at + duration_ms) && any($1::int8range[]))
            group by id
        ) a on a.id = d.id
        where d.state <> 'skipped'
    """
    async for endpoint, subject, version, state, id_, stored_body, failed in _stream_rows(
        engine, query, overloaded_intervals
    ):
        expected = names.get(endpoint), subject, version
        body_md5 = stored_body and hashlib.md5(decode_body(stored_body)).digest()
        if unmatched.pop(expected, None) != (id_, version, body_md5) or state != "delivered":
            mismatched.append((*expected, state))
        if failed > receivers.failure_counts[expected]:
            overcharged.append(expected)
        check_result.failed_attempts += failed
    check_result.record_violations("history has what receivers got, and no more", [*mismatched, *unmatched])
    check_result.record_violations("no attempt was consumed by an engine outage", overcharged)
    disabled_rows = await engine.db.fetch("select id from endpoints where not enabled")
    check_result.record_violations(
        "no endpoint was disabled", (names.get(row["id"]) for row in disabled_rows)
    )
    rejected = await engine.db.fetch(
        "select reason, record_origin from record_outcomes where outcome <> 'duplicate'"
    )
    check_result.record_violations("no record was rejected or suppressed", map(tuple, rejected))


async def _check_states(check_result, engine):
    created_ids, states = await asyncio.to_thread(_read_delivery_ids, engine), Counter()
    check_result.created_count = len(created_ids)
    unexpected_ids = []
    async for id_, state in _stream_rows(
        engine, "select concat(event, ' ', endpoint), state from deliveries"
    ):
        states[state] += 1
        if id_ in created_ids:
            created_ids.remove(id_)
        else:
            unexpected_ids.append(id_)
    check_result.states = dict(states)
    check_result.record_violations(
        "deliveries created equal the sum of their states", [*created_ids, *unexpected_ids]
    )


async def check_invariants(engine, load, receivers):
    check_result = CheckResult()
    _check_receivers(check_result, load, receivers)
    check_order(check_result, receivers)
    await _check_history(check_result, engine, receivers)
    await _check_states(check_result, engine)
    return check_result
