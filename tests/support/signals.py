"""Suspends and kills processes that a test started."""

from contextlib import contextmanager, suppress

import psutil

from tests.support.waiting import wait_until


def get_server_processes(server):
    """Returns a local server's process and its children. PostgreSQL has one child for each connection."""
    parent = psutil.Process(server.pid)
    return [parent, *parent.children()]


def _apply_to_processes(action, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


@contextmanager
def suspend_processes(*processes):
    try:
        _apply_to_processes(psutil.Process.suspend, processes)
        yield
    finally:
        _apply_to_processes(psutil.Process.resume, processes)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def kill_processes(*processes):
    _apply_to_processes(psutil.Process.kill, processes)
    await wait_until(lambda: all(map(has_exited, processes)))


async def restart_worker(run, role, method="terminate"):
    """Calls `method` (`terminate` or `kill`) on the worker of `role`, and waits for a ready replacement."""
    [worker] = run.get_workers(role)
    getattr(worker, method)()
    await wait_until(lambda: set(run.get_workers(role)) - {worker})
    await run.wait_until_ready()
