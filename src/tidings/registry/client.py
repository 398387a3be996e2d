"""Reads schemas through Confluent's Schema Registry API. No error message contains any part of the URL."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from urllib.parse import quote, unquote, urlsplit

import aiohttp
import msgspec
from msgspec import Struct
from yarl import URL

from tidings.core.errors import UnavailableError
from tidings.core.json_text import sanitize_text
from tidings.core.tls import create_client_context
from tidings.core.token_grant import format_basic_authorization
from tidings.registry.cursor import SchemaError
from tidings.registry.framing import format_schema_id, is_guid
from tidings.registry.schemas import Schema
from tidings.settings import Settings

REQUEST_TIMEOUT_SECONDS = 5.0
MAX_RESPONSE_BYTES = 4 * 1024 * 1024
MAX_SCHEMA_BYTES = 1024 * 1024  # the total text of a schema and its references
MAX_REFERENCE_COUNT = 200

_URL_SETTING = "TIDINGS_SCHEMA_REGISTRY_URL"
_NOT_FOUND_CODES = (40401, 40402, 40403)  # subject not found, version not found, schema not found
_ACCESS_DENIED_CODE = 40301
_create_cached_context = cache(create_client_context)


class SchemaNotFoundError(SchemaError):
    """The registry reported that a schema does not exist."""


class SchemaForbiddenError(UnavailableError):
    """The registry accepted the login, but does not allow it to read one schema."""


class _UnknownPathError(UnavailableError):
    """The registry responded 404 without an error code in `_NOT_FOUND_CODES`."""


class _Reference(Struct):
    name: str
    subject: str
    version: int


class _SchemaResponse(Struct, rename="camel"):
    schema: str
    schema_type: str | None = None  # omitted for Avro
    references: list[_Reference] | None = None


class _SubjectVersion(Struct):
    subject: str


class _ErrorResponse(Struct):
    error_code: int


class RegistryClient:
    """Each method raises `UnavailableError` if its request fails for a reason other than "not found"."""

    def __init__(self, session: aiohttp.ClientSession, base_url: str) -> None:
        self._session, self._base_url = session, base_url

    async def check_access(self) -> None:
        await self._fetch_json("schemas/types", list[str])

    async def fetch_schema(self, schema_id: bytes) -> Schema:
        """Raises `SchemaError` if the schema or one of its references is missing or exceeds a limit."""
        # Check the range here, because a registry would not respond "not found" for an out-of-range id.
        if not is_guid(schema_id) and not 0 < int.from_bytes(schema_id) < 2**31:
            raise SchemaError("the id is out of range")
        path = f"schemas/{'guids' if is_guid(schema_id) else 'ids'}/{format_schema_id(schema_id)}"
        try:
            root = await self._fetch_json(path, _SchemaResponse)
        except _UnknownPathError:
            if not is_guid(schema_id):
                raise
            await self.check_access()  # distinguishes a registry without GUIDs from a wrong URL
            raise SchemaNotFoundError("the schema registry does not support GUIDs") from None
        schema = Schema(root.schema_type or "AVRO", root.schema, {})
        if schema.type != "JSON":  # JSON is decoded without its schema
            await self._fetch_references(root, schema, set())
        return schema

    async def fetch_subjects(self, schema_id: bytes) -> list[str]:
        """Return the subjects of the schema with a numeric `schema_id`. Raises `SchemaNotFoundError`."""
        path = f"schemas/ids/{format_schema_id(schema_id)}/versions?deleted=true"
        return [version.subject for version in await self._fetch_json(path, list[_SubjectVersion])]

    async def _fetch_references(self, parent: _SchemaResponse, schema: Schema, visited: set[str]) -> None:
        for reference in parent.references or ():
            if reference.name in visited:
                continue
            visited.add(reference.name)
            if len(visited) > MAX_REFERENCE_COUNT:
                raise SchemaError(f"it has more than {MAX_REFERENCE_COUNT} references")
            path = f"subjects/{quote(reference.subject, safe='')}/versions/{reference.version}?deleted=true"
            try:
                child = await self._fetch_json(path, _SchemaResponse)
            except SchemaNotFoundError:
                name = sanitize_text(reference.name, 100)
                raise SchemaNotFoundError(f"its reference {name} is not in the schema registry") from None
            await self._fetch_references(child, schema, visited)
            schema.references[reference.name] = child.schema
        if schema.size > MAX_SCHEMA_BYTES:
            raise SchemaError(f"it is larger than {MAX_SCHEMA_BYTES // 1024} KiB with its references")

    async def _fetch_json[T](self, path: str, response_type: type[T]) -> T:
        status, body = await self._send_request(path)
        if status != 200:
            raise _create_status_error(status, body)
        try:
            return msgspec.json.decode(body, type=response_type)
        except ValueError, RecursionError:
            raise UnavailableError(f"The response from {_URL_SETTING} is not a schema registry's.") from None

    async def _send_request(self, path: str) -> tuple[int, bytearray]:
        body = bytearray()
        try:
            url = URL(f"{URL(self._base_url)}".rstrip("/") + f"/{path}", encoded=True)
            async with self._session.get(url, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_RESPONSE_BYTES:
                        raise _create_unavailable_error(f"sent over {MAX_RESPONSE_BYTES // 1024} KiB")
                return response.status, body
        except aiohttp.ClientConnectorCertificateError:
            raise _create_unavailable_error(
                "has a certificate that failed verification", "TIDINGS_SCHEMA_REGISTRY_CA_FILE"
            ) from None
        except TimeoutError:
            raise _create_unavailable_error(f"did not respond in {REQUEST_TIMEOUT_SECONDS:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _create_unavailable_error(f"is unreachable ({type(error).__name__})") from None


@asynccontextmanager
async def open_registry_client(settings: Settings) -> AsyncIterator[RegistryClient]:
    if not settings.schema_registry_url:
        raise UnavailableError(f"A record has a schema id, but {_URL_SETTING} is not set.")
    url = urlsplit(settings.schema_registry_url)
    headers = {"Accept": "application/vnd.schemaregistry.v1+json, application/json"}
    if url.username is not None:
        headers["Authorization"] = format_basic_authorization(
            unquote(url.username), unquote(url.password or "")
        )
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=_create_tls_context(settings) if url.scheme == "https" else True),
        headers=headers,
        timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_SECONDS),
    ) as session:
        yield RegistryClient(session, url._replace(netloc=url.netloc.rpartition("@")[2]).geturl())


def _create_tls_context(settings: Settings) -> ssl.SSLContext:
    ca_file = settings.schema_registry_ca_file
    try:
        # Cache the context for the system's CAs, which take tens of milliseconds to load. Read `ca_file`
        # every time, because it may be rotated.
        return create_client_context(ca_file) if ca_file else _create_cached_context()
    except OSError:
        raise UnavailableError("TIDINGS_SCHEMA_REGISTRY_CA_FILE has no readable PEM certificate.") from None


def _create_unavailable_error(
    problem: str, setting: str = _URL_SETTING, error_class: type[UnavailableError] = UnavailableError
) -> UnavailableError:
    return error_class(f"The schema registry {problem}. Check {setting}.")


def _create_status_error(status: int, body: bytearray) -> Exception:
    try:
        error_code = msgspec.json.decode(body, type=_ErrorResponse).error_code
    except ValueError, RecursionError:
        error_code = None
    if status == 404 and error_code in _NOT_FOUND_CODES:
        return SchemaNotFoundError("it is not in the schema registry")
    if status in (401, 403):
        error_class = SchemaForbiddenError if error_code == _ACCESS_DENIED_CODE else UnavailableError
        return _create_unavailable_error(f"refused the login with status {status}", error_class=error_class)
    error_class = _UnknownPathError if status == 404 else UnavailableError
    return _create_unavailable_error(f"responded with status {status}", error_class=error_class)
