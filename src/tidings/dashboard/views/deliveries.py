"""Pages that list, show and retry deliveries."""

from typing import get_args

from aiohttp import web

from tidings.control.cancellation import delivery as delivery_cancellation
from tidings.control.history import audit_log, deliveries, search
from tidings.control.replay import manual_runs, resend
from tidings.core.errors import NotFoundError, RequestError
from tidings.core.events import State
from tidings.dashboard.context import PageRoutes
from tidings.dashboard.endpoint_forms import AuditSection, PaymentSection, Section
from tidings.dashboard.outcomes import Action, load_outcome, redirect_to_outcome
from tidings.dashboard.views.endpoints import SECTION_PATH_PATTERN

pages = PageRoutes(f"{SECTION_PATH_PATTERN}/deliveries")


@pages("GET")
async def list_deliveries(section: Section) -> web.Response:
    filters = section.context.parse_query(search.DeliveryFilter, verbatim=["q"])
    return await section.context.render_page(
        "deliveries.html",
        section=section,
        filters=filters,
        states=("failing", *get_args(State)),
        deliveries=await search.search_deliveries(section.caller, section.scope, filters),
    )


@pages("GET", "/{id}")
async def show_delivery(section: Section, id: str, error: RequestError | None = None) -> web.Response:
    detail = await deliveries.get_delivery(section.caller, id)
    row, endpoint = await deliveries.find_delivery(section.caller, id)
    if (endpoint.kind, endpoint.owner) != (section.kind, section.scope.owner):
        raise NotFoundError("delivery")
    resend_error_message = None
    try:
        await manual_runs.build_manual_run(section.caller, row)
    except RequestError as request_error:
        resend_error_message = request_error.message
    return await section.context.render_page(
        "delivery.html",
        error,
        section=section,
        delivery=detail,
        resend_error_message=resend_error_message,
        audit_uid=await audit_log.get_audit_uid(section.caller, detail.event_id)
        if isinstance(section, AuditSection)
        else None,
        endpoint=endpoint,
        deleted=endpoint.internal_id not in (await section.caller.get_config()).endpoints,
        outcome=await load_outcome(section.context),
    )


@pages("POST", "/{id}/cancel")
async def cancel_delivery(section: Section, id: str) -> web.Response:
    try:
        cancelled = await delivery_cancellation.cancel_delivery(section.caller, None, id)
    except RequestError as error:
        return await show_delivery(section, id, error)
    path = f"{section.path}/deliveries/{cancelled.delivery_id}"
    return section.context.renderer.redirect(path, done="delivery_cancelled")


@pages("POST", "/{id}/retry")
async def retry_delivery(section: Section, id: str) -> web.Response:
    if not isinstance(section, PaymentSection):
        raise NotFoundError("page")
    try:
        delivery = await deliveries.get_delivery(section.caller, id)
        request = resend.RetryRequest(id)
        await resend.retry_delivery(section.caller, section.owner_id, delivery.endpoint_id, request)
    except RequestError as error:
        return await show_delivery(section, id, error)
    return redirect_to_result(section, delivery, "retry")


def redirect_to_result(section: Section, delivery: deliveries.DeliveryDetail, action: Action) -> web.Response:
    """Redirect to the page of `delivery`, which shows the result of the next attempt once it is known."""
    path = f"{section.path}/deliveries/{delivery.id}"
    return redirect_to_outcome(section.context, path, action, delivery.id, len(delivery.attempts))
