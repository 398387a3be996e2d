"""Translates a libpq connection URL into the arguments of `asyncpg.connect`.

asyncpg implements only some of libpq's parameters. It sends the rest to the server, which refuses them.
In addition, asyncpg does not verify the server's certificate unless `sslmode` requires verification.
"""

import configparser
import ipaddress
import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from tidings.core.errors import ConfigurationError
from tidings.core.tls import create_client_context

DEFAULT_CONNECT_TIMEOUT_SECONDS = 5

_ENVIRONMENT_VARIABLES = {
    "host": "PGHOST",
    "service": "PGSERVICE",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcert": "PGSSLCERT",
    "sslkey": "PGSSLKEY",
    "channel_binding": "PGCHANNELBINDING",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
    "application_name": "PGAPPNAME",
}
# Tuning parameters for libpq, and parameters that Supabase and Prisma add to URLs for other database clients.
_IGNORED_PARAMETERS = {
    "client_encoding",
    "connection_limit",
    "fallback_application_name",
    "gssdelegation",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "load_balance_hosts",
    "max_protocol_version",
    "pgbouncer",
    "pool_timeout",
    "sslcompression",
    "sslsni",
    "supa",
    "tcp_user_timeout",
}
# asyncpg cannot enforce these parameters. Only the listed values are accepted, because they have no effect.
_UNSUPPORTED_PARAMETERS: dict[str, tuple[str, ...]] = {
    "gssencmode": ("disable", "prefer"),
    "min_protocol_version": ("3.0",),
    "require_auth": (),
    "requirepeer": (),
    "sslcertmode": ("allow",),
    "sslcrldir": (),
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_TLS_VERSIONS = {"TLSv1.2": ssl.TLSVersion.TLSv1_2, "TLSv1.3": ssl.TLSVersion.TLSv1_3}


def create_url_error(problem: str) -> ConfigurationError:
    return ConfigurationError(f"TIDINGS_DATABASE_URL {problem}.")


def build_connect_arguments(url: str, application_name: str) -> dict[str, Any]:
    """Return the arguments of `asyncpg.connect` for `url`. Raises ConfigurationError if `url` is invalid.

    An application name in `url` overrides `application_name`.
    """
    try:
        base_url, parameters = _parse_url(url)
    except ValueError, configparser.Error:  # the error's text may quote the password
        raise create_url_error("is not a valid PostgreSQL URL") from None
    for name, accepted_values in _UNSUPPORTED_PARAMETERS.items():
        if (value := parameters.pop(name, None)) and value not in accepted_values:
            raise create_url_error(f"has `{name}={value}`, which Tidings does not support")
    hosts = parameters.get("host", "").split(",")
    parameters["sslmode"] = _choose_ssl_mode(parameters, hosts)
    _check_tls_files(parameters)
    parameters.setdefault("application_name", application_name)
    if len(hosts) > 1:
        parameters.setdefault("target_session_attrs", "primary")
    arguments: dict[str, Any] = {"timeout": _parse_connect_timeout(parameters.pop("connect_timeout", None))}
    if parameters.get("sslrootcert") == "system" and parameters["sslmode"] != "disable":
        arguments["ssl"] = _create_system_context(parameters)
    for name in *_IGNORED_PARAMETERS, "channel_binding":
        parameters.pop(name, None)
    return arguments | {"dsn": f"{base_url}?{urlencode(parameters)}"}


def _parse_url(url: str) -> tuple[str, dict[str, str]]:
    """Return the base URL and the connection parameters. The base URL has no hosts and no query.

    As in libpq, `url` overrides the service file, which overrides the environment variables.
    """
    parts = urlsplit(url)
    userinfo, separator, addresses = parts.netloc.rpartition("@")
    query = dict(parse_qsl(parts.query, strict_parsing=bool(parts.query)))
    ssl_value, requiressl_value = query.pop("ssl", None), query.pop("requiressl", None)
    if ssl_value in ("true", "require") or requiressl_value == "1":
        query.setdefault("sslmode", "require")
    if "hostaddr" in query:
        if addresses or "host" in query:
            raise create_url_error("has both a host and `hostaddr`, which Tidings does not support")
        query["host"] = query.pop("hostaddr")
    explicit = (_parse_addresses(addresses) if addresses else {}) | query
    environment = {
        name: os.environ[variable]
        for name, variable in _ENVIRONMENT_VARIABLES.items()
        if os.environ.get(variable)
    }
    parameters = environment | _read_service(explicit.get("service") or environment.get("service")) | explicit
    parameters.pop("service", None)
    if "host" in parameters:  # libpq's `host` has no brackets around an IPv6 address, but asyncpg needs them
        parameters["host"] = ",".join(
            f"[{host}]" if host.count(":") > 1 and host[0] not in "[/" else host
            for host in parameters["host"].split(",")
        )
    return f"{parts.scheme}://{userinfo.replace('@', '%40')}{separator}{parts.path or '/'}", parameters


def _parse_addresses(addresses: str) -> dict[str, str]:
    """Convert `host1:port1,host2:port2` to the `host` and `port` parameters."""
    hosts, ports = [], []
    for address in addresses.split(","):
        host, _, port = address.rpartition(":") if ":" in address.rpartition("]")[2] else (address, "", "")
        hosts.append(unquote(host))
        ports.append(port and str(int(port)))
    parameters = {"host": ",".join(hosts)} if any(hosts) else {}
    if any(ports):
        parameters["port"] = ",".join(port or "5432" for port in ports)
    return parameters


def _get_home_path(relative_path: str) -> Path:
    # `Path.expanduser` raises if the user has no home directory. Users in containers often have none.
    return Path(os.path.expanduser("~"), relative_path)  # noqa: PTH111


def _read_service(name: str | None) -> dict[str, str]:
    if name is None:
        return {}
    services = configparser.ConfigParser(interpolation=None)
    services.read(os.environ.get("PGSERVICEFILE") or _get_home_path(".pg_service.conf"))
    if name not in services:
        raise create_url_error(f"uses the service `{name}`, which the service file does not define")
    return dict(services[name])


def _is_local(host: str) -> bool:
    """Return True if `host` is `localhost`, a loopback address, a Unix socket, or empty (the default)."""
    if host.lower() in ("", "localhost") or host.startswith("/"):
        return True
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def _choose_ssl_mode(parameters: dict[str, str], hosts: list[str]) -> str:
    """Return the effective `sslmode`.

    Also sets `parameters["sslrootcert"]` if `channel_binding` is `require` and there is no root certificate.
    """
    mode, channel_binding = parameters.get("sslmode"), parameters.get("channel_binding", "prefer")
    if mode is not None and mode not in _SSL_MODES:
        raise create_url_error(f"has `sslmode={mode}`; use one of {', '.join(_SSL_MODES)}")
    if channel_binding not in ("disable", "prefer", "require"):
        raise create_url_error(f"has `channel_binding={channel_binding}`; use disable, prefer or require")
    if channel_binding == "require":
        # asyncpg has no channel binding, so authenticate the server by verifying its certificate instead.
        if mode == "disable" or any(not host or host.startswith("/") for host in hosts):
            raise create_url_error("has `channel_binding=require`, which needs TLS over TCP")
        if not _has_root_certificate(parameters):
            parameters["sslrootcert"] = "system"
        if mode != "verify-ca":
            return "verify-full"
    if parameters.get("sslrootcert") == "system" and mode != "disable":
        return "verify-full"  # anyone can get a certificate from a public CA, so the host name must match
    return mode or ("prefer" if all(map(_is_local, hosts)) else "verify-full")


def _has_root_certificate(parameters: Mapping[str, str]) -> bool:
    return "sslrootcert" in parameters or _get_home_path(".postgresql/root.crt").is_file()


def _check_tls_files(parameters: Mapping[str, str]) -> None:
    if parameters["sslmode"] == "disable":
        return
    if parameters["sslmode"].startswith("verify") and not _has_root_certificate(parameters):
        raise create_url_error(
            "needs `sslrootcert` to verify the server: a CA file, or `system` for a public CA."
            " To connect without TLS, add `sslmode=disable`"
        )
    for name in "sslrootcert", "sslcert", "sslkey", "sslcrl":
        path = parameters.get(name)
        if path not in (None, "system") and not (Path(path).is_file() and os.access(path, os.R_OK)):
            raise create_url_error(f"has `{name}={path}`, a file that does not exist or cannot be read")


def _parse_connect_timeout(value: str | None) -> int | None:
    """Return the timeout in seconds, or None for no timeout. As in libpq, zero or less means no timeout."""
    try:
        seconds = DEFAULT_CONNECT_TIMEOUT_SECONDS if value is None else int(value)
    except ValueError:
        raise create_url_error(f"has `connect_timeout={value}`; use a whole number of seconds") from None
    return seconds if seconds > 0 else None


def _create_system_context(parameters: Mapping[str, str]) -> ssl.SSLContext:
    """Return a TLS context that trusts the system's CAs and applies the URL's TLS parameters.

    asyncpg ignores the URL's TLS parameters when its `ssl` argument is a context.
    """
    context = create_client_context()
    context.set_alpn_protocols(["postgresql"])  # required by `sslnegotiation=direct`
    if version := _TLS_VERSIONS.get(parameters.get("ssl_min_protocol_version", "")):
        context.minimum_version = version
    if version := _TLS_VERSIONS.get(parameters.get("ssl_max_protocol_version", "")):
        context.maximum_version = version
    try:
        if "sslcrl" in parameters:
            context.load_verify_locations(parameters["sslcrl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if "sslcert" in parameters:
            password = parameters.get("sslpassword", "")
            context.load_cert_chain(parameters["sslcert"], parameters.get("sslkey"), password)
    except ssl.SSLError as error:
        raise create_url_error(f"has an `sslcert`, `sslkey` or `sslcrl` that is invalid: {error}") from None
    return context
