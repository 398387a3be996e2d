"""PostgreSQL over TLS, and behind PgBouncer."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.smoke_test import run_smoke_test
from tests.support.tenants import make_unique_id
from tidings.core.errors import ConfigurationError
from tidings.local.certificates import LocalCA
from tidings.local.ports import find_free_port
from tidings.local.servers.postgres import Postgres
from tidings.local.servers.process import Process
from tidings.local.servers.steps import run_steps
from tidings.settings import Settings
from tidings.storage.pool import open_pool

POSTGRES_15_BIN = Path("/usr/lib/postgresql/15/bin")


async def get_connection_error(url):
    with pytest.raises(ConfigurationError, match=r"^TIDINGS_DATABASE_URL [^\n]+$") as raised:
        async with open_pool(Settings(kafka_brokers=(), database_url=url)):
            pass
    assert urlsplit(url).password not in str(raised.value)
    return str(raised.value)


def replace_password(url, password):
    return url.replace(urlsplit(url).password, password)


@pytest.fixture(scope="module")
def tls_url(tmp_path_factory):
    """The URL of a server that requires TLS."""
    directory = tmp_path_factory.mktemp("tls")
    ca, server, data_directory = (
        LocalCA(directory / "ca"),
        Postgres(directory / "pg"),
        directory / "pg" / "data",
    )
    with server:
        server.stop()
        shutil.chown(
            shutil.copy(ca.issue_certificate(), data_directory / "server.pem"), data_directory.stat().st_uid
        )
        (data_directory / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
        server.settings |= {"ssl": "on", "ssl_cert_file": "server.pem", "ssl_key_file": "server.pem"}
        server.start()
        yield f"{server.url}?sslmode=verify-full&sslrootcert={ca.ca_file}"


@pytest.mark.slow
async def test_the_engine_delivers_over_verified_tls(new_engine, servers, tls_url):
    engine = await new_engine((servers[0], tls_url))
    await engine.start()
    await run_smoke_test(engine)


async def test_a_connection_error_names_its_cause(tls_url, tmp_path):
    async with open_pool(Settings(kafka_brokers=(), database_url=tls_url)) as db:
        assert await db.fetchval("select ssl from pg_stat_ssl where pid = pg_backend_pid()")
    base_url = tls_url.partition("?")[0]
    verify_url_prefix = f"{base_url}?sslmode=verify-full&sslrootcert="
    assert "password authentication failed" in await get_connection_error(
        replace_password(tls_url, make_unique_id("wrong"))
    )
    assert "fails verification against `sslrootcert`" in await get_connection_error(
        f"{verify_url_prefix}{LocalCA(tmp_path).ca_file}"
    )
    assert "does not exist" in await get_connection_error(f"{verify_url_prefix}{tmp_path}/none.pem")
    assert "no encryption" in await get_connection_error(f"{base_url}?sslmode=disable")


@pytest.fixture(scope="module")
def pgbouncer_url():
    """The URL of Debian's `pgbouncer`, with a pool of 4 connections to Debian's `postgresql-15`."""
    password, postgres_port, pgbouncer_port = make_unique_id("password"), find_free_port(), find_free_port()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        directory, user = Path(name), "nobody" if os.geteuid() == 0 else os.geteuid()  # neither runs as root
        shutil.chown(directory, user)
        (directory / "password").write_text(password)
        (directory / "users").write_text(f'"tidings" "{password}"\n')
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres_port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {pgbouncer_port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n"
        )
        postgres, pgbouncer = (
            Process(program, directory / f"{program}.log") for program in ("PostgreSQL", "PgBouncer")
        )
        stack.callback(postgres.stop)
        stack.callback(pgbouncer.stop)
        options = {"cwd": directory, "user": user, "env": {"LC_ALL": "C", "PGDATA": str(directory / "data")}}
        auth_arguments = [
            "--username=tidings",
            "--auth=scram-sha-256",
            "--pwfile=password",
            "--encoding=UTF8",
        ]
        run_steps(postgres.run_command([POSTGRES_15_BIN / "initdb", *auth_arguments, "--no-sync"], **options))
        listen_arguments = ["-h", "127.0.0.1", "-p", str(postgres_port), "-k", ""]
        run_steps(
            postgres.start_server(
                [POSTGRES_15_BIN / "postgres", *listen_arguments], ready="ready to accept", **options
            )
        )
        run_steps(
            pgbouncer.start_server(["/usr/sbin/pgbouncer", "pgbouncer.ini"], ready="process up", **options)
        )
        yield f"postgresql://tidings:{password}@127.0.0.1:{pgbouncer_port}/postgres"


@pytest.mark.slow
async def test_the_engine_delivers_through_pgbouncer_on_postgresql_15(new_engine, servers, pgbouncer_url):
    engine = await new_engine((servers[0], pgbouncer_url))
    assert (await engine.db.fetchval("show server_version")).startswith("15.")
    await engine.start()
    tenant, mock_endpoint = await run_smoke_test(engine), engine.receiver.create_endpoint(*[500] * 20)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish(
        "messages", *(tenant.build_message(id=f"m{index}", key=f"k{index % 7}") for index in range(40))
    )
    await tenant.wait_for_deliveries(endpoint, "delivered", 40)
    for command in ["doctor"], ["rekey"], ["migrate"]:
        await engine.run_cli_json(*command)
    assert "restarting" not in engine.read_log()


@pytest.mark.slow
async def test_pgbouncer_rejections_are_configuration_errors(pgbouncer_url):
    assert "authentication failed" in await get_connection_error(
        replace_password(pgbouncer_url, make_unique_id("wrong"))
    )
    assert "does not offer" in await get_connection_error(f"{pgbouncer_url}?sslmode=require")
