"""Reading, creating, editing, testing and deleting endpoints of every kind."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict

from tidings.control import idempotency
from tidings.control.auth.principals import Caller, KeyScope
from tidings.control.endpoints import factory
from tidings.control.endpoints.change import Change, audit_privileged_action, begin_change
from tidings.control.endpoints.credential_versions import build_version_columns, get_rotation_overlap_ms
from tidings.control.endpoints.credential_views import AuthSummary, TlsSummary, get_credential_members
from tidings.control.endpoints.credentials import apply_credential_members, pop_credential_members
from tidings.control.endpoints.editing import save_changes
from tidings.control.endpoints.option_rules import build_options, pop_option_values
from tidings.control.endpoints.rules import EndpointRules
from tidings.control.endpoints.status import EndpointStatus, get_status_members
from tidings.control.models import Request, Response, format_time
from tidings.core import clock
from tidings.core.config import Config, Endpoint
from tidings.core.errors import ConflictError, NotFoundError
from tidings.core.events import Event
from tidings.core.ids import make_delivery_id
from tidings.core.reasons import describe_reason
from tidings.core.routing import get_skip_reason
from tidings.core.signing import Credentials
from tidings.storage import endpoints, outbox
from tidings.storage.endpoints import EndpointWithHealth, Scope
from tidings.storage.pool import Connection, transaction


class EndpointView(EndpointStatus, kw_only=True):
    id: str
    url: str
    enabled: bool
    version: int
    created_at: str
    auth: AuthSummary | None
    tls: TlsSummary | None


class QueuedTestEvent(Response):
    event_id: str
    delivery_id: str


async def require_endpoint(
    caller: Caller, scope: Scope, endpoint_id: str, tx: Connection | None = None
) -> EndpointWithHealth:
    """Return the endpoint with its health. Raises `NotFoundError` if it is deleted or not in `scope`."""
    if row := await endpoints.get_endpoint(tx or caller.runtime.pool, scope, endpoint_id):
        return row
    raise NotFoundError("endpoint")


async def require_readable_endpoint(caller: Caller, scope: Scope, endpoint_id: str) -> Endpoint:
    """Authorize `caller` to read `scope`, and return the endpoint."""
    await caller.require_owner(scope.owner, "webhooks:read", kind=scope.kind)
    return (await require_endpoint(caller, scope, endpoint_id)).endpoint


def build_not_active_error(reason: str) -> ConflictError:
    return ConflictError(
        "WEBHOOK_NOT_ACTIVE", f"Nothing can be sent to this endpoint. {describe_reason(reason)}"
    )


@dataclass(frozen=True)
class EndpointService[View: EndpointView, ViewWithSecret: EndpointView]:
    """Endpoint operations. Each instance is bound to one caller, one owner and one endpoint kind.

    Each public method except `build_view` authorizes the caller.
    """

    rules: EndpointRules[View, ViewWithSecret]
    caller: Caller
    owner_id: str | None  # a project id; audit webhooks use an owner such as `organization:org_1`

    async def authorize_scope(self, permission: KeyScope = "webhooks:write") -> Scope:
        return await self.rules.authorize_scope(self.caller, self.owner_id, permission)

    async def list_endpoints(self) -> list[View]:
        rows = await endpoints.list_endpoints(
            self.caller.runtime.pool, await self.authorize_scope("webhooks:read")
        )
        config = await self.caller.get_config()
        return [self.build_view(row, config) for row in rows]

    async def get_endpoint(self, endpoint_id: str) -> View:
        row = await require_endpoint(self.caller, await self.authorize_scope("webhooks:read"), endpoint_id)
        return self.build_view(row, await self.caller.get_config())

    async def create_endpoint(self, request: Request) -> ViewWithSecret:
        """Create an endpoint, and return it with its secret. `request` has type `rules.create_model`."""
        rules, runtime = self.rules, self.caller.runtime
        fields, scope = self._get_fields(request), await self.authorize_scope()
        options = build_options(rules.kind, pop_option_values(fields))
        async with begin_change(self.caller, scope, read_start_offsets=True) as change:
            rules.check_billing_plan(scope.owner, change.config)
            self._authorize_new_secret()
            types = rules.resolve_types(fields.pop("types", None), scope.owner, change.config)
            secret = fields.pop("secret", None)
            secret = (
                factory.generate_secret_for(options)
                if secret is None
                else rules.check_secret(secret, options)
            )
            await idempotency.claim_key(self.caller, change.tx)
            endpoint_count = await endpoints.count_endpoints(change.tx, scope.kind, scope.owner)
            rules.check_endpoint_count(endpoint_count)
            credentials, origin = apply_credential_members(
                runtime, rules.kind, pop_credential_members(fields), Credentials(secret)
            )
            endpoint = factory.build_endpoint(
                runtime,
                credentials,
                origin,
                endpoint_count,
                types=types,
                options=options,
                **scope._asdict(),
                **fields,
            )
            await endpoints.insert_endpoints(change.tx, [endpoint], {scope.kind: change.start_offsets or b""})
            await change.add_audit_entry("create", endpoint)
            return await self._load_view_with_secret(change, endpoint.id, secret)

    async def edit_endpoint(self, endpoint_id: str, request: Request) -> View | ViewWithSecret:
        """Apply each member of `request` that is not UNSET. `request` has type `rules.edit_model`.

        If the edit issues a new secret, the result is a `rules.view_with_secret_model`.
        """
        return await self._apply_changes(endpoint_id, self._get_fields(request))

    async def set_paused(self, endpoint_id: str, *, paused: bool) -> View | ViewWithSecret:
        return await self._apply_changes(endpoint_id, {"paused": paused})

    async def rotate_secret(self, endpoint_id: str, request: Request) -> ViewWithSecret:
        """Issue a new secret. `request` has type `rules.rotate_model`.

        The replaced secret stays active for `request.overlap_seconds`, and older secrets keep their expiry
        times. If `overlap_seconds` is 0 or absent, every previous secret is revoked.
        """
        fields, runtime = self._get_fields(request), self.caller.runtime
        overlap_ms = round(fields.get("overlap_seconds", 0) * clock.SECOND_MS)
        async with begin_change(self.caller, await self.authorize_scope()) as change:
            endpoint = (await self._require_row(change, endpoint_id)).endpoint
            self._authorize_new_secret()
            await idempotency.claim_key(self.caller, change.tx)
            # Check the version after `claim_key`, so that a repeated request reports its reused
            # idempotency key instead of a version conflict.
            _require_version(endpoint, fields.get("version"))
            credentials = runtime.keyring.decrypt_endpoint_credentials(endpoint)
            secret = factory.generate_secret_for(endpoint.options)
            credentials = credentials.rotate_secret(
                secret, clock.get_time_ms(), get_rotation_overlap_ms(endpoint, overlap_ms)
            )
            internal_id = endpoint.internal_id
            columns = factory.build_credential_columns(runtime, internal_id, credentials, endpoint.origin)
            columns |= build_version_columns(endpoint, secret_replaced=True, url_replaced=False)
            updated = await endpoints.update_endpoint(change.tx, internal_id, **columns)
            await change.add_audit_entry("secret_rotate", updated)
            return await self._load_view_with_secret(change, endpoint_id, secret)

    async def delete_endpoint(self, endpoint_id: str) -> None:
        async with begin_change(self.caller, await self.authorize_scope()) as change:
            endpoint = (await self._require_row(change, endpoint_id)).endpoint
            await change.add_audit_entry("delete", await endpoints.mark_deleted(change.tx, endpoint))

    async def send_test_event(
        self, endpoint_id: str, build_event: Callable[[Endpoint, Config, int], Event] | None = None
    ) -> QueuedTestEvent:
        """Queue a test event. `build_event` defaults to the kind's `build_test_event`."""
        endpoint = (await require_endpoint(self.caller, await self.authorize_scope(), endpoint_id)).endpoint
        kind, config = self.rules.kind, await self.caller.get_config()
        event = (build_event or kind.build_test_event)(endpoint, config, clock.get_time_ms())
        if reason := get_skip_reason(kind, event, endpoint, config):
            raise build_not_active_error(reason)
        response = QueuedTestEvent(event.id, make_delivery_id(event.id, endpoint.internal_id))
        async with transaction(self.caller.runtime.pool) as tx:
            await idempotency.claim_key(self.caller, tx, response)
            await outbox.add_event(tx, event)
            await audit_privileged_action(self.caller, tx, "test", endpoint)
        return response

    def build_view(self, row: EndpointWithHealth, config: Config) -> View:
        """Build a `rules.view_model` for `row`. Values that the model does not declare are omitted."""
        endpoint = row.endpoint
        credentials = self.caller.runtime.keyring.decrypt_endpoint_credentials(endpoint)
        values = asdict(endpoint) | asdict(endpoint.options) | get_status_members(self.rules, row, config)
        values |= get_credential_members(endpoint, credentials)
        values |= {
            "types": None if endpoint.types is None else sorted(endpoint.types),
            "paused": config.is_paused(endpoint),
            "created_at": format_time(endpoint.created_at),
        }
        values |= {member: values[field] for member, field in self.rules.field_names.items()}
        values |= self.rules.get_extra_members(endpoint, config)
        model = self.rules.view_model
        return model(**{member: values[member] for member in model.__struct_fields__})

    def _get_fields(self, request: Request) -> dict[str, Any]:
        """Return the members of `request` that are set, keyed by `Endpoint` field or option name."""
        names = self.rules.field_names
        return {names.get(name, name): value for name, value in asdict(request).items() if value is not UNSET}

    def _authorize_new_secret(self) -> None:
        self.caller.require_recent_sign_in()
        if self.rules.requires_uuid_key:
            idempotency.require_uuid_key(self.caller)

    async def _require_row(self, change: Change, endpoint_id: str) -> EndpointWithHealth:
        return await require_endpoint(self.caller, change.scope, endpoint_id, change.tx)

    async def _load_view_with_secret(self, change: Change, endpoint_id: str, secret: str) -> ViewWithSecret:
        view = self.build_view(await self._require_row(change, endpoint_id), change.config)
        members: dict[str, Any] = asdict(view)
        members["secret"] = members.get("public_key") or secret  # a private key is never shown
        return self.rules.view_with_secret_model(**members)

    async def _apply_changes(self, endpoint_id: str, changes: dict[str, Any]) -> View | ViewWithSecret:
        """Authorize the caller, validate and save `changes` in one transaction, and return the new view."""
        rules, scope = self.rules, await self.authorize_scope()
        is_enabling = changes.get("enabled") is True
        resets_offsets = is_enabling and rules.resets_offsets_on_enable
        async with begin_change(self.caller, scope, read_start_offsets=resets_offsets) as change:
            endpoint = (await self._require_row(change, endpoint_id)).endpoint
            _require_version(endpoint, changes.pop("version", None))
            if changes != {"enabled": False}:  # disabling an endpoint is allowed on every billing plan
                rules.check_billing_plan(scope.owner, change.config)
            if "types" in changes:
                changes["types"] = rules.resolve_types(changes["types"], scope.owner, change.config)
            # Enabling an endpoint confirms its scope. No check for API keys is needed here: a key can access
            # only its own policy's endpoints, and an endpoint with `scope_review_required` has no policy.
            if is_enabling and endpoint.scope_review_required:
                changes["scope_review_required"] = False
            if secret := await save_changes(rules, change, endpoint, changes):
                return await self._load_view_with_secret(change, endpoint_id, secret)
            return self.build_view(await self._require_row(change, endpoint_id), change.config)


def _require_version(endpoint: Endpoint, expected_version: int | None) -> None:
    """Raise `ConflictError` if the endpoint has changed since `expected_version`. None skips the check."""
    if expected_version not in (None, endpoint.version):
        raise ConflictError("VERSION_CONFLICT", f"The endpoint is now at version {endpoint.version}.")
