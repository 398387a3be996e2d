"""Writes docs/reference/generated.md from the code. Run by `make reference`."""

import ast
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import click
import msgspec
from prometheus_client.metrics import MetricWrapperBase

from tidings import settings
from tidings.cli import main
from tidings.core import errors
from tidings.telemetry import metrics

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "reference" / "generated.md"

# Example messages for the error codes whose message is not a literal at the call site.
EXAMPLE_MESSAGES = {
    "INVALID_HEADER": "The header Host is reserved.",
    "INVALID_TLS": "`tls.certificate` and `tls.key` must be set together.",
    "INVALID_URL": "The URL must begin with https://.",
    "PARENT_MISMATCH": "(Says how `parent` contradicts an earlier record.)",
}


def render_table(heading, rows):
    cells = [heading, ["---"] * len(heading), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells)


def build_setting_rows():
    for field in msgspec.structs.fields(settings.Settings):
        schema = msgspec.json.schema(field.type)
        description = schema["description"]
        if choices := schema.get("enum"):
            description += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        if "maximum" in schema:
            description += f" From {schema['minimum']} to {schema['maximum']}."
        default = "required" if field.required else f"`{field.default}`" if field.default else ""
        yield f"`{settings.ENVIRONMENT_PREFIX}{field.name.upper()}`", default, description


def walk_commands(parent):
    for name, command in sorted(getattr(parent.command, "commands", {}).items()):
        if not command.hidden:
            yield (context := click.Context(command, parent, name, terminal_width=100))
            yield from walk_commands(context)


def build_metric_rows():
    for metric in vars(metrics).values():
        if isinstance(metric, MetricWrapperBase):
            [family] = metric.describe()
            name = family.name + ("_total" if family.type == "counter" else "")
            labels = ", ".join(f"`{label}`" for label in metric._labelnames)
            yield f"`{name}`", family.type, labels, family.documentation


def _get_literal_text(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_get_literal_text, node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "…"


def build_error_rows():
    """Finds each error code as an upper-case string argument that is directly followed by a message."""
    statuses, messages = defaultdict(set), defaultdict(list)
    for module in "tidings.api.role", "tidings.control.erasure.service":  # they define error classes too
        import_module(module)
    error_classes = {
        cls.__name__: cls for cls in (errors.RequestError, *errors.RequestError.__subclasses__())
    }
    for path in sorted((ROOT / "src").rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_text())):
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
                continue
            error_class, arguments = error_classes.get(call.func.id), call.args
            if call.func.id == "build_error_response" and isinstance(arguments[0], ast.Constant):
                status, arguments = arguments[0].value, arguments[1:]
            elif not (status := getattr(error_class, "status", None)):
                continue
            if len(arguments) == 2 and re.fullmatch("[A-Z_]+", code := _get_literal_text(arguments[0])):
                statuses[code].add(str(status))
                if error_class is errors.InvalidRecordError:
                    statuses[code].add("reject")
                messages[code].append(_get_literal_text(arguments[1]))
    for code in sorted(statuses):
        example = min(messages[code], key=lambda text: (not text.strip("…. "), "…" in text))
        yield f"`{code}`", ", ".join(sorted(statuses[code])), EXAMPLE_MESSAGES.get(code, example)


def render_page():
    sections = [
        "# Settings, commands, metrics and error codes",
        "Generated from the code by `make reference`.",
        "## Settings",
        "Environment variables. Lists are comma-separated, and an empty value counts as unset.",
        render_table(["Name", "Default", "Meaning"], build_setting_rows()),
        "## Commands",
        "Each exits with 0 on success, 1 on failure and 2 on wrong usage.",
        *(
            f"### {context.command_path}\n\n```text\n{context.get_help()}\n```"
            for context in walk_commands(click.Context(main, info_name="tidings", **main.context_settings))
        ),
        "## Metrics",
        "Each `tidings run` serves those of its own roles, on `/metrics` at `TIDINGS_LISTEN`.",
        render_table(["Name", "Type", "Labels", "Meaning"], build_metric_rows()),
        "## Error codes",
        'The API answers `{"error": {"code": "…", "message": "…"}}`. A code marked *reject* also appears in'
        " the `rejects` topic. Codes are stable, and messages may change.",
        render_table(["Code", "Status", "Example message"], build_error_rows()),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
