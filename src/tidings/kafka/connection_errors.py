"""Maps a failed Kafka bootstrap to an error that names the setting to correct."""

import asyncio
import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import (
    IllegalSaslStateError,
    KafkaError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
)
from aiokafka.protocol.metadata import MetadataRequest

from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.kafka.authentication import build_connection_options, uses_tls
from tidings.settings import Settings

_PROBE_TIMEOUT_MS = 4000


@contextmanager
def suppress_client_logs() -> Iterator[None]:
    """Suppress the messages that the aiokafka client logs in the current task during the block.

    aiokafka's bootstrap errors name no setting. Without this filter, they would precede the more specific
    error from `diagnose_bootstrap_failure`.
    """
    task, logger = asyncio.current_task(), logging.getLogger("aiokafka")

    def is_from_other_task(_: logging.LogRecord) -> bool:
        return asyncio.current_task() is not task

    logger.addFilter(is_from_other_task)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_task)


async def diagnose_bootstrap_failure(settings: Settings) -> ConfigurationError | UnavailableError:
    """Connect to each broker again to find the cause, since aiokafka reports only "Unable to bootstrap".

    Returns ConfigurationError if SASL authentication or certificate verification failed for any broker.
    Otherwise returns UnavailableError, because the failure may be transient.
    """
    errors = await asyncio.gather(
        *(_probe_broker(settings, host, port) for host, port, _ in collect_hosts(settings.kafka_brokers))
    )
    return next((error for error in errors if isinstance(error, ConfigurationError)), errors[0])


async def _probe_broker(settings: Settings, host: str, port: int) -> ConfigurationError | UnavailableError:
    options = build_connection_options(settings)
    try:
        connection = await create_conn(host, port, request_timeout_ms=_PROBE_TIMEOUT_MS, **options)
        try:
            await connection.send(MetadataRequest([]))  # fails if the listener requires authentication
        finally:
            connection.close()
    except (OSError, KafkaError) as error:
        return _map_connection_error(error, settings)
    return UnavailableError("Connections to TIDINGS_KAFKA_BROKERS fail intermittently.")


def _map_connection_error(error: BaseException, settings: Settings) -> ConfigurationError | UnavailableError:
    protocol = f"TIDINGS_KAFKA_SECURITY_PROTOCOL ({settings.kafka_security_protocol})"
    if isinstance(error.__cause__, ConfigurationError | UnavailableError):  # from a TokenProvider
        return error.__cause__
    for cause in _iterate_causes(error):
        match cause:
            case SaslAuthenticationFailed():
                return ConfigurationError("Kafka refuses TIDINGS_KAFKA_USERNAME and TIDINGS_KAFKA_PASSWORD.")
            case UnsupportedSaslMechanismError():
                mechanism = settings.kafka_sasl_mechanism
                return ConfigurationError(f"Kafka does not offer TIDINGS_KAFKA_SASL_MECHANISM ({mechanism}).")
            case IllegalSaslStateError():
                return ConfigurationError(f"Kafka does not accept SASL on this port. Check {protocol}.")
            case ssl.SSLCertVerificationError():
                return ConfigurationError(
                    f"Kafka's certificate failed verification: {cause.verify_message.rstrip('.')}. Check"
                    " TIDINGS_KAFKA_CA_FILE, and the host names in TIDINGS_KAFKA_BROKERS."
                )
            case ssl.SSLError() if "CERTIFICATE" in str(cause) or "UNKNOWN_CA" in str(cause):
                return ConfigurationError(
                    "Kafka requires a trusted client certificate in TIDINGS_KAFKA_CERT_FILE."
                )
    if isinstance(error, KafkaError | ssl.SSLError | ConnectionResetError):
        # A load balancer with no broker behind it also closes the connection.
        certificate_hint = " and TIDINGS_KAFKA_CERT_FILE" if uses_tls(settings) else ""
        return UnavailableError(
            "Kafka closed the connection at TIDINGS_KAFKA_BROKERS."
            f" If it is running, check {protocol}{certificate_hint}."
        )
    return UnavailableError(f"Kafka does not answer at TIDINGS_KAFKA_BROKERS: {str(error) or 'timed out'}.")


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
