"""Liveness and readiness of each process, for `/healthz` and `/readyz`.

Each monitored loop calls `record_heartbeat`. Each process writes the heartbeat of its least recently active
loop to a file. All processes of one `tidings run` write to one directory, which the supervisor creates.
"""

import asyncio
import os
import time
from pathlib import Path

import msgspec

DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # shared with the multiprocess metrics files
LIVENESS_TIMEOUT_SECONDS = 20.0

_heartbeat_times: dict[str, float] = {}  # the monotonic time of each loop's last heartbeat, by loop name
_not_ready_reason: str | None = "starting"
_blocking_reasons: dict[object, str] = {}  # keyed by the `source` argument of `set_blocked`


class Heartbeat(msgspec.Struct):
    recorded_at: float
    loop_name: str = "event loop"
    not_ready_reason: str | None = "starting"
    pid: int | None = None

    def get_liveness_error(self, timeout_seconds: float = LIVENESS_TIMEOUT_SECONDS) -> str | None:
        elapsed_seconds = time.monotonic() - self.recorded_at
        return (
            f"its {self.loop_name} has made no progress for {elapsed_seconds:.0f} s"
            if elapsed_seconds > timeout_seconds
            else None
        )


def record_heartbeat(loop_name: str) -> None:
    """Record in memory that the loop `loop_name` has made progress."""
    _heartbeat_times[loop_name] = time.monotonic()


def set_not_ready_reason(reason: str | None) -> None:
    """Set the reason why this process is not ready. None means ready, unless the process is blocked."""
    global _not_ready_reason
    _not_ready_reason = reason


def set_blocked(source: object, reason: str | None) -> None:
    """Record why `source` is waiting for an external service. None clears the reason.

    A blocked process is not ready. A restart would not help, so the process passes the liveness check as long
    as its event loop runs.
    """
    if reason is None:
        _blocking_reasons.pop(source, None)
    else:
        _blocking_reasons[source] = reason


def get_blocking_reasons() -> list[str]:
    return list(_blocking_reasons.values())


def get_directory() -> Path:
    return Path(os.environ[DIRECTORY_VARIABLE])


def write_heartbeat(process_name: str, heartbeat: Heartbeat) -> None:
    """Atomically replace the heartbeat file of `process_name`."""
    temporary_path = get_directory() / f"{process_name}.{os.getpid()}"
    temporary_path.write_bytes(msgspec.json.encode(heartbeat))
    temporary_path.replace(get_directory() / f"{process_name}.heartbeat")


async def run_heartbeat_loop(process_name: str) -> None:
    while True:
        record_heartbeat("event loop")
        blocking_reason = next(iter(_blocking_reasons.values()), None)
        if blocking_reason:
            _heartbeat_times.update(dict.fromkeys(_heartbeat_times, time.monotonic()))
        loop_name = min(_heartbeat_times, key=_heartbeat_times.__getitem__)
        write_heartbeat(
            process_name,
            Heartbeat(
                _heartbeat_times[loop_name], loop_name, blocking_reason or _not_ready_reason, os.getpid()
            ),
        )
        await asyncio.sleep(0.1 if _not_ready_reason else 1)


def read_heartbeats() -> dict[str, Heartbeat]:
    paths = sorted(get_directory().glob("*.heartbeat"))
    return {path.stem: msgspec.json.decode(path.read_bytes(), type=Heartbeat) for path in paths}
