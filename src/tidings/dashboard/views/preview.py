"""The preview of an endpoint form's filter, template and format. `script.js` displays the result."""

from aiohttp import web

from tidings.control.history.preview import PREVIEWED_OPTIONS, Preview, preview_options
from tidings.core.errors import NotFoundError, RequestError
from tidings.dashboard import forms
from tidings.dashboard.context import PageRoutes
from tidings.dashboard.endpoint_forms import Section
from tidings.dashboard.views.endpoints import SECTION_PATH_PATTERN

pages = PageRoutes(SECTION_PATH_PATTERN)


@pages("POST", "/preview")
async def show_preview(section: Section) -> web.Response:
    if "template" not in section.options:
        raise NotFoundError("page")
    try:
        preview = await _preview_form(section)
    except RequestError as error:
        return await section.context.render_page("preview.html", error, preview=None)
    return await section.context.render_page("preview.html", preview=preview)


async def _preview_form(section: Section) -> Preview:
    context = section.context
    options = [section.options[name] for name in PREVIEWED_OPTIONS if name in section.options]
    members = {
        option.wire_name: forms.parse_option(option, context.get_field(option.name)) for option in options
    }
    request = forms.parse_fields(section.rules.edit_model, members)
    types = frozenset(section.read_event_types() or ()) or None
    values = {option.name: getattr(request, option.name) for option in options}
    return await preview_options(section.caller, section.scope, types, values)
