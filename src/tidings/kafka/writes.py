"""The record type and the acknowledgement timeout that all Kafka writers share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiokafka.errors import KafkaError

from tidings.core.errors import UnavailableError

ACK_TIMEOUT_SECONDS = 30  # the idempotent producer fails permanently after about 40 s without a leader
# `KafkaPublisher` discovers new partitions within this time. After Tidings adds partitions to a topic, it
# waits at least this long, to preserve the order of each key's records.
PUBLISHER_METADATA_MAX_AGE_SECONDS = 5

type ProducerRecord = tuple[int, bytes | None, bytes]  # partition, key and value


@asynccontextmanager
async def require_ack(timeout_seconds: float = ACK_TIMEOUT_SECONDS, hint: str = "") -> AsyncIterator[None]:
    """Raise UnavailableError if the writes in the block fail or take longer than `timeout_seconds`.

    `hint` is appended to the error message.
    """
    try:
        async with asyncio.timeout(timeout_seconds):
            yield
    except (KafkaError, TimeoutError) as error:
        raise create_ack_error(error, timeout_seconds, hint) from None


def create_ack_error(error: KafkaError | TimeoutError, timeout_seconds: float, hint: str) -> UnavailableError:
    cause = repr(error) if isinstance(error, KafkaError) else f"timed out after {timeout_seconds:g} s"
    return UnavailableError(f"Kafka did not acknowledge the write: {cause}. {hint}".rstrip())
