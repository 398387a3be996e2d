"""`tidings endpoints list` and `import`."""

from typing import TYPE_CHECKING
from uuid import UUID

import click

from tidings.cli.options import yes_option
from tidings.cli.runner import json_option, print_json, read_records, run_with_runtime

if TYPE_CHECKING:
    from tidings.storage.endpoints import EndpointState

MAX_LISTED_LINES = 20


@click.group()
def endpoints() -> None:
    """List the endpoints of all tenants, or import endpoints from another webhook service.

    \b
    Example:
      tidings endpoints list --state failing
    """


@endpoints.command("list")
@click.option(
    "--state", type=click.Choice(["failing", "disabled", "healthy"]), help="Only endpoints in this state."
)
@click.option("--cursor", type=click.UUID, help="The cursor that the previous page printed.")
@json_option
def list_command(state: EndpointState | None, cursor: UUID | None, as_json: bool) -> None:
    """List endpoints with their state and last result.

    An endpoint is failing if it is enabled and its last attempt failed.

    \b
    Example:
      tidings endpoints list --state failing
    """
    from tidings.cli.output.endpoints import print_endpoint_summaries
    from tidings.control.endpoints.overview import EndpointSummaryQuery, list_endpoint_summaries

    query = EndpointSummaryQuery(state, cursor)
    page = run_with_runtime(lambda runtime: list_endpoint_summaries(runtime, query))
    if as_json:
        print_json(page)
    else:
        print_endpoint_summaries(page, state)


@endpoints.command("import")
@click.argument("file")
@yes_option
@json_option
def import_command(file: str, yes: bool, as_json: bool) -> None:
    """Import endpoints, keeping their ids and secrets.

    FILE is JSON Lines, or - for standard input. Each line has kind (payments, audit or messages), id,
    url, secret, enabled, and one of projectId, organizationId and enterpriseId. If any line is
    invalid, nothing is imported. An existing endpoint is left unchanged, so an import is safe to repeat.

    \b
    Example:
      tidings endpoints import endpoints.jsonl --yes
    """
    from tidings.control.endpoints.importer.service import import_endpoints

    records = read_records(file)
    result = run_with_runtime(lambda runtime: import_endpoints(runtime, records, apply=yes))
    if as_json:
        print_json(result)
        return
    kind_counts = ", ".join(f"{count:,} {kind}" for kind, count in sorted(result.by_kind.items()))
    click.echo(
        f"{'Imported' if yes else 'To import'}: {result.new:,}" + (f" ({kind_counts})" if kind_counts else "")
    )
    for label, count in (
        ("Assigned a policy from `evidence`", result.policy_assigned),
        ("Disabled pending scope review", result.review_required),
        ("Skipped because the id already exists", result.existing),
    ):
        if count:
            click.echo(f"{label}: {count:,}")
    if line_numbers := result.differing_lines:
        line_list = ", ".join(map(str, line_numbers[:MAX_LISTED_LINES]))
        if len(line_numbers) > MAX_LISTED_LINES:
            line_list += ", …"
        click.echo(
            "Skipped, and the stored endpoint is deleted or has a different URL or secret:"
            f" {len(line_numbers):,}. Lines: {line_list}"
        )
    if result.new and not yes:
        click.echo("This was a preview. Add --yes to import.")


COMMANDS = (endpoints,)
