"""`tidings rebuild` and `erase`."""

from datetime import datetime

import click

from tidings.cli.options import id_option, require_exactly_one, time_option, yes_option
from tidings.cli.runner import json_option, print_json, run_with_runtime
from tidings.core import clock


@click.command()
@time_option("since", "Only events published since this time")
@yes_option
@json_option
def rebuild(since: datetime | None, yes: bool, as_json: bool) -> None:
    """Rebuild history from Kafka, while deliveries continue.

    A day is rebuilt only if Kafka still has all of its records. Nothing is sent, and erased data stays
    erased.

    \b
    Example:
      tidings rebuild --since 2d --yes
    """
    from tidings.cli.output.console import print_line, show_progress
    from tidings.control.installation.rebuild import rebuild_history

    since_ms = clock.from_datetime(since) if since else 0
    with show_progress() as on_progress:
        result = run_with_runtime(
            lambda runtime: rebuild_history(runtime, since_ms, apply=yes, on_progress=on_progress)
        )
    if as_json:
        print_json(result)
        return
    print_line(
        f"From {result.start} Kafka holds {result.events:,} events, {result.deliveries:,} deliveries"
        f" and {result.attempts:,} attempts."
    )
    if yes:
        print_line(
            f"History now matches Kafka. Rows removed: {result.removed:,}. Rows added: {result.added:,}."
        )
    else:
        print_line("This is a preview. Add --yes to rebuild history from Kafka.", "dim")


@click.command()
@id_option("organization", "An organization, with its projects, members and audit log.")
@id_option("project", "A project, with its endpoints and keys.")
@id_option("payment", "Only this payment of the project.")
@id_option("key", "Only the project's messages with this key.")
@id_option("actor", "The audit events of this actor, and that user's memberships and sessions.")
@yes_option
@json_option
def erase(yes: bool, as_json: bool, payment: str | None, key: str | None, **target_ids: str | None) -> None:
    """Permanently erase a tenant, payment, message key or actor.

    Cancels the target's deliveries and deletes its data. An erasure cannot be undone, not even by a rebuild
    or by restoring a backup.

    \b
    Examples:
      tidings erase --project prj_1 --payment pay_9
      tidings erase --project prj_1 --key customer_7
      tidings erase --organization org_1 --yes
    """
    require_exactly_one(**target_ids)
    if payment and key:
        raise click.UsageError("Specify --payment or --key, not both.")
    if (payment or key) and not target_ids["project"]:
        raise click.UsageError(f"--{'payment' if payment else 'key'} needs --project.")
    from tidings.cli.output.console import print_line, show_progress
    from tidings.control.erasure.plan import Target
    from tidings.control.erasure.service import erase_target

    with show_progress() as on_progress:
        result = run_with_runtime(
            lambda runtime: erase_target(
                runtime, Target(payment=payment, key=key, **target_ids), apply=yes, on_progress=on_progress
            )
        )
    if as_json:
        print_json(result)
        return
    verb = "Erased" if yes else "Would erase"
    print_line(f"{verb} the {result.scope}. Events: {result.events:,}. Endpoints: {result.endpoints:,}.")
    if not result.verified:
        print_line("Check the id: it is not in history, but some Kafka records are still unread.", "yellow")
    if len(result.payments) > 1:
        print_line(f"The erasure covers the whole composed payment: {', '.join(result.payments)}")
    if result.kafka_expires_at:
        print_line(f"Kafka's last copy expires by {result.kafka_expires_at}.")
    else:
        print_line("A topic has unlimited retention, so Kafka's copy never expires.", "yellow")
    print_line(
        f"Erasure {result.id}, covering records published up to {result.until}."
        if yes
        else "This is a preview. Add --yes to erase.",
        "dim",
    )


COMMANDS = (rebuild, erase)
