"""Builds the API responses that describe a delivery's attempts."""

from collections.abc import Sequence
from typing import Annotated

import asyncpg
from msgspec import UNSET, Meta, UnsetType

from tidings.control.auth.principals import Caller
from tidings.control.history.bodies import BodyRenderer
from tidings.control.models import Response
from tidings.core import clock
from tidings.core.events import Event, Trigger
from tidings.kinds.registry import KINDS


class AttemptView(Response):
    at: str
    trigger: Trigger
    status: int | None
    error: str | None
    duration_ms: int
    peer: str | None
    response_body: Annotated[
        str | UnsetType | None,
        Meta(description="Only for messages: the first KiB of a failed attempt's response, without secrets."),
    ] = UNSET
    body: Annotated[
        str | UnsetType,
        Meta(description="Present only if this attempt's body differs from the delivery's `body`."),
    ] = UNSET


def build_attempt_view(row: asyncpg.Record, event: Event) -> AttemptView:
    at = clock.format_rfc3339(row["at"])
    # `row["trigger"]` is what started the original delivery or the redelivery that this attempt belongs to.
    # Report it only for attempt number 1, and report the later attempts as retries.
    trigger: Trigger = row["trigger"] if row["number"] == 1 else "retry"
    response_body = row["response_body"] if KINDS[event.kind].stores_response_bodies else UNSET
    return AttemptView(
        at, trigger, row["status"], row["error"], row["duration_ms"], row["peer"], response_body
    )


async def describe_attempts(
    renderer: BodyRenderer,
    rows: Sequence[asyncpg.Record],
    event: Event,
    internal_id: str,
    current_format: str | None,
) -> tuple[list[AttemptView], str]:
    """Return the views of one delivery's attempt `rows`, and the body of its last attempt.

    If `rows` is empty, return the next attempt's body, rendered in `current_format`.
    """
    last_format = rows[-1]["format"] if rows else current_format
    formats = {last_format, *(row["format"] for row in rows)}
    bodies = {name: await renderer.render_body(event, internal_id, name) for name in formats}
    views = [build_attempt_view(row, event) for row in rows]
    for view, row in zip(views, rows, strict=True):
        if bodies[row["format"]] != bodies[last_format]:
            view.body = bodies[row["format"]]
    return views, bodies[last_format]


def hide_exempt_responses(
    caller: Caller, views: Sequence[AttemptView], rows: Sequence[asyncpg.Record]
) -> None:
    """Clear `response_body` in the attempts to egress-exempt hosts, which can be internal services.

    Nothing is cleared for an operator, or if `show_exempt_responses` is set.
    """
    if caller.is_operator or caller.runtime.settings.show_exempt_responses:
        return
    for view, row in zip(views, rows, strict=True):
        if row["is_exempt_host"] and view.response_body:
            view.response_body = None
