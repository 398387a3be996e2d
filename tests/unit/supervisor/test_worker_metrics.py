"""A restarted worker continues its counters in the same files, and starts with no gauge values."""

import json
import os
import subprocess
import sys

import pytest

from tidings.telemetry import heartbeat

# Runs in a new interpreter, because the metrics module reads the environment at import time.
SUPERVISOR_SCRIPT = """
import json
from tidings.supervisor import processes, worker as worker_module
from tidings.telemetry import heartbeat, logs, metrics

def print_state():
    file_names = sorted(file.name for file in heartbeat.get_directory().glob("counter_*.db"))
    print(json.dumps([file_names, metrics.render_metrics().decode().splitlines()]), flush=True)

logs.configure_logging("info")
worker_module.run_worker = lambda *_: (metrics.REJECTS.inc(), metrics.IN_FLIGHT.inc())
worker = processes.Worker("sender", "sender-2")
for _ in range(2):
    worker.start((None, None))
    worker.process.join()
    print_state()
    processes._handle_exit(worker, worker.process, [worker])
print_state()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker inherits the replaced entry point")
def test_a_restart_adds_no_metrics_file(tmp_path):
    environ = os.environ | {heartbeat.DIRECTORY_VARIABLE: str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", SUPERVISOR_SCRIPT], env=environ, text=True)
    *states, (_, samples_after_exit) = map(json.loads, output.splitlines())
    assert len(states) == 2
    for start_count, (file_names, samples) in enumerate(states, 1):
        assert file_names == ["counter_MainProcess.db", "counter_sender-2.db"]
        assert f"tidings_rejects_total {start_count}.0" in samples
        assert "tidings_requests_in_flight 1.0" in samples
    assert "tidings_requests_in_flight 0.0" in samples_after_exit
