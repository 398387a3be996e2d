"""`tidings pause`, `resume` and `cancel`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from tidings.cli.options import (
    format_period,
    id_option,
    reject_group_options,
    require_exactly_one,
    selector_options,
    yes_option,
)
from tidings.cli.runner import json_option, print_json, run_with_runtime

if TYPE_CHECKING:
    from tidings.control.cancellation.scheduled import Cancellation
    from tidings.control.models import Page
    from tidings.runtime import Runtime


def _scope_options[F: Callable[..., Any]](command: F) -> F:
    command = click.option("--all", "all_endpoints", is_flag=True, help="Every endpoint.")(command)
    command = id_option(
        "project", "All endpoints of this project. With --endpoint, that endpoint's project."
    )(command)
    return id_option("endpoint", "One endpoint.")(command)


def _validate_scope(endpoint: str | None, project: str | None, all_endpoints: bool) -> None:
    require_exactly_one(endpoint=endpoint, project=project and not endpoint, all=all_endpoints)


@click.command()
@_scope_options
@json_option
def pause(endpoint: str | None, project: str | None, all_endpoints: bool, as_json: bool) -> None:
    """Pause deliveries, without using up attempts.

    No attempt starts after this command returns. Paused deliveries can still expire.

    \b
    Example:
      tidings pause --project prj_1
    """
    _validate_scope(endpoint, project, all_endpoints)
    from tidings.cli.output.console import print_line
    from tidings.control.cancellation.pause import pause_deliveries

    paused = run_with_runtime(lambda runtime: pause_deliveries(runtime, project=project, endpoint=endpoint))
    if as_json:
        print_json(paused)
    else:
        print_line(f"Paused: {paused.scope}")


@click.command()
@_scope_options
@json_option
def resume(endpoint: str | None, project: str | None, all_endpoints: bool, as_json: bool) -> None:
    """Remove a pause. Pass the same options as to `tidings pause`.

    Prints how many deliveries expired during the pause, and the replay command that sends them.

    \b
    Example:
      tidings resume --project prj_1
    """
    _validate_scope(endpoint, project, all_endpoints)
    from tidings.cli.output.console import print_line, show_progress
    from tidings.control.cancellation.pause import resume_deliveries

    with show_progress() as on_progress:
        result = run_with_runtime(
            lambda runtime: resume_deliveries(
                runtime, project=project, endpoint=endpoint, on_progress=on_progress
            )
        )
    if as_json:
        print_json(result)
        return
    if result.paused_at:
        print_line(
            f"Resumed: {result.scope}. Expired since the pause at {result.paused_at}: {result.expired:,}."
        )
    else:
        print_line(f"Not paused: {result.scope}")
    if result.replay:
        print_line(f"Replay the expired deliveries with: {result.replay}")
    for scope in result.still_paused:
        print_line(f"Still paused: {scope}", "yellow")


@click.group(invoke_without_command=True, subcommand_metavar="[list | withdraw ID]")
@selector_options
@click.option(
    "--retract", is_flag=True, help="The events were wrong: free their ids, and roll back their payments."
)
@yes_option
@json_option
@click.pass_context
def cancel(ctx: click.Context, /, retract: bool, yes: bool, as_json: bool, **selectors: Any) -> None:
    """Cancel the selected deliveries, even of events not yet read from Kafka.

    `tidings replay --state cancelled` sends cancelled deliveries again, unless they were retracted.

    \b
    Example:
      tidings cancel --project prj_1 --type 'invoice.*' --since 20m --yes
      tidings cancel --project prj_1 --since 20m --retract --yes
    """
    if ctx.invoked_subcommand:
        reject_group_options(ctx)
        return
    if not any(selectors.values()):
        raise click.UsageError("Specify at least one selector, such as --project or --since.")
    from tidings.cli.output.console import print_line, show_progress
    from tidings.cli.output.retraction import print_retraction
    from tidings.control.cancellation.cancel import cancel_deliveries
    from tidings.control.history.selection import Selectors

    with show_progress() as on_progress:
        result = run_with_runtime(
            lambda runtime: cancel_deliveries(
                runtime, Selectors(**selectors), apply=yes, retract=retract, on_progress=on_progress
            )
        )
    if as_json:
        print_json(result)
        return
    print_line(
        f"{'Cancelled' if yes else 'Would cancel'} {result.matched:,} pending deliveries,"
        f" and any other selected event published {format_period(result.since, result.until)}."
    )
    if result.retraction:
        print_retraction(result.retraction, is_preview=not yes)
    if result.ended_payments:
        print_line(
            f"Payments that a cancelled event leaves ended: {result.ended_payments:,}. Their later records"
            " are suppressed. If the events were wrong, add --retract.",
            "yellow",
        )
    if not yes:
        print_line("This is a preview. Add --yes to cancel them.", "dim")
    elif result.open:
        print_line(
            f"New events are also cancelled until {result.until}."
            f" To end the cancellation: tidings cancel withdraw {result.id}",
            "yellow",
        )


@cancel.command("list")
@json_option
def list_cancellations(as_json: bool) -> None:
    """List the cancellations whose --until is in the future.

    \b
    Example:
      tidings cancel list
    """
    from tidings.cli.output.console import print_line
    from tidings.control.cancellation import scheduled

    async def fetch_all_pages(runtime: Runtime) -> Page[Cancellation]:
        result = await scheduled.list_cancellations(runtime)
        while result.next_cursor:
            page = await scheduled.list_cancellations(runtime, result.next_cursor)
            result.items, result.next_cursor = result.items + page.items, page.next_cursor
        return result

    result = run_with_runtime(fetch_all_pages)
    if as_json:
        print_json(result)
        return
    for cancellation in result.items:
        selectors = {
            "endpoint": cancellation.endpoint,
            "event": cancellation.event,
            "type": cancellation.type,
        }
        owners = "all" if cancellation.owners is None else ", ".join(cancellation.owners) or "erased"
        details = "".join(f"; {name} {value}" for name, value in selectors.items() if value)
        period = format_period(cancellation.since, cancellation.until)
        print_line(f"{cancellation.id}  {period}; owners {owners}{details}")
    if not result.items:
        print_line("No cancellation has an --until in the future.")


@cancel.command("withdraw")
@click.argument("cancellation_id", metavar="ID")
@json_option
def withdraw_cancellation(cancellation_id: str, as_json: bool) -> None:
    """End a cancellation whose --until is in the future.

    Events published after this command returns are sent. Earlier events stay cancelled.

    \b
    Example:
      tidings cancel withdraw 5b0c7f0e-3a52-4c1d-9e67-81d2a4f3b9c0
    """
    from tidings.cli.output.console import print_line
    from tidings.control.cancellation import scheduled

    result = run_with_runtime(lambda runtime: scheduled.withdraw_cancellation(runtime, cancellation_id))
    if as_json:
        print_json(result)
        return
    print_line(f"Withdrawn. Selected events published up to {result.until} stay cancelled.")
    print_line("To send them, use `tidings replay --state cancelled` with the same selectors.", "dim")


COMMANDS = (pause, resume, cancel)
