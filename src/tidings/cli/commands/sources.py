"""`tidings sources`."""

from typing import TYPE_CHECKING

import click
import msgspec

from tidings.cli.options import parse_identifier, yes_option
from tidings.cli.runner import json_option, print_json, read_records, run_with_runtime
from tidings.core.errors import RequestError
from tidings.core.json_text import sanitize_text

if TYPE_CHECKING:
    from tidings.control.sources.models import SourceFields


def _read_definition(path: str) -> SourceFields:
    from tidings.control.sources.models import SourceFields

    documents = read_records(path)
    if len(documents) != 1:
        raise RequestError("INVALID_REQUEST", f"{path} must hold one JSON object, not {len(documents):,}.")
    try:
        return msgspec.json.decode(documents[0][1], type=SourceFields)
    except msgspec.DecodeError as error:
        raise RequestError("INVALID_REQUEST", f"{path}: {sanitize_text(str(error))}.") from None


@click.group()
def sources() -> None:
    """Map existing Kafka topics to messages, payments or audit records.

    \b
    Example:
      tidings sources put orders orders.json
    """


@sources.command("list")
@json_option
def list_command(as_json: bool) -> None:
    """List the sources with their state and lag.

    \b
    Example:
      tidings sources list
    """
    from tidings.cli.output.console import print_line
    from tidings.cli.output.sources import print_sources
    from tidings.control.sources.service import list_sources

    items = run_with_runtime(list_sources)
    if as_json:
        print_json({"items": items})
    elif items:
        print_sources(items)
    else:
        print_line("There are no sources. Create one with `tidings sources put`.")


@sources.command("get")
@click.argument("name", type=parse_identifier)
@json_option
def get_command(name: str, as_json: bool) -> None:
    """Print a source's definition in `put`'s input format. With --json, also print its state and lag.

    \b
    Example:
      tidings sources get orders > orders.json
    """
    from tidings.cli.output.sources import print_definition
    from tidings.control.sources.service import get_source

    source = run_with_runtime(lambda runtime: get_source(runtime, name))
    (print_json if as_json else print_definition)(source)


@sources.command("preview")
@click.argument("name", type=parse_identifier)
@click.argument("file")
@json_option
def preview_command(name: str, file: str, as_json: bool) -> None:
    """Show how the source defined in FILE would convert its topic's last few records. Saves nothing.

    \b
    Example:
      tidings sources preview orders orders.json
    """
    from tidings.cli.output.sources import print_preview
    from tidings.control.sources.preview import preview_source

    fields = _read_definition(file)
    preview = run_with_runtime(lambda runtime: preview_source(runtime, name, fields))
    (print_json if as_json else print_preview)(preview)


@sources.command("put")
@click.argument("name", type=parse_identifier)
@click.argument("file")
@json_option
def put_command(name: str, file: str, as_json: bool) -> None:
    """Create or replace a source.

    FILE contains a JSON object with topic, kind, record, and optionally start, tombstones and filter.
    Pass - to read standard input. If the topic is unchanged, the source keeps its offsets.

    \b
    Example:
      tidings sources put orders orders.json
    """
    from tidings.control.sources.service import put_source

    fields = _read_definition(file)
    source = run_with_runtime(lambda runtime: put_source(runtime, name, fields))
    if as_json:
        print_json(source)
    else:
        click.echo(f"Saved the source {source.name}, which maps the topic {source.topic} to {source.kind}.")


@sources.command("delete")
@click.argument("name", type=parse_identifier)
@yes_option
@json_option
def delete_command(name: str, yes: bool, as_json: bool) -> None:
    """Delete a source and its offsets. Its topic is not changed.

    \b
    Example:
      tidings sources delete orders --yes
    """
    from tidings.control.sources.service import delete_source, get_source

    source = run_with_runtime(lambda runtime: get_source(runtime, name))
    if yes:
        run_with_runtime(lambda runtime: delete_source(runtime, name))
    if as_json:
        print_json({"name": name, "topic": source.topic, "deleted": yes})
    elif yes:
        click.echo(f"Deleted the source {name}.")
    else:
        click.echo(f"The source {name} would stop reading the topic {source.topic}, and lose its position.")
        click.echo("This was a preview. Add --yes to delete it.")


COMMANDS = (sources,)
