"""`tidings migrate`, and how `tidings run` starts, restarts and stops."""

import asyncio
import base64

import psutil
import pytest

from tests.support.waiting import wait_until
from tidings.local.ports import find_free_port

OTHER_KEY = base64.b64encode(b"k" * 32).decode()


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("kafka_brokers", None),
        ("kafka_brokers", "no-port"),
        ("database_url", "mysql://db"),
        ("database_url", "postgresql://db.invalid/tidings"),  # a remote host without `sslrootcert`
        ("master_key", None),
        ("master_key", "short"),
        ("master_key", OTHER_KEY),
        ("operator_token", None),
        ("partitions", "many"),
        ("audit_retry_delays", "1,soon"),
        ("topic_prefix", "other"),
        ("ca_file", "missing.pem"),
    ],
)
async def test_an_invalid_setting_fails_start_up_with_one_line_that_names_it(engine, setting, value):
    result = await engine.run_cli("run", "api", **{setting: value})
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert f"TIDINGS_{setting.upper()}" in line


async def test_fanout_fails_to_start_without_faust_cython_extensions(engine, monkeypatch):
    monkeypatch.setitem(engine.environ, "NO_CYTHON", "1")
    result = await engine.run_cli("run", "fanout", listen=f"127.0.0.1:{find_free_port()}")
    assert result.returncode == 1
    assert "NO_CYTHON" in result.stderr


async def test_a_port_in_use_fails_start_up_and_names_the_setting(engine):
    result = await engine.run_cli("run", "api")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "TIDINGS_LISTEN" in result.stderr


async def test_migrate_is_idempotent_and_safe_to_run_concurrently(new_engine):
    engine = await new_engine()
    await engine.db.execute("drop schema public cascade; create schema public")
    assert "tidings migrate" in (await engine.run_cli("run", "projector")).stderr
    results = await asyncio.gather(engine.run_cli_json("migrate"), engine.run_cli_json("migrate"))
    assert sorted(result["migrations"] for result in results) == [[], [1, 2]]
    assert await engine.run_cli_json("migrate", partitions=None) == {
        "migrations": [],
        "topics": [],
        "partitions": 4,
        "heldEndpoints": [],
        "heldSources": [],
    }


async def test_a_role_that_exits_is_restarted_and_a_stop_leaves_nothing_running(new_engine, receiver):
    engine, mock_endpoint = await new_engine(), receiver.create_endpoint()
    run = await engine.start()
    tenant = await engine.create_tenant()
    await tenant.create_message_endpoint(mock_endpoint)
    [fanout] = run.get_workers("fanout")
    fanout.kill()
    await engine.publish("messages", tenant.build_message())
    await mock_endpoint.wait_for_requests()
    workers = run.get_workers()
    assert await run.stop() == 0
    assert not [worker for worker in workers if worker.is_running()]
    assert "crashed" not in engine.read_log()


async def test_workers_do_not_outlive_a_killed_supervisor(new_engine):
    run = await (await new_engine()).start("housekeeper")
    workers = run.get_workers()
    assert len(workers) == 2  # the role, and the server of its probes
    run.process.kill()

    def has_exited(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await wait_until(lambda: all(map(has_exited, workers)))
