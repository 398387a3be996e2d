"""The libpq URLs that hosted services print, on a real server whose private CA comes from plain `openssl`."""

import shutil
import subprocess
from urllib.parse import parse_qs, urlsplit

import pytest

from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.local.certificates import LocalCA
from tidings.local.ports import find_free_port
from tidings.local.servers.postgres import Postgres
from tidings.settings import Settings
from tidings.storage.connection_url import build_connect_arguments
from tidings.storage.pool import open_pool

REMOTE_HOST = "db.invalid"  # only parsed, never contacted


@pytest.fixture(autouse=True)
def clear_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "PGHOST", "PGSSLMODE", "PGSSLROOTCERT", "PGSERVICE":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tls")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    for arguments in (
        f"req -x509 {new_key} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"req -x509 {new_key} -subj /CN=db -keyout db.key -out db.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(["openssl", *arguments.split()], cwd=directory, check=True, capture_output=True)
    postgres, data_directory = Postgres(directory / "pg"), directory / "pg" / "data"
    with postgres:
        postgres.stop()
        for name in "db.pem", "db.key":
            shutil.chown(shutil.copy(directory / name, data_directory), data_directory.stat().st_uid)
        postgres.settings |= {"ssl": "on", "ssl_cert_file": "db.pem", "ssl_key_file": "db.key"}
        postgres.start()
        postgres.ca_file = str(directory / "ca.pem")
        yield postgres


async def query_uses_tls(url):
    async with open_pool(Settings(kafka_brokers=(), database_url=url)) as db:
        return await db.fetchval("select ssl from pg_stat_ssl where pid = pg_backend_pid()")


@pytest.mark.parametrize(
    "query",
    [
        "sslmode=require&channel_binding=require",
        "sslmode=require&channel_binding=prefer&connect_timeout=10",
        "sslrootcert=system",
        "sslrootcert=system&sslnegotiation=direct&ssl_min_protocol_version=TLSv1.3",
        "sslmode=verify-full&sslrootcert={ca_file}&connect_timeout=0",
        "sslmode=require&pgbouncer=true&supa=base-pooler.x&connection_limit=1",
        "ssl=true&requiressl=1&gssencmode=disable&keepalives=1&keepalives_idle=30&sslsni=1&application_name=shop",
        "sslmode=require&options=-c%20work_mem%3D8MB&target_session_attrs=read-write",
    ],
)
async def test_libpq_parameters_are_accepted(server, monkeypatch, query):
    monkeypatch.setenv("SSL_CERT_FILE", server.ca_file)
    assert await query_uses_tls(f"{server.url}?{query.format(ca_file=server.ca_file)}")


@pytest.mark.parametrize(
    "query", ["sslmode=require&channel_binding=require", "sslmode=require&sslrootcert=system"]
)
async def test_an_untrusted_ca_is_rejected(server, monkeypatch, tmp_path, query):
    monkeypatch.setenv("SSL_CERT_FILE", str(LocalCA(tmp_path).ca_file))
    with pytest.raises(ConfigurationError, match="fails verification"):
        await query_uses_tls(f"{server.url}?{query}")


async def test_the_next_host_is_tried_and_the_host_parameter_overrides_the_authority(server):
    parts = urlsplit(server.url)
    unused_address = f"127.0.0.1:{find_free_port()}"
    assert await query_uses_tls(server.url.replace("@", f"@{unused_address},"))
    unused_url = server.url.replace(f"127.0.0.1:{parts.port}", unused_address)
    assert await query_uses_tls(f"{unused_url}?host=127.0.0.1&port={parts.port}")
    with pytest.raises(UnavailableError, match="TIDINGS_DATABASE_URL"):
        await query_uses_tls(unused_url)


@pytest.mark.parametrize(
    ("url", "environment", "expected_mode"),
    [
        (f"postgresql:///db?host={REMOTE_HOST}", {}, "verify-full"),
        (f"postgresql://localhost/db?host={REMOTE_HOST}", {}, "verify-full"),
        (f"postgresql://localhost:1,{REMOTE_HOST}:2/db", {}, "verify-full"),
        ("postgresql:///db", {"PGHOST": REMOTE_HOST}, "verify-full"),
        ("postgresql:///db?hostaddr=192.0.2.1", {}, "verify-full"),
        ("postgresql://127.0.0.1.invalid/db", {}, "verify-full"),
        (f"postgresql://{REMOTE_HOST}/db?sslmode=require", {}, "require"),
        ("postgresql://[::1]:5433,localhost/db", {"PGHOST": REMOTE_HOST}, "prefer"),
        ("postgresql://user:secret@/db?host=/cloudsql/project:region:name", {}, "prefer"),
    ],
)
def test_sslmode_defaults_to_verify_full_for_any_remote_host(
    monkeypatch, tmp_path, url, environment, expected_mode
):
    for name, value in (environment | {"PGSSLROOTCERT": str(LocalCA(tmp_path).ca_file)}).items():
        monkeypatch.setenv(name, value)
    dsn = build_connect_arguments(url, "test")["dsn"]
    assert parse_qs(urlsplit(dsn).query)["sslmode"] == [expected_mode]


@pytest.mark.parametrize(
    ("query", "expected_name"),
    [
        ("sslmode=disable&channel_binding=require", "channel_binding=require"),
        ("connect_timeout=soon", "connect_timeout=soon"),
        ("gssencmode=require", "gssencmode=require"),
        ("sslmode=yes", "sslmode=yes"),
        ("sslmode=verify-full", "sslrootcert"),
        ("no_such_parameter=1", "no_such_parameter"),
        (f"sslmode=verify-full&sslrootcert={__file__}", "certificate or key file"),
    ],
)
async def test_the_error_names_the_invalid_parameter(server, query, expected_name):
    with pytest.raises(ConfigurationError, match=f"^TIDINGS_DATABASE_URL .*{expected_name}"):
        await query_uses_tls(f"{server.url}?{query}")
