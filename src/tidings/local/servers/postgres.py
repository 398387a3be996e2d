"""A PostgreSQL server on loopback, with its data in one directory."""

import os
import pwd
import secrets
import shutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tidings.core.errors import TidingsError
from tidings.local.ports import LOOPBACK, find_free_port
from tidings.local.servers import cache
from tidings.local.servers.base import Server
from tidings.local.servers.postgres_dump import dump_cluster, restore_cluster
from tidings.local.servers.process import Process
from tidings.local.servers.steps import Steps

_SUPERUSER = "tidings"
_SETTINGS = {"listen_addresses": LOOPBACK, "unix_socket_directories": "", "max_connections": 400}


class Postgres(Server):
    """A local PostgreSQL server. `settings` are server parameters, such as `{"wal_level": "logical"}`."""

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        *,
        settings: Mapping[str, object] | None = None,
        major_version: int = cache.POSTGRES_MAJOR_VERSION,
    ) -> None:
        self.directory = directory.absolute()
        self.port = port or find_free_port()
        self.settings = dict(settings or {})
        self._major_version = major_version
        self._program = cache.get_postgres_program(major_version)
        self.bin = self._program.directory / "bin"
        self._data_directory = self.directory / "data"
        self._new_data_directory = self.directory / "data.new"
        self._old_data_directory = self.directory / "data.old"
        self._log_file = self.directory / "server.log"
        self._password_file = self.directory / "password"
        # SIGINT requests a fast shutdown, which does not wait for clients to disconnect.
        self._process = Process(
            "PostgreSQL", self._log_file, stop_signal=signal.SIGINT, orphan_signal=signal.SIGQUIT
        )

    @property
    def url(self) -> str:
        """The superuser's connection URL. Available after the first start."""
        return f"postgresql://{_SUPERUSER}:{self._password_file.read_text()}@{LOOPBACK}:{self.port}/postgres"

    @property
    def pid(self) -> int:
        return self._process.pid

    def start_in_steps(self) -> Steps:
        if self._process.is_running:
            return
        yield from self._program.fetch_in_steps()
        self._recover_interrupted_upgrade()
        if not self._data_directory.exists():
            yield from self._create_cluster()
        elif (data_version := int((self._data_directory / "PG_VERSION").read_text())) < self._major_version:
            yield from self._upgrade_data(data_version)
        yield from self._start_server(self.bin, self._data_directory)

    def raise_if_exited(self) -> None:
        self._process.raise_if_exited()

    def stop(self) -> None:
        self._process.stop()

    def _create_cluster(self) -> Steps:
        """Create the cluster in `data.new` and rename it to `data`, so that no partial cluster is used."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._password_file.touch(mode=0o600)
        self._password_file.write_text(secrets.token_hex(16))
        yield from self._initialize_new_data_directory()
        self._new_data_directory.rename(self._data_directory)

    def _initialize_new_data_directory(self) -> Steps:
        shutil.rmtree(self._new_data_directory, ignore_errors=True)
        self._new_data_directory.mkdir(mode=0o700)
        if account := _get_unprivileged_account():
            for path in (self._new_data_directory, self._password_file):
                os.chown(path, account.pw_uid, account.pw_gid)
        auth_options = [f"--username={_SUPERUSER}", "--auth=scram-sha-256", "--pwfile=/dev/stdin"]
        with self._password_file.open() as password_file:
            yield from self._process.run_command(
                [self.bin / "initdb", *auth_options, "--encoding=UTF8", "--no-locale"],
                stdin=password_file,
                **_build_popen_options(self._new_data_directory),
            )

    def _start_server(self, bin_directory: Path, data_directory: Path) -> Steps:
        settings = {**_SETTINGS, "port": self.port, **self.settings}
        yield from self._process.start_server(
            [bin_directory / "postgres", *(f"--{name}={value}" for name, value in settings.items())],
            ready="database system is ready to accept",
            **_build_popen_options(data_directory),
        )

    def _upgrade_data(self, old_version: int) -> Steps:
        """Upgrade the data from `old_version` by dump and restore. The old data is replaced only on success.

        `pg_upgrade` is not used, because it opens both data directories by absolute path, and the `nobody`
        account may lack access to their parent directories. See `_build_popen_options`.
        """
        versions = f"from PostgreSQL {old_version} to {self._major_version}"
        print(f"Upgrading {self._data_directory} {versions}", file=sys.stderr)
        old_program = cache.get_postgres_program(old_version)
        dump_file = self.directory / "upgrade.sql"
        try:
            yield from old_program.fetch_in_steps()
            yield from self._start_server(old_program.directory / "bin", self._data_directory)
            yield from dump_cluster(self.bin, self.url, dump_file, self._log_file)
            self.stop()
            yield from self._initialize_new_data_directory()
            yield from self._start_server(self.bin, self._new_data_directory)
            yield from restore_cluster(self.bin, self.url, dump_file, self._log_file)
        except TidingsError as error:
            raise TidingsError(
                f"Could not upgrade {self._data_directory} {versions}, and left it unchanged: {error}"
            ) from error
        finally:
            self.stop()
            dump_file.unlink(missing_ok=True)
        self._data_directory.rename(self._old_data_directory)
        self._new_data_directory.rename(self._data_directory)
        shutil.rmtree(self._old_data_directory)

    def _recover_interrupted_upgrade(self) -> None:
        """Rename a leftover `data.old` back to `data`, or delete `data.old` if `data` already exists."""
        if not self._old_data_directory.exists():
            return
        if self._data_directory.exists():
            shutil.rmtree(self._old_data_directory)
        else:
            self._old_data_directory.rename(self._data_directory)


def _get_unprivileged_account() -> pwd.struct_passwd | None:
    """Return the `nobody` account if this process is root, or else None. PostgreSQL cannot run as root."""
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


def _build_popen_options(data_directory: Path) -> dict[str, Any]:
    """Return the Popen options for a PostgreSQL program. The program inherits no environment variables."""
    account = _get_unprivileged_account()
    if account is None:
        return {"cwd": data_directory, "env": {"LC_ALL": "C", "PGDATA": str(data_directory)}}
    # The child changes to `data_directory` before it drops root privileges, and then uses /proc/self/cwd.
    # `account` therefore needs no access to the parent directories, such as root's home directory.
    return {
        "cwd": data_directory,
        "env": {"LC_ALL": "C", "PGDATA": "/proc/self/cwd"},
        "user": account.pw_uid,
        "group": account.pw_gid,
        "extra_groups": [],
    }
