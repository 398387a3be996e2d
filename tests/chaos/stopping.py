"""Terminates a run on Ctrl-C or SIGTERM.

It does not unwind the stack: that would wait for servers that a fault has stopped, and their data is
discarded anyway.
"""

import os
import shutil
import signal
import tempfile
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.signals import has_exited

SIGNALS = signal.SIGINT, signal.SIGTERM


def _kill_descendants():
    descendants = psutil.Process().children(recursive=True)
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if child.name() == "postgres":
                child.send_signal(signal.SIGQUIT)  # SIGKILL would leak its shared memory
            else:
                os.killpg(child.pid, signal.SIGKILL)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    for _ in range(50):
        if descendants := [process for process in descendants if not has_exited(process)]:
            time.sleep(0.1)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def kill_on_signal():
    """On either signal, kills every descendant process, removes the temporary files and exits."""

    def handle_signal(signal_number, _):
        for stop_signal in SIGNALS:
            signal.signal(stop_signal, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(128 + signal_number)

    with tempfile.TemporaryDirectory(prefix="tidings-") as directory:
        tempfile.tempdir = directory
        for stop_signal in SIGNALS:
            signal.signal(stop_signal, handle_signal)
        yield
