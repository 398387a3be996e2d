"""The session cookie. A portal that another site can embed needs different cookie attributes.

A browser sends a cookie to a cross-site frame only with `SameSite=None`. That cookie is also `Partitioned`,
so only pages under the top-level site where it was set can use it. Forms need a CSRF token in either case.
"""

from aiohttp import web

from tidings.control.auth.principals import Portal, Principal
from tidings.settings import Settings

_COOKIE_NAME = "tidings_session"
# A partitioned cookie does not overwrite an unpartitioned one, so the two need different names.
_PARTITIONED_COOKIE_NAME = "tidings_portal"


def is_frame_request(request: web.Request) -> bool:
    return request.headers.get("Sec-Fetch-Dest") in ("iframe", "frame")


def list_session_cookies(request: web.Request) -> list[str]:
    names = _PARTITIONED_COOKIE_NAME, _COOKIE_NAME
    return [cookie for name in names if (cookie := request.cookies.get(name))]


def set_session_cookie(
    request: web.Request,
    response: web.Response,
    cookie: str,
    principal: Principal,
    settings: Settings,
    path: str,
    *,
    is_https: bool,
) -> None:
    # `Partitioned` requires `Secure`. Over plain HTTP, a browser accepts `Secure` only from a loopback
    # address. It also sends `Sec-Fetch-Dest` over plain HTTP only to a loopback address, so a request with
    # that header can receive a `Secure` cookie.
    if isinstance(principal, Portal) and settings.frame_ancestors and (is_https or is_frame_request(request)):
        _set_partitioned_cookie(response, cookie, path)
    else:
        # The user opens the link from another site. With SameSite=Strict, the browser would omit the cookie
        # from the redirected request.
        response.set_cookie(_COOKIE_NAME, cookie, path=path, httponly=True, samesite="Lax", secure=is_https)


def delete_session_cookies(request: web.Request, response: web.Response, path: str) -> None:
    response.del_cookie(_COOKIE_NAME, path=path)
    if _PARTITIONED_COOKIE_NAME in request.cookies:
        _set_partitioned_cookie(response, "", path, max_age=0)


def _set_partitioned_cookie(
    response: web.Response, value: str, path: str, max_age: int | None = None
) -> None:
    response.set_cookie(
        _PARTITIONED_COOKIE_NAME,
        value,
        path=path,
        max_age=max_age,
        httponly=True,
        samesite="None",
        secure=True,
        partitioned=True,
    )
