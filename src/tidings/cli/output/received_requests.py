"""Prints each request that `tidings demo` or `tidings listen` receives."""

import time

import msgspec
from msgspec import Struct
from rich.text import Text

from tidings.cli.output.console import create_console, escape_text, join_columns, print_line
from tidings.local.receiver import ReceivedRequest, ReceiverResponse


class _Api(Struct):
    operation: str


class _EventHeading(Struct):
    """The members that identify an event in a request body of any kind."""

    type: str = ""
    api: _Api | None = None
    version: int | None = None
    sequence: int | None = None

    def __str__(self) -> str:
        name = self.api.operation if self.api else self.type
        number = self.version or self.sequence
        return f"{name} #{number}" if number else name


def print_request_summary(request: ReceivedRequest, response: ReceiverResponse) -> None:
    create_console().print(Text("  ") + _format_summary(request, response), soft_wrap=True)


def print_request_with_body(request: ReceivedRequest, response: ReceiverResponse) -> None:
    print_line("")
    create_console().print(
        join_columns(escape_text(time.strftime("%H:%M:%S"), "dim"), _format_summary(request, response)),
        soft_wrap=True,
    )
    if request.verified:
        print_line(msgspec.json.format(request.body, indent=-1).decode())


def _format_summary(request: ReceivedRequest, response: ReceiverResponse) -> Text:
    heading = msgspec.json.decode(request.body, type=_EventHeading) if request.verified else ""
    return join_columns(
        f"{request.kind.name:<8}",
        escape_text(f"{heading!s:<20}", "bold"),
        "verified" if request.verified else escape_text("bad signature", "red"),
        escape_text(response.status, "green" if response.status < 300 else "yellow"),
        escape_text(response.note, "dim"),
    )
