"""Installs a program into its own directory of the cache.

This module must run on Python 3.9, because `scripts/bootstrap.py` uses it to download Python itself.
"""

import asyncio
import fcntl
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

COMPLETE = ".complete"
"""The marker file that is written last. A prefix (installation directory) without it is incomplete."""


def get_user_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tidings"


def install_once(prefix: Path, install: Callable[[Path, Path], None]) -> None:
    """Call `install(prefix, download_directory)` under a file lock, unless `prefix` contains COMPLETE.

    The program is installed directly into `prefix`, because conda packages cannot be moved afterwards.
    """
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_name(f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / COMPLETE).exists():
            return
        if prefix.exists():
            shutil.rmtree(prefix)
        download_directory = prefix / "downloads"
        download_directory.mkdir(parents=True)
        install(prefix, download_directory)
        shutil.rmtree(download_directory)
        (prefix / COMPLETE).touch()


def install_and_exit(prefix: Path, install: Callable[[Path, Path], None]) -> NoReturn:
    """Run `install_once` and exit. On failure, print one line to stderr and exit with status 1."""
    # Use os._exit, because rattler's native threads can crash an interpreter that is shutting down.
    try:
        install_once(prefix, install)
    except Exception as error:
        print(*str(error).split(), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def install_conda_package(requirement: str, prefix: Path, download_directory: Path) -> None:
    import rattler  # imported here, because it is an optional dependency (the `local` extra)

    async def solve_and_install() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [requirement],
            gateway=rattler.Gateway(cache_dir=download_directory / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            prefix,
            cache_dir=download_directory / "packages",
            execute_link_scripts=False,
            show_progress=False,
        )

    asyncio.run(solve_and_install())


if __name__ == "__main__":
    install_and_exit(Path(sys.argv[2]), partial(install_conda_package, sys.argv[1]))
