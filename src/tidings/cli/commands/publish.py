"""`tidings publish`."""

from typing import TYPE_CHECKING

import click
import msgspec

from tidings.cli.runner import json_option, print_json, read_records, run_with_runtime
from tidings.core.errors import RequestError, TidingsError
from tidings.local import state

if TYPE_CHECKING:
    from tidings.control.history.trace import Trace
    from tidings.runtime import Runtime

KIND_NAMES = ("payments", "audit", "messages")


@click.command()
@click.argument("kind", type=click.Choice(KIND_NAMES), metavar="KIND")
@click.argument("file")
@click.option("--wait", is_flag=True, help="Print each record's trace, up to the first attempts.")
@json_option
def publish(kind: str, file: str, wait: bool, as_json: bool) -> None:
    """Publish the records in a file, or none if any is invalid.

    KIND is payments, audit or messages. FILE is JSON or JSON Lines. Pass - to read standard input.

    \b
    Example:
      tidings publish payments payments.jsonl --wait
    """
    from tidings.cli.output.console import show_progress
    from tidings.control.publishing.file import (
        TRACE_TIMEOUT_SECONDS,
        is_trace_complete,
        merge_traces,
        publish_records,
        wait_for_traces,
    )
    from tidings.kinds.registry import KINDS

    async def publish_and_trace(runtime: Runtime) -> list[Trace]:
        with show_progress() as on_progress:
            published = await publish_records(runtime, KINDS[kind], records, on_progress)
        if not as_json:
            click.echo(f"Published {len(published):,} record{'s' * (len(published) > 1)} to {kind}.")
        with show_progress() as on_progress:
            return await wait_for_traces(runtime, kind, published, on_progress) if wait else []

    try:
        if not (records := read_records(file)):
            raise RequestError("NO_RECORDS", "The input contains no records.")
        traces = run_with_runtime(publish_and_trace)
    except RequestError as error:
        raise TidingsError(f"{error.message} Nothing was published.") from None
    if as_json:
        trace = msgspec.to_builtins(merge_traces(traces)) if wait else {}
        print_json({"published": len(records), **trace})
    elif wait:
        _print_trace_with_hint(merge_traces(traces))
    for (line_number, _), trace in zip(records, traces, strict=False):
        if not is_trace_complete(trace):
            raise TidingsError(
                f"Line {line_number} was published, but its trace is still incomplete after"
                f" {TRACE_TIMEOUT_SECONDS} s. See `tidings status`."
            )
        if trace.records[0].outcome == "rejected":
            raise TidingsError(
                f"Line {line_number} was published, and then rejected: {trace.records[0].message}"
            )


def _print_trace_with_hint(trace: Trace) -> None:
    from tidings.cli.output.trace import print_trace

    print_trace(trace)
    if (
        any(event.reason == "no_endpoint_in_scope" for event in trace.events)
        and not state.get_external_setting_names()
    ):
        click.echo("While `tidings listen` runs, it has endpoints in project and organization `demo`.")


COMMANDS = (publish,)
