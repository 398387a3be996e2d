"""The variables that turn tracing on, the sampling defaults, and what the SDK may log."""

import os
import subprocess
import sys

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tidings.core.errors import ConfigurationError
from tidings.local.ports import find_free_port
from tidings.telemetry.otel import Tracer
from tidings.telemetry.tracing import find_enabling_variable

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


def run_python(program, **variables):
    environ = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, None),
        ({"OTEL_SERVICE_NAME": "a", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, None),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": " "}, None),
        (ENDPOINT, "OTEL_EXPORTER_OTLP_ENDPOINT"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "https://a/b"}, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, "OTEL_TRACES_EXPORTER"),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, None),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, None),
        (
            ENDPOINT
            | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            "OTEL_EXPORTER_OTLP_ENDPOINT",
        ),
    ],
)
def test_the_standard_variables_turn_tracing_on_and_off(environ, expected):
    assert find_enabling_variable(environ) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "collector:4318"),
    ],
)
def test_an_unsupported_value_names_its_variable(name, value):
    with pytest.raises(ConfigurationError, match=f"^{name} must"):
        find_enabling_variable(ENDPOINT | {name: value})


@pytest.mark.parametrize(("sampler", "is_traced"), [("", False), ("always_off", False), ("always_on", True)])
def test_only_an_explicit_sampler_starts_a_trace(monkeypatch, sampler, is_traced):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    tracer = Tracer(SimpleSpanProcessor(InMemorySpanExporter()), Resource({}))
    assert bool(tracer.start_span("a", "CONSUMER", None, {}, may_be_root=True)) == is_traced
    assert tracer.start_span("a", "CONSUMER", None, {}) is None


def test_no_role_imports_the_sdk_while_tracing_is_off_and_its_absence_names_the_extra():
    result = run_python("""
import importlib, os, sys
import tidings.supervisor.worker
from tidings.client.trace_context import get_trace_headers
from tidings.supervisor import ROLE_MODULES
from tidings.telemetry import tracing
for module in ROLE_MODULES.values():
    importlib.import_module(module)
tracing.start_tracing("sender")
print(tracing.tracer, get_trace_headers(), [name for name in sys.modules if name.startswith("opentelemetry")])
sys.modules["opentelemetry"] = None
os.environ["OTEL_TRACES_EXPORTER"] = "otlp"
tracing.start_tracing("sender")
""")
    assert result.stdout == "None {} []\n", result.stderr
    assert "ConfigurationError: OTEL_TRACES_EXPORTER needs the `tracing` extra" in result.stderr


def test_a_failed_export_logs_neither_the_collectors_path_nor_its_headers():
    result = run_python(
        """
import logging
from tidings.telemetry import tracing
logging.basicConfig()
tracing.start_tracing("sender")
tracing.tracer.start_span("a", "CLIENT", f"00-{'1' * 32}-{'1' * 16}-01", {}).end()
tracing.stop_tracing()
""",
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"http://127.0.0.1:{find_free_port()}/hidden",
        OTEL_EXPORTER_OTLP_HEADERS="key=hidden,hidden",
    )
    assert result.returncode == 0
    assert "ConnectionError" in result.stderr and "OTEL_EXPORTER_OTLP_HEADERS" in result.stderr
    assert "hidden" not in result.stderr
