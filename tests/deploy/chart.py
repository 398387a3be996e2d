"""Renders the Helm chart and inspects the resulting resources."""

import json

import yaml

from tests.deploy.tools import ROOT, get_tool_path, run_command

CHART = ROOT / "deploy/helm/tidings"
EXAMPLES = sorted(path.name.removesuffix("-values.yaml") for path in (CHART / "ci").iterdir())


def get_example_path(name):
    return CHART / "ci" / f"{name}-values.yaml"


def render_chart(base="minimal", *options, release="tidings", **values):
    """Returns the resources rendered from the example `base`, overridden by `values`."""
    command = [get_tool_path("helm"), "template", release, CHART, "-f", get_example_path(base), "-f", "-"]
    output = run_command(*command, *options, input=json.dumps(values))
    return [resource for resource in yaml.safe_load_all(output) if resource]


def filter_by_kind(resources, *kinds):
    return [resource for resource in resources if resource["kind"] in kinds]


def get_pod_templates(resources):
    """Returns each pod template, by role."""
    templates = [
        workload["spec"]["template"]
        for workload in filter_by_kind(resources, "Deployment", "StatefulSet", "Job")
    ]
    return {template["metadata"]["labels"]["app.kubernetes.io/component"]: template for template in templates}


def build_pod_environ(pod, secrets, root):
    """Returns the container's environment as the kubelet sets it, and creates its volumes under `root`."""
    [container] = pod["spec"]["containers"]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    for mount in container["volumeMounts"]:
        directory = root / mount["mountPath"].lstrip("/")
        directory.mkdir(parents=True)
        for source in volumes[mount["name"]].get("projected", {}).get("sources", ()):
            for item in source["secret"]["items"]:
                (directory / item["path"]).write_text(secrets[source["secret"]["name"]][item["key"]])
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])

    def resolve_value(variable):
        if "valueFrom" in variable:
            source = variable["valueFrom"]["secretKeyRef"]
            return secrets[source["name"]][source["key"]]
        text = variable["value"].replace("$$", "$")
        return f"{root}{text}" if text.startswith(mounts) else text

    return {variable["name"]: resolve_value(variable) for variable in container["env"]}
