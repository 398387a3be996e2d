"""`tidings topics`."""

import os

import click

from tidings import settings
from tidings.cli.runner import json_option, print_json, run_async
from tidings.core.errors import TidingsError
from tidings.core.partition_growth import DEFAULT_PARTITION_COUNT
from tidings.supervisor import ROLES

ACL_ROLES = (*ROLES, "migrate", "operator")


def _read_stored_source_topics() -> list[str]:
    """Return the topics of the stored sources. If the database cannot be read, warn and return []."""
    if not os.environ.get("TIDINGS_DATABASE_URL"):
        return []
    from tidings.control.sources.provisioning import list_source_topics

    try:
        return run_async(list_source_topics(settings.read_settings()))
    except TidingsError as error:
        click.echo(f"Warning: the topics of existing sources are omitted. {error}", err=True)
        return []


@click.command()
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["acl", "iam", "strimzi"]),
    help="The output format. Default: a table.",
)
@click.option("--user", help="The Kafka user; by default TIDINGS_KAFKA_USERNAME, or else the topic prefix.")
@click.option(
    "--role",
    "roles",
    type=click.Choice(ACL_ROLES),
    multiple=True,
    help="Print only this role's ACLs. May be repeated. `operator` covers the other CLI commands.",
)
@click.option(
    "--source-topic",
    "extra_source_topics",
    metavar="TOPIC",
    multiple=True,
    help="Add the ACLs for a source of this topic. May be repeated.",
)
@click.option("--cluster", default="kafka", show_default=True, help="The name of Strimzi's Kafka resource.")
@click.option("--cluster-arn", default="", help="The ARN of the Amazon MSK cluster, for `--format iam`.")
@json_option
def topics(
    output_format: str | None,
    user: str | None,
    roles: tuple[str, ...],
    extra_source_topics: tuple[str, ...],
    cluster: str,
    cluster_arn: str,
    as_json: bool,
) -> None:
    """Print the topics and ACLs that Tidings needs.

    Works offline. Reads TIDINGS_TOPIC_PREFIX, TIDINGS_PARTITIONS and TIDINGS_REPLICATION. If
    TIDINGS_DATABASE_URL is set, it also includes the topics of the existing sources.

    \b
    Examples:
      tidings topics --format acl > acls.sh
      tidings topics --format acl --role sender --user tidings-sender
      tidings topics --format acl --source-topic orders
      tidings topics --format iam --cluster-arn "$MSK_CLUSTER_ARN" > policy.json
      tidings topics --format strimzi --cluster my-cluster | kubectl apply -f -
    """
    from tidings.cli.output.console import print_table
    from tidings.control.installation.iam_policy import build_iam_policy, is_cluster_arn
    from tidings.control.installation.topics import (
        build_provisioning_plan,
        build_strimzi_resources,
        format_acl_script,
        format_yaml,
    )
    from tidings.control.sources.definition import check_topic_name

    if output_format == "iam" and not is_cluster_arn(cluster_arn):
        raise click.UsageError(
            "--format iam needs --cluster-arn arn:aws:kafka:REGION:ACCOUNT:cluster/NAME/UUID."
        )
    if cluster_arn and output_format != "iam":
        raise click.UsageError("--cluster-arn needs --format iam.")
    prefix = settings.read_setting("topic_prefix")
    for topic in extra_source_topics:
        check_topic_name(prefix, topic)
    source_topics = sorted({*extra_source_topics, *_read_stored_source_topics()})
    provisioning_plan = build_provisioning_plan(
        prefix=prefix,
        partitions=settings.read_setting("partitions") or DEFAULT_PARTITION_COUNT,
        replicas=settings.read_setting("replication") or 3,
        user=user or settings.read_setting("kafka_username") or prefix,
        roles=roles or ACL_ROLES,
        source_topics=source_topics,
    )
    if output_format == "strimzi":
        authentication = (
            "tls" if settings.read_setting("kafka_security_protocol") == "SSL" else "scram-sha-512"
        )
        resources = build_strimzi_resources(provisioning_plan, cluster, authentication)
        if as_json:
            print_json({"apiVersion": "v1", "kind": "List", "items": resources})
        else:
            click.echo(format_yaml(resources))
    elif output_format == "iam":
        print_json(build_iam_policy(provisioning_plan.acls, cluster_arn))
    elif as_json:
        print_json(
            {
                "user": provisioning_plan.user,
                "topics": provisioning_plan.topics,
                "acls": [acl._asdict() for acl in provisioning_plan.acls],
            }
        )
    elif output_format == "acl":
        click.echo(format_acl_script(provisioning_plan))
    else:
        print_table(
            ("Topic", "Partitions", "Contents"),
            [(topic.name, topic.partitions, topic.about) for topic in provisioning_plan.topics]
            + [(topic, None, "A source's topic, which is only read.") for topic in source_topics],
        )


COMMANDS = (topics,)
