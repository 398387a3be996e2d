"""Terminal output. Lines and table cells use `escape_text`, which disables markup and escape sequences."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

# Control characters, bidirectional formatting characters and surrogates.
_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNWRAPPED_WIDTH = 10_000


def escape_text(value: object, style: str = "") -> Text:
    """Return `value` as literal text with unsafe characters escaped.

    None is formatted as empty text, and an int is formatted with thousands separators.
    """
    text = "" if value is None else f"{value:,}" if type(value) is int else str(value)
    return Text(_UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text), style)


def join_columns(*parts: object) -> Text:
    return Text("  ").join(part if isinstance(part, Text) else escape_text(part) for part in parts if part)


def create_console() -> Console:
    """Return a Console that wraps lines only on a terminal, so that piped output never splits an id."""
    return Console() if Console().is_terminal else Console(width=_UNWRAPPED_WIDTH)


def print_line(text: str, style: str = "") -> None:
    create_console().print(escape_text(text, style), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    output_table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        output_table.add_column(heading, overflow="fold")
    for row in rows:
        output_table.add_row(*map(escape_text, row))
    create_console().print(output_table)


def format_counts(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts if count) or "none"


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """Show a progress bar on stderr, if stderr is a terminal.

    Yields a callback that takes a step name and the completed fraction, from 0 to 1.
    """
    stderr_console = Console(stderr=True)
    with Progress(console=stderr_console, transient=True, disable=not stderr_console.is_terminal) as bar:
        task = bar.add_task("Starting", total=1)
        yield lambda step, fraction: bar.update(task, description=step, completed=fraction)
