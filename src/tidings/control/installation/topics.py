"""`tidings topics`: the topics and ACLs to provision, computed without connecting to Kafka or PostgreSQL."""

import re
import shlex
from collections.abc import Collection
from typing import Any

import yaml
from msgspec import Struct

from tidings.kafka.acls import Acl, get_required_acls, get_source_acls
from tidings.kafka.topology import load_topics

STRIMZI_API_VERSION = "kafka.strimzi.io/v1"


class PlannedTopic(Struct):
    name: str
    about: str
    partitions: int
    replicas: int
    config: dict[str, str]


class ProvisioningPlan(Struct):
    user: str
    topics: list[PlannedTopic]
    acls: list[Acl]


def build_provisioning_plan(
    *,
    prefix: str,
    partitions: int,
    replicas: int,
    user: str,
    roles: Collection[str],
    source_topics: Collection[str] = (),
) -> ProvisioningPlan:
    planned_topics = [
        PlannedTopic(
            f"{prefix}.{name}",
            topic.about,
            topic.partitions or partitions,
            replicas,
            topic.build_config(replicas),
        )
        for name, topic in load_topics().items()
    ]
    acls = get_required_acls(prefix, roles) + get_source_acls(prefix, roles, source_topics)
    return ProvisioningPlan(user, planned_topics, _merge_acls(acls))


def _merge_acls(acls: list[Acl]) -> list[Acl]:
    """Return one ACL for each resource, with the union of its operations."""
    operations: dict[tuple[str, str], dict[str, None]] = {}
    for acl in acls:
        operations.setdefault((acl.resource, acl.name), {}).update(dict.fromkeys(acl.operations))
    return [Acl(*resource, list(names)) for resource, names in operations.items()]


def format_acl_script(plan: ProvisioningPlan) -> str:
    """Return a shell script that grants `plan.acls`. The script passes its arguments to `kafka-acls.sh`."""
    lines = [
        "# Run as: sh THIS_FILE --bootstrap-server HOST:PORT --command-config admin.properties",
        "set -e",
    ]
    for acl in plan.acls:
        arguments = ["--add", "--allow-principal", f"User:{plan.user}", f"--{acl.resource}", acl.name]
        arguments += [argument for operation in acl.operations for argument in ("--operation", operation)]
        lines.append(f'kafka-acls.sh "$@" {shlex.join(arguments)}')
    return "\n".join(lines)


def build_strimzi_resources(
    plan: ProvisioningPlan, cluster: str, authentication: str
) -> list[dict[str, Any]]:
    def build_resource(kind: str, name: str, **spec: Any) -> dict[str, Any]:
        metadata = {"name": _to_resource_name(name), "labels": {"strimzi.io/cluster": cluster}}
        return {"apiVersion": STRIMZI_API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}

    rules = [
        {
            "resource": {"type": resource_type, "name": name, "patternType": "literal"},
            "operations": operations,
        }
        for resource_type, name, operations in plan.acls
    ]
    return [
        *(
            build_resource(
                "KafkaTopic",
                topic.name,
                topicName=topic.name,
                partitions=topic.partitions,
                replicas=topic.replicas,
                config=topic.config,
            )
            for topic in plan.topics
        ),
        build_resource(
            "KafkaUser",
            plan.user,
            authentication={"type": authentication},
            authorization={"type": "simple", "acls": rules},
        ),
    ]


def _to_resource_name(name: str) -> str:
    """Convert a Kafka topic or user name to a valid Kubernetes resource name."""
    labels = re.sub(r"[^a-z0-9.]", "-", name.lower()).split(".")
    return ".".join(label.strip("-") for label in labels if label.strip("-"))


class _KubernetesDumper(yaml.SafeDumper):  # type: ignore[misc]
    """Quotes strings such as `y` and `1e3`. Kubernetes would parse them as other types if unquoted."""


_KubernetesDumper.add_implicit_resolver("!ambiguous", re.compile(r"([yYnN]|[-+.]?\d.*)$"), None)


def format_yaml(resources: list[dict[str, Any]]) -> str:
    """Return one YAML document for each resource, with no final newline."""
    return str(yaml.dump_all(resources, Dumper=_KubernetesDumper, sort_keys=False)).rstrip("\n")
