"""Publishes records over HTTP."""

import asyncio
import random
import ssl
from collections.abc import Iterable, Iterator
from itertools import count
from time import monotonic
from typing import Self
from urllib.parse import urlsplit
from uuid import uuid4

import aiohttp
import msgspec

from tidings import __version__
from tidings.client.blocking import BlockingAdapter
from tidings.client.errors import PublishError
from tidings.client.records import EncodedRecord, Record, encode_records
from tidings.client.trace_context import get_trace_headers
from tidings.core import clock
from tidings.core.envelopes import MAX_RECORDS
from tidings.core.error_codes import ErrorResponse
from tidings.core.ids import hash_parts
from tidings.egress.retry_after import parse_delay_ms

DEFAULT_TIMEOUT_SECONDS = 60
ATTEMPT_TIMEOUT_SECONDS = 20
# Batches stay below 1 MiB, because the API rejects larger request bodies first when it is low on memory.
MAX_BATCH_BYTES = 1_000_000
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.2, 5.0
RETRYABLE_STATUSES = frozenset({408, 429, 500, 502, 503, 504})


def split_into_batches(records: Iterable[EncodedRecord]) -> Iterator[list[EncodedRecord]]:
    """Yield batches of consecutive records that share a topic, within MAX_RECORDS and MAX_BATCH_BYTES."""
    batch: list[EncodedRecord] = []
    byte_count = 0
    for record in records:
        byte_count += len(record.value)
        is_full = len(batch) == MAX_RECORDS or byte_count > MAX_BATCH_BYTES
        if batch and (is_full or record.topic != batch[0].topic):
            yield batch
            batch, byte_count = [], len(record.value)
        batch.append(record)
    if batch:
        yield batch


def _decode_error(status: int, body: bytes) -> PublishError:
    try:
        detail = msgspec.json.decode(body, type=ErrorResponse).error
    except msgspec.DecodeError, UnicodeError:
        return PublishError(
            "UNEXPECTED_RESPONSE", f"The response with status {status} is not from Tidings.", status
        )
    return PublishError(detail.code, detail.message, status, detail.index)


class AsyncClient:
    """Publishes to the API at `url`. `key` is an API key with `events:write`, or the operator token.

    A request is retried for up to `timeout_seconds`. `ssl_context` replaces the system's trusted CAs.
    """

    def __init__(
        self,
        url: str,
        key: str,
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("`url` must begin with http:// or https://, followed by a host.")
        if not (key := key.strip()) or not key.isprintable():
            raise ValueError("`key` must be an API key or the operator token.")
        if not timeout_seconds > 0:
            raise ValueError(f"`timeout_seconds` must be positive, not {timeout_seconds}.")
        self._url, self._timeout_seconds, self._ssl_context = url.rstrip("/"), timeout_seconds, ssl_context
        self._headers = {
            "Authorization": f"Bearer {key}",
            "Content-Type": "application/json",
            "User-Agent": f"tidings-python/{__version__}",
        }
        self._session: aiohttp.ClientSession | None = None

    async def publish(self, *records: Record, idempotency_key: str | None = None) -> int:
        """Publish `records` in order, and return the record count once Kafka has stored them all.

        Automatic retries create no duplicate events. To make a repeated call idempotent too, give each record
        an id, or pass the same `idempotency_key`.
        Raises InvalidRecordError before sending anything if a record is invalid, and PublishError if a
        request is rejected or times out.
        """
        published_count, call_key = 0, idempotency_key or str(uuid4())
        for batch in split_into_batches(encode_records(records, has_default_project=True)):
            try:
                await self._publish_batch(batch, hash_parts(call_key, str(published_count)).hex())
            except PublishError as error:
                error.published_count = published_count
                error.index = None if error.index is None else published_count + error.index
                raise
            published_count += len(batch)
        return published_count

    async def _publish_batch(self, batch: list[EncodedRecord], idempotency_key: str) -> None:
        self._session = session = self._session or aiohttp.ClientSession(headers=self._headers)
        body = b"[%b]" % b",".join(record.value for record in batch)
        deadline, backoff_seconds = monotonic() + self._timeout_seconds, FIRST_BACKOFF_SECONDS
        for attempt_count in count(1):
            retry_after_ms = None
            try:
                async with (
                    asyncio.timeout(min(ATTEMPT_TIMEOUT_SECONDS, deadline - monotonic())),
                    session.post(
                        f"{self._url}/v1/publish/{batch[0].topic}",
                        data=body,
                        headers={"Idempotency-Key": idempotency_key, **get_trace_headers()},
                        ssl=self._ssl_context or True,
                        allow_redirects=False,
                    ) as response,
                ):
                    response_body = await response.read()
            except aiohttp.ClientSSLError as error:
                raise PublishError("TLS_FAILED", str(error)) from error
            except (aiohttp.ClientError, TimeoutError) as error:
                status, cause = None, str(error) or "The request timed out."
            else:
                if (status := response.status) == 202:
                    return
                rejection = _decode_error(status, response_body)
                if status not in RETRYABLE_STATUSES:
                    raise rejection
                cause = rejection.message
                retry_after_ms = parse_delay_ms(response.headers.get("Retry-After", ""), clock.get_time_ms())
            delay_seconds = (retry_after_ms or 0) / clock.SECOND_MS + backoff_seconds * random.uniform(0.5, 1)
            if monotonic() + delay_seconds >= deadline:
                message = f"Attempt {attempt_count} was the last within `timeout_seconds`. {cause}"
                raise PublishError("UNAVAILABLE", message, status)
            await asyncio.sleep(delay_seconds)
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client(BlockingAdapter[AsyncClient]):
    """The synchronous form of `AsyncClient`. Create one, and share it between threads."""

    def __init__(
        self,
        url: str,
        key: str,
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        super().__init__(
            lambda: AsyncClient(url, key, timeout_seconds=timeout_seconds, ssl_context=ssl_context)
        )

    def publish(self, *records: Record, idempotency_key: str | None = None) -> int:
        """See `AsyncClient.publish`."""
        return self._run(lambda client: client.publish(*records, idempotency_key=idempotency_key))
