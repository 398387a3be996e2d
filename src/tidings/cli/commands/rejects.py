"""`tidings rejects`."""

import sys
from typing import TYPE_CHECKING, Any
from uuid import UUID

import click
from click.core import ParameterSource

from tidings.cli.commands.publish import KIND_NAMES
from tidings.cli.options import id_option, parse_identifier, time_option
from tidings.cli.runner import json_option, print_json, run_with_runtime

if TYPE_CHECKING:
    from tidings.control.history.rejects import RejectFilter


@click.command()
@id_option("project", "Only records that name this project.")
@id_option("organization", "Only records that name this organization.")
@click.option("--kind", type=click.Choice(KIND_NAMES), help="Only records of this kind.")
@click.option("--code", type=parse_identifier, metavar="CODE", help="Only records with this error code.")
@id_option("id", "Only records with this id, payment id or message key.")
@time_option("since", "Only records published since this time")
@time_option("until", "Only records published up to this time")
@click.option("--export", is_flag=True, help="Print every selected record as JSON Lines, oldest first.")
@click.option(
    "--limit", type=click.IntRange(1, 100), default=100, show_default=True, help="Records per page."
)
@click.option("--cursor", type=click.UUID, help="The cursor that the previous page printed.")
@json_option
@click.pass_context
def rejects(
    ctx: click.Context, /, export: bool, limit: int, cursor: UUID | None, as_json: bool, **filters: Any
) -> None:
    """List rejected records with their reasons, newest first.

    With --export, prints the original records, so that you can correct them and run `tidings publish`.

    \b
    Examples:
      tidings rejects --since 1h
      tidings rejects --project prj_1 --kind messages --export > rejects.jsonl
    """
    if export and (as_json or cursor or ctx.get_parameter_source("limit") is not ParameterSource.DEFAULT):
        raise click.UsageError("--export prints every selected record. Omit --json, --limit and --cursor.")
    from tidings.cli.output.console import print_line, print_table
    from tidings.control.history.rejects import RejectQuery, list_rejects

    project, organization = filters.pop("project"), filters.pop("organization")
    query = RejectQuery(project, organization, cursor=cursor, limit=limit, **filters)
    if export:
        _export_rejects(query)
        return
    page = run_with_runtime(lambda runtime: list_rejects(runtime, query))
    if as_json:
        print_json(page)
    elif not page.items:
        print_line("No rejected records.")
    else:
        print_table(
            ["Time", "Position", "Identifiers", "Code", "Reason"],
            [
                (
                    record.at,
                    f"{record.topic} {record.partition}:{record.offset}"
                    + (f" (source {record.source})" if record.source else ""),
                    " ".join(filter(None, (record.owner, record.subject, record.id))),
                    record.code,
                    record.message,
                )
                for record in page.items
            ],
        )
        if page.next_cursor:
            print_line(f"For earlier records, add --cursor {page.next_cursor}", "dim")


def _export_rejects(reject_filter: RejectFilter) -> None:
    from tidings.cli.output.console import format_counts
    from tidings.control.history.reject_export import export_rejects

    summary = run_with_runtime(lambda runtime: export_rejects(runtime, reject_filter, sys.stdout.buffer))
    sys.stdout.buffer.flush()
    click.echo(f"Exported records: {format_counts(summary.counts.items())}.", err=True)
    if len(summary.counts) > 1:
        click.echo("`tidings publish` takes one kind at a time. Export each with --kind.", err=True)
    if summary.missing_count:
        click.echo(f"Not exported, because Kafka no longer has them: {summary.missing_count:,}.", err=True)


COMMANDS = (rejects,)
