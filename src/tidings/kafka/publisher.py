"""Publishes records for API requests, and reconnects after a broker outage without exiting the process."""

import asyncio
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from time import monotonic

import structlog
from msgspec import Struct

from tidings.core.errors import UnavailableError
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer, Headers
from tidings.kafka.writes import ProducerRecord, create_ack_error
from tidings.settings import Settings
from tidings.tasks import run_until_first_completes

PUBLISH_TIMEOUT_SECONDS = 4.0
_RECONNECT_DELAY_SECONDS = 0.5
_RETRY_HINT = "The records may still be written: resend them with the same ids or `Idempotency-Key`."

log = structlog.get_logger()


class _Request(Struct):
    topic: str
    records: Iterable[ProducerRecord]
    default_ids: Sequence[str]
    headers: Headers
    acked: asyncio.Future[None]


class AckTimeouts:
    """Fails each future that is still pending `timeout_seconds` after it was added.

    The deadlines are in ascending order, so one timer serves all futures.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._deadlines = deque[tuple[float, asyncio.Future[None]]]()
        self._has_timer = False

    def add_future(self, future: asyncio.Future[None]) -> None:
        while self._deadlines and self._deadlines[0][1].done():
            self._deadlines.popleft()
        self._deadlines.append((monotonic() + self._timeout_seconds, future))
        if not self._has_timer:
            self._expire_futures()

    def _expire_futures(self) -> None:
        """Fail the futures whose deadline has passed, and set the timer for the next deadline."""
        now = monotonic()
        while self._deadlines and self._deadlines[0][0] <= now:
            if not (future := self._deadlines.popleft()[1]).done():
                future.set_exception(create_ack_error(TimeoutError(), self._timeout_seconds, _RETRY_HINT))
        self._has_timer = bool(self._deadlines)
        if self._has_timer:
            asyncio.get_running_loop().call_later(self._deadlines[0][0] - now, self._expire_futures)


class GroupWriter:
    """Combines concurrent API requests into one write, to amortize the overhead of a produce request.

    A client usually sends its next request as soon as it has a response. So after a write of `n` requests,
    the next write waits for `n` more requests, for at most the average duration of a write. The wait lets all
    clients share one write instead of alternating in small groups. A single sequential client never waits.
    """

    def __init__(self, producer: BufferedProducer) -> None:
        self.producer = producer
        self._requests: list[_Request] = []
        self._expected_count = 1
        self._has_expected_count = asyncio.Event()

    def add_request(self, request: _Request) -> None:
        self._requests.append(request)
        if len(self._requests) == self._expected_count:
            self._has_expected_count.set()

    async def run(self) -> None:
        while True:
            await self._wait_for_requests(1)
            if (written_count := await self._write_requests()) > 1:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.producer.average_write_seconds):
                        await self._wait_for_requests(len(self._requests) + written_count)

    async def _wait_for_requests(self, count: int) -> None:
        if len(self._requests) < count:
            self._expected_count = count
            self._has_expected_count.clear()
            await self._has_expected_count.wait()

    async def _write_requests(self) -> int:
        """Write the queued requests, and return their count once the broker has acknowledged them."""
        requests, self._requests = self._requests, []
        for request in requests:
            for index, (partition, key, value) in enumerate(request.records):
                headers = request.headers
                if request.default_ids:
                    headers = [("id", request.default_ids[index].encode()), *headers]
                self.producer.send(request.topic, partition, value, key, headers)
        await self.producer.flush()
        for request in requests:
            if not request.acked.done():  # otherwise it timed out, or its handler was cancelled
                request.acked.set_result(None)
        return len(requests)


class Publisher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._writer: GroupWriter | None = None
        self._timeouts = AckTimeouts(PUBLISH_TIMEOUT_SECONDS)
        self.connected = asyncio.Event()  # set by the first connection, and not cleared during an outage

    async def run(self) -> None:
        """Keep a producer connected. A failed producer cannot recover, so it is replaced."""
        while True:
            try:
                async with clients.open_producer(self._settings) as client:
                    self._writer = writer = GroupWriter(BufferedProducer(client, self._settings))
                    self.connected.set()
                    try:
                        await run_until_first_completes(writer.run(), writer.producer.run())
                    finally:
                        self._writer = None
            except UnavailableError as error:
                log.warning("cannot publish", error=str(error))
            await asyncio.sleep(_RECONNECT_DELAY_SECONDS)

    async def publish(
        self,
        topic: str,
        records: Iterable[ProducerRecord],
        default_ids: Sequence[str] = (),
        headers: Headers = (),
    ) -> None:
        """Publish `records` to `topic`, and return once the broker has acknowledged all of them.

        If `default_ids` is given, it contains each record's `id` header. The header supplies the id when the
        record's value has none. `headers` are added to every record.

        Raises UnavailableError if the records are not acknowledged within PUBLISH_TIMEOUT_SECONDS. If the
        producer is disconnected or stalled, that error is raised immediately.
        """
        if (writer := self._writer) is None or writer.producer.is_stalled(PUBLISH_TIMEOUT_SECONDS):
            raise UnavailableError("Kafka is unavailable, so no record was published.")
        acked: asyncio.Future[None] = asyncio.Future()
        self._timeouts.add_future(acked)
        writer.add_request(_Request(topic, records, default_ids, headers, acked))
        await acked
