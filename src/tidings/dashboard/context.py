"""The context of an authenticated dashboard request, page rendering, and the route decorator."""

from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlencode

import jinja2
from aiohttp import web
from multidict import MultiDict

from tidings.control.auth import membership_queries
from tidings.control.auth.principals import Caller, Portal, User
from tidings.core.config import format_owner, split_owner
from tidings.core.errors import RequestError
from tidings.dashboard import cookies, formatting, forms

MAX_LISTED_ACCOUNTS = 100
PROJECT_COOKIE_NAME = "tidings_project"  # stores the last opened project, which is the menu's default


@dataclass(frozen=True)
class Renderer:
    root: str  # the path of the dashboard, as the browser sees it
    templates: jinja2.Environment

    def render(self, template: str, status: int = 200, /, **values: Any) -> web.Response:
        text = self.templates.get_template(template).render(values)
        return web.Response(text=text, status=status, content_type="text/html")

    def redirect(self, path: str, **query: str) -> web.Response:
        location = self.root + path + (f"?{urlencode(query)}" if query else "")
        return web.Response(status=303, headers={"Location": location})


def quote_segment(value: str) -> str:
    return quote(value, safe="")


def build_section_path(owner: str, kind: str) -> str:
    owner_type, owner_id = split_owner(owner)
    return f"/{owner_type}s/{quote_segment(owner_id)}/{kind}"


@dataclass
class RequestContext:
    renderer: Renderer
    request: web.Request
    caller: Caller
    csrf_token: str
    form: MultiDict[str]
    owner: str | None = None  # the owner that the page belongs to, set after the access check
    before_render: Callable[[], Awaitable[None]] | None = None  # loads a section's endpoint labels

    @property
    def user(self) -> User | None:
        return self.caller.principal if isinstance(self.caller.principal, User) else None

    @property
    def portal(self) -> Portal | None:
        return self.caller.principal if isinstance(self.caller.principal, Portal) else None

    @property
    def is_embedded(self) -> bool:
        return cookies.is_frame_request(self.request)

    @property
    def can_write(self) -> bool:
        """False if templates must omit every control that changes something, and every link to a form."""
        return not self.caller.is_read_only

    def parse_query[T](self, model_type: type[T], verbatim: Container[str] = ()) -> T:
        """Parse the query string into `model_type`, omitting blank values.

        Surrounding whitespace is stripped, but the parameters named in `verbatim` keep their spaces.
        """
        parameters = {
            name: value.strip("\t\r\n" if name in verbatim else None)
            for name, value in self.request.query.items()
            if value.strip()
        }
        return forms.parse_fields(model_type, parameters)

    def get_field(self, name: str) -> str:
        return self.form.get(name, "").strip()

    async def get_menu_owners(self) -> dict[str, Any]:
        """Return the project, organization and enterprise that the navigation menu shows, by owner type.

        The menu shows `self.owner` and its parents. It omits a parent enterprise that the caller does not
        manage. A missing organization or enterprise defaults to the first account of that type in
        `list_managed_accounts`. A missing project defaults to the last opened project, or else to the
        organization's first project. The last opened project must belong to the page's organization. If the
        page has no organization, that project must belong to an organization in `list_managed_accounts`.

        The value for `project` is an id or None. The other values are rows from `search_accounts`.
        """
        if self.portal:
            return {"project": self.portal.project_id}
        config = await self.caller.get_config()
        managed_accounts = await self.caller.list_managed_accounts()
        owner_ids = dict([split_owner(self.owner)]) if self.owner else {}
        last_project = config.projects.get(unquote(self.request.cookies.get(PROJECT_COOKIE_NAME, "")))
        if last_project and (
            last_project.organization_id == owner_ids["organization"]
            if "organization" in owner_ids
            else format_owner("organization", last_project.organization_id) in (managed_accounts or ())
        ):
            owner_ids.setdefault("project", last_project.id)
        if project := config.projects.get(owner_ids.get("project", "")):
            owner_ids["organization"] = project.organization_id
        organization = config.organizations.get(owner_ids.get("organization", ""))
        enterprise_id = organization.enterprise_id if organization else None
        if enterprise_id and (
            managed_accounts is None or format_owner("enterprise", enterprise_id) in managed_accounts
        ):
            owner_ids.setdefault("enterprise", enterprise_id)
        for owner_type, owner_id in map(split_owner, managed_accounts or ()):
            owner_ids.setdefault(owner_type, owner_id)
        owners = [format_owner(owner_type, owner_id) for owner_type, owner_id in owner_ids.items()]
        accounts = {
            row["owner_type"]: row
            for row in await membership_queries.search_accounts(self.caller.runtime.pool, owners, "", 2)
        }
        projects = accounts["organization"]["projects"] if "organization" in accounts else []
        return accounts | {"project": owner_ids.get("project") or next(iter(projects), None)}

    async def render_page(
        self, template: str, error: RequestError | None = None, **values: Any
    ) -> web.Response:
        if self.before_render:
            await self.before_render()
        response = self.renderer.render(
            template,
            error.status if error else 200,
            context=self,
            menu=await self.get_menu_owners(),
            error_message=error and formatting.format_error(error),
            error_field=error and forms.get_invalid_field(error),
            flash_message=formatting.FLASH_MESSAGES.get(self.request.query.get("done", "")),
            **values,
        )
        owner_type, owner_id = split_owner(self.owner or "")
        if owner_type == "project" and not self.portal:
            response.set_cookie(
                PROJECT_COOKIE_NAME,
                quote_segment(owner_id),
                path=self.renderer.root,
                httponly=True,
                samesite="Lax",
            )
        return response


Handler = Callable[..., Awaitable[web.Response]]


@dataclass
class PageRoutes:
    """A decorator that registers page handlers under `prefix`.

    A handler's first argument is a `Section` if the path has a `{kind}` parameter, and a `RequestContext`
    otherwise. Path parameters that do not identify the section are passed as keyword arguments.
    """

    prefix: str = ""
    registered: list[tuple[str, str, Handler]] = field(default_factory=list)

    def __call__(self, method: str, path: str = "") -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.registered.append((method, self.prefix + path, handler))
            return handler

        return register
