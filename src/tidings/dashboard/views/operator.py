"""The operator's pages. `dashboard.access` restricts every path under `/operator` to the operator."""

from collections import defaultdict
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from tidings.control.endpoints import impact, origins, overview
from tidings.control.history.deliveries import find_delivery
from tidings.control.history.reject_export import export_rejects
from tidings.control.history.rejects import RejectQuery, list_rejected_kinds, list_rejects
from tidings.control.history.status import get_status
from tidings.control.history.trace import trace_by_id
from tidings.control.models import Name, Query
from tidings.core import clock
from tidings.core.config import Config, Endpoint
from tidings.core.errors import NotFoundError
from tidings.dashboard import forms
from tidings.dashboard.context import PageRoutes, RequestContext, build_section_path
from tidings.dashboard.views.home import SearchQuery
from tidings.kinds.registry import KINDS

pages = PageRoutes("/operator")


class CursorQuery(Query):
    cursor: Name | None = None


class RejectForm(RejectQuery):
    hours: Annotated[int, Meta(ge=1, le=87_600)] | None = None  # if set, replaces `since`


class TraceForm(SearchQuery):
    project_id: Name | None = None


class OriginForm(Query):
    origin: Name


def _group_unapproved_endpoints(config: Config) -> dict[str, list[Endpoint]]:
    """Return the endpoints that await approval, grouped by origin.

    The endpoints come from `config`, because one page of `origins.list_origins` may omit unapproved origins.
    """
    by_origin = defaultdict(list)
    for endpoint in config.endpoints.values():
        if not KINDS[endpoint.kind].is_approved(endpoint, config):
            by_origin[endpoint.origin].append(endpoint)
    return dict(sorted(by_origin.items()))


@pages("GET")
async def show_status(context: RequestContext) -> web.Response:
    runtime = context.caller.runtime
    unapproved_origins = _group_unapproved_endpoints(await context.caller.get_config())
    return await context.render_page(
        "operator/status.html", status=await get_status(runtime), unapproved_count=len(unapproved_origins)
    )


@pages("GET", "/endpoints")
async def list_endpoints(context: RequestContext) -> web.Response:
    query = context.parse_query(overview.EndpointSummaryQuery)
    query.state = query.state or "failing"
    page = await overview.list_endpoint_summaries(
        context.caller.runtime, query, await context.caller.get_config()
    )
    return await context.render_page("operator/endpoints.html", endpoints=page, state=query.state)


@pages("GET", "/deliveries/{id}")
async def redirect_to_delivery(context: RequestContext, id: str) -> web.Response:
    row, endpoint = await find_delivery(context.caller, id)
    section_path = build_section_path(endpoint.owner, endpoint.kind)
    return context.renderer.redirect(f"{section_path}/deliveries/{row['id']}")


@pages("GET", "/origins")
async def list_origins(context: RequestContext) -> web.Response:
    origin_page = await origins.list_origins(context.caller.runtime, context.parse_query(CursorQuery).cursor)
    unapproved_origins = _group_unapproved_endpoints(await context.caller.get_config())
    return await context.render_page(
        "operator/origins.html", origins=origin_page, unapproved_origins=unapproved_origins
    )


@pages("POST", "/origins/approve")
async def approve_origin(context: RequestContext) -> web.Response:
    await origins.approve_origin(context.caller, forms.parse_fields(OriginForm, dict(context.form)).origin)
    return context.renderer.redirect("/operator/origins", done="approved")


@pages("GET", "/origins/withdraw")
async def show_withdraw_form(context: RequestContext) -> web.Response:
    origin = context.parse_query(OriginForm).origin
    origin_impact = await impact.get_origin_impact(context.caller, origin)
    return await context.render_page("operator/withdraw.html", origin=origin, impact=origin_impact)


@pages("POST", "/origins/withdraw")
async def withdraw_origin(context: RequestContext) -> web.Response:
    await origins.withdraw_origin(
        context.caller.runtime, forms.parse_fields(OriginForm, dict(context.form)).origin
    )
    return context.renderer.redirect("/operator/origins", done="withdrawn")


@pages("GET", "/rejects")
async def show_rejects(context: RequestContext) -> web.Response:
    runtime, filters = context.caller.runtime, _parse_reject_filters(context)
    return await context.render_page(
        "operator/rejects.html",
        rejects=await list_rejects(runtime, filters),
        filters=filters,
        kinds=KINDS,
        # `tidings publish` takes one kind at a time, so each kind has its own export.
        exportable_kinds=await list_rejected_kinds(runtime, filters),
    )


@pages("GET", "/rejects/export")
async def download_rejects(context: RequestContext) -> web.Response:
    filters = _parse_reject_filters(context)
    with ExitStack() as stack:
        # Write the whole export before the response starts, so that an error cannot truncate the download.
        file = stack.enter_context(TemporaryFile())
        summary = await export_rejects(context.caller.runtime, filters, file)
        if not (exported_count := summary.counts.total()):
            raise NotFoundError("rejected record that Kafka still has")
        name = f"rejects-{filters.kind or 'all'}"
        if summary.missing_count:
            name += f"-{exported_count}-of-{exported_count + summary.missing_count}"
        file.seek(0)
        headers = {"Content-Disposition": f'attachment; filename="{name}.jsonl"'}
        response = web.Response(body=file, content_type="application/jsonl", headers=headers)
        stack.pop_all()  # the response closes the file
        return response


def _parse_reject_filters(context: RequestContext) -> RejectForm:
    filters = context.parse_query(RejectForm)
    if filters.hours:
        filters.since = clock.to_datetime(clock.get_time_ms() - filters.hours * clock.HOUR_MS)
    return filters


@pages("GET", "/trace")
async def show_trace(context: RequestContext) -> web.Response:
    form, caller, result = context.parse_query(TraceForm, verbatim=["q"]), context.caller, None
    search_text, config = form.q, await caller.get_config()
    # Search for the exact text first. If nothing matches, search again without the surrounding spaces.
    for text in dict.fromkeys((search_text, search_text.strip())) if search_text else ():
        if not (result and result.has_results):
            result = await trace_by_id(
                caller.runtime, text, project_id=form.project_id, body=True, config=config
            )
    return await context.render_page(
        "operator/trace.html", search_text=search_text or "", project_id=form.project_id or "", trace=result
    )
