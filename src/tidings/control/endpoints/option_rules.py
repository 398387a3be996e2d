"""Builds the options that an endpoint is saved with. Creating, editing and importing all use this module."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from tidings.core.clock import DAY_MS, SECOND_MS
from tidings.core.endpoint_options import OPTION_FIELDS, EndpointOptions
from tidings.core.errors import RequestError
from tidings.core.kind import Kind
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.messages.secrets import check_signature_option

DEFAULT_OPTIONS = EndpointOptions()


def pop_option_values(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove the options from `fields`, and return them by name."""
    return {name: fields.pop(name) for name in OPTION_FIELDS if name in fields}


def build_options(
    kind: Kind, values: Mapping[str, Any], saved: EndpointOptions = DEFAULT_OPTIONS
) -> EndpointOptions:
    """Return `saved` with `values` applied. Raises `RequestError` for an invalid combination."""
    options = replace(saved, **values)
    if options.filter == "{}":
        options = replace(options, filter=None)
    _ = options.compiled_filter, options.compiled_template  # compiling validates them
    _check_retry_delays(options)
    check_signature_option(options)
    if options.batch and not kind.keeps_event_id(options):
        id_path = ".".join(kind.id_path)
        raise RequestError(
            "INVALID_REQUEST",
            "With `batch`, each item must have its event's id, so that a receiver can drop repeats. This"
            f" `format` or `template` omits it: use a `template` that has `{{{{{id_path}}}}}`.",
        )
    return options


def _check_retry_delays(options: EndpointOptions) -> None:
    max_seconds = MESSAGES.ttl_ms // SECOND_MS
    if not sum(options.retry_delays or ()) <= max_seconds:
        raise RequestError(
            "INVALID_REQUEST",
            f"`retryDelays` must total at most {max_seconds:,} seconds, because a delivery expires after"
            f" {MESSAGES.ttl_ms // DAY_MS} days.",
        )
