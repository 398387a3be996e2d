"""The programs that the local servers need, and their cache directories."""

import hashlib
import os
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tidings.core.errors import TidingsError
from tidings.local.servers.prefix import COMPLETE, get_user_cache_directory
from tidings.local.servers.process import Process
from tidings.local.servers.steps import Steps

JAR_PINS = Path(__file__).with_name("kafka-jars.txt")
POSTGRES_MAJOR_VERSION = 18


@dataclass(frozen=True)
class Program:
    name: str
    directory: Path
    source: str
    """A conda-forge requirement, or `jars` for the jars in JAR_PINS."""

    def fetch_in_steps(self) -> Steps:
        """Download the program unless it is cached. The download runs in an interruptible child process."""
        if (self.directory / COMPLETE).exists():
            return
        require_extra()
        print(f"Fetching {self.name} into {self.directory} (first run only)", file=sys.stderr)
        with tempfile.NamedTemporaryFile() as log_file:
            download = Process(self.name, Path(log_file.name))
            command = [
                sys.executable,
                "-P",
                "-m",
                "tidings.local.servers.download",
                self.source,
                str(self.directory),
            ]
            try:
                yield from download.run_command(command, umask=0o022)
            except TidingsError as error:
                cause = download.read_output().strip().rpartition("\n")[2] or error
                raise TidingsError(
                    f"Could not fetch {self.name} ({cause}). Check the network, HTTPS_PROXY if you need a "
                    f"proxy, and that {self.directory.parent} is writable and has free space; then try again."
                ) from error


def require_extra() -> None:
    """Raise TidingsError unless the packages of the `local` extra are installed."""
    if not all(map(find_spec, ("rattler", "jgo", "trustme"))):
        raise TidingsError(
            "The local servers need the `local` extra, `tidings[local]`:"
            " run `pip install '.[local]'` in Tidings' source."
        )


def get_java_program() -> Program:
    return Program("Java", get_user_cache_directory() / "openjdk-25", "openjdk 25.*")


def get_kafka_program() -> Program:
    pins_digest = hashlib.sha256(JAR_PINS.read_bytes()).hexdigest()[:12]
    return Program("Apache Kafka", get_user_cache_directory() / f"kafka-{pins_digest}", "jars")


def get_postgres_program(major_version: int = POSTGRES_MAJOR_VERSION) -> Program:
    # When started by root, PostgreSQL runs as `nobody`, which cannot access root's home directory.
    # Every user can read /var/cache. Unlike /tmp, only root can write to it, so no other user can replace the
    # program.
    cache_directory = Path("/var/cache/tidings") if os.geteuid() == 0 else get_user_cache_directory()
    return Program(
        "PostgreSQL", cache_directory / f"postgresql-{major_version}", f"postgresql {major_version}.*"
    )
