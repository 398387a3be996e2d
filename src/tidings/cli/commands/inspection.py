"""`tidings trace` and `status`."""

import click

from tidings.cli.options import id_option
from tidings.cli.runner import json_option, print_json, run_with_runtime


@click.command()
@click.argument("id_", metavar="ID")
@id_option("project", "Only this project's records and events.")
@click.option("--body", is_flag=True, help="Show each event's body too.")
@json_option
def trace(id_: str, project: str | None, body: bool, as_json: bool) -> None:
    """Show a record's events, deliveries and attempts.

    ID is a payment id, message key, record id, event id, delivery id or webhook-id header. Exits with 1 if
    the id is not in history.

    \b
    Example:
      tidings trace pay_9 --project prj_1
    """
    from tidings.cli.output.trace import describe_watermark, print_trace
    from tidings.control.history.trace import trace_by_id

    result = run_with_runtime(lambda runtime: trace_by_id(runtime, id_, project_id=project, body=body))
    if as_json:
        print_json(result)
    elif result.has_results:
        print_trace(result)
    if not result.has_results:
        raise click.ClickException(
            f"That id is not in history{f' for project {project}' if project else ''}."
            f" {describe_watermark(result)} "
            "An unreadable record shows only in `tidings rejects`."
        )


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the lag of each stage and source, the largest backlogs, failing endpoints and delivery counts.

    \b
    Example:
      tidings status
    """
    from tidings.cli.output.console import format_counts, print_line, print_table
    from tidings.cli.output.sources import print_sources
    from tidings.control.history.status import get_status

    result = run_with_runtime(get_status)
    if as_json:
        return print_json(result)
    print_table(
        ["Stage", "Lag", "As of"],
        [
            (stage.name, f"{stage.lag_seconds:,.1f} s" if stage.as_of else "has never run", stage.as_of)
            for stage in result.stages
        ],
    )
    print_line("")
    if result.sources:
        print_sources(result.sources)
        print_line("")
    if result.backlogs:
        print_table(
            ["Backlog", "Endpoint", "Owner", "Origin", "First due", "Last result"],
            [
                (
                    backlog.size,
                    backlog.endpoint_id,
                    backlog.owner,
                    backlog.origin,
                    "paused" if backlog.paused else backlog.due_at,
                    backlog.last_status or backlog.last_error,
                )
                for backlog in result.backlogs
            ],
        )
        print_line("")
    else:
        print_line("No endpoint has a backlog.")
    for count, state in (result.failing_endpoints, "failing"), (result.auto_disabled_endpoints, "disabled"):
        if count:
            label = "Failing endpoints" if state == "failing" else "Endpoints disabled by failures"
            print_line(f"{label}: {count:,}. See `tidings endpoints list --state {state}`.", "red")
    for pause in result.pauses:
        print_line(f"Paused since {pause.since}: {pause.scope}", "yellow")
    since = f" since {result.deliveries_since}" if result.deliveries_since else ""
    return print_line(f"Deliveries{since}: {format_counts(result.deliveries.items())}.")


COMMANDS = (trace, status)
