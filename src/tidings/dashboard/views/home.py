"""The home redirect, the account list and sign-out.

An account is an organization or an enterprise. Pages and URLs call an account a "workspace".
"""

from aiohttp import web

from tidings.control.auth import membership_queries, sessions
from tidings.control.models import Name, Query
from tidings.core.config import format_owner
from tidings.core.errors import ForbiddenError
from tidings.dashboard import cookies
from tidings.dashboard.context import MAX_LISTED_ACCOUNTS, PageRoutes, RequestContext, build_section_path
from tidings.dashboard.endpoint_forms import AuditSection, PaymentSection

MAX_NAMED_ACCOUNTS = 3

pages = PageRoutes()


class SearchQuery(Query):
    q: Name | None = None


@pages("GET")
@pages("GET", "/")
async def redirect_home(context: RequestContext) -> web.Response:
    if portal := context.portal:
        return context.renderer.redirect(
            build_section_path(format_owner("project", portal.project_id), portal.kinds[0])
        )
    if context.user is None:
        return context.renderer.redirect("/operator")
    owners = await context.get_menu_owners()
    if owners["project"]:
        return context.renderer.redirect(
            build_section_path(format_owner("project", owners["project"]), PaymentSection.kind)
        )
    if account := owners.get("organization") or owners.get("enterprise"):
        return context.renderer.redirect(
            build_section_path(format_owner(account["owner_type"], account["id"]), AuditSection.kind)
        )
    raise await _build_no_workspace_error(context, context.user.id)


async def _build_no_workspace_error(context: RequestContext, user_id: str) -> ForbiddenError:
    names = await membership_queries.list_account_names(
        context.caller.runtime.pool, user_id, MAX_NAMED_ACCOUNTS
    )
    account = " or ".join(names) or "your organization"
    return ForbiddenError(
        "NO_WORKSPACE",
        f"Only Admins and Owners manage webhooks. Ask an Admin or Owner of {account} to make you an Admin.",
    )


@pages("GET", "/workspaces")
async def list_accounts(context: RequestContext) -> web.Response:
    search_text = context.parse_query(SearchQuery).q or ""
    accounts = await membership_queries.search_accounts(
        context.caller.runtime.pool,
        await context.caller.list_managed_accounts(),
        search_text,
        MAX_LISTED_ACCOUNTS,
    )
    return await context.render_page(
        "workspaces.html", accounts=accounts, search_text=search_text, max_listed=MAX_LISTED_ACCOUNTS
    )


@pages("POST", "/sign-out")
async def sign_out(context: RequestContext) -> web.Response:
    await sessions.end_sessions(context.caller.runtime, cookies.list_session_cookies(context.request))
    response = context.renderer.redirect("/")
    cookies.delete_session_cookies(context.request, response, context.renderer.root)
    return response
