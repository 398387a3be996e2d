"""The pages that list, create and change endpoints of every kind."""

from collections.abc import Awaitable
from typing import Any

from aiohttp import web

from tidings.control.endpoints.impact import count_waiting_deliveries
from tidings.control.history import attempt_samples, search
from tidings.core import clock
from tidings.core.errors import ForbiddenError, RequestError
from tidings.dashboard import formatting
from tidings.dashboard.chart import build_chart
from tidings.dashboard.context import PageRoutes
from tidings.dashboard.endpoint_forms import Section, require_message_section
from tidings.dashboard.outcomes import load_outcome, redirect_to_outcome

SECTION_PATH_PATTERN = "/{owner_type:project|organization|enterprise}s/{owner}/{kind}"

pages = PageRoutes(SECTION_PATH_PATTERN)


@pages("GET")
async def list_endpoints(section: Section) -> web.Response:
    return await section.context.render_page(
        "endpoints.html",
        section=section,
        endpoints=await section.service.list_endpoints(),
        outcome=await load_outcome(section.context),
    )


@pages("GET", "/endpoints/{id}")
async def show_endpoint(section: Section, id: str, error: RequestError | None = None) -> web.Response:
    caller, scope = section.caller, section.scope
    return await section.context.render_page(
        "endpoint.html",
        error,
        section=section,
        endpoint=await section.get_endpoint(id),
        now=clock.format_rfc3339(clock.get_time_ms()),
        chart=build_chart(await attempt_samples.list_attempt_samples(caller, scope, id)),
        max_sampled_deliveries=attempt_samples.MAX_SAMPLED_DELIVERIES,
        deliveries=await search.list_latest_deliveries(caller, scope, id),
        outcome=await load_outcome(section.context),
    )


def _get_sign_in_warning(section: Section) -> str | None:
    """Return a warning if the user must sign in again before a secret can be issued, or else None."""
    try:
        section.caller.require_recent_sign_in()
    except ForbiddenError as error:
        return formatting.format_error(error)
    return None


async def _render_form(section: Section, error: RequestError | None, **values: Any) -> web.Response:
    available_events = await section.list_available_event_types()
    return await section.context.render_page(
        "endpoint_form.html", error, section=section, available_events=available_events, **values
    )


@pages("GET", "/new")
async def show_create_form(section: Section, error: RequestError | None = None) -> web.Response:
    if not error and (section.plan_error or section.limit_error):
        return section.context.renderer.redirect(section.path)  # the list page shows the error
    return await _render_form(section, error, endpoint=None, sign_in_warning=_get_sign_in_warning(section))


@pages("POST", "/new")
async def create_endpoint(section: Section) -> web.Response:
    try:
        endpoint = await section.create_endpoint()
    except RequestError as error:
        return await show_create_form(section, error)
    return await section.context.render_page("secret.html", section=section, endpoint=endpoint, rotated=False)


@pages("GET", "/endpoints/{id}/edit")
async def show_edit_form(section: Section, id: str, error: RequestError | None = None) -> web.Response:
    endpoint = await section.get_endpoint(id)
    if not error and section.plan_error:
        return section.context.renderer.redirect(section.get_endpoint_path(id))
    has_conflict = error is not None and error.code == "VERSION_CONFLICT"
    # After most errors, the form keeps its original version, so that a concurrent edit is still detected.
    # After a version conflict, the form gets the current version, so that the user can resubmit it.
    version = section.context.get_field("version") if error and not has_conflict else endpoint.version
    return await _render_form(
        section, error, endpoint=endpoint, sign_in_warning=None, version=version, has_conflict=has_conflict
    )


@pages("POST", "/endpoints/{id}/edit")
async def edit_endpoint(section: Section, id: str) -> web.Response:
    try:
        endpoint = await section.edit_endpoint(id)
    except RequestError as error:
        return await show_edit_form(section, id, error)
    if hasattr(endpoint, "secret"):  # a change of `signature` rotates the secret
        return await section.context.render_page(
            "secret.html", section=section, endpoint=endpoint, rotated=True
        )
    return section.context.renderer.redirect(section.get_endpoint_path(id), done="saved")


@pages("GET", "/endpoints/{id}/rotate")
async def show_rotate_form(section: Section, id: str, error: RequestError | None = None) -> web.Response:
    endpoint = await section.get_endpoint(id)
    return await section.context.render_page(
        "rotate.html",
        error,
        section=section,
        endpoint=endpoint,
        sign_in_warning=_get_sign_in_warning(section),
    )


@pages("POST", "/endpoints/{id}/rotate")
async def rotate_secret(section: Section, id: str) -> web.Response:
    try:
        endpoint = await section.rotate_secret(id)
    except RequestError as error:
        return await show_rotate_form(section, id, error)
    return await section.context.render_page("secret.html", section=section, endpoint=endpoint, rotated=True)


@pages("GET", "/endpoints/{id}/delete")
async def show_delete_form(section: Section, id: str) -> web.Response:
    return await section.context.render_page(
        "delete.html",
        section=section,
        endpoint=await section.get_endpoint(id),
        waiting_count=await count_waiting_deliveries(section.caller, section.scope, id),
    )


@pages("POST", "/endpoints/{id}/delete")
async def delete_endpoint(section: Section, id: str) -> web.Response:
    await section.service.delete_endpoint(id)
    return section.context.renderer.redirect(section.path, done="deleted")


def _get_return_path(section: Section, endpoint_id: str) -> str:
    is_from_list = section.context.get_field("from") == "list"
    return section.path if is_from_list else section.get_endpoint_path(endpoint_id)


async def _run_action(
    section: Section, endpoint_id: str, action: Awaitable[object], message_key: str
) -> web.Response:
    """Await `action`, then redirect to the originating page with the flash message `message_key`.

    If `action` raises `RequestError`, render the endpoint's page with the error instead.
    """
    try:
        await action
    except RequestError as error:
        return await show_endpoint(section, endpoint_id, error)
    return section.context.renderer.redirect(_get_return_path(section, endpoint_id), done=message_key)


@pages("POST", "/endpoints/{id}/{state:on|off}")
async def set_enabled(section: Section, id: str, state: str) -> web.Response:
    if (
        state == "off"
        and not section.context.get_field("confirmed")
        and (waiting_count := await count_waiting_deliveries(section.caller, section.scope, id))
    ):
        return await section.context.render_page(
            "disable.html",
            section=section,
            endpoint=await section.get_endpoint(id),
            waiting_count=waiting_count,
        )
    return await _run_action(section, id, section.set_enabled(id, enabled=state == "on"), state)


@pages("POST", "/endpoints/{id}/test")
async def send_test_event(section: Section, id: str) -> web.Response:
    try:
        test_event = await section.service.send_test_event(id)
    except RequestError as error:
        return await show_endpoint(section, id, error)
    return redirect_to_outcome(section.context, _get_return_path(section, id), "ping", test_event.delivery_id)


@pages("POST", "/endpoints/{id}/{action:pause|resume}")
async def set_paused(section: Section, id: str, action: str) -> web.Response:
    require_message_section(section)
    return await _run_action(
        section, id, section.service.set_paused(id, paused=action == "pause"), f"{action}d"
    )
