"""The long-running local installation of `tidings dev`."""

import asyncio
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tidings.control.auth import sessions
from tidings.core.errors import TidingsError
from tidings.local import demo_tenant, listeners
from tidings.local import state as local_state
from tidings.local.installation import Installation
from tidings.local.servers.stack import lock_directory
from tidings.runtime import open_runtime
from tidings.settings import Settings, read_settings

_CLEANUP_INTERVAL_SECONDS = 0.5


class SignInLinks(NamedTuple):
    """Dashboard sign-in URLs for the demo tenant's user and for the operator."""

    tenant_user: str
    operator: str


def get_data_directory() -> Path:
    return local_state.get_state_directory() / "data"


@contextmanager
def hold_dev_lock() -> Iterator[None]:
    """Lock the state directory, and delete any files that an interrupted `delete_data_directory` left.

    Raises TidingsError if another `tidings dev` holds the lock.
    """
    error_message = "`tidings dev` is already running. For a new dashboard link, run `tidings dev --link`."
    with lock_directory(local_state.get_state_directory(), error_message):
        shutil.rmtree(_get_discarded_directory(), ignore_errors=True)
        yield


def delete_data_directory() -> None:
    """Delete all data of `tidings dev`. Call only inside `hold_dev_lock`."""
    if get_data_directory().exists():
        # Rename first, so that an interrupted deletion never leaves partial data in use.
        shutil.rmtree(get_data_directory().rename(_get_discarded_directory()))


def _get_discarded_directory() -> Path:
    return local_state.get_state_directory() / "discarded"


def load_running_settings() -> Settings:
    """Return the settings of the running `tidings dev`. Raises TidingsError if it is not running."""
    if (environ := local_state.read_dev_environ()) is None:
        raise TidingsError("There is no local stack running: run `tidings dev` in another terminal.")
    return read_settings(environ)


async def create_sign_in_links(settings: Settings) -> SignInLinks:
    async with open_runtime(settings) as runtime:
        return SignInLinks(
            *[(await sessions.create_session(runtime, user, None))[0] for user in (demo_tenant.ID, None)]
        )


async def monitor_installation(installation: Installation) -> None:
    """Delete orphaned listener endpoints in a loop. Raises TidingsError if a server or the engine exits."""
    async with open_runtime(installation.settings) as runtime:
        while True:
            installation.raise_if_exited()
            await listeners.delete_orphaned_endpoints(runtime, installation.data_directory)
            await asyncio.sleep(_CLEANUP_INTERVAL_SECONDS)


async def wait_until_stopped() -> None:
    """Return when the running `tidings dev` has exited."""
    # Poll, because the lock belongs to another process.
    while local_state.is_locked(local_state.get_settings_file()):  # noqa: ASYNC110
        await asyncio.sleep(0.2)
