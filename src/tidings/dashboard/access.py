"""The access checks that apply to every page before its handler runs. Each denies by default."""

from tidings.control.auth.principals import Caller, Portal
from tidings.core.errors import NotFoundError
from tidings.dashboard.views.endpoints import SECTION_PATH_PATTERN

# A section is the group of pages for one owner and one event kind.
# A portal session has no user and is limited to one project. Outside its sections, it may open only
# these paths.
_PORTAL_PATHS = {"", "/", "/sign-out"}
# The only pages of a section that a read-only session may open. None of them is a form.
_READ_ONLY_PATHS = {"", "/endpoints/{id}", "/deliveries", "/deliveries/{id}", "/replays/{id}", "/event-types"}


def is_operator_page(path_pattern: str) -> bool:
    return path_pattern.startswith("/operator")


def check_page_access(caller: Caller, method: str, path_pattern: str) -> None:
    """Raise `RequestError` unless `caller` may request the page that is registered as `path_pattern`.

    `authorize_section` then checks the owner and the kind of a section's page.
    """
    if is_operator_page(path_pattern):
        caller.require_operator()
    elif path_pattern.startswith(SECTION_PATH_PATTERN):
        if method != "GET" or path_pattern.removeprefix(SECTION_PATH_PATTERN) not in _READ_ONLY_PATHS:
            caller.require_write_access()
    elif isinstance(caller.principal, Portal) and path_pattern not in _PORTAL_PATHS:
        raise NotFoundError("page")
