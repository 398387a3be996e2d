"""`tidings dashboard`."""

import click

from tidings.cli.options import id_option
from tidings.cli.runner import json_option, print_json, run_with_runtime


@click.command()
@id_option("user", "Sign in as this member of a tenant, not as the operator.")
@json_option
def dashboard(user: str | None, as_json: bool) -> None:
    """Print a link that signs the operator in to the dashboard.

    The link is single-use, and valid for five minutes.

    \b
    Example:
      tidings dashboard
    """
    from tidings.control.auth.sessions import create_session

    url, _ = run_with_runtime(lambda runtime: create_session(runtime, user, None))
    if as_json:
        print_json({"url": url})
    else:
        click.echo(url)


COMMANDS = (dashboard,)
