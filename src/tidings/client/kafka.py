"""Publishes records directly to the engine's Kafka topics."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError

from tidings.client.blocking import BlockingAdapter
from tidings.client.errors import PublishError
from tidings.client.records import Record, encode_records
from tidings.client.trace_context import get_trace_headers
from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.core.kafka_login import TokenLogin
from tidings.core.tls import create_client_context
from tidings.kafka import reauthentication
from tidings.kafka.tokens import create_token_provider
from tidings.kafka.writes import ACK_TIMEOUT_SECONDS, PUBLISHER_METADATA_MAX_AGE_SECONDS, require_ack

DEFAULT_TOPIC_PREFIX = "tidings"
_DEFAULT_PRODUCER_OPTIONS = {
    "compression_type": "zstd",
    "metadata_max_age_ms": PUBLISHER_METADATA_MAX_AGE_SECONDS * 1000,
}
_STOP_TIMEOUT_SECONDS = 2
_RETRY_HINT = "Publishing the records again is safe if they have ids."


class AsyncKafkaPublisher:
    """An idempotent Kafka producer. It gives each record the partition key that the engine expects.

    `brokers` are `host:port` addresses, and `topic_prefix` is the installation's TIDINGS_TOPIC_PREFIX.
    With `login`, the producer authenticates with tokens, and `security_protocol` defaults to SASL_SSL.
    `producer_options`, such as `security_protocol`, are passed to `aiokafka.AIOKafkaProducer`.
    """

    def __init__(
        self,
        brokers: str | Sequence[str],
        *,
        topic_prefix: str = DEFAULT_TOPIC_PREFIX,
        timeout_seconds: float = ACK_TIMEOUT_SECONDS,
        login: TokenLogin | None = None,
        **producer_options: Any,
    ) -> None:
        self._topic_prefix, self._timeout_seconds = topic_prefix, timeout_seconds
        self._brokers = brokers if isinstance(brokers, str) else ",".join(brokers)
        self._producer_options = _DEFAULT_PRODUCER_OPTIONS | producer_options
        self._token_provider = create_token_provider(login) if login else None
        if self._token_provider:
            reauthentication.install()
            self._producer_options |= self._token_provider.get_client_options()
            if self._producer_options.setdefault("security_protocol", "SASL_SSL") == "SASL_SSL":
                self._producer_options.setdefault("ssl_context", create_client_context())
        self._producer: AIOKafkaProducer | None = None
        self._connect_lock = asyncio.Lock()

    async def publish(self, *records: Record) -> int:
        """Publish `records`, and return the record count once every in-sync replica has stored them all.

        Raises InvalidRecordError before sending anything if a record is invalid, and PublishError if Kafka
        does not acknowledge every record.
        """
        encoded_records, producer = encode_records(records, has_default_project=False), None
        headers = [(name, value.encode()) for name, value in get_trace_headers().items()]
        try:
            async with require_ack(self._timeout_seconds, _RETRY_HINT):
                producer = await self._connect()
                acks = [
                    await producer.send(
                        f"{self._topic_prefix}.{topic}", value, key and key.encode(), headers=headers
                    )
                    for topic, key, value in encoded_records
                ]
                await asyncio.gather(*acks)
        except UnavailableError as error:
            if producer is self._producer:
                await self.close()  # a failed idempotent producer cannot recover
            login_error = self._token_provider.last_error if self._token_provider else None
            # `producer` is None if the connection failed. Only then is it certain that no record was written.
            if isinstance(login_error, ConfigurationError) and producer is None:
                raise PublishError("UNAUTHENTICATED", str(login_error)) from None
            raise PublishError(
                "UNAVAILABLE", f"{login_error} {error}" if login_error else str(error)
            ) from None
        return len(encoded_records)

    async def _connect(self) -> AIOKafkaProducer:
        async with self._connect_lock:
            if self._producer is None:
                producer = AIOKafkaProducer(
                    bootstrap_servers=self._brokers,
                    acks="all",
                    enable_idempotence=True,
                    **self._producer_options,
                )
                try:
                    await producer.start()
                except BaseException:
                    await _stop_producer(producer)
                    raise
                self._producer = producer
            return self._producer

    async def close(self) -> None:
        if producer := self._producer:
            self._producer = None
            await _stop_producer(producer)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _stop_producer(producer: AIOKafkaProducer) -> None:
    with suppress(TimeoutError, KafkaError):  # stop() blocks while the broker is unreachable
        await asyncio.wait_for(producer.stop(), _STOP_TIMEOUT_SECONDS)


class KafkaPublisher(BlockingAdapter[AsyncKafkaPublisher]):
    """The synchronous form of `AsyncKafkaPublisher`. Create one, and share it between threads."""

    def __init__(
        self,
        brokers: str | Sequence[str],
        *,
        topic_prefix: str = DEFAULT_TOPIC_PREFIX,
        timeout_seconds: float = ACK_TIMEOUT_SECONDS,
        login: TokenLogin | None = None,
        **producer_options: Any,
    ) -> None:
        super().__init__(
            lambda: AsyncKafkaPublisher(
                brokers,
                topic_prefix=topic_prefix,
                timeout_seconds=timeout_seconds,
                login=login,
                **producer_options,
            )
        )

    def publish(self, *records: Record) -> int:
        """See `AsyncKafkaPublisher.publish`."""
        return self._run(lambda publisher: publisher.publish(*records))
