"""Enables OpenTelemetry tracing if the OTEL_* variables configure it. Otherwise the SDK is not imported."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tidings.core.errors import ConfigurationError

if TYPE_CHECKING:
    from tidings.telemetry.otel import Tracer

TRACEPARENT_HEADER = "traceparent"  # the W3C Trace Context header, in HTTP and in Kafka

_DISABLE_HINT = "To run without tracing, set OTEL_SDK_DISABLED=true."

tracer: Tracer | None = None  # None while tracing is off
propagated_headers: tuple[str, ...] = ()  # the tracing headers to copy when a Kafka record is republished


def find_enabling_variable(environ: Mapping[str, str]) -> str | None:
    """Return the name of the variable that turns tracing on, or None if tracing is off.

    Raises ConfigurationError if the variables select an unsupported exporter, protocol or URL scheme.
    """
    values = {name: value.strip().lower() for name, value in environ.items() if value.strip()}

    def find_first_set(*names: str) -> str | None:
        return next((name for name in names if name in values), None)

    exporter = values.get("OTEL_TRACES_EXPORTER", "otlp")
    endpoint_name = find_first_set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    enabling_name = endpoint_name or find_first_set("OTEL_TRACES_EXPORTER")
    if not enabling_name or exporter == "none" or values.get("OTEL_SDK_DISABLED") == "true":
        return None
    if exporter != "otlp":
        raise ConfigurationError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporter!r}.")
    protocol_name = find_first_set("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol_name and values[protocol_name] != "http/protobuf":
        raise ConfigurationError(
            f"{protocol_name} must be http/protobuf, which a collector serves on port 4318,"
            f" not {values[protocol_name]!r}. {_DISABLE_HINT}"
        )
    if endpoint_name and not values[endpoint_name].startswith(("http://", "https://")):
        raise ConfigurationError(f"{endpoint_name} must begin with http:// or https://. {_DISABLE_HINT}")
    return enabling_name


def start_tracing(role: str) -> None:
    """Set `tracer` if the environment turns tracing on.

    Raises ConfigurationError if an OTEL_* variable is invalid, or if the `tracing` extra is not installed.
    """
    global tracer, propagated_headers
    if not (enabling_name := find_enabling_variable(os.environ)):
        return
    try:
        from tidings.telemetry.otel import create_tracer
    except ImportError:
        raise ConfigurationError(
            f"{enabling_name} needs the `tracing` extra, `tidings[tracing]`:"
            f" run `pip install '.[tracing]'` in Tidings' source. {_DISABLE_HINT}"
        ) from None
    tracer, propagated_headers = create_tracer(role), (TRACEPARENT_HEADER,)


def stop_tracing() -> None:
    """Export the buffered spans, within a short timeout."""
    if tracer:
        tracer.shut_down()
