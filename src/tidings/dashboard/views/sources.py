"""The operator's pages that list, create, edit, preview and delete sources."""

import re
from collections.abc import Mapping
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Raw

from tidings.control.models import Query
from tidings.control.sources import preview, service
from tidings.control.sources.models import SourceFields
from tidings.core.errors import RequestError, UnavailableError
from tidings.core.expressions import build_field_error
from tidings.dashboard import forms
from tidings.dashboard.context import PageRoutes, RequestContext
from tidings.dashboard.formatting import format_json
from tidings.kinds.registry import KINDS

pages = PageRoutes("/operator/sources")

_FIELD_NAMES = ("name", *SourceFields.__struct_fields__)
# The source service begins an error message with the name of the invalid field, in backticks.
_LEADING_MEMBER = re.compile(r"`(\w+)")
_NEW_SOURCE_VALUES = {
    "kind": "messages",
    "start": "latest",
    "record": format_json(
        Raw(b'{"projectId":"{{value.tenant}}","type":"{{value.type}}","key":"{{key}}","data":"{{value}}"}')
    ),
}


class VersionForm(Query):
    version: Annotated[int, Meta(ge=1)]


def _parse_source_form(context: RequestContext) -> SourceFields:
    values: dict[str, object] = {name: context.get_field(name) for name in ("topic", "kind", "start")}
    values["tombstones"] = bool(context.get_field("tombstones"))
    for name in "filter", "record":
        try:
            values[name] = msgspec.json.decode(context.get_field(name) or "null", type=Raw)
        except (msgspec.DecodeError, RecursionError) as error:
            raise build_field_error(name, f"is not JSON. {error}") from None
    return forms.parse_fields(SourceFields, values)


def _attach_field_name(error: RequestError) -> RequestError:
    """Return `error` as a `FieldError` if its message begins with the name of a form field."""
    match = _LEADING_MEMBER.match(error.message)
    if not (match and match[1] in _FIELD_NAMES):
        return error
    field_error = forms.FieldError(error.code, error.message)
    field_error.field_name = match[1]
    return field_error


async def _render_form(
    context: RequestContext, name: str | None, values: Mapping[str, object], error: RequestError | None = None
) -> web.Response:
    return await context.render_page(
        "operator/source_form.html",
        error and _attach_field_name(error),
        name=name,
        values=values,
        kinds=KINDS,
    )


@pages("GET")
async def list_sources(context: RequestContext) -> web.Response:
    sources = await service.list_sources(context.caller.runtime)
    return await context.render_page("operator/sources.html", sources=sources)


@pages("GET", "/new")
async def show_create_form(context: RequestContext) -> web.Response:
    return await _render_form(context, None, _NEW_SOURCE_VALUES)


@pages("POST", "/new")
async def create_source(context: RequestContext) -> web.Response:
    runtime, name = context.caller.runtime, context.get_field("name")
    try:
        await service.put_source(runtime, name, _parse_source_form(context), expected_version=0)
    except RequestError as error:
        return await _render_form(context, None, context.form, error)
    return context.renderer.redirect(pages.prefix, done="source_created")


@pages("GET", "/{name}/edit")
async def show_edit_form(context: RequestContext, name: str) -> web.Response:
    source = await service.get_source(context.caller.runtime, name)
    json_values = {"filter": format_json(source.filter) or "", "record": format_json(source.record)}
    return await _render_form(context, name, msgspec.structs.asdict(source) | json_values)


@pages("POST", "/{name}/edit")
async def edit_source(context: RequestContext, name: str) -> web.Response:
    version = forms.parse_fields(VersionForm, dict(context.form)).version
    try:
        fields = _parse_source_form(context)
        await service.put_source(context.caller.runtime, name, fields, expected_version=version)
    except RequestError as error:
        return await _render_form(context, name, context.form, error)
    return context.renderer.redirect(pages.prefix, done="saved")


@pages("POST", "/preview")
async def show_preview(context: RequestContext) -> web.Response:
    name, template = context.get_field("name") or "preview", "operator/source_preview.html"
    try:
        result = await preview.preview_source(context.caller.runtime, name, _parse_source_form(context))
    except RequestError as error:
        return await context.render_page(template, error, preview=None)
    except UnavailableError as error:  # the message says whether Kafka or the schema registry failed
        return await context.render_page(template, RequestError("UNAVAILABLE", str(error)), preview=None)
    return await context.render_page(template, preview=result, format_json=format_json)


@pages("GET", "/{name}/delete")
async def show_delete_form(context: RequestContext, name: str) -> web.Response:
    source = await service.get_source(context.caller.runtime, name)
    return await context.render_page("operator/source_delete.html", source=source)


@pages("POST", "/{name}/delete")
async def delete_source(context: RequestContext, name: str) -> web.Response:
    await service.delete_source(context.caller.runtime, name)
    return context.renderer.redirect(pages.prefix, done="source_deleted")
