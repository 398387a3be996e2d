"""`tidings position reset`."""

from typing import TYPE_CHECKING

import click

from tidings.cli.options import yes_option
from tidings.cli.runner import json_option, print_json, run_with_runtime

if TYPE_CHECKING:
    from tidings.control.offsets.reset import OffsetGap


@click.group()
def position() -> None:
    """Repair a stage's stored Kafka offsets.

    \b
    Example:
      tidings position reset sequencer
    """


@position.command()
@click.argument("stage", type=click.Choice(["sequencer", "fanout", "sender", "projector"]), metavar="STAGE")
@yes_option
@json_option
def reset(stage: str, yes: bool, as_json: bool) -> None:
    """Reset the offsets that are out of their topic's range.

    Moves each out-of-range offset to its partition's oldest record. STAGE is sequencer, fanout,
    sender or projector.

    \b
    Examples:
      tidings position reset sequencer
      tidings position reset sequencer --yes
    """
    from tidings.cli.output.console import print_table
    from tidings.control.offsets.reset import CONSEQUENCES, reset_offsets

    result = run_with_runtime(lambda runtime: reset_offsets(runtime, stage, apply=yes))
    if as_json:
        print_json(result)
    elif not result.gaps:
        click.echo(f"Every offset of the {stage} is in range. There is nothing to reset.")
    else:
        headings = "Partition", "Cause", "Position", "Resumes at", "Missed", "Since", "Until"
        print_table(headings, map(_format_gap_row, result.gaps))
        click.echo(f"\n{CONSEQUENCES[stage]}")
        click.echo(
            f"Reset. The {stage} resumes automatically."
            if yes
            else "Nothing was changed. Add --yes to reset."
        )


def _format_gap_row(gap: OffsetGap) -> tuple[object, ...]:
    partition = f"{gap.topic}/{gap.partition}"
    missed_count = "unknown" if gap.missed is None else gap.missed
    return partition, gap.cause, gap.position, gap.resumes_at, missed_count, gap.since or "unknown", gap.until


COMMANDS = (position,)
