"""The chart's values for OpenTelemetry."""

from collections import defaultdict

import pytest

from tests.deploy.chart import build_pod_environ, get_pod_templates, render_chart
from tidings.supervisor.worker import TRACED_ROLES
from tidings.telemetry.tracing import find_enabling_variable

SECRETS = defaultdict(lambda: defaultdict(str), otlp={"headers": "key=secret"})
TRACING = {"endpoint": "http://collector:4318", "headersSecret": {"name": "otlp"}}


def test_only_the_roles_that_record_spans_get_the_collector_and_its_secret(tmp_path):
    resources = render_chart(tracing=TRACING, networkPolicy={"extraEgress": [{"ports": [{"port": 4318}]}]})
    for role, pod in get_pod_templates(resources).items():
        environ = build_pod_environ(pod, SECRETS, tmp_path / role)
        expected = ("OTEL_EXPORTER_OTLP_ENDPOINT", "key=secret") if role in TRACED_ROLES else (None, None)
        assert (find_enabling_variable(environ), environ.get("OTEL_EXPORTER_OTLP_HEADERS")) == expected


@pytest.mark.parametrize(
    ("tracing", "expected_error"),
    [(TRACING, "networkPolicy.extraEgress"), (TRACING | {"endpoint": ""}, "needs tracing.endpoint")],
)
def test_incomplete_values_are_rejected_with_their_name(tracing, expected_error):
    with pytest.raises(AssertionError, match=expected_error):
        render_chart(tracing=tracing)
