"""The local server upgrades a data directory of PostgreSQL 17. These tests download that version."""

import subprocess
import sys

import asyncpg
import pytest

from tests.support.local_environment import find_processes_in
from tests.support.waiting import wait_until
from tidings.core.errors import TidingsError
from tidings.local.servers.postgres import Postgres

pytestmark = pytest.mark.slow

SAMPLE_DATA = r"""
    create table samples (id bigserial primary key, body bytea, note text) partition by range (id);
    create table samples_all partition of samples default;
    insert into samples (body, note)
    select sha256(n::text::bytea), E'Zoë\nCREATE ROLE tidings;\n' || n from generate_series(1, 20000) n;
    create role reporter;
    grant select on samples to reporter;
"""
SNAPSHOT_QUERY = """
    select (select md5(string_agg(samples::text, '' order by id)) from samples),
        (select last_value from samples_id_seq),
        has_table_privilege('reporter', 'samples', 'select'),
        (select array_agg(tablename order by tablename) from pg_tables where schemaname = 'public'),
        (select array_agg(datname order by datname) from pg_database)
"""
START_SCRIPT = (
    "import pathlib, sys, tidings.local.servers.postgres as p; p.Postgres(pathlib.Path(sys.argv[1])).start()"
)


async def read_snapshot(server):
    connection = await asyncpg.connect(server.url)
    try:
        return tuple(await connection.fetchrow(SNAPSHOT_QUERY))
    finally:
        await connection.close()


@pytest.fixture
async def old_snapshot(tmp_path):
    """Leaves a data directory of PostgreSQL 17 in `tmp_path`."""
    with Postgres(tmp_path, major_version=17) as server:
        connection = await asyncpg.connect(server.url)
        await connection.execute(SAMPLE_DATA)
        await connection.execute("create database scratch")
        await connection.close()
        return await read_snapshot(server)


async def assert_upgraded(directory, expected_snapshot):
    with Postgres(directory) as server:
        assert await read_snapshot(server) == expected_snapshot
    assert (directory / "data/PG_VERSION").read_text() == "18\n"
    assert {path.name for path in directory.iterdir()} == {"data", "password", "server.log"}


async def test_an_upgrade_keeps_rows_sequences_roles_and_databases(tmp_path, old_snapshot):
    await assert_upgraded(tmp_path, old_snapshot)


async def test_an_upgrade_completes_after_being_killed_at_each_stage(tmp_path, old_snapshot):
    for marker in "upgrade.sql", "data.new/PG_VERSION", "data.new/postmaster.opts":
        process = subprocess.Popen([sys.executable, "-c", START_SCRIPT, tmp_path])
        try:
            await wait_until((tmp_path / marker).exists, interval=0.005)
        finally:
            process.kill()
            process.wait()
        await wait_until(lambda: not find_processes_in(tmp_path))
        assert (tmp_path / "data/PG_VERSION").read_text() == "17\n"

    await assert_upgraded(tmp_path, old_snapshot)


async def test_an_upgrade_completes_after_an_interruption_around_its_renames(tmp_path, old_snapshot):
    (tmp_path / "data").rename(tmp_path / "data.old")
    (tmp_path / "data.new").mkdir()
    await assert_upgraded(tmp_path, old_snapshot)

    (tmp_path / "data.old/base").mkdir(parents=True)
    await assert_upgraded(tmp_path, old_snapshot)


async def test_a_failed_restore_keeps_the_old_data(tmp_path, old_snapshot):
    # pg_dumpall writes this constraint before the rows, so the restore fails on them.
    with Postgres(tmp_path, major_version=17) as server:
        connection = await asyncpg.connect(server.url)
        await connection.execute(
            """create table only_17 (n int check (current_setting('server_version') like '17%'));
            insert into only_17 values (1)"""
        )
        await connection.close()
        expected_snapshot = await read_snapshot(server)

    with pytest.raises(TidingsError, match=r"from PostgreSQL 17 to 18, and left it unchanged.*only_17"):
        Postgres(tmp_path).start()

    with Postgres(tmp_path, major_version=17) as server:
        assert await read_snapshot(server) == expected_snapshot
