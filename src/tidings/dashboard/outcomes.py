"""The notice that shows the progress and the result of a test ping, a retry or a resend."""

from typing import Annotated, Literal, NamedTuple
from uuid import UUID

from aiohttp import web
from msgspec import Meta

from tidings.control.history import deliveries
from tidings.control.history.deliveries import DeliveryDetail
from tidings.control.models import Query
from tidings.core.errors import NotFoundError
from tidings.core.reasons import describe_reason
from tidings.dashboard.context import RequestContext
from tidings.dashboard.formatting import format_http_status

Action = Literal["ping", "retry", "resend"]
_ACTION_LABELS = {"ping": "Test ping", "retry": "Retry", "resend": "Resend"}


class OutcomeQuery(Query):
    awaited: Action | None = None
    delivery: UUID | None = None
    attempt: Annotated[int, Meta(ge=0)] = 0  # the index of the awaited attempt in `DeliveryDetail.attempts`


class Outcome(NamedTuple):
    css_class: str
    text: str
    is_final: bool = True


def redirect_to_outcome(
    context: RequestContext, path: str, action: Action, delivery_id: str, attempt_index: int = 0
) -> web.Response:
    return context.renderer.redirect(path, awaited=action, delivery=delivery_id, attempt=str(attempt_index))


async def load_outcome(context: RequestContext) -> Outcome | None:
    """Return the outcome of the action in the query parameter `awaited`, or None if there is no action."""
    query = context.parse_query(OutcomeQuery)
    if not (query.awaited and query.delivery):
        return None
    try:
        delivery = await deliveries.get_delivery(context.caller, str(query.delivery))
    except NotFoundError:  # history does not have a test event's delivery yet
        delivery = None
    return describe_outcome(query.awaited, delivery, query.attempt)


def describe_outcome(action: Action, delivery: DeliveryDetail | None, attempt_index: int) -> Outcome:
    label = _ACTION_LABELS[action]
    if delivery and attempt_index < len(delivery.attempts):
        attempt = delivery.attempts[attempt_index]
        result = format_http_status(attempt.status) if attempt.status else (attempt.error or "").rstrip(".")
        if 200 <= (attempt.status or 0) < 300:
            return Outcome("good", f"{label} succeeded: {result}.")
        return Outcome("bad", f"{label} failed: {result}.")
    if delivery and delivery.hold_reason:
        return Outcome("warn", f"{label} is waiting. {describe_reason(delivery.hold_reason)}", is_final=False)
    if delivery and action == "ping" and delivery.reason:
        return Outcome("warn", f"{label} wasn't sent. {describe_reason(delivery.reason)}")
    if delivery and delivery.delivery_status == "disabled":
        return Outcome("warn", f"{label} wasn't sent. {describe_reason('endpoint_disabled')}")
    return Outcome("busy", f"{label} queued. Its result appears here in a moment.", is_final=False)
