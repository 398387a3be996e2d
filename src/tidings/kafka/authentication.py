"""The TLS and SASL configuration of every Kafka connection, for aiokafka and for Faust."""

import ssl
from functools import lru_cache
from types import ModuleType
from typing import Any

from tidings.core.errors import ConfigurationError
from tidings.core.kafka_login import (
    MSK_IAM_MECHANISM,
    OAUTH_MECHANISM,
    MskIamLogin,
    OAuthLogin,
    parse_extensions,
)
from tidings.core.tls import create_client_context
from tidings.kafka.tokens import create_token_provider
from tidings.kafka.tokens.provider import TokenProvider
from tidings.settings import Settings

# The environment variable of each field of OAuthLogin and MskIamLogin.
_SETTING_NAMES = {
    "token_url": "TIDINGS_KAFKA_OAUTH_TOKEN_URL",
    "client_id": "TIDINGS_KAFKA_USERNAME",
    "client_secret": "TIDINGS_KAFKA_PASSWORD",
    "scope": "TIDINGS_KAFKA_OAUTH_SCOPE",
    "extensions": "TIDINGS_KAFKA_OAUTH_EXTENSIONS",
    "ca_file": "TIDINGS_KAFKA_CA_FILE",
    "region": "AWS_REGION",
}


def build_connection_options(settings: Settings) -> dict[str, Any]:
    """Return the keyword arguments that all aiokafka clients and connections share."""
    options = {
        "client_id": "tidings",
        "security_protocol": settings.kafka_security_protocol,
        "ssl_context": _create_tls_context(settings),
    }
    if provider := get_token_provider(settings):
        return options | provider.get_client_options()
    return options | {
        "sasl_mechanism": settings.kafka_sasl_mechanism,
        "sasl_plain_username": settings.kafka_username,
        "sasl_plain_password": settings.kafka_password,
    }


def build_faust_credentials(settings: Settings, faust_auth: ModuleType) -> Any:
    """Return Faust's `broker_credentials`, or None for PLAINTEXT.

    `faust_auth` is the `faust.auth` module. It is a parameter so that only the fan-out imports Faust.
    """
    context = _create_tls_context(settings)
    if provider := get_token_provider(settings):
        return faust_auth.OAuthCredentials(oauth_cb=provider, ssl_context=context)
    if settings.kafka_security_protocol.startswith("SASL"):
        return faust_auth.SASLCredentials(
            username=settings.kafka_username,
            password=settings.kafka_password,
            mechanism=settings.kafka_sasl_mechanism,
            ssl_context=context,
        )
    return context and faust_auth.SSLCredentials(context)


@lru_cache
def get_token_provider(settings: Settings) -> TokenProvider | None:
    """Return the provider that all clients with `settings` share, or None if the mechanism has no token."""
    if settings.kafka_sasl_mechanism == MSK_IAM_MECHANISM:
        return create_token_provider(MskIamLogin(), _SETTING_NAMES)
    if settings.kafka_sasl_mechanism != OAUTH_MECHANISM:
        return None
    assert settings.kafka_oauth_token_url and settings.kafka_username and settings.kafka_password
    login = OAuthLogin(
        token_url=settings.kafka_oauth_token_url,
        client_id=settings.kafka_username,
        client_secret=settings.kafka_password,
        scope=settings.kafka_oauth_scope,
        extensions=parse_extensions(settings.kafka_oauth_extensions),
        ca_file=settings.kafka_ca_file,
    )
    return create_token_provider(login, _SETTING_NAMES)


def uses_tls(settings: Settings) -> bool:
    return settings.kafka_security_protocol.endswith("SSL")


def _create_tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not uses_tls(settings):
        return None
    try:
        context = create_client_context(settings.kafka_ca_file)
        if settings.kafka_cert_file:
            # Without a password argument, OpenSSL prompts for the passphrase of an encrypted key.
            context.load_cert_chain(settings.kafka_cert_file, settings.kafka_key_file, password="")
    except OSError as error:
        files = "TIDINGS_KAFKA_CA_FILE, TIDINGS_KAFKA_CERT_FILE and TIDINGS_KAFKA_KEY_FILE"
        raise ConfigurationError(f"{files} must be readable PEM, with no passphrase: {error}") from None
    return context
