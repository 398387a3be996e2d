"""Runs child processes. On Linux, the kernel signals each child to stop when this process exits."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tidings.core.errors import TidingsError
from tidings.local.servers.steps import Steps

_START_TIMEOUT_SECONDS = 180
_STOP_TIMEOUT_SECONDS = 30
_PR_SET_PDEATHSIG = 1
_ERROR_PATTERN = re.compile(r"FATAL|PANIC|ERROR|[Ee]rror:|Exception|could not bind")

# Linux sends the parent-death signal when the parent *thread* exits, so all children are spawned from one
# long-lived thread. KeyboardInterrupt is never raised in that thread, so Ctrl-C cannot interrupt a spawn.
_spawner = ThreadPoolExecutor(max_workers=1, thread_name_prefix="spawner")


class Process:
    """Runs one command at a time, and appends its output to `log_file`.

    `stop` sends `stop_signal` to the child. On Linux, the kernel sends `orphan_signal` to the child if the
    parent process exits first.
    """

    def __init__(
        self,
        name: str,
        log_file: Path,
        *,
        stop_signal: signal.Signals = signal.SIGTERM,
        orphan_signal: signal.Signals = signal.SIGKILL,
        stop_timeout_seconds: float = _STOP_TIMEOUT_SECONDS,
    ) -> None:
        self._name = name
        self._log_file = log_file
        self._stop_signal = stop_signal
        self._orphan_signal = orphan_signal
        self._stop_timeout_seconds = stop_timeout_seconds
        self._log_offset = 0
        self._spawn_future: Future[subprocess.Popen[bytes]] | None = None

    @property
    def is_running(self) -> bool:
        spawn_future = self._spawn_future
        return (
            spawn_future is not None
            and spawn_future.exception() is None
            and spawn_future.result().poll() is None
        )

    @property
    def pid(self) -> int:
        if not self.is_running:
            raise TidingsError(f"{self._name} is not running.")
        return self._child.pid

    def run_command(self, command: Sequence[str | Path], **options: Any) -> Steps:
        """Run `command` to completion, passing `options` to Popen. Raises TidingsError if it fails."""
        try:
            self._spawn(command, options)
            while self.is_running:
                yield
        finally:
            self.stop()
        if self._child.returncode:
            raise self._build_error("could not be set up")

    def start_server(self, command: Sequence[str | Path], *, ready: str, **options: Any) -> Steps:
        """Start `command`, and wait until its output contains `ready`.

        Raises TidingsError if the child exits first, or is not ready within _START_TIMEOUT_SECONDS.
        """
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        try:
            self._spawn(command, options)
            while ready not in self.read_output():
                if not self.is_running:
                    raise self._build_error("did not start")
                if time.monotonic() > deadline:
                    raise self._build_error(f"was not ready after {_START_TIMEOUT_SECONDS} s")
                yield
        except BaseException:
            self.stop()
            raise

    def raise_if_exited(self) -> None:
        """Raise TidingsError if the child is not running."""
        if not self.is_running:
            raise TidingsError(f"{self._name} has stopped (see {self._log_file})")

    def stop(self) -> None:
        """Send `stop_signal` and wait for the exit. Send SIGKILL if the wait times out or is interrupted."""
        if not self.is_running:
            return
        child = self._child
        try:
            child.send_signal(self._stop_signal)
            child.send_signal(signal.SIGCONT)  # a suspended process would not handle the signal
            with suppress(subprocess.TimeoutExpired):
                child.wait(self._stop_timeout_seconds)
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()

    def read_output(self) -> str:
        """Return the output of the latest command."""
        with self._log_file.open("rb") as log_file:
            log_file.seek(self._log_offset)
            return log_file.read().decode(errors="replace")

    @property
    def _child(self) -> subprocess.Popen[bytes]:
        assert self._spawn_future is not None
        return self._spawn_future.result()

    def _spawn(self, command: Sequence[str | Path], options: dict[str, Any]) -> None:
        with self._log_file.open("ab") as log_file:
            self._log_offset = log_file.tell()
            popen: Callable[[], subprocess.Popen[Any]] = partial(
                subprocess.Popen,
                command,
                stdout=log_file,
                stderr=log_file,
                # A new session keeps Ctrl-C from reaching a server, which must stop after its clients.
                start_new_session=True,
                preexec_fn=_build_preexec_function(self._orphan_signal),
                **{"stdin": subprocess.DEVNULL, **options},
            )
            self._spawn_future = _spawner.submit(popen)
            if error := self._spawn_future.exception():
                raise TidingsError(f"{self._name} could not be run: {error}") from error

    def _build_error(self, problem: str) -> TidingsError:
        lines = self.read_output().strip().splitlines() or ["no output"]
        cause = next(filter(_ERROR_PATTERN.search, lines), lines[-1])
        return TidingsError(f"{self._name} {problem}: {cause.strip()} (see {self._log_file})")


def _build_preexec_function(orphan_signal: signal.Signals) -> Callable[[], None] | None:
    """Return a `preexec_fn` that makes the kernel send `orphan_signal` to the child when its parent dies."""
    if sys.platform != "linux":
        return None
    set_orphan_signal = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(orphan_signal))
    parent_pid = os.getpid()

    def prepare_child() -> None:
        set_orphan_signal()
        if os.getppid() != parent_pid:
            os._exit(1)

    return prepare_child
