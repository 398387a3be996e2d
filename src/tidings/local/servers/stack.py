"""Runs Kafka and PostgreSQL for the duration of a `with` block."""

import fcntl
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tidings.core.errors import TidingsError
from tidings.local.servers.kafka import Kafka
from tidings.local.servers.postgres import Postgres
from tidings.local.servers.steps import run_steps


@dataclass(frozen=True)
class Servers:
    kafka: Kafka
    postgres: Postgres

    def get_environ(self) -> dict[str, str]:
        """Return the environment variables that point Tidings at these servers."""
        return {"TIDINGS_KAFKA_BROKERS": self.kafka.bootstrap, "TIDINGS_DATABASE_URL": self.postgres.url}


@contextmanager
def run_servers(directory: Path, brokers: int = 1) -> Iterator[Servers]:
    """Start both servers concurrently, with their data in `directory`. Ctrl-C and SIGTERM stop them."""
    kafka = Kafka(directory / "kafka", brokers)
    postgres = Postgres(directory / "postgres")
    error_message = f"Servers are already running in {directory}: stop them first."
    with _exit_on_sigterm(), lock_directory(directory, error_message), ExitStack() as stack:
        stack.callback(kafka.stop)
        stack.callback(postgres.stop)
        run_steps(kafka.start_in_steps(), postgres.start_in_steps())
        yield Servers(kafka, postgres)


@contextmanager
def lock_directory(directory: Path, error_message: str) -> Iterator[None]:
    """Lock `directory`. Raises TidingsError with `error_message` if another process holds the lock."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (directory / "servers.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TidingsError(error_message) from None
        yield


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise SystemExit, so that cleanup runs.

    Does nothing outside the main thread, or if the SIGTERM handler is not the default.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
