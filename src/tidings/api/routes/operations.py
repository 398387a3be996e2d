"""Operator routes for traces, status and rejected records."""

from typing import Annotated

from msgspec import Meta

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.history import rejects, status, trace
from tidings.control.history.rejects import RejectedRecord, RejectQuery
from tidings.control.history.status import Status
from tidings.control.history.trace import Trace
from tidings.control.models import Name, Page, Query
from tidings.core.errors import NotFoundError

routes = Routes("Operations")


class TraceQuery(Query):
    project_id: Annotated[Name | None, Meta(description="Only this project's records and events.")] = None
    body: Annotated[bool, Meta(description="Include each event's body.")] = False


@routes("GET /admin/v1/trace/{id}")
async def get_trace(caller: Caller, query: TraceQuery, id: str) -> Trace:
    """Get a trace by payment id, message key, record id, event id or delivery id."""
    result = await trace.trace_by_id(
        caller.runtime, id, project_id=query.project_id, body=query.body, config=await caller.get_config()
    )
    if not result.has_results:
        raise NotFoundError("record, event or delivery")
    return result


@routes("GET /admin/v1/status")
async def get_status(caller: Caller) -> Status:
    """Read each stage's lag, the largest backlogs, and the delivery counts by state."""
    return await status.get_status(caller.runtime)


@routes("GET /admin/v1/rejects")
async def list_rejects(caller: Caller, query: RejectQuery) -> Page[RejectedRecord]:
    """List rejected records, newest first."""
    return await rejects.list_rejects(caller.runtime, query)
