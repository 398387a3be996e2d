"""Prints sources and their previews."""

from collections.abc import Sequence

import click
import msgspec

from tidings.cli.output.console import print_line, print_table
from tidings.control.sources.models import Source, SourceFields, SourcePreview, SourceStatus


def print_sources(sources: Sequence[SourceStatus]) -> None:
    print_table(
        ["Source", "Topic", "Kind", "State", "Lag (offsets)"],
        [(source.name, source.topic, source.kind, source.state, source.lag) for source in sources],
    )
    for source in sources:
        if source.error:
            print_line(f"{source.name}: {source.error}", "red")
        if source.expired_offsets:
            print_line(f"{source.name}: Kafka deleted {source.expired_offsets:,} unread offsets.", "yellow")


def print_definition(source: Source) -> None:
    definition = {name: getattr(source, name) for name in SourceFields.__struct_fields__}
    click.echo(msgspec.json.format(msgspec.json.encode(definition)))


def print_preview(preview: SourcePreview) -> None:
    if not preview.items:
        print_line("The definition is valid, but the topic has no recent record to preview.")
    for item in preview.items:
        prefix = f"{item.partition}:{item.offset}  {item.outcome:8}"
        if item.outcome == "rejected":
            print_line(f"{prefix}  {item.code}: {item.reason}", "red")
        elif item.outcome == "filtered":
            print_line(f"{prefix}  {item.reason}", "dim")
        else:
            print_line(f"{prefix}  {msgspec.json.format(item.record, indent=-1).decode()}")
