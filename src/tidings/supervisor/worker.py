"""The process of one role. It exits on any unhandled error: a restart is the only recovery path."""

import asyncio
import gc
import importlib
import os
import resource
import signal
from contextlib import AsyncExitStack
from multiprocessing.connection import Connection
from time import monotonic
from typing import NoReturn

import structlog
import uvloop
from aiokafka.errors import KafkaError
from setproctitle import setproctitle

from tidings.control.installation.restore import recover_from_kafka
from tidings.control.kafka_cluster import require_cluster
from tidings.core.errors import (
    CheckpointOutOfRangeError,
    ConfigurationError,
    MaintenanceError,
    TidingsError,
    UnavailableError,
)
from tidings.kafka import admin as kafka_admin
from tidings.runtime import Runtime, open_runtime
from tidings.settings import Settings, read_settings
from tidings.storage import partition_growth
from tidings.storage.availability import monitor_database
from tidings.storage.pool import UNAVAILABLE_ERRORS
from tidings.supervisor import (
    EXIT_CHECKPOINT_OUT_OF_RANGE,
    EXIT_CONFIGURATION_ERROR,
    PROBES_ROLE,
    ROLE_MODULES,
    get_shutdown_timeout_seconds,
)
from tidings.tasks import run_until_first_completes
from tidings.telemetry import heartbeat, logs, tracing

# On its first start, a worker raises ConfigurationError if a server does not respond within this time.
FIRST_CONNECT_TIMEOUT_SECONDS = 15
CONNECT_ATTEMPT_TIMEOUT_SECONDS = 60
API_STATEMENT_TIMEOUT_SECONDS = 30
# This timeout is long so that a background role can wait for a lock. `monitor_database` detects an
# unresponsive server much sooner.
WORKER_STATEMENT_TIMEOUT_SECONDS = 15 * 60
TRACED_ROLES = ("api", "sequencer", "fanout", "sender")  # the roles that record spans

log = structlog.get_logger()


async def _check_partition_count(runtime: Runtime, is_first_start: bool) -> None:
    """Set `runtime.partitions`, or raise MaintenanceError if the partition count is being increased.

    On the first start, raises ConfigurationError if TIDINGS_PARTITIONS differs from the stored count. A
    restarted worker only logs the mismatch, so that it resumes as soon as the increase has completed.
    """
    counts = await partition_growth.get_counts(runtime.pool)
    if counts.target:
        raise MaintenanceError(counts.describe_growth())
    runtime.partitions = counts.current
    if mismatch := counts.describe_mismatch(runtime.settings.partitions):
        if is_first_start:
            raise ConfigurationError(mismatch)
        log.warning("outdated setting", error=mismatch)


async def _connect_with_retry(
    stack: AsyncExitStack, settings: Settings, role: str, is_first_start: bool
) -> Runtime:
    """Retry until PostgreSQL and Kafka respond, so that an outage of any duration causes only one restart.

    Raises ConfigurationError if `is_first_start` is true and a server is still unreachable after
    FIRST_CONNECT_TIMEOUT_SECONDS.
    """
    started_at = monotonic()
    pool_size = 10 if role == "api" else 5
    statement_timeout = API_STATEMENT_TIMEOUT_SECONDS if role == "api" else WORKER_STATEMENT_TIMEOUT_SECONDS
    while True:
        try:
            async with asyncio.timeout(CONNECT_ATTEMPT_TIMEOUT_SECONDS), AsyncExitStack() as attempt_stack:
                runtime = await attempt_stack.enter_async_context(
                    open_runtime(settings, size=pool_size, timeout=statement_timeout)
                )
                await _check_partition_count(runtime, is_first_start)
                runtime.kafka_cluster_id = await require_cluster(runtime.pool, settings)
                await kafka_admin.require_topics(settings, role)
                await recover_from_kafka(runtime)
                stack.push_async_exit(attempt_stack.pop_all())
                return runtime
        except (UnavailableError, KafkaError, *UNAVAILABLE_ERRORS) as error:
            # UNAVAILABLE_ERRORS can occur even if the address is correct, for example on a read-only standby.
            may_be_wrong_address = (
                is_first_start
                and isinstance(error, UnavailableError | KafkaError)
                and not isinstance(error, MaintenanceError)
            )
            reason = str(error) or f"PostgreSQL or Kafka does not answer: {error!r}"
            if may_be_wrong_address and monotonic() - started_at > FIRST_CONNECT_TIMEOUT_SECONDS:
                raise ConfigurationError(reason) from None
            if not may_be_wrong_address:
                log.warning("waiting", error=reason)
            heartbeat.set_not_ready_reason(reason)
            await asyncio.sleep(1)


async def _run_role(settings: Settings, role: str, is_first_start: bool, stop: asyncio.Event) -> None:
    if role == PROBES_ROLE:
        from tidings.telemetry import probes

        return await probes.serve_probes(settings, stop)
    if role in TRACED_ROLES:
        tracing.start_tracing(role)
    module = importlib.import_module(ROLE_MODULES[role])
    async with AsyncExitStack() as stack:
        connect_task = asyncio.create_task(_connect_with_retry(stack, settings, role, is_first_start))
        await run_until_first_completes(connect_task, stop.wait())
        if not stop.is_set():
            runtime = connect_task.result()
            runtime.stop = stop
            partition_growth.worker_partition_count.set(runtime.partitions)
            # Reduce GC work: existing objects are permanent, and reference counting frees most new objects.
            gc.freeze()
            gc.set_threshold(20_000, 20, 20)
            # The API does not run `monitor_database`. It keeps running during an outage, so that each request
            # gets a response, such as a 503.
            await run_until_first_completes(
                module.run(runtime), *([] if role == "api" else [monitor_database(settings)])
            )
    return None


def _exit_process(name: str, exit_code: int, reason: str = "") -> NoReturn:
    """Exit without cleanup, because closing the Kafka clients can take minutes during a broker outage."""
    if reason:
        (heartbeat.get_directory() / f"{name}.reason").write_text(reason, "utf-8", errors="backslashreplace")
    os._exit(exit_code)


async def _run_until_exit(role: str, name: str, is_first_start: bool, stop_descriptor: int) -> None:
    settings, loop, stop = read_settings(), asyncio.get_running_loop(), asyncio.Event()
    logs.configure_logging(settings.log_level, role=name)

    def on_stop() -> None:
        loop.remove_reader(stop_descriptor)
        stop.set()
        loop.call_later(get_shutdown_timeout_seconds(role), _exit_process, name, 1)

    loop.add_signal_handler(signal.SIGTERM, on_stop)
    loop.add_reader(stop_descriptor, on_stop)
    try:
        await run_until_first_completes(
            _run_role(settings, role, is_first_start, stop), heartbeat.run_heartbeat_loop(name)
        )
    except ConfigurationError as error:
        _exit_process(name, EXIT_CONFIGURATION_ERROR, str(error))
    except CheckpointOutOfRangeError as error:
        _exit_process(name, EXIT_CHECKPOINT_OUT_OF_RANGE, str(error))
    except (TidingsError, KafkaError, *UNAVAILABLE_ERRORS) as error:
        log.error("stopping", error=str(error) or repr(error))
        _exit_process(name, 1)
    except Exception:
        log.exception("crashed")
        _exit_process(name, 1)
    tracing.stop_tracing()
    _exit_process(name, 0)


def run_worker(
    role: str, name: str, is_first_start: bool, stop_reader: Connection, stop_writer: Connection
) -> None:
    """The entry point of a worker process. The worker stops on SIGTERM, or when `stop_reader` reaches EOF."""
    stop_writer.close()  # so that EOF occurs when the supervisor closes its own copy, or exits
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # replaces the handler inherited from the supervisor
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor handles Ctrl-C
    setproctitle(f"tidings worker {name}")
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (10_240 if hard_limit == resource.RLIM_INFINITY else hard_limit, hard_limit)
    )
    uvloop.run(_run_until_exit(role, name, is_first_start, stop_reader.fileno()))
