"""Replay pages: a tenant's replays and resends of its messages, and the operator's replay jobs."""

from typing import get_args

from aiohttp import web

from tidings.control.history import deliveries
from tidings.control.replay import resend, service, status, tenant
from tidings.control.replay.models import (
    DEFAULT_STATES,
    EndpointReplayRequest,
    Replay,
    ReplayableState,
    ReplayRequest,
)
from tidings.core.errors import RequestError
from tidings.dashboard import forms
from tidings.dashboard.context import PageRoutes, RequestContext
from tidings.dashboard.endpoint_forms import Section, require_message_section
from tidings.dashboard.replay_form import SELECTOR_NAMES, ReplayForm
from tidings.dashboard.views.deliveries import redirect_to_result, show_delivery
from tidings.dashboard.views.endpoints import SECTION_PATH_PATTERN
from tidings.dashboard.views.operator import CursorQuery

ENDPOINT_JOB_COUNT = 10

tenant_pages = PageRoutes(SECTION_PATH_PATTERN)
operator_pages = PageRoutes("/operator/replays")


@tenant_pages("GET", "/endpoints/{id}/replay")
async def show_replay_form(
    section: Section, id: str, error: RequestError | None = None, preview: Replay | None = None
) -> web.Response:
    context, project_id = section.context, require_message_section(section).owner_id
    cursor = context.parse_query(CursorQuery).cursor
    return await context.render_page(
        "replay.html",
        error,
        section=section,
        endpoint=await section.get_endpoint(id),
        form=ReplayForm(context),
        preview=preview,
        jobs=await tenant.list_jobs(section.caller, project_id, id, cursor, ENDPOINT_JOB_COUNT),
    )


@tenant_pages("POST", "/endpoints/{id}/replay")
async def submit_replay_form(section: Section, id: str) -> web.Response:
    form, project_id = ReplayForm(section.context), require_message_section(section).owner_id
    try:
        request = forms.parse_fields(
            EndpointReplayRequest, form.read_members() | {"preview": not form.should_start_job}
        )
        job = await tenant.replay_endpoint(section.caller, project_id, id, request)
    except RequestError as error:
        return await show_replay_form(section, id, error)
    if job.job_id is None:
        return await show_replay_form(section, id, preview=job)
    return section.context.renderer.redirect(f"{section.path}/replays/{job.job_id}")


@tenant_pages("GET", "/replays/{id}")
async def show_endpoint_job(section: Section, id: str) -> web.Response:
    job = await tenant.get_job(section.caller, require_message_section(section).owner_id, id)
    return await section.context.render_page("replay_job.html", section=section, job=job)


@tenant_pages("POST", "/replays/{id}/cancel")
async def cancel_endpoint_job(section: Section, id: str) -> web.Response:
    job = await tenant.cancel_job(section.caller, require_message_section(section).owner_id, id)
    return section.context.renderer.redirect(f"{section.path}/replays/{job.job_id}", done="cancelled")


@tenant_pages("POST", "/deliveries/{id}/replay")
async def resend_delivery(section: Section, id: str) -> web.Response:
    project_id = require_message_section(section).owner_id
    try:
        delivery = await deliveries.get_delivery(section.caller, id)
        await resend.resend_delivery(section.caller, project_id, id)
    except RequestError as error:
        return await show_delivery(section, id, error)
    return redirect_to_result(section, delivery, "resend")


@operator_pages("GET")
async def list_jobs(context: RequestContext) -> web.Response:
    caller, cursor = context.caller, context.parse_query(CursorQuery).cursor
    jobs = await status.list_jobs(caller.runtime, await caller.get_config(), cursor)
    return await context.render_page("operator/replays.html", jobs=jobs)


@operator_pages("GET", "/new")
async def show_job_form(
    context: RequestContext, error: RequestError | None = None, preview: Replay | None = None
) -> web.Response:
    return await context.render_page(
        "operator/new_replay.html",
        error,
        form=ReplayForm(context),
        preview=preview,
        states=get_args(ReplayableState),
        selected_states=context.form.getall("states", []) if context.form else DEFAULT_STATES,
    )


@operator_pages("POST", "/new")
async def submit_job_form(context: RequestContext) -> web.Response:
    form, caller = ReplayForm(context), context.caller
    selectors = {name: context.get_field(name) for name in SELECTOR_NAMES if context.get_field(name)}
    try:
        members = form.read_members() | selectors | {"states": context.form.getall("states", [])}
        request = forms.parse_fields(ReplayRequest, members)
        replay = service.ReplayService(caller.runtime, await caller.get_config(), request)
        job = await (replay.start_job() if form.should_start_job else replay.create_preview())
    except RequestError as error:
        return await show_job_form(context, error)
    if job.job_id is None:
        return await show_job_form(context, preview=job)
    return context.renderer.redirect(f"{operator_pages.prefix}/{job.job_id}")


@operator_pages("GET", "/{id}")
async def show_job(context: RequestContext, id: str) -> web.Response:
    job = await status.get_status(context.caller.runtime, await context.caller.get_config(), id)
    return await context.render_page("replay_job.html", section=None, job=job)


@operator_pages("POST", "/{id}/cancel")
async def cancel_job(context: RequestContext, id: str) -> web.Response:
    job = await service.cancel_job(context.caller.runtime, await context.caller.get_config(), id)
    return context.renderer.redirect(f"{operator_pages.prefix}/{job.job_id}", done="cancelled")
