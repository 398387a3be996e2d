"""Gets the current configuration for operations that both the CLI and the HTTP API can run."""

from tidings.control.auth.principals import Caller
from tidings.core.config import Config
from tidings.runtime import Runtime
from tidings.storage.config_cache import load_config


async def get_or_load_config(runtime: Runtime, caller: Caller | None) -> Config:
    """Return the API's cached configuration if `caller` is set, or else load it from the database.

    The cache is preferred because loading 100,000 endpoints takes seconds.
    """
    return await (caller.get_config() if caller else load_config(runtime.pool, runtime.settings.brand))
