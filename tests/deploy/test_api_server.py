"""A real Kubernetes API server accepts the chart. It has no nodes, so no pod runs."""

import json
import secrets
import ssl
from contextlib import ExitStack, suppress

import aiohttp
import pytest

from tests.deploy.chart import CHART, EXAMPLES, get_example_path, get_pod_templates, render_chart
from tests.deploy.tools import get_tool_path, run_command
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.local.certificates import LocalCA
from tidings.local.ports import LOOPBACK, find_free_port
from tidings.local.servers.process import Process
from tidings.local.servers.steps import run_steps

pytestmark = pytest.mark.slow

CUSTOM_RESOURCE_KINDS = {
    "keda.sh/v1alpha1": ["ScaledObject", "TriggerAuthentication"],
    "monitoring.coreos.com/v1": ["ServiceMonitor", "PrometheusRule"],
    "kafka.strimzi.io/v1": ["KafkaTopic", "KafkaUser"],
}


class Cluster:
    def __init__(self, session, kubeconfig):
        self.session, self.kubeconfig = session, kubeconfig

    async def is_available(self, path):
        with suppress(aiohttp.ClientError):
            async with self.session.get(path) as response:
                return response.status == 200

    async def create_resource(self, path, body, **query):
        async with self.session.post(
            path, json=body, params={"fieldValidation": "Strict", **query}
        ) as response:
            assert response.status == 201, await response.text()
            assert "Warning" not in response.headers, response.headers["Warning"]

    async def create_restricted_namespace(self):
        name = make_unique_id("ns").replace("_", "-")
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        await self.create_resource("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        await self.create_resource(
            f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}}
        )
        return name

    async def define_custom_resource(self, api, kind):
        """Creates a CustomResourceDefinition for `kind` that accepts any content."""
        (group, version), plural = api.split("/"), f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        await self.create_resource("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
        await wait_until(lambda: self.is_available(f"/apis/{api}/{plural}"))

    def run_helm(self, *arguments):
        return run_command(get_tool_path("helm"), "--kubeconfig", self.kubeconfig, *arguments)


def start_servers(stack, directory, ca, port, token):
    def start_server(name, ready, options):
        process = Process(name, directory / f"{name}.log")
        stack.callback(process.stop)
        flags = (f"--{flag}={value}" for flag, value in options.items())
        run_steps(process.start_server([get_tool_path(name), *flags], ready=ready, cwd=directory))

    etcd, peer, pem = (
        f"http://{LOOPBACK}:{find_free_port()}",
        f"http://{LOOPBACK}:{find_free_port()}",
        ca.issue_certificate(),
    )
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    etcd_options = {
        "listen-client-urls": etcd,
        "advertise-client-urls": etcd,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    api_options = {
        "etcd-servers": etcd,
        "bind-address": LOOPBACK,
        "advertise-address": LOOPBACK,
        "endpoint-reconciler-type": "none",  # the default reconciler rejects a loopback address
        "secure-port": port,
        "tls-cert-file": pem,
        "tls-private-key-file": pem,
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": pem,
        "service-account-signing-key-file": pem,
        "service-cluster-ip-range": "10.96.0.0/24",
    }
    start_server("etcd", "ready to serve client requests", etcd_options)
    start_server("kube-apiserver", "Serving securely", api_options)


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    directory, port, token = tmp_path_factory.mktemp("kubernetes"), find_free_port(), secrets.token_hex()
    ca, url = LocalCA(directory), f"https://{LOOPBACK}:{port}"
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(ca.ca_file)}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
    with ExitStack() as stack:
        start_servers(stack, directory, ca, port, token)
        async with aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca.ca_file)),
            headers={"Authorization": f"Bearer {token}"},
        ) as session:
            test_cluster = Cluster(session, directory / "kubeconfig")
            await wait_until(lambda: test_cluster.is_available("/readyz"), interval=0.2)
            for api, kinds in CUSTOM_RESOURCE_KINDS.items():
                for kind in kinds:
                    await test_cluster.define_custom_resource(api, kind)
            yield test_cluster


@pytest.mark.parametrize("name", EXAMPLES)
async def test_the_chart_installs_upgrades_and_uninstalls(cluster, name):
    namespace = await cluster.create_restricted_namespace()
    release = "a-release.with-the-longest-name-that-helm-lets-us-use"
    # A hook's Job would never finish here, so the hooks are created separately.
    for hook in render_chart(name, "--is-upgrade", "--namespace", namespace, release=release):
        if "helm.sh/hook" in hook["metadata"].get("annotations", {}):
            plural = {"Job": "jobs", "NetworkPolicy": "networkpolicies"}[hook["kind"]]
            await cluster.create_resource(f"/apis/{hook['apiVersion']}/namespaces/{namespace}/{plural}", hook)
    common_arguments = [release, CHART, "--namespace", namespace, "-f", get_example_path(name), "--no-hooks"]
    assert "STATUS: deployed" in cluster.run_helm("install", *common_arguments)
    assert "REVISION: 2" in cluster.run_helm("upgrade", *common_arguments, "--set", "image.tag=next")
    cluster.run_helm("uninstall", release, "--namespace", namespace)
    async with cluster.session.get(
        f"/apis/kafka.strimzi.io/v1/namespaces/{namespace}/kafkatopics"
    ) as response:
        assert bool((await response.json())["items"]) == (name == "strimzi")


@pytest.mark.parametrize("name", EXAMPLES)
async def test_every_pod_meets_the_restricted_security_level(cluster, name):
    path = f"/api/v1/namespaces/{await cluster.create_restricted_namespace()}/pods"
    for role, pod in get_pod_templates(render_chart(name)).items():
        pod["metadata"]["name"] = role
        await cluster.create_resource(path, pod, dryRun="All")
        security = pod["spec"]["containers"][0]["securityContext"]
        assert security["readOnlyRootFilesystem"]
        security["allowPrivilegeEscalation"] = True  # verifies that the level is enforced
        with pytest.raises(AssertionError, match="violates PodSecurity"):
            await cluster.create_resource(path, pod, dryRun="All")
