"""Previews unsaved endpoint options on one of the owner's recent events. Nothing is sent or stored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tidings.control.auth.principals import Caller
from tidings.control.endpoints.option_rules import build_options
from tidings.core import clock
from tidings.core.config import Config, Endpoint
from tidings.core.errors import RequestError
from tidings.core.events import Event
from tidings.core.filter_operators import StepLimitError
from tidings.core.filters import Document
from tidings.core.templates import OutputLimitError
from tidings.kinds.messages.event_types import matches_type
from tidings.kinds.registry import KINDS
from tidings.storage import history_reader, recent_events
from tidings.storage.endpoints import Scope

PREVIEWED_OPTIONS = "format", "filter", "template"


class Preview(NamedTuple):
    type: str
    at: str
    is_sample: bool  # True if no recent event was found, and a test event was used
    has_filter: bool
    failed_condition: str | None  # the path of the filter condition that failed; None if the event matches
    default_body: str
    body: str


async def preview_options(
    caller: Caller, scope: Scope, types: frozenset[str] | None, values: Mapping[str, Any]
) -> Preview:
    """Apply the options in `values` to the latest event of `scope.owner` whose type matches `types`.

    If no recent event matches, a test event is used. Raises `RequestError` if an option is invalid, or if
    the event makes the filter exceed its step limit or the template exceed its output limit.
    """
    await caller.require_owner(scope.owner, "webhooks:read", kind=scope.kind)
    kind, config = KINDS[scope.kind], await caller.get_config()
    options = build_options(kind, values)
    recent_event = await _find_recent_event(caller, scope, types, config)
    event = recent_event or kind.build_test_event(_build_sample_endpoint(scope), config, clock.get_time_ms())
    try:
        return Preview(
            event.type,
            clock.format_rfc3339(event.log_append_time),
            is_sample=recent_event is None,
            has_filter=options.filter is not None,
            failed_condition=options.compiled_filter.find_mismatch(Document(event.body)),
            default_body=bytes(event.body).decode(),
            body=kind.render_body(event, options).decode(),
        )
    except (StepLimitError, OutputLimitError) as error:
        raise RequestError("INVALID_REQUEST", str(error)) from None


async def _find_recent_event(
    caller: Caller, scope: Scope, types: frozenset[str] | None, config: Config
) -> Event | None:
    pool = caller.runtime.pool
    for event_id, event_type in await recent_events.list_latest_by_type(pool, scope.kind, scope.owner):
        event = await history_reader.get_event(pool, event_id) if matches_type(types, event_type) else None
        if event and not (config.markers.is_erased(event) or config.markers.is_cancelled(event)):
            return event
    return None


def _build_sample_endpoint(scope: Scope) -> Endpoint:
    id_ = "00000000-0000-0000-0000-000000000000"
    return Endpoint(
        internal_id=id_,
        id=id_,
        kind=scope.kind,
        owner=scope.owner,
        url="",
        origin="",
        encrypted_credentials=b"",
    )
