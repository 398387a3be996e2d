"""Lists the endpoints of all tenants for the operator, optionally filtered by state."""

from typing import Annotated
from uuid import UUID

from msgspec import Meta

from tidings.control.endpoints.importer.record import RULES_BY_KIND
from tidings.control.endpoints.status import EndpointStatus, get_status_members
from tidings.control.models import PAGE_SIZE, Page, PageLimit, Query, build_page
from tidings.core.config import Config
from tidings.runtime import Runtime
from tidings.storage import config_cache, endpoints
from tidings.storage.endpoints import EndpointState, EndpointWithHealth


class EndpointSummaryQuery(Query):
    state: Annotated[
        EndpointState | None,
        Meta(description="`failing` selects enabled endpoints whose last attempt failed."),
    ] = None
    cursor: UUID | None = None
    limit: PageLimit = PAGE_SIZE


class EndpointSummary(EndpointStatus, kw_only=True):
    id: str
    kind: str
    owner: str
    origin: str
    enabled: bool
    state: EndpointState


async def list_endpoint_summaries(
    runtime: Runtime, query: EndpointSummaryQuery, config: Config | None = None
) -> Page[EndpointSummary]:
    """List the endpoints that match `query`, without an access check.

    If `config` is None, the configuration is loaded from the database.
    """
    pool = runtime.pool
    config = config or await config_cache.load_config(pool, runtime.settings.brand, ["origins", "pauses"])
    cursor = str(query.cursor) if query.cursor else None
    rows = await endpoints.list_endpoints_by_state(pool, query.state, cursor, query.limit + 1)
    return build_page(
        rows, lambda row: row[0].endpoint.internal_id, lambda row: _build_summary(*row, config), query.limit
    )


def _build_summary(row: EndpointWithHealth, state: EndpointState, config: Config) -> EndpointSummary:
    endpoint = row.endpoint
    return EndpointSummary(
        id=endpoint.id,
        kind=endpoint.kind,
        owner=endpoint.owner,
        origin=endpoint.origin,
        enabled=endpoint.enabled,
        state=state,
        **get_status_members(RULES_BY_KIND[endpoint.kind], row, config),
    )
