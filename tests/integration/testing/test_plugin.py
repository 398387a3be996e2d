"""A project outside the checkout installs the wheel, and tests its handler with `tidings_stack`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.tools import ROOT, run_command
from tests.support.manual import read_code_blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FURTHER_TESTS = """
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import tidings
from tidings.client import AuditRecord, KafkaPublisher, Message


def test_the_wheel_is_used():
    assert "site-packages" in tidings.__file__


def test_each_test_has_its_own_tenant(tidings_stack):
    assert tidings_stack.call_api("GET", "/v1/messages")["items"] == []
    with pytest.raises(AssertionError, match="got 403"):
        tidings_stack.call_api("GET", "/admin/v1/status")
    assert tidings_stack.call_api("GET", "/admin/v1/status", token=tidings_stack.operator_token)
    with pytest.raises(AssertionError, match="but got 0"):
        tidings_stack.receiver.wait_for_requests(timeout_seconds=0.1)
    with KafkaPublisher(tidings_stack.kafka_brokers) as publisher:
        publisher.publish(AuditRecord(organization_id=tidings_stack.organization_id, operation="app.rename"))
    [request] = tidings_stack.receiver.wait_for_requests(kind="audit")
    assert request.headers["user-agent"].startswith("Shop")
    assert tidings_stack.receiver.requests == [request]


def test_requests_are_forwarded(tidings_stack):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204 if "webhook-signature" in self.headers else 400)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        tidings_stack.receiver.forward_to(f"http://127.0.0.1:{server.server_port}/")
        tidings_stack.client.publish(Message(type="t", data=1))
        assert tidings_stack.receiver.wait_for_requests()[0].status == 204


def test_a_handlers_exception_is_raised(tidings_stack):
    tidings_stack.receiver.handle_with(lambda request: request.json["absent"])
    tidings_stack.client.publish(Message(type="t", data=1))
    with pytest.raises(KeyError, match="absent"):
        tidings_stack.receiver.wait_for_requests()
"""


def test_a_project_with_the_wheel_runs_the_documented_tests(tmp_path):
    uv, project = Path(sys.executable).with_name("uv"), tmp_path / "project"
    run_command(uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    run_command(uv, "venv", "--python", sys.executable, project / ".venv")
    [wheel], python = tmp_path.glob("*.whl"), project / ".venv/bin/python"
    requirements = "--constraints", ROOT / "requirements.lock", "pytest", f"{wheel}[local]"
    run_command(uv, "pip", "install", "--python", python, *requirements)
    documented_tests, conftest = read_code_blocks("how-to/test-with-pytest.md", "python")
    for name, source in {
        "shop.py": read_code_blocks("how-to/python-client.md", "python")[-1],
        "conftest.py": conftest,
        "test_documented.py": documented_tests,
        "test_further.py": FURTHER_TESTS,
    }.items():
        (project / name).write_text(source)

    environ = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
    command = [python, "-m", "pytest", "-W", "error", "--durations=5"]
    process = subprocess.run(command, cwd=project, env=environ, capture_output=True, text=True)

    assert process.returncode == 0, process.stdout + process.stderr
    assert " 6 passed " in process.stdout
    print(process.stdout)  # for `pytest -rP`
