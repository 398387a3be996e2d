"""The access checks that apply to every route, whatever its handler does. Each denies by default."""

from tidings.control.auth.principals import Caller, KeyScope, Portal
from tidings.core.config import InstallationKey
from tidings.core.errors import ForbiddenError


def check_before_handler(caller: Caller, method: str, *, is_admin: bool, scope: KeyScope | None) -> None:
    """Raise `ForbiddenError` if `caller` is not allowed to call the route.

    An `/admin` route requires an operator. If the route has a `scope`, it also accepts a service key with
    that scope. A read-only portal session can use only GET.
    """
    if is_admin and scope and isinstance(caller.principal, InstallationKey):
        caller.require_scope(scope)
    elif is_admin:
        caller.require_operator()
    if method != "GET":
        caller.require_write_access()


def check_after_handler(caller: Caller) -> None:
    """Raise `ForbiddenError` for a portal session or a service key if `Caller.require_owner` was not called.

    These principals are not members of any account, so that method is the only check on what they can read.
    """
    if caller.authorized_owner is None and isinstance(caller.principal, Portal | InstallationKey):
        raise ForbiddenError("SCOPE_REQUIRED", "A portal session or a service key cannot call this route.")
