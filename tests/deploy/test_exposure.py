"""Which of the API's two ports each Service and the ingress reach."""

import pytest

from tests.deploy.chart import (
    CHART,
    build_pod_environ,
    filter_by_kind,
    get_example_path,
    get_pod_templates,
    render_chart,
)
from tests.deploy.test_chart import SECRETS
from tests.deploy.tools import get_tool_path, run_command
from tidings.settings import read_settings


@pytest.mark.parametrize("expose_operator", [False, True])
@pytest.mark.parametrize("service_type", ["ClusterIP", "NodePort", "LoadBalancer"])
def test_external_traffic_reaches_the_private_port_only_with_expose_operator(
    service_type, expose_operator, tmp_path
):
    values = {"exposeOperator": True} if expose_operator else {}
    resources = render_chart("production", service={"type": service_type}, **values)
    pod = get_pod_templates(resources)["api"]
    [container] = pod["spec"]["containers"]
    container_ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    services = {
        service["metadata"]["name"]: service["spec"] for service in filter_by_kind(resources, "Service")
    }
    settings = read_settings(build_pod_environ(pod, SECRETS, tmp_path))
    private_port, public_port = settings.address[1], settings.public_address[1]
    expected_port = private_port if expose_operator else public_port

    def get_target_ports(name):
        assert services[name]["selector"].items() <= pod["metadata"]["labels"].items()
        return {port["name"]: container_ports[port["targetPort"]] for port in services[name]["ports"]}

    [ingress] = filter_by_kind(resources, "Ingress")
    backends = [path["backend"]["service"] for path in ingress["spec"]["rules"][0]["http"]["paths"]]
    assert {get_target_ports(backend["name"])[backend["port"]["name"]] for backend in backends} == {
        expected_port
    }
    assert {name: spec.get("type", "ClusterIP") for name, spec in services.items()} == {
        "tidings-api": service_type,
        "tidings-internal": "ClusterIP",
        "tidings-metrics": "ClusterIP",
    }
    assert get_target_ports("tidings-api") == (
        {"http": private_port, "public": public_port}
        if service_type == "ClusterIP"
        else {"http": expected_port}
    )
    assert (
        get_target_ports("tidings-internal") == get_target_ports("tidings-metrics") == {"http": private_port}
    )
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert container_ports[container[probe]["httpGet"]["port"]] == private_port
    assert settings.base_url == "https://webhooks.example.com"
    assert settings.operator_base_url == (settings.base_url if expose_operator else "http://127.0.0.1:8080")


def test_every_role_accepts_its_settings_with_an_operator_url(tmp_path):
    pods = get_pod_templates(render_chart(settings={"operatorUrl": "https://hooks.internal"}))
    urls = {
        role: read_settings(build_pod_environ(pod, SECRETS, tmp_path / role)).operator_url
        for role, pod in pods.items()
    }

    assert urls == dict.fromkeys(pods) | {"api": "https://hooks.internal"}


@pytest.mark.parametrize("expose_operator", [False, True])
def test_the_notes_say_how_the_operator_connects(expose_operator):
    command = [get_tool_path("helm"), "install", "tidings", CHART, "--dry-run=client", "--namespace=hooks"]
    output = run_command(
        *command, "-f", get_example_path("production"), f"--set=exposeOperator={expose_operator}"
    )
    notes = output.partition("\nNOTES:\n")[2]

    assert "http://tidings-internal.hooks:80 " in notes
    assert ("exposeOperator is set" in notes) is expose_operator
    assert ("port-forward deploy/tidings-api 8080" in notes) is not expose_operator
