"""Options and argument validation shared by the operator commands."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import reduce
from typing import Annotated, Any

import click
import msgspec
from click.core import ParameterSource

from tidings.core import clock
from tidings.core.records import is_id

_AGE_PATTERN = re.compile(r"(\d{1,6}(?:\.\d+)?)([smhd])")
_UNIT_MS = {"s": clock.SECOND_MS, "m": clock.MINUTE_MS, "h": clock.HOUR_MS, "d": clock.DAY_MS}


def parse_time(text: str) -> datetime:
    """Parse `text` as a duration before now, such as `6h`, or as an RFC 3339 timestamp with a time zone."""
    if age := _AGE_PATTERN.fullmatch(text):
        return clock.to_datetime(max(clock.get_time_ms() - round(float(age[1]) * _UNIT_MS[age[2]]), 0))
    try:
        timestamp: datetime = msgspec.convert(text, Annotated[datetime, msgspec.Meta(tz=True)])
    except msgspec.ValidationError:
        raise click.BadParameter(
            "Use an age such as 90s, 15m, 6h or 2d, or a time with its zone such as 2026-05-04T09:30:00Z."
        ) from None
    return timestamp


def parse_identifier(text: str) -> str:
    if not is_id(text):
        raise click.BadParameter("An id is 1 to 255 bytes, without control characters.")
    return text


def id_option[F: Callable[..., Any]](name: str, help_text: str) -> Callable[[F], F]:
    return click.option(f"--{name}", type=parse_identifier, metavar="ID", help=help_text)


def time_option[F: Callable[..., Any]](name: str, help_text: str) -> Callable[[F], F]:
    return click.option(
        f"--{name}", type=parse_time, metavar="TIME", help=f"{help_text}: RFC 3339, or an age such as 6h."
    )


yes_option = click.option("--yes", is_flag=True, help="Apply the change. The default is a preview.")


def selector_options[F: Callable[..., Any]](command: F) -> F:
    options: list[Callable[[F], F]] = [
        id_option("project", "Only this project's events."),
        id_option("organization", "Only the events of this organization and its projects."),
        id_option("endpoint", "Only deliveries to this endpoint."),
        id_option("event", "Only this event."),
        click.option(
            "--type", type=parse_identifier, metavar="TYPE", help="Only this type; * matches any text."
        ),
        time_option("since", "Only events published since this time"),
        time_option("until", "Only events published up to this time (default: now)"),
    ]
    return reduce(lambda decorated, option: option(decorated), reversed(options), command)


def require_exactly_one(**options: object) -> None:
    """Raise UsageError unless exactly one value in `options` is truthy."""
    if sum(map(bool, options.values())) != 1:
        raise click.UsageError(f"Specify exactly one of {', '.join(f'--{name}' for name in options)}.")


def reject_group_options(ctx: click.Context) -> None:
    """Raise UsageError if an option precedes the subcommand, because the subcommand would ignore it."""
    if any(ctx.get_parameter_source(name) is not ParameterSource.DEFAULT for name in ctx.params):
        command = f"{ctx.info_name} {ctx.invoked_subcommand}"
        raise click.UsageError(f"`{command}` takes only its own arguments and --json, which must follow it.")


def format_period(since: str | None, until: str) -> str:
    return f"from {since} to {until}" if since else f"up to {until}"
