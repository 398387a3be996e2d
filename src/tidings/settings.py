"""The settings. Each is read from the environment variable `TIDINGS_<NAME>`."""

import base64
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from tidings.core.errors import ConfigurationError
from tidings.core.kafka_login import find_login_problems
from tidings.core.partition_growth import DEFAULT_PARTITION_COUNT, PartitionCount
from tidings.core.registry_settings import find_registry_problems

ENVIRONMENT_PREFIX = "TIDINGS_"

Days = Annotated[int, Meta(ge=1, le=3650)]

# A CSP host source with a scheme. `*.` matches any subdomain.
_FRAME_ANCESTOR = re.compile(
    r"https?://(\*\.)?[a-z0-9-]+(\.[a-z0-9-]+)*(:[0-9]{1,5})?", re.IGNORECASE | re.ASCII
)

Delays = tuple[Annotated[float, Meta(ge=0, le=30 * 86400)], ...] | None


def _describe_setting(description: str, **constraints: Any) -> Meta:
    return Meta(description=description, **constraints)


class Settings(Struct, frozen=True, kw_only=True):
    kafka_brokers: Annotated[tuple[str, ...], _describe_setting("Kafka's bootstrap servers, as `host:port`.")]
    database_url: Annotated[
        str, _describe_setting("A `postgresql://` URL of a database that only Tidings uses.")
    ]
    master_key: Annotated[
        tuple[str, ...],
        _describe_setting(
            "The key that encrypts secrets at rest: base64 of 32 bytes. To rotate, list the new key first."
        ),
    ] = ()
    operator_token: Annotated[str | None, _describe_setting("The bearer token of `/admin/v1`.")] = None
    operator_name: Annotated[
        Annotated[str, Meta(max_length=255)] | None,
        _describe_setting(
            "The name under which the operations log records your commands. Default: `<login>@<host>`."
        ),
    ] = None
    listen: Annotated[str, _describe_setting("`host:port` of the API, the probes and `/metrics`.")] = (
        "127.0.0.1:8080"
    )
    public_listen: Annotated[
        str | None,
        _describe_setting("`host:port` of a second API listener, which serves only tenants."),
    ] = None
    public_url: Annotated[
        str | None,
        _describe_setting(
            "The base URL of dashboard links. "
            "Default: `http://<TIDINGS_PUBLIC_LISTEN>` if that is set, otherwise `http://<TIDINGS_LISTEN>`."
        ),
    ] = None
    operator_url: Annotated[
        str | None,
        _describe_setting(
            "With `TIDINGS_PUBLIC_LISTEN`, the base URL of the operator's dashboard links. "
            "Default: `http://<TIDINGS_LISTEN>`, with `127.0.0.1` for a wildcard host."
        ),
    ] = None
    frame_ancestors: Annotated[
        tuple[str, ...],
        _describe_setting("The origins whose pages may embed the portal, such as `https://app.example.com`."),
    ] = ()
    brand: Annotated[str, _describe_setting("The name in `User-Agent`, OCSF events and the dashboard.")] = (
        "Tidings"
    )
    retention_days: Annotated[Days, _describe_setting("The history retention, in days.")] = 90
    payment_retention_days: Annotated[
        Days | None, _describe_setting("The retention of payment history. Default: `TIDINGS_RETENTION_DAYS`.")
    ] = None
    audit_retention_days: Annotated[
        Days | None, _describe_setting("The retention of audit history. Default: `TIDINGS_RETENTION_DAYS`.")
    ] = None
    message_retention_days: Annotated[
        Days | None, _describe_setting("The retention of message history. Default: `TIDINGS_RETENTION_DAYS`.")
    ] = None
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _describe_setting("The minimum level that is logged.")
    ] = "info"

    topic_prefix: Annotated[
        str,
        _describe_setting("The prefix of topics and consumer groups.", pattern=r"^[A-Za-z0-9._-]{1,200}$"),
    ] = "tidings"
    partitions: Annotated[
        PartitionCount | None,
        _describe_setting(
            "The partition count of the input and pipeline topics. To grow an installation, raise it and run "
            f"`migrate`. Default: the current count, or {DEFAULT_PARTITION_COUNT} for a new installation."
        ),
    ] = None
    replication: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _describe_setting("The replication factor. Default: 3, or the number of brokers if that is lower."),
    ] = None
    kafka_security_protocol: Annotated[
        Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"],
        _describe_setting("The security protocol of Kafka connections."),
    ] = "PLAINTEXT"
    kafka_sasl_mechanism: Annotated[
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"],
        _describe_setting("The SASL mechanism for Kafka."),
    ] = "PLAIN"
    kafka_username: Annotated[str | None, _describe_setting("The SASL user, or the OAuth client id.")] = None
    kafka_password: Annotated[str | None, _describe_setting("The SASL password or client secret.")] = None
    kafka_oauth_token_url: Annotated[str | None, _describe_setting("The token URL for OAUTHBEARER.")] = None
    kafka_oauth_scope: Annotated[str | None, _describe_setting("The scope to request tokens for.")] = None
    kafka_oauth_extensions: Annotated[
        str | None, _describe_setting("SASL extensions for OAUTHBEARER, as `name=value,name=value`.")
    ] = None
    kafka_ca_file: Annotated[str | None, _describe_setting("Certificates to trust for Kafka.")] = None
    kafka_cert_file: Annotated[
        str | None, _describe_setting("The client certificate for Kafka's mutual TLS.")
    ] = None
    kafka_key_file: Annotated[
        str | None, _describe_setting("The private key of the Kafka client certificate.")
    ] = None

    schema_registry_url: Annotated[
        str | None,
        _describe_setting("The URL of the sources' schema registry, with an optional percent-encoded login."),
    ] = None
    schema_registry_ca_file: Annotated[
        str | None,
        _describe_setting("Certificates to trust for the schema registry, instead of the system's."),
    ] = None

    egress_exempt: Annotated[
        tuple[str, ...],
        _describe_setting(
            "`host:port` pairs that are exempt from the rules on host names, addresses and ports."
        ),
    ] = ()
    show_exempt_responses: Annotated[
        bool,
        _describe_setting("Show tenants the response bodies of exempt hosts, as `tidings dev` does."),
    ] = False
    egress_proxy: Annotated[str | None, _describe_setting("An HTTP proxy for deliveries, as a URL.")] = None
    ca_file: Annotated[str | None, _describe_setting("Extra certificates to trust for receivers.")] = None
    payment_retry_delays: Annotated[
        Delays, _describe_setting("Seconds between a payment delivery's attempts.")
    ] = None
    audit_retry_delays: Annotated[
        Delays, _describe_setting("Seconds between an audit delivery's attempts.")
    ] = None
    message_retry_delays: Annotated[
        Delays, _describe_setting("Seconds between a message delivery's attempts.")
    ] = None

    def __repr__(self) -> str:
        return "Settings(…)"

    @property
    def address(self) -> tuple[str, int]:
        return _parse_address("listen", self.listen)

    @property
    def public_address(self) -> tuple[str, int] | None:
        return _parse_address("public_listen", self.public_listen) if self.public_listen else None

    @property
    def base_url(self) -> str:
        return (self.public_url or f"http://{self.public_listen or self.listen}").rstrip("/")

    @property
    def operator_base_url(self) -> str:
        """The URL at which a browser reaches `listen`."""
        if not self.public_listen:
            return self.base_url
        host, port = self.address
        address = f"127.0.0.1:{port}" if host in ("0.0.0.0", "::") else self.listen  # noqa: S104
        return (self.operator_url or f"http://{address}").rstrip("/")

    @property
    def retry_delays(self) -> Mapping[str, Delays]:
        return {
            "payments": self.payment_retry_delays,
            "audit": self.audit_retry_delays,
            "messages": self.message_retry_delays,
        }

    @property
    def retention_days_by_kind(self) -> Mapping[str, int]:
        return {
            "payments": self.payment_retention_days or self.retention_days,
            "audit": self.audit_retention_days or self.retention_days,
            "messages": self.message_retention_days or self.retention_days,
        }

    @property
    def max_retention_days(self) -> int:
        return max(self.retention_days_by_kind.values())

    def decode_master_keys(self) -> list[bytes]:
        hint = "Generate a value with: openssl rand -base64 32"
        if not self.master_key:
            raise _create_setting_error("master_key", f"is not set. {hint}")
        if not all(re.fullmatch(r"[A-Za-z0-9+/]{43}=", key) for key in self.master_key):
            raise _create_setting_error("master_key", f"must be base64 of 32 bytes. {hint}")
        return [base64.b64decode(key) for key in self.master_key]

    def require_operator_token(self) -> str:
        if not self.operator_token:
            raise _create_setting_error(
                "operator_token", "is not set. Generate a value with: openssl rand -hex 32"
            )
        return self.operator_token


_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}
_LIST_SETTINGS = {"kafka_brokers", "master_key", "frame_ancestors", "egress_exempt"} | {
    name for name in _FIELDS if name.endswith("_delays")
}


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Read and validate all settings from `environ`. Raises ConfigurationError if any is invalid."""
    settings = Settings(**{name: read_setting(name, environ) for name in _FIELDS})
    _validate_settings(settings)
    return settings


def read_setting(name: str, environ: Mapping[str, str] = os.environ) -> Any:
    """Read only the setting `name`. Other settings are neither required nor validated."""
    field, text = _FIELDS[name], environ.get(ENVIRONMENT_PREFIX + name.upper(), "").strip()
    if not text:
        if field.required:
            raise _create_setting_error(name, "is not set.")
        return field.default
    value = [item.strip() for item in text.split(",") if item.strip()] if name in _LIST_SETTINGS else text
    try:
        return msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        raise _create_setting_error(name, f"is not valid. {error}.") from None


def _validate_settings(settings: Settings) -> None:
    for name in "kafka_brokers", "egress_exempt":
        for address in getattr(settings, name):
            _parse_address(name, address)
    _, port = settings.address
    if settings.public_address and settings.public_address[1] == port:
        raise _create_setting_error("public_listen", f"must not use the port of TIDINGS_LISTEN, {port}.")
    if settings.operator_url and not settings.public_listen:
        raise _create_setting_error("operator_url", "needs TIDINGS_PUBLIC_LISTEN.")
    for name, schemes in (
        ("database_url", ("postgresql://", "postgres://")),
        ("public_url", ("https://", "http://")),
        ("operator_url", ("https://", "http://")),
        ("egress_proxy", ("http://", "https://")),
    ):
        if (url := getattr(settings, name)) and not url.startswith(schemes):
            raise _create_setting_error(name, f"must begin with {' or '.join(schemes)}")
    for name in "kafka_ca_file", "kafka_cert_file", "kafka_key_file", "ca_file", "schema_registry_ca_file":
        if (path := getattr(settings, name)) and not Path(path).is_file():
            raise _create_setting_error(name, f"is not an existing file: {path}")
    for name, problem in find_login_problems(msgspec.structs.asdict(settings)):
        raise _create_setting_error(name, problem)
    for name, problem in find_registry_problems(
        settings.schema_registry_url, settings.schema_registry_ca_file
    ):
        raise _create_setting_error(name, problem)
    for origin in settings.frame_ancestors:
        if not _FRAME_ANCESTOR.fullmatch(origin):
            raise _create_setting_error(
                "frame_ancestors",
                f"must be comma-separated origins, such as https://app.example.com, not {origin!r}.",
            )
    if not settings.brand.isprintable():
        raise _create_setting_error("brand", "must not contain control characters.")
    if settings.master_key:
        settings.decode_master_keys()


def _parse_address(name: str, address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise _create_setting_error(name, f"must be host:port, not {address!r}.")


def _create_setting_error(name: str, problem: str) -> ConfigurationError:
    return ConfigurationError(f"{ENVIRONMENT_PREFIX}{name.upper()} {problem}")
