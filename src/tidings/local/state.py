"""The state directory of `tidings dev`. Other commands read it to discover a running instance."""

import fcntl
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from tidings.settings import ENVIRONMENT_PREFIX, Settings

_SETTING_NAMES = {ENVIRONMENT_PREFIX + name.upper() for name in Settings.__struct_fields__}
# The settings that `tidings dev` accepts from the environment. If any other setting is in the environment,
# the user is assumed to have configured an external installation.
_OVERRIDABLE_SETTING_NAMES = {
    name for name in _SETTING_NAMES if name.endswith(("_RETRY_DELAYS", "_RETENTION_DAYS"))
} | {
    ENVIRONMENT_PREFIX + name
    for name in ("LISTEN", "PUBLIC_URL", "BRAND", "LOG_LEVEL", "OPERATOR_NAME", "FRAME_ANCESTORS")
}


def get_state_directory() -> Path:
    data_home = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(data_home).absolute() / "tidings" / "dev"


def get_settings_file() -> Path:
    """Return the path of the file that `tidings dev` keeps locked. It is empty until start-up completes."""
    return get_state_directory() / "settings.json"


def get_setting_overrides() -> dict[str, str]:
    return {name: os.environ[name] for name in _OVERRIDABLE_SETTING_NAMES if os.environ.get(name, "").strip()}


def get_external_setting_names() -> list[str]:
    """Return the names of the environment variables that configure an external installation."""
    return sorted(
        name for name in _SETTING_NAMES - _OVERRIDABLE_SETTING_NAMES if os.environ.get(name, "").strip()
    )


def read_dev_environ() -> Mapping[str, str] | None:
    """Return the environment of `tidings dev`, or None if it is not running. Blocks during its start-up."""
    file = get_settings_file()
    message_printed = False
    while is_locked(file):
        if (text := file.read_bytes()).endswith(b"}"):
            return msgspec.json.decode(text, type=dict[str, str])
        if not message_printed:
            print("Waiting for `tidings dev` to start", file=sys.stderr)
            message_printed = True
        time.sleep(0.1)
    return None


@contextmanager
def hold_file_lock(file: Path) -> Iterator[BinaryIO]:
    """Create or truncate `file` (mode 0600), and hold an exclusive lock on it during the block."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.touch(mode=0o600)
    with file.open("wb", buffering=0) as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        yield locked_file


def is_locked(file: Path) -> bool:
    try:
        with file.open("rb") as probe:
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError, NotADirectoryError, PermissionError:
        pass
    return False
