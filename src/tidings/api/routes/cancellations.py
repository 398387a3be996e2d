"""The operator's routes for cancellations, pauses and erasures."""

from typing import Annotated
from uuid import UUID

from msgspec import Meta, Struct

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.cancellation import cancel, pause
from tidings.control.cancellation import scheduled as cancellation_scheduled
from tidings.control.cancellation.cancel import CancelResult
from tidings.control.cancellation.pause import ActivePause, PauseResult, ResumeResult
from tidings.control.cancellation.scheduled import Cancellation
from tidings.control.erasure import service as erasure_service
from tidings.control.erasure.plan import Target
from tidings.control.erasure.service import ErasureResult
from tidings.control.history.selection import Selectors
from tidings.control.models import Name, Page, Query, Request
from tidings.control.tenants.service import CursorQuery
from tidings.core.errors import RequestError

routes = Routes("Operations")

Confirmation = Annotated[bool, Meta(description="If true, apply the change. If false, return a preview.")]


class CancellationsQuery(Query):
    cursor: UUID | None = None


class NewCancellation(Selectors, kw_only=True):
    retract: Annotated[
        bool, Meta(description="The events were wrong: free their record ids, and roll back their payments.")
    ] = False
    yes: Confirmation = False


class NewErasure(Target, kw_only=True):
    yes: Confirmation = False


class PauseScope(Request):
    project: Annotated[Name | None, Meta(description="With `endpoint`, that endpoint's project.")] = None
    endpoint: Name | None = None
    all: Annotated[bool, Meta(description="Every endpoint.")] = False


def _check_pause_scope(scope: PauseScope) -> None:
    if scope.all == bool(scope.project or scope.endpoint):
        raise RequestError("INVALID_REQUEST", "Set either `all`, or `project`, `endpoint` or both.")


def _copy_fields[S: Struct](request: Struct, base_type: type[S]) -> S:
    return base_type(**{name: getattr(request, name) for name in base_type.__struct_fields__})


@routes("POST /admin/v1/cancellations")
async def create_cancellation(caller: Caller, body: NewCancellation) -> CancelResult:
    """Preview a cancellation, or cancel the selected deliveries if `yes` is true."""
    selectors = _copy_fields(body, Selectors)
    return await cancel.cancel_deliveries(
        caller.runtime, selectors, apply=body.yes, retract=body.retract, caller=caller
    )


@routes("GET /admin/v1/cancellations")
async def list_cancellations(caller: Caller, query: CancellationsQuery) -> Page[Cancellation]:
    """List the cancellations whose `until` is in the future."""
    return await cancellation_scheduled.list_cancellations(caller.runtime, str(query.cursor or ""))


@routes("DELETE /admin/v1/cancellations/{id}", 204)
async def withdraw_cancellation(caller: Caller, id: str) -> None:
    """Set a cancellation's `until` to now. Deliveries of events published earlier stay cancelled."""
    await cancellation_scheduled.withdraw_cancellation(caller.runtime, id)


@routes("POST /admin/v1/pauses")
async def create_pause(caller: Caller, body: PauseScope) -> PauseResult:
    """Pause an endpoint, a project or all endpoints. After this call returns, no delivery attempt starts."""
    _check_pause_scope(body)
    return await pause.pause_deliveries(
        caller.runtime, project=body.project, endpoint=body.endpoint, caller=caller
    )


@routes("GET /admin/v1/pauses")
async def list_pauses(caller: Caller, query: CursorQuery) -> Page[ActivePause]:
    """List the operator's pauses."""
    return await pause.list_pauses(caller.runtime, query.cursor)


@routes("DELETE /admin/v1/pauses")
async def remove_pause(caller: Caller, query: PauseScope) -> ResumeResult:
    """Remove the pause with the given scope, and count the deliveries that expired during the pause."""
    _check_pause_scope(query)
    return await pause.resume_deliveries(
        caller.runtime, project=query.project, endpoint=query.endpoint, caller=caller
    )


@routes("POST /admin/v1/erasures")
async def create_erasure(caller: Caller, body: NewErasure) -> ErasureResult:
    """Preview an erasure, or permanently erase the target if `yes` is true."""
    target = _copy_fields(body, Target)
    return await erasure_service.erase_target(caller.runtime, target, apply=body.yes, caller=caller)
