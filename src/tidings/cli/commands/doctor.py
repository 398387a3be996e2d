"""`tidings doctor`."""

import sys

import click

from tidings.cli.commands.topics import ACL_ROLES
from tidings.cli.options import id_option
from tidings.cli.runner import json_option, print_json, run_async
from tidings.cli.settings import load_settings

_STATUS_COLORS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command()
@id_option("endpoint", "Check connectivity to this endpoint instead. Sends no HTTP request.")
@click.option(
    "--role",
    "roles",
    type=click.Choice(ACL_ROLES),
    multiple=True,
    help="Check only this role's ACLs. May be repeated. Default: every role except `migrate`.",
)
@json_option
def doctor(endpoint: str | None, roles: tuple[str, ...], as_json: bool) -> None:
    """Check the installation, and say how to fix what is wrong.

    Changes nothing. Exits with 1 if any check fails.

    \b
    Examples:
      tidings doctor
      tidings doctor --endpoint ep_42
    """
    from tidings.control.doctor import installation
    from tidings.control.doctor.endpoint import run_endpoint_checks

    settings = load_settings()
    checks = run_async(
        installation.run_checks(settings, roles or set(ACL_ROLES) - {"migrate"})
        if endpoint is None
        else run_endpoint_checks(settings, endpoint)
    )
    if as_json:
        print_json({"checks": checks})
    else:
        width = max(len(check.name) for check in checks)
        for check in checks:
            status = click.style(f"{check.status:4}", fg=_STATUS_COLORS[check.status])
            click.echo(f"{status}  {check.name:{width}}  {check.detail}")
            if check.fix:
                click.echo(f"{'':{width + 8}}Fix: {check.fix}")
    if any(check.status == "fail" for check in checks):
        sys.exit(1)


COMMANDS = (doctor,)
