"""The producers. They track each acknowledged record and the endpoint that must receive it."""

import asyncio
import json
import random
import time
from collections import deque
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import aiohttp
import confluent_kafka

RECORDS_PER_STREAM = 10  # records per payment or message key
CONCURRENT_STREAMS = 300  # payments and message keys in progress
# With smaller batches, three brokers would use most of a small machine's CPU.
BATCH_INTERVAL_SECONDS = 0.25
MAX_UNACKNOWLEDGED = 100_000


class ExpectedRequest(NamedTuple):
    """The request that a record must cause. `step` is also its expected version."""

    endpoint: str
    subject: str
    step: int


def _build_record(endpoint, subject, step):
    tenant, id_ = endpoint.tenant, f"{subject}.{step}"
    if endpoint.kind == "audit":
        return tenant.build_audit_record(uid=subject)
    if endpoint.kind == "messages":
        return tenant.build_message(data={"step": step}, key=subject, id=id_)
    type_ = ("submitted", "requires_attention")[step % 2]
    return tenant.build_payment(subject, type_, id=id_, policyId=endpoint.policy, data={"step": step})


class Load:
    """Publishes audit records over HTTP, and the others with librdkafka, so that most need forwarding.

    `source_topics` has a source's topic for some kinds. Every second stream of those kinds goes there.
    """

    def __init__(self, engine, endpoints, api_urls, seed, source_topics=None):
        self._source_topics = source_topics or {}
        self.published = []  # every ExpectedRequest, in order
        self.acknowledged = set()
        self._engine, self._endpoints, self._api_urls = engine, endpoints, api_urls
        self._random, self._numbers = random.Random(seed), count()
        self._streams = deque(self._generate_stream() for _ in range(CONCURRENT_STREAMS))
        self._http_queue = []
        self._producer = confluent_kafka.Producer(
            {
                "bootstrap.servers": engine.brokers,
                "enable.idempotence": True,
                "message.timeout.ms": 0,
                "socket.timeout.ms": 10_000,
                "reconnect.backoff.max.ms": 1000,
                "topic.metadata.refresh.interval.ms": 3000,
                "queue.buffering.max.messages": 2 * MAX_UNACKNOWLEDGED,
                "linger.ms": 20,
                "log_level": 0,
            }
        )
        self.rate = 0

    @property
    def unacknowledged(self):
        return len(self.published) - len(self.acknowledged)

    def _generate_stream(self):
        endpoint, number = self._random.choice(self._endpoints), next(self._numbers)
        subject, topic = f"s{number}", self._engine.get_topic_name(endpoint.kind)
        if number % 2:
            topic = self._source_topics.get(endpoint.kind, topic)
        for step in range(1, 2 if endpoint.kind == "audit" else RECORDS_PER_STREAM + 1):
            yield (
                endpoint.kind,
                topic,
                ExpectedRequest(endpoint.name, subject, step),
                _build_record(endpoint, subject, step),
            )

    def _publish_next_record(self):
        stream = self._streams.popleft()
        if (item := next(stream, None)) is None:
            item = next(stream := self._generate_stream())
        self._streams.append(stream)
        kind, topic, expected, record = item
        self.published.append(expected)
        if kind == "audit":
            self._http_queue.append((expected, record))
        else:
            self._producer.produce(
                topic,
                json.dumps(record),
                expected.subject,
                on_delivery=lambda error, _: error or self.acknowledged.add(expected),
            )

    async def _produce_at_rate(self):
        due_count, previous_time = 0.0, time.monotonic()
        while True:
            await asyncio.sleep(BATCH_INTERVAL_SECONDS)
            now = time.monotonic()
            due_count, previous_time = min(due_count + (now - previous_time) * self.rate, self.rate), now
            while due_count >= 1 and self.unacknowledged < MAX_UNACKNOWLEDGED:
                self._publish_next_record()
                due_count -= 1
            self._producer.poll(0)

    async def _post_http_queue(self):
        """Retries each batch, round-robin over the APIs, until it gets 202. Record ids make retries
        idempotent.
        """
        api = self._engine.create_api_client(self._engine.operator.token)
        for iteration in count():
            await asyncio.sleep(0.25)
            if batch := self._http_queue[:1000]:
                api.base_url = self._api_urls[iteration % len(self._api_urls)]
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with asyncio.timeout(6):
                        response = await api.call(
                            "POST", "/v1/publish/audit", [record for _, record in batch]
                        )
                    assert response.status in (202, 503), response.body
                    if response.status == 202:
                        self.acknowledged.update(expected for expected, _ in batch)
                        del self._http_queue[: len(batch)]

    async def run(self):
        """Publishes at `rate` until cancelled."""
        try:
            await asyncio.gather(self._produce_at_rate(), self._post_http_queue())
        finally:
            self._producer.purge(blocking=False)
            self._producer.poll(0)
