"""The operator's routes for sources, which convert records of existing Kafka topics to Tidings records."""

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.models import Page
from tidings.control.sources import preview, service
from tidings.control.sources.models import Source, SourceFields, SourcePreview

routes = Routes("Sources")


@routes("GET /admin/v1/sources")
async def list_sources(caller: Caller) -> Page[Source]:
    """List every source with its state and lag, sorted by name. There is only one page."""
    return Page(await service.list_sources(caller.runtime), None)


@routes("GET /admin/v1/sources/{name}")
async def get_source(caller: Caller, name: str) -> Source:
    """Get a source, with its state and lag."""
    return await service.get_source(caller.runtime, name)


@routes("PUT /admin/v1/sources/{name}")
async def put_source(caller: Caller, name: str, body: SourceFields) -> Source:
    """Create or replace a source. If the topic is unchanged, the source keeps its offsets."""
    return await service.put_source(caller.runtime, name, body)


@routes("DELETE /admin/v1/sources/{name}", 204)
async def delete_source(caller: Caller, name: str) -> None:
    """Delete a source and its offsets. Its topic, and the events that it has produced, are not changed."""
    await service.delete_source(caller.runtime, name)


@routes("POST /admin/v1/sources/{name}/preview", creates_resource=False)
async def preview_source(caller: Caller, name: str, body: SourceFields) -> SourcePreview:
    """Preview how the source in the body would convert its topic's last few records. Has no side effects."""
    return await preview.preview_source(caller.runtime, name, body)
