"""Selects the installation that a command connects to."""

from tidings import settings
from tidings.core.errors import ConfigurationError
from tidings.local import state
from tidings.settings import Settings


def load_settings() -> Settings:
    """Load the settings from the environment or from a running `tidings dev`, never from a mix of both."""
    if variable_names := state.get_external_setting_names():
        try:
            return settings.read_settings()
        except ConfigurationError as error:
            if not state.is_locked(state.get_settings_file()):
                raise
            raise ConfigurationError(
                f"{error} To use `tidings dev` instead, unset {', '.join(variable_names)}."
            ) from None
    if (environ := state.read_dev_environ()) is None:
        raise ConfigurationError(
            "TIDINGS_KAFKA_BROKERS is not set, and there is no local stack running:"
            " run `tidings dev` in another terminal, or set your installation's settings."
        )
    return settings.read_settings(environ)
