"""`tidings migrate`, `run` and `rekey`."""

import click

from tidings.cli.runner import json_option, print_json, run_async, run_with_runtime
from tidings.cli.settings import load_settings
from tidings.core.json_text import sanitize_text
from tidings.supervisor import ROLES


@click.command()
@click.option(
    "--input-topics-only",
    is_flag=True,
    help="Add partitions only to the input topics, so that producers move their keys before a growth.",
)
@json_option
def migrate(input_topics_only: bool, as_json: bool) -> None:
    """Create or upgrade the tables and topics.

    Safe to repeat, and to run concurrently. After a database restore, this command also reapplies the
    erasures made since the backup. If TIDINGS_PARTITIONS exceeds the current partition count, the command
    adds partitions, and the running roles pause until it has finished.

    \b
    Examples:
      tidings migrate
      TIDINGS_PARTITIONS=16 tidings migrate
    """
    from tidings.control.installation.migrate import migrate_installation
    from tidings.growth.coordinator import grow_input_topics, grow_installation
    from tidings.telemetry import logs

    settings = load_settings()
    result = run_async(migrate_installation(settings))
    logs.configure_logging(settings.log_level, role="migrate")
    initial_count = result.partitions
    if input_topics_only:
        run_async(grow_input_topics(settings))
    else:
        result.partitions = run_async(grow_installation(settings))
    if as_json:
        print_json(result)
        return
    if result.migrations or result.topics:
        click.echo(f"Migrations applied: {len(result.migrations)}. Topics created: {len(result.topics)}.")
    if input_topics_only:
        click.echo(
            f"The input topics have at least {settings.partitions} partitions."
            " Once producers use them, run `tidings migrate` without --input-topics-only."
        )
    elif result.partitions != initial_count:
        click.echo(f"Partitions raised from {initial_count} to {result.partitions}.")
    elif not (result.migrations or result.topics):
        click.echo("Tables and topics are up to date.")
    for endpoint in result.held_endpoints:
        lost = " and ".join(endpoint.lost_credentials)
        click.echo(
            sanitize_text(f"Held: the endpoint {endpoint.id} of {endpoint.owner} has lost its {lost}.")
        )
    for name in result.held_sources:
        click.echo(f"Held: the source {name} has lost its latest definition.")


@click.command()
@click.argument("roles", nargs=-1, type=click.Choice(ROLES), metavar="[ROLE]...")
def run(roles: tuple[str, ...]) -> None:
    """Run the given roles, restarting any process that exits.

    The roles are api, sequencer, fanout, sender, projector and housekeeper. By default every role runs, with
    one sender per core.

    \b
    Examples:
      tidings run
      tidings run sender
    """
    from tidings.settings import read_settings
    from tidings.supervisor.processes import supervise_workers
    from tidings.telemetry import logs

    # Do not use `load_settings`: it can return the settings of a running `tidings dev` stack, which already
    # has its own workers.
    settings = read_settings()
    logs.configure_logging(settings.log_level, role="supervisor")
    supervise_workers(settings, roles)


@click.command()
@json_option
def rekey(as_json: bool) -> None:
    """Encrypt every stored secret under the first master key.

    Every running process must already have that key in its TIDINGS_MASTER_KEY list. Safe to repeat.

    \b
    Example:
      TIDINGS_MASTER_KEY=$NEW,$OLD tidings rekey
    """
    from tidings.cli.output.console import show_progress
    from tidings.control.installation.rekey import rekey_secrets

    with show_progress() as on_progress:
        result = run_with_runtime(lambda runtime: rekey_secrets(runtime, on_progress))
    if as_json:
        print_json(result)
    else:
        click.echo(
            f"Re-encrypted {result.rekeyed:,} of {result.secrets:,} secrets. All now use the first key."
        )
        click.echo("Once every process lists that key first, remove the other keys from TIDINGS_MASTER_KEY.")


COMMANDS = (migrate, run, rekey)
