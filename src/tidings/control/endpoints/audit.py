"""The models and rules of audit webhooks. An audit webhook belongs to an organization or an enterprise."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, UnsetType

from tidings.control.auth.principals import Caller, KeyScope
from tidings.control.endpoints.option_members import add_option_members
from tidings.control.endpoints.rules import EndpointRules, TypeSelection
from tidings.control.endpoints.service import EndpointView
from tidings.control.models import Description, Empty, Headers, Name, Request, Response, Url, Version
from tidings.core.config import Config, Endpoint
from tidings.core.endpoint_options import list_options
from tidings.core.errors import ForbiddenError, RequestError
from tidings.core.receiver_auth import Auth, TlsSettings
from tidings.kinds.audit import catalogue
from tidings.kinds.audit.kind import AUDIT
from tidings.storage.endpoints import Scope

_OPTIONS = list_options(AUDIT.name)

Events = Annotated[
    Literal["all"] | list[Name],
    Meta(description="Operation names. `all` is expanded to the currently available operations."),
]


@add_option_members(_OPTIONS, "create", after="headers")
class NewAuditWebhook(Request):
    url: Url
    events: Events
    description: Description | None = None
    headers: Headers | None = None
    auth: Auth | None = None
    tls: TlsSettings | None = None


@add_option_members(_OPTIONS, "edit", after="headers")
class AuditWebhookEdit(Request):
    url: Url | UnsetType = UNSET
    events: Events | UnsetType = UNSET
    description: Description | UnsetType | None = UNSET
    headers: Headers | UnsetType = UNSET
    auth: Auth | UnsetType | None = UNSET
    tls: TlsSettings | UnsetType | None = UNSET
    enabled: bool | UnsetType = UNSET
    version: Version | None = None


@add_option_members(_OPTIONS, "response", after="header_names")
class AuditWebhook(EndpointView, kw_only=True):
    description: str | None
    events: list[str]
    events_off_plan: Annotated[
        bool,
        Meta(
            description="True if some `events` are not in the billing plan. Nothing is sent until"
            " those events are removed."
        ),
    ]
    header_names: list[str]


class AuditWebhookWithSecret(AuditWebhook, kw_only=True):
    secret: str


class AuditWebhooks(Response):
    endpoints: list[AuditWebhook]
    available_events: list[str]


class AuditRules(EndpointRules[AuditWebhook, AuditWebhookWithSecret]):
    kind = AUDIT
    owner_types = ("organization", "enterprise")
    max_endpoints = 5
    create_model = NewAuditWebhook
    edit_model = AuditWebhookEdit
    rotate_model = Empty
    view_model = AuditWebhook
    view_with_secret_model = AuditWebhookWithSecret
    field_names: ClassVar = {"description": "name", "events": "types"}
    import_members = frozenset({"events", "types"})

    async def authorize_scope(
        self, caller: Caller, owner_id: str | None, permission: KeyScope = "webhooks:write"
    ) -> Scope:
        """Authorize `caller` for `owner_id`. The id must include the owner type: `organization:org_1`."""
        assert owner_id is not None
        await caller.require_owner(owner_id, permission)
        return self.build_scope(owner_id)

    def check_billing_plan(self, owner: str, config: Config) -> None:
        if not catalogue.has_webhooks(catalogue.get_plan(owner, config)):
            raise ForbiddenError("PLAN_REQUIRED", "Webhooks need the Business or Enterprise plan.")

    def resolve_types(self, selection: TypeSelection, owner: str, config: Config) -> frozenset[str]:
        available_events = frozenset(catalogue.list_available_operations(owner, config))
        if not isinstance(selection, list):
            return available_events
        if not selection:
            raise RequestError("INVALID_EVENTS", "Choose at least one event.")
        if unknown_events := [name for name in selection if not catalogue.find_operation(name, config)]:
            raise RequestError("INVALID_EVENTS", f"There is no operation `{unknown_events[0]}`.")
        if unavailable_events := set(selection) - available_events:
            raise RequestError(
                "EVENTS_NOT_AVAILABLE", f"`{min(unavailable_events)}` is not available to this owner or plan."
            )
        return frozenset(selection)

    def get_extra_members(self, endpoint: Endpoint, config: Config) -> dict[str, Any]:
        return {
            "events": sorted(endpoint.types or ()),
            "events_off_plan": bool(catalogue.list_operations_not_on_plan(endpoint, config)),
        }


AUDIT_RULES = AuditRules()
