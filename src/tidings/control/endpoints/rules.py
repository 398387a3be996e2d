"""The per-kind models and validation that the endpoint service and the importer use."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from tidings.control.auth.principals import Caller, KeyScope
from tidings.control.models import Request
from tidings.core.config import Config, Endpoint
from tidings.core.endpoint_health import Health
from tidings.core.endpoint_options import EndpointOptions
from tidings.core.errors import ConflictError
from tidings.core.kind import Kind
from tidings.core.signing import Credentials, check_secret
from tidings.storage.endpoints import Scope

TypeSelection = Literal["all"] | list[str] | None


class EndpointRules[View, ViewWithSecret]:
    """The base class of each kind's rules. The defaults apply to endpoints that a project owns.

    Each `check_*` method raises `RequestError` on failure.
    """

    kind: ClassVar[Kind]
    owner_types: ClassVar[tuple[str, ...]] = ("project",)
    # The maximum number of endpoints of this kind per owner. Each endpoint can add one delivery per event, so
    # this limit bounds the load that one owner puts on the senders, which all tenants share.
    max_endpoints: ClassVar[int] = 100
    requires_uuid_key: ClassVar[bool] = False  # if True, issuing a secret needs a UUID idempotency key
    # If True, enabling a disabled endpoint sets `Endpoint.start_offsets` to the end of the input topic.
    resets_offsets_on_enable: ClassVar[bool] = True
    counts_failed_attempts: ClassVar[bool] = False  # if False, `consecutiveFailures` counts dead deliveries

    create_model: ClassVar[type[Request]]
    edit_model: ClassVar[type[Request]]
    rotate_model: ClassVar[type[Request]]
    view_model: type[View]
    view_with_secret_model: type[ViewWithSecret]
    # Maps a model's member name to the `Endpoint` field name, where the names differ.
    field_names: ClassVar[Mapping[str, str]] = {}
    # This kind accepts these members in an import record, in addition to the common members and the options.
    import_members: ClassVar[frozenset[str]]

    async def authorize_scope(
        self, caller: Caller, owner_id: str | None, permission: KeyScope = "webhooks:write"
    ) -> Scope:
        """Authorize `caller` for the project `owner_id`.

        If `owner_id` is None, it defaults to the project of the caller's API key or portal session.
        """
        owner = await caller.require_project(owner_id, permission, self.kind.name)
        return self.build_scope(owner, caller.policy_id)

    def build_scope(self, owner: str, policy_id: str | None = None) -> Scope:
        return Scope(self.kind.name, owner, policy_id if self.kind.has_policies else None)

    def check_billing_plan(self, owner: str, config: Config) -> None:
        """Check that the billing plan of `owner` includes this kind of endpoint."""

    def check_endpoint_count(self, endpoint_count: int) -> None:
        """Check that an owner with `endpoint_count` endpoints of this kind may add another."""
        if endpoint_count >= self.max_endpoints:
            raise ConflictError(
                "WEBHOOK_LIMIT",
                f"There can be at most {self.max_endpoints} endpoints of this kind."
                " Delete an endpoint first.",
            )

    def resolve_types(self, selection: TypeSelection, owner: str, config: Config) -> frozenset[str] | None:
        """Validate `selection`, and return the value for `Endpoint.types`.

        `selection` is None if the request omitted the event types or set them to null.
        """
        return None

    def check_secret(self, secret: str, options: EndpointOptions) -> str:
        """Validate a `secret` that a request or an import record supplied, and return it."""
        return check_secret(secret)

    def check_edit(self, saved: EndpointOptions, options: EndpointOptions, credentials: Credentials) -> None:
        """Check that changing the options from `saved` to `options` is compatible with `credentials`."""

    def count_consecutive_failures(self, health: Health) -> int:
        if self.counts_failed_attempts:
            return health.consecutive_failed_attempts
        return health.consecutive_dead_deliveries

    def get_extra_members(self, endpoint: Endpoint, config: Config) -> dict[str, Any]:
        """Return the members of `view_model` that the service does not compute."""
        return {}
