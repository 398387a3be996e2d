"""The in-memory configuration: tenants, endpoints, pauses, and cancellation and erasure markers."""

from collections.abc import Collection, Iterable
from copy import copy
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from tidings.core.endpoint_options import EndpointOptions
from tidings.core.marker_index import Markers
from tidings.core.sources import Source

OWNER_TYPES = "project", "organization", "enterprise"
CredentialPart = Literal["secret", "url"]

# The attribute of `Config` that holds each configuration table.
TABLE_ATTRIBUTES = {
    "organizations": "organizations",
    "projects": "projects",
    "api_keys": "api_keys",
    "audit_operations": "operations",
    "origins": "origins",
    "pauses": "pauses",
    "markers": "markers",
    "endpoints": "endpoints",
    "sources": "sources",
}


def format_owner(owner_type: str, owner_id: str) -> str:
    """Return the qualified name of a project, organization or enterprise, such as `project:prj_1`."""
    return f"{owner_type}:{owner_id}"


def split_owner(owner: str) -> tuple[str, str]:
    """Return the type and the id of `owner`. This function is the inverse of `format_owner`."""
    owner_type, _, owner_id = owner.partition(":")
    return owner_type, owner_id


class Organization(Struct, frozen=True):
    id: str
    plan: str
    enterprise_id: str | None = None


class Project(Struct, frozen=True):
    id: str
    organization_id: str


class Operation(Struct, frozen=True):
    """A type of action that an audit record can report."""

    name: str
    activity_id: int
    business: bool  # True if the Business plan includes this operation
    enterprise_scope: bool  # True if an organization's events are also routed to its enterprise


class ApiKey(Struct, frozen=True):
    """An API key, identified by the SHA-256 of its token."""

    id: str
    token_hash: bytes
    project_id: str
    policy_id: str
    scopes: list[str]


class InstallationKey(Struct, frozen=True):
    """An API key that is not limited to one project."""

    id: str
    token_hash: bytes
    name: str | None
    scopes: list[str]


class Endpoint(Struct, frozen=True, kw_only=True):
    internal_id: str  # a UUID, unique in the installation
    id: str  # shown in the API; an imported id is unique only among the endpoints of `owner`
    kind: str
    owner: str
    # The same value as `origin`, because the full URL is in `encrypted_credentials`. Only rows that were
    # written by Tidings 0.1 have the full URL here. See `Keyring.decrypt_endpoint_credentials`.
    url: str
    origin: str
    encrypted_credentials: bytes  # a `Credentials` value, encrypted by `Keyring`
    policy_id: str | None = None
    name: str | None = None
    types: frozenset[str] | None = None  # subscribed event types or patterns; None means all types
    options: EndpointOptions = EndpointOptions()
    enabled: bool = True
    paused: bool = False
    auto_disabled: bool = False
    scope_review_required: bool = False
    version: int = 1
    generation: int = 0  # incremented each time that the endpoint is disabled
    created_at: int = 0
    enabled_at: int = 0
    disabled_at: int | None = None
    start_offsets: bytes = b""  # the input topic's end offsets at activation; see `core.activation`
    secret_version: int = 0
    url_version: int = 0  # incremented when the URL, the headers, `auth` or `tls` change
    # The credentials that a database restore has reverted. The endpoint is paused until this tuple is empty.
    lost_credentials: tuple[CredentialPart, ...] = ()


@dataclass
class Config:
    """An in-memory snapshot of the configuration tables."""

    brand: str = "Tidings"
    organizations: dict[str, Organization] = field(default_factory=dict)
    projects: dict[str, Project] = field(default_factory=dict)
    operations: dict[str, Operation] = field(default_factory=dict)  # excludes the built-in operations
    origins: set[str] = field(default_factory=set)  # the URL origins approved for payment webhooks
    api_keys: dict[bytes, ApiKey | InstallationKey] = field(default_factory=dict)  # by `token_hash`
    pauses: set[str] = field(default_factory=set)  # "all", an owner, or an endpoint's `internal_id`
    markers: Markers = field(default_factory=Markers)
    endpoints: dict[str, Endpoint] = field(default_factory=dict)  # by `internal_id`
    sources: dict[str, Source] = field(default_factory=dict)  # by name
    # The outer key is (kind, owner), and the inner key is `internal_id`.
    _by_owner: dict[tuple[str, str], dict[str, Endpoint]] = field(default_factory=dict)

    def restrict_to_tables(self, tables: Collection[str]) -> Config:
        """Return a shallow copy that has only `tables`.

        Reading any other table raises AttributeError, so an unloaded table cannot be mistaken for an empty
        one.
        """
        view = copy(self)
        for table in TABLE_ATTRIBUTES.keys() - set(tables):
            delattr(view, TABLE_ATTRIBUTES[table])
        if "endpoints" not in tables:
            del view._by_owner
        return view

    def add_endpoint(self, endpoint: Endpoint) -> None:
        self.endpoints[endpoint.internal_id] = endpoint
        self._by_owner.setdefault((endpoint.kind, endpoint.owner), {})[endpoint.internal_id] = endpoint

    def remove_endpoint(self, internal_id: str) -> None:
        if endpoint := self.endpoints.pop(internal_id, None):
            del self._by_owner[endpoint.kind, endpoint.owner][internal_id]

    def get_owner_endpoints(self, kind: str, owner: str) -> Iterable[Endpoint]:
        endpoints = self._by_owner.get((kind, owner))
        return endpoints.values() if endpoints else ()

    def is_paused(self, endpoint: Endpoint) -> bool:
        return endpoint.paused or bool(endpoint.lost_credentials) or self.is_paused_by_operator(endpoint)

    def is_paused_by_operator(self, endpoint: Endpoint) -> bool:
        return not self.pauses.isdisjoint(("all", endpoint.owner, endpoint.internal_id))
