"""The operator's page for the operations log."""

from aiohttp import web

from tidings.control.history.operations_log import OperationsLogQuery, list_entries
from tidings.dashboard.context import PageRoutes, RequestContext

pages = PageRoutes("/operator")


@pages("GET", "/log")
async def show_log(context: RequestContext) -> web.Response:
    query = context.parse_query(OperationsLogQuery)
    entries = await list_entries(context.caller.runtime, query)
    return await context.render_page("operator/log.html", query=query, entries=entries)
