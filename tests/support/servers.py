"""The Kafka and PostgreSQL that tests run on."""

import asyncio
import os
import shutil
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import docker
import requests

from tidings.local.servers.stack import run_servers


@contextmanager
def provide_servers():
    """Yields (brokers, admin database URL): from the environment, else containers, else local servers."""
    configured_addresses = (
        os.environ.get("TIDINGS_TEST_KAFKA_BROKERS"),
        os.environ.get("TIDINGS_TEST_DATABASE_URL"),
    )
    if all(configured_addresses):
        yield configured_addresses
    else:
        with _run_containers() if _is_docker_available() else _run_local_servers() as addresses:
            yield addresses


def _is_docker_available():
    try:
        with closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except docker.errors.DockerException, requests.RequestException:
        return False


@contextmanager
def _run_containers():
    from testcontainers.community.kafka import KafkaContainer
    from testcontainers.community.postgres import PostgresContainer

    kafka = (
        KafkaContainer()
        .with_kraft()
        .with_env("KAFKA_AUTO_CREATE_TOPICS_ENABLE", "false")
        .with_env("KAFKA_TRANSACTION_STATE_LOG_MIN_ISR", "1")
        .with_env("KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS", "1")
        .with_env("KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR", "1")
    )
    postgres = PostgresContainer("postgres:18", driver=None).with_command("postgres -c max_connections=400")
    with kafka, postgres:
        yield kafka.get_bootstrap_server(), postgres.get_connection_url()


@contextmanager
def _run_local_servers():
    with (
        tempfile.TemporaryDirectory(prefix="tidings-test-") as directory,
        run_servers(Path(directory)) as local_servers,
    ):
        yield local_servers.kafka.bootstrap, local_servers.postgres.url


async def run_postgres_tool(engine, name, *arguments):
    """Run the client program `name` from the server's BINDIR, or else from PATH."""
    query = "select setting from pg_config where name = 'BINDIR'"
    path = os.pathsep.join([await engine.db.fetchval(query), os.environ["PATH"]])
    process = await asyncio.create_subprocess_exec(
        shutil.which(name, path=path) or name, "--dbname", engine.settings.database_url, *arguments
    )
    assert await process.wait() == 0
