"""Validates endpoint URLs, and canonicalizes the host for the policy check, DNS, TLS and the Host header."""

import re
import string
from collections.abc import Collection
from contextlib import suppress
from ipaddress import IPv6Address
from urllib.parse import quote

import idna
from msgspec import Struct

from tidings.core.errors import RequestError

MAX_URL_LENGTH = 2048
DEFAULT_PORT = 443

# These domains and their subdomains are not public. The first two rows are special-use domains (RFCs and
# ICANN). The last row is private by convention.
_RESERVED_SUFFIXES = (
    *(".alt", ".arpa", ".internal", ".invalid", ".local", ".localhost", ".onion", ".test"),
    *(".example", ".example.com", ".example.net", ".example.org"),
    *(".corp", ".home", ".intranet", ".lan", ".localdomain", ".private"),
)

# `urlsplit` is not used because it silently drops tabs, newlines and an empty query.
_URL_PATTERN = re.compile(r"(?ai:https)://([^/?]*)(.*)")
_AUTHORITY_PATTERN = re.compile(r"(\[[^]]*]|[^:]*)(?::([0-9]{1,5}))?")
_LABEL_PATTERN = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
_NUMBER_PATTERN = re.compile(r"[0-9]+|0x[0-9a-f]*")

# The punctuation characters that are left unencoded: all except those in the WHATWG URL standard's "path" and
# "special-query" percent-encode sets, respectively.
_SAFE_IN_PATH = "".join(set(string.punctuation) - set('"#<>?^`{}'))
_SAFE_IN_QUERY = "".join(set(string.punctuation) - set("\"#<>'"))


class Authority(Struct, frozen=True):
    host: str  # lower-case ASCII, with no final dot and no brackets
    port: int

    def __str__(self) -> str:
        return self.with_port.removesuffix(f":{DEFAULT_PORT}")

    @property
    def with_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Target(Struct, frozen=True):
    """A validated endpoint URL and its origin, both with the canonical host."""

    url: str
    origin: str

    def __repr__(self) -> str:
        return f"Target({self.origin}…)"


def check_url(url: str, *, any_port: bool, exempt: Collection[str]) -> Target:
    """Return `url` in canonical form, or raise RequestError if it violates the URL policy.

    The `host:port` pairs in `exempt` are exempt from the host name and port rules.
    """
    authority, path_and_query = parse_url(url)
    if authority not in parse_exemptions(exempt):
        _check_public_name(authority.host)
        if not any_port and authority.port != DEFAULT_PORT:
            raise _create_url_error(f"must use the default port, {DEFAULT_PORT}")
    origin = f"https://{authority}"
    _check_length(origin + path_and_query)  # IDNA encoding can lengthen the host
    return Target(origin + path_and_query, origin)


def check_origin(origin: str, *, exempt: Collection[str]) -> str:
    """Return `origin` in canonical form. Validates it like `check_url`, and rejects a path or query."""
    target = check_url(origin, any_port=True, exempt=exempt)
    if target.url.removesuffix("/") != target.origin:
        raise _create_url_error("must be an origin, with no path or query")
    return target.origin


def parse_url(url: str) -> tuple[Authority, str]:
    """Return the canonical authority and the unmodified path and query. Checks syntax, not policy."""
    _check_length(url)
    if " " in url or not url.isprintable():
        raise _create_url_error("must not contain spaces or control characters")
    if not (match := _URL_PATTERN.fullmatch(url)):
        raise _create_url_error("must begin with https://")
    # A `/` or `?` in a password ends the authority early. The `@` is then in the path or query, and the start
    # of the password looks like an invalid port.
    if "@" in match[1] or ("@" in match[2] and not _AUTHORITY_PATTERN.fullmatch(match[1])):
        raise _create_url_error(
            "must not contain a user name or password. Set `Authorization` in `headers` instead: "
            "`Basic `, followed by the base64 of `user:password`"
        )
    if "#" in url:
        raise _create_url_error("must not have a fragment (#)")
    return _parse_authority(match[1]), match[2]


def encode_request_target(path_and_query: str) -> str:
    """Percent-encode `path_and_query` as a browser does. Existing escapes and dot segments are kept."""
    path, separator, query = path_and_query.partition("?")
    return quote(path or "/", safe=_SAFE_IN_PATH) + separator + quote(query, safe=_SAFE_IN_QUERY)


def parse_exemptions(host_ports: Collection[str]) -> frozenset[Authority]:
    authorities = set()
    for host_port in host_ports:
        with suppress(RequestError):  # an invalid `host_port` cannot match any valid URL
            authorities.add(_parse_authority(host_port))
    return frozenset(authorities)


def _parse_authority(text: str) -> Authority:
    match = _AUTHORITY_PATTERN.fullmatch(text)
    if not match or not 0 < (port := int(match[2] or DEFAULT_PORT)) < 65536:
        raise _create_url_error("must have a port from 1 to 65535, or none")
    try:
        return Authority(_canonicalize_host(match[1]), port)
    except ValueError:
        raise _create_url_error("must have a valid host name") from None


def _canonicalize_host(text: str) -> str:
    if text.startswith("[") and text.endswith("]") and "%" not in text:
        return str(IPv6Address(text[1:-1]))
    labels = idna.uts46_remap(text, std3_rules=False).removesuffix(".").split(".")
    # Some real host names violate IDNA's ASCII rules (`a_b`, `r1---x`), so IDNA validation is applied only to
    # internationalized labels.
    labels = [
        label if label.isascii() and not label.startswith("xn--") else idna.alabel(label).decode()
        for label in labels
    ]
    host = ".".join(labels)
    if len(host) > 253 or not all(map(_LABEL_PATTERN.fullmatch, labels)):
        raise ValueError
    return host


def _check_public_name(host: str) -> None:
    if ":" in host or _NUMBER_PATTERN.fullmatch(host.rpartition(".")[2]):
        raise _create_url_error("must have a host name, not an IP address")
    if "." not in host or f".{host}".endswith(_RESERVED_SUFFIXES):
        raise _create_url_error("must have a public host name, not a local or reserved one")


def _check_length(url: str) -> None:
    if len(url) > MAX_URL_LENGTH:
        raise _create_url_error(f"may be at most {MAX_URL_LENGTH:,} characters long")


def _create_url_error(problem: str) -> RequestError:
    """Return an INVALID_URL error. The message omits the URL and its host, which may contain a password."""
    return RequestError("INVALID_URL", f"The URL {problem}.")
