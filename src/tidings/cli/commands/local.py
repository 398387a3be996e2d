"""The commands for local development: `tidings demo`, `dev` and `listen`."""

import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click
import msgspec

from tidings.cli.commands.publish import KIND_NAMES
from tidings.cli.options import id_option
from tidings.cli.runner import run_async
from tidings.core.errors import TidingsError
from tidings.local import state

if TYPE_CHECKING:
    from tidings.local.installation import Installation
    from tidings.settings import Settings

_EXAMPLE_MESSAGE = """'{"projectId": "demo", "type": "invoice.paid", "data": {"total": 10.10}}'"""


@click.command()
def demo() -> None:
    """Deliver sample events through real Kafka and PostgreSQL, then stop.

    Needs the `local` extra. Ignores every TIDINGS_* setting, and keeps no data.

    \b
    Example:
      tidings demo
    """
    from tidings.cli.output.received_requests import print_request_summary
    from tidings.local import demo
    from tidings.local.ports import LOOPBACK, find_free_port
    from tidings.local.servers import cache

    cache.require_extra()
    _install_signal_handlers()
    overrides = demo.SETTING_OVERRIDES | {"TIDINGS_LISTEN": f"{LOOPBACK}:{find_free_port()}"}
    with (
        tempfile.TemporaryDirectory(prefix="tidings-demo-") as directory,
        _start_installation(Path(directory), overrides) as installation,
    ):
        click.echo("Publishing a payment's three steps, an audit record and a message.")
        click.echo("A local HTTPS receiver checks each signature:\n")
        try:
            event_count = run_async(demo.run_demo(installation, print_request_summary))
        except TidingsError:
            click.echo("The last lines of the engine's log:", err=True)
            click.echo(
                "\n".join(installation.log_file.read_text("utf-8", errors="replace").splitlines()[-20:]),
                err=True,
            )
            raise
        click.secho(f"\nAll {event_count} events were delivered and verified, one after a retry.", fg="green")
    command = _get_shell_command()
    click.echo(
        "Everything has stopped.\n\n"
        "Next, send your own event to your own handler, with a terminal for each command:\n\n"
        f"  {command} dev\n{_format_next_steps(command)}"
    )


@click.command()
@click.option("--reset", is_flag=True, help="First delete the data and secrets of earlier runs.")
@click.option("--link", is_flag=True, help="Only print new dashboard links, for a stack that is running.")
def dev(reset: bool, link: bool) -> None:
    """Run Kafka, PostgreSQL and the engine on this machine, until Ctrl-C.

    Data is kept between runs. A project `demo` is created. Other commands connect to this stack unless
    environment variables point to another installation. Needs the `local` extra.

    \b
    Example:
      tidings dev
    """
    from tidings.local import dev
    from tidings.local.ports import LOOPBACK, find_free_port_from
    from tidings.local.servers import cache

    if link and reset:
        raise click.UsageError("--link needs a running stack, and --reset needs a stopped stack.")
    if link:
        _print_links(dev.load_running_settings())
        return
    cache.require_extra()
    _install_signal_handlers()
    _warn_about_ignored_settings()
    with suppress(KeyboardInterrupt), dev.hold_dev_lock(), ExitStack() as stack:
        if reset:
            dev.delete_data_directory()
        settings_file = stack.enter_context(state.hold_file_lock(state.get_settings_file()))
        overrides = {
            "TIDINGS_LISTEN": f"{LOOPBACK}:{find_free_port_from(8080)}"
        } | state.get_setting_overrides()
        installation = stack.enter_context(_start_installation(dev.get_data_directory(), overrides))
        stack.callback(click.echo, "\nStopping. The data is kept for the next run.")
        # Callbacks run in reverse order, so `settings_file` is closed and unlocked before the installation
        # stops. Other commands therefore do not connect to an installation that is stopping.
        stack.callback(settings_file.close)
        settings_file.write(msgspec.json.encode(installation.environ))
        _print_startup_message(installation)
        run_async(dev.monitor_installation(installation))


def _parse_http_url(_context: click.Context, _option: click.Parameter, url: str | None) -> str | None:
    if url is None:
        return None
    url = url if "://" in url else f"http://{url}"
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise click.BadParameter("it must be a URL such as http://localhost:3000/webhooks")


@click.command()
@id_option("project", "Listen in this project and its organization, instead of `demo`.")
@click.option(
    "--kind", "kinds", type=click.Choice(KIND_NAMES), multiple=True, help="Only this kind of event."
)
@click.option(
    "--forward", metavar="URL", callback=_parse_http_url, help="Relay each delivery to this server."
)
@click.option(
    "--status", metavar="CODE", type=click.IntRange(200, 599), help="Respond with this status instead of 200."
)
def listen(project: str | None, kinds: tuple[str, ...], forward: str | None, status: int | None) -> None:
    """Receive, verify and print the deliveries of `tidings dev`.

    Creates temporary endpoints in a project and its organization. With --forward, your server receives each
    request's exact body and headers, and its response status is returned to the engine.

    \b
    Examples:
      tidings listen --forward http://localhost:3000/webhooks
      tidings listen --kind payments --status 503
      tidings listen --project prj_1 --kind messages
    """
    from tidings.cli.output.received_requests import print_request_with_body
    from tidings.local import demo_tenant, dev, listeners, receiver
    from tidings.local.installation import DataDirectory
    from tidings.runtime import open_runtime
    from tidings.storage.pool import UNAVAILABLE_ERRORS

    if forward and status:
        raise click.UsageError("--status cannot be used with --forward, which returns your server's status.")
    _install_signal_handlers()
    _warn_about_ignored_settings()
    selected_kinds = [kind for kind in KIND_NAMES if not kinds or kind in kinds]
    respond = (
        receiver.create_forwarding_responder(forward)
        if forward
        else receiver.create_status_responder(status or 200)
    )
    action = f"forwarding to {forward}" if forward else f"responding with {status or 200}"
    selection = ", ".join(selected_kinds) + (f" of project {project}" if project else "")

    async def serve(settings: Settings, data_directory: DataDirectory) -> None:
        async with open_runtime(settings) as runtime, AsyncExitStack() as stack:
            owners = await listeners.get_project_owners(runtime, project or demo_tenant.ID)
            origin = await stack.enter_async_context(
                listeners.open_listener(
                    runtime, data_directory, selected_kinds, respond, print_request_with_body, owners
                )
            )
            click.echo(f"Signing secret: {data_directory.identity.signing_secret} (the same on every run)")
            click.echo(f"Listening at {origin} for {selection}; {action}. Ctrl-C stops.")
            await dev.wait_until_stopped()
            # Closing `stack` deletes the temporary endpoints. If PostgreSQL is already unavailable, the next
            # `tidings dev` deletes them.
            with suppress(*UNAVAILABLE_ERRORS):
                await stack.aclose()
        raise TidingsError("The local stack has stopped: run `tidings dev`, then listen again.")

    with suppress(KeyboardInterrupt):
        run_async(serve(dev.load_running_settings(), DataDirectory(dev.get_data_directory())))


@contextmanager
def _start_installation(directory: Path, overrides: Mapping[str, str]) -> Iterator[Installation]:
    from tidings.local.installation import open_installation

    click.echo("Starting Kafka and PostgreSQL")
    with open_installation(directory, overrides) as installation:
        click.echo("Starting the engine")
        run_async(installation.prepare())
        installation.start()
        yield installation


def _install_signal_handlers() -> None:
    """Make SIGINT and SIGTERM raise KeyboardInterrupt."""
    # Restore the default SIGINT handler, because a shell's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def _warn_about_ignored_settings() -> None:
    if names := state.get_external_setting_names():
        click.echo(
            f"The local stack ignores {', '.join(names)}. Other commands use the stack only"
            " after you unset these variables.",
            err=True,
        )


def _get_shell_command() -> str:
    """Return the shell command that runs this program.

    The command is `tidings` only if this script is on PATH. Under `make`, for example, it might not be.
    """
    script = Path(sys.argv[0])
    script_on_path = shutil.which("tidings")
    if script_on_path and Path(script_on_path).resolve() == script.resolve():
        return "tidings"
    if script.suffix == ".py":
        return f"{shlex.quote(sys.executable)} -m tidings"
    is_in_subdirectory = Path.cwd() in script.absolute().parents[1:]
    return shlex.quote(os.path.relpath(script) if is_in_subdirectory else str(script.absolute()))


def _format_next_steps(command: str) -> str:
    return (
        f"  {command} listen --forward http://localhost:3000/webhooks\n"
        f"  echo {_EXAMPLE_MESSAGE} | {command} publish messages - --wait"
    )


def _print_links(settings: Settings) -> None:
    from tidings.local import dev

    links = run_async(dev.create_sign_in_links(settings))
    click.echo(
        f"  Dashboard    {links.tenant_user}\n"
        f"  As operator  {links.operator}\n"
        f"               Each link works once, for five minutes. New links: {_get_shell_command()} dev --link"
    )


def _print_startup_message(installation: Installation) -> None:
    base_url = installation.settings.base_url
    api_key = installation.data_directory.identity.api_key
    click.secho(f"\nTidings is running at {base_url}, with project and organization `demo`.\n", fg="green")
    _print_links(installation.settings)
    click.echo(
        f"  API key      {api_key}\n"
        f"  Settings     {state.get_settings_file()}\n"
        f"  Log          {installation.log_file}\n\n"
        f"In other terminals:\n\n{_format_next_steps(_get_shell_command())}\n\n"
        "Or publish over HTTP:\n\n"
        f"  curl {base_url}/v1/publish/messages \\\n"
        f"    -H 'Authorization: Bearer {api_key}' \\\n"
        f"    -H 'Content-Type: application/json' -d {_EXAMPLE_MESSAGE}\n\n"
        "Ctrl-C stops."
    )


COMMANDS = (demo, dev, listen)
