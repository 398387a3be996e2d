"""`tidings move`."""

from typing import TYPE_CHECKING, Literal

import click

from tidings.cli.options import yes_option
from tidings.cli.runner import json_option, print_json, run_with_runtime

if TYPE_CHECKING:
    from tidings.move.cutover import MoveResult


@click.group()
def move() -> None:
    """Move the installation to another Kafka cluster.

    For a planned move, run `begin` with the old cluster's settings and `finish` with the new cluster's. If
    the old cluster is lost, run `failover`. Each command is safe to repeat after an interruption.

    \b
    Examples:
      TIDINGS_KAFKA_BROKERS=old:9092 tidings move begin
      TIDINGS_KAFKA_BROKERS=new:9092 tidings move finish
    """


@move.command()
@json_option
def begin(as_json: bool) -> None:
    """Pause all engine roles, and drain the old cluster.

    Stop the producers first. Deliveries that are not yet sent wait in PostgreSQL.

    \b
    Example:
      tidings move begin
    """
    from tidings.move.planned import begin_move

    result = run_with_runtime(begin_move, pool_size=8)
    if as_json:
        print_json(result)
    else:
        click.echo(f"The cluster {result.cluster_id} is drained.")
        click.echo("Run `tidings move finish` with the new cluster's settings.")


@move.command()
@click.option(
    "--sources",
    type=click.Choice(["earliest", "latest"]),
    help="Where sources start in the new cluster. Use `latest` for mirrored topics, otherwise `earliest`.",
)
@json_option
def finish(sources: Literal["earliest", "latest"] | None, as_json: bool) -> None:
    """Create the topics in the new cluster, and switch to it.

    \b
    Example:
      tidings move finish
    """
    from tidings.move.planned import finish_move

    _print_result(run_with_runtime(lambda runtime: finish_move(runtime, sources)), as_json)


@move.command()
@json_option
def cancel(as_json: bool) -> None:
    """Abandon a move, and let the roles continue on the old cluster.

    \b
    Example:
      tidings move cancel
    """
    from tidings.move.planned import cancel_move

    is_cancelled = run_with_runtime(cancel_move)
    if as_json:
        print_json({"cancelled": is_cancelled})
    else:
        click.echo("Cancelled. The roles continue on this cluster." if is_cancelled else "No move has begun.")


@move.command()
@yes_option
@json_option
def failover(yes: bool, as_json: bool) -> None:
    """Switch to a mirror or an empty cluster, after losing the old one.

    Records that the mirror lacks are lost, and some are processed twice.

    \b
    Examples:
      tidings move failover
      tidings move failover --yes
    """
    from tidings.move.failover import fail_over

    _print_result(run_with_runtime(lambda runtime: fail_over(runtime, apply=yes)), as_json)


def _print_result(result: MoveResult, as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    if result.since:
        click.echo(f"Records published since {result.since} may be lost or repeated.")
    if result.applied:
        click.echo(f"The installation now uses the cluster {result.cluster_id}.")
        click.echo("Back up PostgreSQL, then start the roles and the producers with these settings.")
    elif result.since:
        click.echo("Nothing was changed. Add --yes to fail over.")
    else:
        click.echo(f"The installation already uses the cluster {result.cluster_id}.")


COMMANDS = (move,)
