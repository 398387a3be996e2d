"""Routes for audit webhooks, the audit logs, and the operator's catalogue of audit operations."""

from typing import Literal

from msgspec import Raw
from msgspec.structs import asdict

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.endpoints.audit import (
    AUDIT_RULES,
    AuditWebhook,
    AuditWebhookEdit,
    AuditWebhooks,
    AuditWebhookWithSecret,
    NewAuditWebhook,
)
from tidings.control.endpoints.service import EndpointService, QueuedTestEvent
from tidings.control.history import audit_log, operations_log
from tidings.control.history.audit_log import AuditLogQuery
from tidings.control.history.operations_log import OperationsLogEntry, OperationsLogQuery
from tidings.control.models import Empty, Page, Request, Response
from tidings.control.tenants import service as tenants_service
from tidings.control.tenants.service import CursorQuery
from tidings.core.config import format_owner
from tidings.core.errors import NotFoundError
from tidings.kinds.audit import catalogue
from tidings.kinds.audit.ocsf import ApiActivity

routes = Routes("Audit webhooks")


class OperationFields(Request):
    activity_id: Literal[1, 2, 3, 4, 99] = 99
    business: bool = False
    enterprise_scope: bool = False


class Operation(Response):
    name: str
    activity_id: int
    business: bool
    enterprise_scope: bool


def _create_service(
    caller: Caller, owner_type: str, owner_id: str
) -> EndpointService[AuditWebhook, AuditWebhookWithSecret]:
    return EndpointService(AUDIT_RULES, caller, format_owner(owner_type, owner_id))


@routes.register_for_accounts("GET /v1/*/{owner}/webhooks")
async def list_endpoints(caller: Caller, owner_type: str, owner: str) -> AuditWebhooks:
    """List the webhooks, and the events that they can subscribe to."""
    webhooks = await _create_service(caller, owner_type, owner).list_endpoints()
    return AuditWebhooks(
        webhooks,
        catalogue.list_available_operations(format_owner(owner_type, owner), await caller.get_config()),
    )


@routes.register_for_accounts("POST /v1/*/{owner}/webhooks", 201)
async def create_endpoint(
    caller: Caller, owner_type: str, owner: str, body: NewAuditWebhook
) -> AuditWebhookWithSecret:
    """Create a webhook. An owner can have at most five. Only this response includes the secret."""
    return await _create_service(caller, owner_type, owner).create_endpoint(body)


@routes.register_for_accounts("GET /v1/*/{owner}/webhooks/{id}")
async def get_endpoint(caller: Caller, owner_type: str, owner: str, id: str) -> AuditWebhook:
    """Read a webhook."""
    return await _create_service(caller, owner_type, owner).get_endpoint(id)


@routes.register_for_accounts("PATCH /v1/*/{owner}/webhooks/{id}")
async def edit_endpoint(
    caller: Caller, owner_type: str, owner: str, id: str, body: AuditWebhookEdit
) -> AuditWebhook:
    """Edit, enable or disable a webhook."""
    return await _create_service(caller, owner_type, owner).edit_endpoint(id, body)


@routes.register_for_accounts("DELETE /v1/*/{owner}/webhooks/{id}", 204)
async def delete_endpoint(caller: Caller, owner_type: str, owner: str, id: str) -> None:
    """Delete a webhook, and cancel its pending deliveries."""
    await _create_service(caller, owner_type, owner).delete_endpoint(id)


@routes.register_for_accounts("POST /v1/*/{owner}/webhooks/{id}/rotate")
async def rotate_secret(caller: Caller, owner_type: str, owner: str, id: str) -> AuditWebhookWithSecret:
    """Replace the secret. Requests are no longer signed with the old secret, effective immediately."""
    return await _create_service(caller, owner_type, owner).rotate_secret(id, Empty())


@routes.register_for_accounts("POST /v1/*/{owner}/webhooks/{id}/test", 202)
async def send_test_event(caller: Caller, owner_type: str, owner: str, id: str) -> QueuedTestEvent:
    """Queue a test event, which is not retried."""
    return await _create_service(caller, owner_type, owner).send_test_event(id)


@routes.register_for_accounts("GET /v1/*/{owner}/audit-log", response_type=Page[ApiActivity])
async def read_audit_log(caller: Caller, owner_type: str, owner: str, query: AuditLogQuery) -> Page[Raw]:
    """Read the audit log as OCSF events, newest first."""
    return await audit_log.list_audit_events(caller, format_owner(owner_type, owner), query)


@routes("GET /admin/v1/log")
async def read_operations_log(caller: Caller, query: OperationsLogQuery) -> Page[OperationsLogEntry]:
    """Read the operations log, newest first: each privileged action, with its actor and target."""
    return await operations_log.list_entries(caller.runtime, query)


@routes("GET /admin/v1/audit-operations")
async def list_operations(caller: Caller, query: CursorQuery) -> Page[Operation]:
    """List the audit catalogue."""
    operations = catalogue.get_operations(await caller.get_config())
    names = sorted(name for name in operations if name > (query.cursor or ""))
    return Page([Operation(**asdict(operations[name])) for name in names], None)


@routes("GET /admin/v1/audit-operations/{name}")
async def get_operation(caller: Caller, name: str) -> Operation:
    """Read an operation of the audit catalogue."""
    if operation := catalogue.find_operation(name, await caller.get_config()):
        return Operation(**asdict(operation))
    raise NotFoundError("operation")


@routes("PUT /admin/v1/audit-operations/{name}")
async def put_operation(caller: Caller, name: str, body: OperationFields) -> Operation:
    """Add an operation to the audit catalogue, or override an existing operation."""
    return await tenants_service.put_resource(
        caller, Operation, "audit_operations", name=name, **asdict(body)
    )
