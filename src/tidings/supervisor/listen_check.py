"""Checks TIDINGS_LISTEN and TIDINGS_PUBLIC_LISTEN before any role starts."""

import asyncio
from collections.abc import Collection

from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.settings import Settings
from tidings.storage import schema
from tidings.storage.pool import UNAVAILABLE_ERRORS, open_pool


def check_listen_addresses(settings: Settings, roles: Collection[str]) -> None:
    """Bind and release every address that `roles` listen on. Raises ConfigurationError if binding fails."""
    _check_address(settings, settings.address, f"TIDINGS_LISTEN cannot be used: {settings.listen}")
    if "api" in roles and (address := settings.public_address):
        _check_address(settings, address, f"TIDINGS_PUBLIC_LISTEN cannot be used: {settings.public_listen}")


def _check_address(settings: Settings, address: tuple[str, int], error_prefix: str) -> None:
    try:
        asyncio.run(_bind_and_close(address))
    except (OSError, UnicodeError) as error:
        message = f"{error_prefix}: {error}."
        # No role will start, so also report an invalid database setting here.
        if database_error := asyncio.run(_find_database_setting_error(settings)):
            message += f" {database_error}"
        raise ConfigurationError(message) from None


async def _bind_and_close(address: tuple[str, int]) -> None:
    server = await asyncio.get_running_loop().create_server(asyncio.Protocol, *address)
    server.close()


async def _find_database_setting_error(settings: Settings) -> ConfigurationError | None:
    try:
        async with open_pool(settings, timeout=5) as pool:
            await schema.check_database(pool, settings)
    except ConfigurationError as error:
        return error
    except (UnavailableError, *UNAVAILABLE_ERRORS):
        pass
    return None
