"""Starts, monitors, restarts and stops the worker processes."""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import structlog

from tidings.core.errors import CheckpointOutOfRangeError, ConfigurationError
from tidings.core.partition_growth import DEFAULT_PARTITION_COUNT
from tidings.settings import Settings
from tidings.supervisor import (
    EXIT_CHECKPOINT_OUT_OF_RANGE,
    EXIT_CONFIGURATION_ERROR,
    KILL_DELAY_SECONDS,
    PROBES_ROLE,
    ROLE_MODULES,
    ROLES,
    get_shutdown_timeout_seconds,
)
from tidings.supervisor.listen_check import check_listen_addresses
from tidings.telemetry import heartbeat

STUCK_WORKER_TIMEOUT_SECONDS = 90.0
MIN_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 3.0
BACKOFF_RESET_UPTIME_SECONDS = 30

# A forked worker inherits the supervisor's imports, which are most of its start-up time. On macOS, the system
# libraries are not fork-safe.
_PROCESS_CONTEXT = (
    multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
)

log = structlog.get_logger()

type StopPipe = tuple[Connection, Connection]  # the read and write ends; workers stop when they read EOF


@dataclass
class Worker:
    role: str
    name: str  # the role, or `sender-<number>` for an additional sender
    process: BaseProcess | None = None
    started_at: float | None = None
    next_start_at: float = 0.0
    backoff_seconds: float = 0.0
    is_checkpoint_out_of_range: bool = False  # whether the last exit code was EXIT_CHECKPOINT_OUT_OF_RANGE

    def start(self, stop_pipe: StopPipe) -> None:
        from tidings.supervisor.worker import run_worker  # see `_preload_modules`

        is_first_start, self.started_at = self.started_at is None, time.monotonic()
        heartbeat.write_heartbeat(self.name, heartbeat.Heartbeat(self.started_at))
        arguments = self.role, self.name, is_first_start, *stop_pipe
        process = _PROCESS_CONTEXT.Process(target=run_worker, name=self.name, args=arguments)
        process.start()
        self.process = process


def plan_workers(roles: Sequence[str], core_count: int, partition_count: int) -> list[Worker]:
    """Return one worker per role in `roles`.

    If `roles` is empty, every role runs. In that case there is one sender per core, up to `partition_count`.
    If there is no `api` worker, a PROBES_ROLE worker is added to serve the health checks.
    """
    names = list(dict.fromkeys(roles or ROLES))
    workers = [Worker(role, role) for role in (names if "api" in names else [*names, PROBES_ROLE])]
    if not roles:
        workers += [
            Worker("sender", f"sender-{number}") for number in range(2, min(core_count, partition_count) + 1)
        ]
    return workers


def supervise_workers(settings: Settings, roles: Sequence[str]) -> None:
    """Run the workers for `roles` until SIGTERM or SIGINT. Restarts each worker that exits.

    Raises ConfigurationError if a setting is invalid or a worker exits with EXIT_CONFIGURATION_ERROR. Raises
    CheckpointOutOfRangeError if every worker's latest exit code is EXIT_CHECKPOINT_OUT_OF_RANGE. That check
    ignores the probes worker. All workers are stopped before this function returns or raises.
    """
    workers = plan_workers(roles, os.process_cpu_count() or 1, settings.partitions or DEFAULT_PARTITION_COUNT)
    if any(worker.role in ("api", "sender") for worker in workers):
        settings.decode_master_keys()
    if any(worker.role == "api" for worker in workers):
        settings.require_operator_token()
    check_listen_addresses(settings, [worker.role for worker in workers])
    signals: list[int] = []  # not a threading.Event, because a signal handler must not acquire a lock
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda received, _: signals.append(received))
    with tempfile.TemporaryDirectory(prefix="tidings-") as directory:
        os.environ[heartbeat.DIRECTORY_VARIABLE] = directory
        os.environ["PYTHONSAFEPATH"] = "1"  # keeps the working directory off a spawned worker's `sys.path`
        del sys.argv[1:]  # Faust parses the arguments when it is imported
        if _PROCESS_CONTEXT.get_start_method() == "fork":
            _preload_modules(workers)
        stop_reader, stop_writer = _PROCESS_CONTEXT.Pipe(duplex=False)
        try:
            _monitor_workers(workers, signals, settings, (stop_reader, stop_writer))
        finally:
            stop_writer.close()
            _join_workers(workers)


def _preload_modules(workers: list[Worker]) -> None:
    """Import the modules that `workers` need, so that forked workers share them.

    Set `heartbeat.DIRECTORY_VARIABLE` first, because the metrics module reads it at import time.
    """
    importlib.import_module("tidings.supervisor.worker")
    for worker in workers:
        if worker.role != PROBES_ROLE:
            importlib.import_module(ROLE_MODULES[worker.role])
    gc.freeze()  # otherwise a worker's garbage collector would write to the shared pages, which copies them


def _monitor_workers(
    workers: list[Worker], signals: list[int], settings: Settings, stop_pipe: StopPipe
) -> None:
    is_ready, next_check_at = False, 0.0
    while not signals:
        for worker in workers:
            if worker.process and not worker.process.is_alive():
                _handle_exit(worker, worker.process, workers)
            if worker.process is None and time.monotonic() >= worker.next_start_at:
                worker.start(stop_pipe)
        if time.monotonic() >= next_check_at:
            heartbeats = heartbeat.read_heartbeats()
            if not is_ready and (
                is_ready := not any(status.not_ready_reason for status in heartbeats.values())
            ):
                log.info("ready", listen=settings.listen, roles=[worker.name for worker in workers])
            for worker in workers:
                if worker.process and (
                    liveness_error := heartbeats[worker.name].get_liveness_error(STUCK_WORKER_TIMEOUT_SECONDS)
                ):
                    log.error("killing a stuck process", process=worker.name, reason=liveness_error)
                    worker.process.kill()
            next_check_at = time.monotonic() + (5 if is_ready else 0)
        time.sleep(0.2)


def _handle_exit(worker: Worker, process: BaseProcess, workers: list[Worker]) -> None:
    from tidings.telemetry import metrics  # see `_preload_modules`

    metrics.remove_process_gauges(worker.name)
    now, exit_code = time.monotonic(), process.exitcode
    process.close()
    worker.process = None
    worker.is_checkpoint_out_of_range = exit_code == EXIT_CHECKPOINT_OUT_OF_RANGE
    reason = f"exited with {exit_code}"
    if exit_code in (EXIT_CONFIGURATION_ERROR, EXIT_CHECKPOINT_OUT_OF_RANGE):
        reason = (heartbeat.get_directory() / f"{worker.name}.reason").read_text("utf-8")
    if exit_code == EXIT_CONFIGURATION_ERROR:
        raise ConfigurationError(reason)
    if all(other.is_checkpoint_out_of_range for other in workers if other.role != PROBES_ROLE):
        raise CheckpointOutOfRangeError(reason)
    if worker.is_checkpoint_out_of_range:
        worker.backoff_seconds = MAX_BACKOFF_SECONDS
    elif now - (worker.started_at or now) > BACKOFF_RESET_UPTIME_SECONDS:
        worker.backoff_seconds = MIN_BACKOFF_SECONDS
    else:
        worker.backoff_seconds = min(worker.backoff_seconds * 2 + MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
    worker.next_start_at = now + worker.backoff_seconds
    heartbeat.write_heartbeat(worker.name, heartbeat.Heartbeat(now, not_ready_reason=reason))
    metrics.RESTARTS.labels(worker.role).inc()
    log.error("restarting", process=worker.name, reason=reason)


def _join_workers(workers: list[Worker]) -> None:
    """Wait for `workers` to exit. Kills a worker that exceeds its shutdown timeout."""
    deadlines = {
        worker.process: time.monotonic() + get_shutdown_timeout_seconds(worker.role) + KILL_DELAY_SECONDS
        for worker in workers
        if worker.process
    }
    for process, deadline in deadlines.items():
        process.join(timeout=max(deadline - time.monotonic(), 0.1))
        if process.is_alive():
            process.kill()
            process.join()
