"""Pages that show the catalogue of message event types, and send an example to an endpoint."""

from aiohttp import web

from tidings.control.catalogue import service as catalogue
from tidings.control.models import Name, Query
from tidings.core.errors import RequestError
from tidings.dashboard import forms
from tidings.dashboard.context import PageRoutes
from tidings.dashboard.endpoint_forms import Section, require_message_section
from tidings.dashboard.formatting import format_json
from tidings.dashboard.outcomes import redirect_to_outcome
from tidings.dashboard.views.endpoints import SECTION_PATH_PATTERN

pages = PageRoutes(SECTION_PATH_PATTERN)


class SearchQuery(Query):
    q: Name | None = None
    cursor: Name | None = None


@pages("GET", "/event-types")
async def list_event_types(section: Section) -> web.Response:
    project_id, query = require_message_section(section).owner_id, section.context.parse_query(SearchQuery)
    return await section.context.render_page(
        "event_types.html",
        section=section,
        query=query,
        event_types=await catalogue.list_event_types(section.caller, project_id, query.cursor, query.q),
        format_json=format_json,
    )


@pages("GET", "/endpoints/{id}/example")
async def show_example_form(section: Section, id: str, error: RequestError | None = None) -> web.Response:
    endpoint = await require_message_section(section).get_endpoint(id)
    return await section.context.render_page(
        "send_example.html",
        error,
        section=section,
        endpoint=endpoint,
        event_types=[item for item in await catalogue.list_summaries(section.caller) if item.has_example],
    )


@pages("POST", "/endpoints/{id}/example")
async def send_example(section: Section, id: str) -> web.Response:
    context, project_id = section.context, require_message_section(section).owner_id
    try:
        request = forms.parse_fields(catalogue.TestEventRequest, {"type": context.form.get("type", "")})
        queued = await catalogue.send_test_event(section.caller, project_id, id, request)
    except RequestError as error:
        return await show_example_form(section, id, error)
    return redirect_to_outcome(context, section.get_endpoint_path(id), "ping", queued.delivery_id)
