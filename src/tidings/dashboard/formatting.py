"""Formats codes, statuses and times for pages. Most of the functions are Jinja filters."""

import re
from datetime import datetime
from http import HTTPStatus

import msgspec
from markupsafe import Markup, escape

from tidings.core import clock
from tidings.core.errors import RequestError
from tidings.core.reasons import describe_reason

# Confirmation messages, shown after an action. The `done` query parameter carries only the key, so a link
# cannot inject text.
FLASH_MESSAGES = {
    "saved": "Changes saved.",
    "on": "Turned on.",
    "off": "Turned off. Events aren't sent while it's off.",
    "deleted": "Deleted. Nothing more is sent to it.",
    "paused": "Paused. Deliveries wait until you resume.",
    "resumed": "Your pause is lifted.",
    "approved": "Origin approved.",
    "withdrawn": "Approval withdrawn.",
    "source_created": "Source added.",
    "source_deleted": "Source deleted. Its topic is no longer read.",
    "cancelled": "Replay cancelled.",
    "delivery_cancelled": "Delivery cancelled. No further request starts for it.",
}

TRIGGER_LABELS = {
    "event": "First attempt",
    "ping": "Test ping",
    "retry": "Automatic retry",
    "manual": "Manual retry",
    "replay": "Replay",
}

FORMAT_LABELS = {
    "svix": "Svix",
    "outpost": "Outpost",
    "outpost-standard": "Outpost, standard mode",
    "cloudevents": "CloudEvents",
}

# Replacements for error messages that are worded for API clients.
_ERROR_MESSAGES = {
    "VERSION_CONFLICT": "This webhook changed after you opened the page. Check it, then try again.",
    "SECRET_ALREADY_ISSUED": "This form has already been sent. If you didn't copy the secret, rotate it.",
    "OPERATOR_ONLY": "This page is for the operator. To open it, sign in with `tidings dashboard`.",
    "ROLE_REQUIRED": "Only Admins and Owners manage webhooks. Ask an Admin or Owner to make you an Admin.",
}


def format_error(error: RequestError) -> str:
    return _ERROR_MESSAGES.get(error.code, error.message)


def format_reason(code: str) -> Markup:
    return render_inline_code(describe_reason(code))


def format_http_status(code: int) -> str:
    try:
        return f"{code} {HTTPStatus(code).phrase}"
    except ValueError:
        return str(code)


def render_inline_code(text: str) -> Markup:
    """Escape `text` and wrap each span between backticks in `<code>`."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))  # noqa: S704 (escaped)


def format_json(value: msgspec.Raw) -> str | None:
    """Return `value` as indented JSON, or None if it is null. Numbers are copied verbatim."""
    text = msgspec.json.format(bytes(value)).decode()
    return None if text == "null" else text


def format_timestamp(timestamp: str | int) -> Markup:
    """Return a `<time>` element in UTC, which `script.js` converts to the browser's time zone."""
    rfc3339 = clock.format_rfc3339(timestamp) if isinstance(timestamp, int) else timestamp
    parsed_time = datetime.fromisoformat(rfc3339)
    return Markup('<time datetime="{0}" title="{0}">{1}</time>').format(
        rfc3339, f"{parsed_time:%b} {parsed_time.day}, {parsed_time:%H:%M:%S} UTC"
    )


def format_duration(milliseconds: float) -> str:
    for unit, unit_ms in (
        ("d", clock.DAY_MS),
        ("h", clock.HOUR_MS),
        ("min", clock.MINUTE_MS),
        ("s", clock.SECOND_MS),
    ):
        if milliseconds >= unit_ms:
            return f"{round(milliseconds / unit_ms, 1):g} {unit}"
    return f"{milliseconds:.0f} ms"


def pluralize(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
