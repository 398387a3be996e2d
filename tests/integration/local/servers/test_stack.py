import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.local_environment import find_processes_in
from tests.support.waiting import wait_until
from tidings.core.errors import TidingsError
from tidings.local.servers.postgres import Postgres
from tidings.local.servers.stack import run_servers

PARENT_SCRIPT = """
import pathlib, sys, time
from tidings.local.servers.stack import run_servers
with run_servers(pathlib.Path(sys.argv[1])):
    time.sleep(600)
"""
STOP_SIGNALS = [signal.SIGTERM, *([signal.SIGKILL] if sys.platform == "linux" else [])]


def publish_in_a_transaction(brokers):
    """Returns the offset of the produced record."""
    offsets = []
    producer = Producer({"bootstrap.servers": brokers, "transactional.id": "test"})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce("kept", b"{}", on_delivery=lambda _, record: offsets.append(record.offset()))
    producer.commit_transaction(60)
    return offsets[0]


@pytest.mark.parametrize("stop_signal", STOP_SIGNALS, ids=lambda stop_signal: stop_signal.name)
async def test_starting_servers_exit_with_their_parent_process(tmp_path, stop_signal):
    parent = subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT, tmp_path])
    try:
        await wait_until(lambda: find_processes_in(tmp_path) or parent.poll() is not None, timeout=200)
        assert find_processes_in(tmp_path)
        parent.send_signal(stop_signal)
        parent.wait(90)
    finally:
        parent.kill()

    await wait_until(
        lambda: not find_processes_in(tmp_path), timeout=60 if stop_signal == signal.SIGKILL else 0
    )


@pytest.mark.slow
async def test_cluster_data_persists_across_a_restart(tmp_path):
    with run_servers(tmp_path, brokers=3) as first:
        admin = AdminClient({"bootstrap.servers": first.kafka.bootstrap})
        admin.create_topics([NewTopic("kept", 1)])["kept"].result()
        del admin
        offset = publish_in_a_transaction(first.kafka.bootstrap)
        db = await asyncpg.connect(first.postgres.url)
        await db.execute("create table kept as select 7")
        await db.close()

    with run_servers(tmp_path, brokers=3) as second:
        assert publish_in_a_transaction(second.kafka.bootstrap) > offset
        db = await asyncpg.connect(second.postgres.url)
        assert await db.fetchval("table kept") == 7
        await db.close()

        with pytest.raises(TidingsError, match="already running"), run_servers(tmp_path):
            pass


async def test_postgres_outlives_the_thread_that_started_it_and_requires_its_password(tmp_path):
    postgres = Postgres(tmp_path)
    with ThreadPoolExecutor() as executor:
        executor.submit(postgres.start).result()
    try:
        with pytest.raises(asyncpg.InvalidPasswordError):
            await asyncpg.connect(postgres.url, password="wrong")
    finally:
        postgres.stop()


def test_a_start_failure_reports_its_cause(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        postgres = Postgres(tmp_path, port=occupied_socket.getsockname()[1])
        with pytest.raises(TidingsError, match=r"PostgreSQL did not start: .*Address already in use"):
            postgres.start()
