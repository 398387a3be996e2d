"""`tidings log`."""

from datetime import datetime
from typing import TYPE_CHECKING
from uuid import UUID

import click

from tidings.cli.options import id_option, parse_identifier, time_option
from tidings.cli.runner import json_option, print_json, run_with_runtime

if TYPE_CHECKING:
    from tidings.control.history.operations_log import OperationsLogEntry


@click.command("log")
@click.option("--actor", type=parse_identifier, metavar="NAME", help="Only this actor's, by name or id.")
@id_option("target", "Only actions on this tenant, endpoint, key, origin or user.")
@click.option("--operation", type=parse_identifier, metavar="NAME", help="Only this operation.")
@time_option("since", "Only actions since this time")
@click.option(
    "--limit", type=click.IntRange(1, 100), default=100, show_default=True, help="Entries per page."
)
@click.option("--cursor", type=click.UUID, help="The cursor that the previous page printed.")
@json_option
def show_log(
    since: datetime | None, limit: int, cursor: UUID | None, as_json: bool, **filters: str | None
) -> None:
    """Show who did what: the operations log, newest first.

    \b
    Example:
      tidings log --target prj_1 --since 2d
    """
    from tidings.cli.output.console import print_line, print_table
    from tidings.control.history.operations_log import OperationsLogQuery, list_entries

    query = OperationsLogQuery(since=since, limit=limit, cursor=cursor, **filters)
    page = run_with_runtime(lambda runtime: list_entries(runtime, query))
    if as_json:
        print_json(page)
        return
    if page.items:
        print_table(["Time", "Actor", "Operation", "Target", "Details"], map(_build_row, page.items))
    if page.next_cursor:
        print_line(f"For older entries, add --cursor {page.next_cursor}", "dim")
    elif not page.items:
        print_line("No entry matches.")


def _build_row(entry: OperationsLogEntry) -> list[str]:
    targets = ", ".join(target.label for target in entry.targets)
    return [entry.at, entry.actor.label, entry.operation, targets or "all", entry.details_text]


COMMANDS = (show_log,)
