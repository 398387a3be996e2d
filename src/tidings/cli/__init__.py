"""The `tidings` command. Subcommands import most dependencies lazily, so that `--help` starts quickly."""

from typing import Any

import click

from tidings import __version__
from tidings.cli.commands import (
    cancellation,
    dashboard,
    doctor,
    endpoints,
    engine,
    history,
    inspection,
    local,
    move,
    offsets,
    operations_log,
    publish,
    rejects,
    replay,
    sources,
    topics,
)
from tidings.cli.encoding import configure_encoding
from tidings.core.errors import TidingsError


class _RootGroup(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        configure_encoding()
        return super().__call__(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TidingsError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_RootGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__)
def main() -> None:
    """Tidings delivers webhooks from Kafka, and keeps a record of every attempt.

    Settings come from TIDINGS_* environment variables.
    """


for _command in (
    *local.COMMANDS,
    *publish.COMMANDS,
    *engine.COMMANDS,
    *dashboard.COMMANDS,
    *inspection.COMMANDS,
    *rejects.COMMANDS,
    *operations_log.COMMANDS,
    *replay.COMMANDS,
    *cancellation.COMMANDS,
    *history.COMMANDS,
    *endpoints.COMMANDS,
    *sources.COMMANDS,
    *topics.COMMANDS,
    *doctor.COMMANDS,
    *offsets.COMMANDS,
    *move.COMMANDS,
):
    main.add_command(_command)
