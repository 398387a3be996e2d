"""Parameters for token-based Kafka authentication, and validation of the Kafka login settings."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

OAUTH_MECHANISM = "OAUTHBEARER"
MSK_IAM_MECHANISM = "AWS_MSK_IAM"

_TOKEN_URL_RULE = "must be an https:// or http:// URL in ASCII, with no user or password."  # noqa: S105
_EXTENSION_RULE = "A name is ASCII letters other than `auth`, and a value is non-empty printable ASCII."
# A value can contain commas, so a comma separates two pairs only if a `name=` follows it.
_EXTENSION_SEPARATOR = re.compile(r",(?=[^,=]*=)")


class OAuthLogin(Struct, frozen=True, kw_only=True):
    """SASL OAUTHBEARER, with tokens from the OAuth 2.0 client credentials grant.

    `extensions` are SASL extensions (RFC 7628). The token server's certificate is verified against the
    system's CAs and those in `ca_file`. Raises ValueError if `token_url` or `extensions` is invalid.
    """

    token_url: str
    client_id: str
    client_secret: str
    scope: str | None = None
    extensions: Mapping[str, str] = {}
    ca_file: str | None = None

    def __post_init__(self) -> None:
        if not _is_token_url(self.token_url):
            raise ValueError(f"`token_url` {_TOKEN_URL_RULE}")
        if not _are_extensions_valid(self.extensions):
            raise ValueError(f"`extensions` is not valid. {_EXTENSION_RULE}")

    def __repr__(self) -> str:
        return "OAuthLogin(…)"


class MskIamLogin(Struct, frozen=True, kw_only=True):
    """Amazon MSK's IAM access control, with the credentials of the AWS SDK's default provider chain.

    `region` defaults to AWS_REGION, then AWS_DEFAULT_REGION, then the region of the AWS profile.
    """

    region: str | None = None


type TokenLogin = OAuthLogin | MskIamLogin


def parse_extensions(text: str | None) -> dict[str, str]:
    """Parse comma-separated `name=value` pairs. Performs no validation."""
    pairs = (pair.partition("=") for pair in _EXTENSION_SEPARATOR.split(text)) if text else ()
    return {name.strip(): value.strip() for name, _, value in pairs}


def find_login_problems(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield (setting name, error text) for each invalid Kafka login setting.

    The caller builds the error message by appending the text to the setting name.
    """
    protocol, mechanism = settings["kafka_security_protocol"], settings["kafka_sasl_mechanism"]
    uses_sasl = protocol.startswith("SASL")
    if mechanism == MSK_IAM_MECHANISM and protocol != "SASL_SSL":
        yield "kafka_security_protocol", f"must be SASL_SSL for {mechanism}."
    if mechanism == OAUTH_MECHANISM and not uses_sasl:
        yield "kafka_security_protocol", f"must be SASL_SSL or SASL_PLAINTEXT for {mechanism}."
    for name in "kafka_username", "kafka_password":
        if mechanism == MSK_IAM_MECHANISM:
            if settings[name]:
                yield name, f"must not be set for {mechanism}, which uses the AWS credentials."
        elif uses_sasl != bool(settings[name]):
            yield name, "and a SASL protocol in TIDINGS_KAFKA_SECURITY_PROTOCOL must be set together."
    yield from _find_oauth_problems(settings)
    for name in "kafka_ca_file", "kafka_cert_file", "kafka_key_file":
        if settings[name] and not protocol.endswith("SSL"):
            yield name, "needs SSL or SASL_SSL in TIDINGS_KAFKA_SECURITY_PROTOCOL."
    if settings["kafka_key_file"] and not settings["kafka_cert_file"]:
        yield "kafka_key_file", "needs its certificate in TIDINGS_KAFKA_CERT_FILE."


def _find_oauth_problems(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if settings["kafka_sasl_mechanism"] != OAUTH_MECHANISM:
        for name in "kafka_oauth_token_url", "kafka_oauth_scope", "kafka_oauth_extensions":
            if settings[name]:
                yield name, f"needs {OAUTH_MECHANISM} in TIDINGS_KAFKA_SASL_MECHANISM."
    elif not settings["kafka_oauth_token_url"]:
        yield "kafka_oauth_token_url", f"must be set for {OAUTH_MECHANISM}."
    elif not _is_token_url(settings["kafka_oauth_token_url"]):
        yield "kafka_oauth_token_url", _TOKEN_URL_RULE
    elif not _are_extensions_valid(parse_extensions(settings["kafka_oauth_extensions"])):
        yield "kafka_oauth_extensions", f"must be comma-separated `name=value` pairs. {_EXTENSION_RULE}"


def _is_token_url(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        return bool(
            re.fullmatch(r"https?://[!-~]+", url)
            and parts.hostname
            and parts.hostname.encode("idna")  # raises if a label is empty or too long
            and parts.port != 0
            and "@" not in parts.netloc
        )
    return False


def _are_extensions_valid(extensions: Mapping[str, str]) -> bool:
    return all(
        name != "auth" and re.fullmatch(r"[A-Za-z]+", name) and re.fullmatch(r"[ -~]+", value)
        for name, value in extensions.items()
    )
