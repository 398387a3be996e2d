"""The configuration cache: its lease under high database latency, and incremental updates."""

import asyncio
import time
import uuid
from contextlib import asynccontextmanager

import msgspec
import pytest

from tests.support.config_reads import count_refresh_rows
from tests.support.delay_proxy import DelayProxy
from tests.support.engine import Engine
from tests.support.tenants import make_unique_id
from tidings.control.erasure.recovery import apply_marker
from tidings.core import clock
from tidings.core.errors import FencedError
from tidings.core.markers import Marker, hash_identifier
from tidings.core.offsets import PartitionId
from tidings.pipeline.sequencer.state_store import StateStore
from tidings.storage import config_cache, markers, stream_state
from tidings.storage.checkpoints import Assignment
from tidings.storage.config_cache import ConfigCache
from tidings.storage.config_loader import TABLE_NAMES, ConfigLoader
from tidings.storage.pool import open_pool


@pytest.fixture(scope="module")
async def database(servers, receiver):
    """A migrated engine that runs no role."""
    async with Engine(servers, receiver) as engine:
        yield engine


@asynccontextmanager
async def run_config_cache(pool, **options):
    cache = ConfigCache(pool, "Tidings", **options)
    task = asyncio.create_task(cache.run_refresh_loop())
    try:
        await cache.wait_for_config(20)
        yield cache
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def insert_project(tx, project_id, endpoint_count=1):
    """Returns the internal ids of the new project's endpoints, whose origin is `https://<project_id>`."""
    await tx.execute("insert into organizations values ('org', 'Test', 'business') on conflict do nothing")
    await tx.execute("insert into projects values ($1, 'org')", project_id)
    await tx.execute("insert into policies values ($1, 'default')", project_id)
    await tx.execute(
        "insert into api_keys (id, token_hash, project_id, policy_id, scopes)"
        " values ($1, $2, $1, 'default', '{}')",
        project_id,
        project_id.encode(),
    )
    rows = await tx.fetch(
        """
        insert into endpoints (internal_id, id, kind, owner, url, origin, encrypted_credentials)
        select gen_random_uuid(), n::text, 'messages', 'project:' || $1,
            'https://' || $1, 'https://' || $1, ''
        from generate_series(1, $2) n returning internal_id
        """,
        project_id,
        endpoint_count,
    )
    return {row["internal_id"] for row in rows}


def create_marker(action, project_id):
    owners, now = frozenset([hash_identifier(f"project:{project_id}")]), clock.get_time_ms()
    return Marker(id=str(uuid.uuid4()), action=action, issued_at=now, until=now, owners=owners)


async def test_an_erasure_removes_one_owner_without_reloading_the_others(database):
    erased, recreated, retained, notifications = (
        make_unique_id("prj"),
        make_unique_id("prj"),
        make_unique_id("prj"),
        [],
    )
    async with config_cache.config_transaction(database.db) as tx:
        await insert_project(tx, retained, 4500)  # more than two pages
        old_ids = await insert_project(tx, erased, 2) | await insert_project(tx, recreated)
        await tx.executemany("insert into pauses values ($1)", [(f"project:{erased}",), (min(old_ids),)])
    async with run_config_cache(database.db, on_change=notifications.append) as cache:
        config = cache.config
        assert len(config.get_owner_endpoints("messages", f"project:{retained}")) == 4500
        async with config_cache.config_transaction(database.db) as tx:
            names = {hash_identifier(owner): owner for owner in (f"project:{erased}", f"project:{recreated}")}
            for project_id in erased, recreated:
                await apply_marker(tx, create_marker("erase", project_id), names)
            new_ids = await insert_project(tx, recreated)
        assert await cache.wait_for_config(20) is config
    assert notifications[1:] == [old_ids | new_ids]
    expected = await config_cache.load_config(database.db, "Tidings")
    assert config.endpoints == expected.endpoints
    assert config.projects == expected.projects
    assert config.organizations == expected.organizations
    assert config.api_keys == expected.api_keys
    assert config.pauses == expected.pauses
    assert erased not in config.projects


async def test_a_change_reads_and_replaces_only_the_changed_rows(database):
    db, loader, project_id = database.db, ConfigLoader("Tidings", TABLE_NAMES), make_unique_id("prj")
    changed_id, deleted_id, *other_ids = await insert_project(db, project_id, 3000)
    await db.execute("analyze endpoints")
    assert await count_refresh_rows(db, loader) >= 3000
    cached = dict(loader.config.endpoints)
    assert cached[changed_id].options is cached[deleted_id].options

    for statement, argument in (
        ("""update endpoints set options = '{"rateLimit": 5}' where internal_id = $1""", changed_id),
        ("update endpoints set deleted = true where internal_id = $1", deleted_id),
        ("insert into pauses values ($1)", f"project:{project_id}"),
        ("update api_keys set deleted = true where id = $1", project_id),
    ):
        await db.execute(statement, argument)
        assert await count_refresh_rows(db, loader) < 50, statement
    endpoints = loader.config.endpoints
    assert (endpoints[changed_id].options.rate_limit, deleted_id in endpoints) == (5, False)
    assert all(endpoints[id_] is cached[id_] for id_ in other_ids)
    assert cached[other_ids[0]].options.rate_limit is None


async def test_a_pause_origin_or_marker_notifies_only_the_endpoints_that_it_affects(database):
    project_id, notifications = make_unique_id("prj"), []
    async with config_cache.config_transaction(database.db) as tx:
        await insert_project(tx, make_unique_id("prj"))
        internal_ids = await insert_project(tx, project_id, 2)
    async with run_config_cache(database.db, on_change=notifications.append) as cache:
        for apply_change, expected in (
            (lambda tx: tx.execute("insert into pauses values ($1)", f"project:{project_id}"), internal_ids),
            (lambda tx: tx.execute("insert into pauses values ($1)", min(internal_ids)), {min(internal_ids)}),
            (lambda tx: tx.execute("insert into origins values ($1)", f"https://{project_id}"), internal_ids),
            (lambda tx: markers.insert_marker(tx, create_marker("cancel", project_id)), internal_ids),
            (lambda tx: tx.execute("insert into pauses values ('all')"), None),
        ):
            async with config_cache.config_transaction(database.db) as tx:
                await apply_change(tx)
            await cache.wait_for_config(20)
            assert notifications[-1] == expected


async def test_a_change_waits_for_the_longer_lease_of_a_high_latency_worker(database):
    async with DelayProxy(database.settings.database_url) as proxy:
        settings = msgspec.structs.replace(database.settings, database_url=proxy.url)
        async with open_pool(settings) as pool, run_config_cache(pool, tables=["origins"]) as cache:
            proxy.round_trip_seconds = 0.26  # longer than the default lease
            await cache.wait_for_config(20, polled_after=time.monotonic())
            proxy.round_trip_seconds = 3  # no later poll can report the change in time
            async with config_cache.config_transaction(database.db) as tx:
                await tx.execute("insert into origins values ('https://late.example')")
            config = cache.get_config_if_valid()
            assert config is None or "https://late.example" in config.origins
    await database.db.execute("delete from lease_extensions")


async def test_unique_key_inserts_and_fenced_state_reads_take_one_round_trip_each(database):
    partition_ids = [PartitionId("messages", 0)]
    assignment = await Assignment.acquire_partitions(database.db, "sequencer", partition_ids)
    await stream_state.save_states(database.db, [(b"stored", b"\\\t\n\x00")])
    entries = {b"a": (b"", None), b"b": (b"'\n", 5)}
    async with (
        DelayProxy(database.settings.database_url) as proxy,
        open_pool(msgspec.structs.replace(database.settings, database_url=proxy.url)) as pool,
    ):
        proxy.request_count = 0
        assert await StateStore(pool, assignment).load_states([b"stored", b"new"]) == {
            b"stored": b"\\\t\n\x00"
        }
        assert await stream_state.insert_unique_keys(pool, entries, entries.keys()) == {}
        assert proxy.request_count == 2
        assert await stream_state.insert_unique_keys(pool, entries, entries.keys()) == entries
        await Assignment.acquire_partitions(database.db, "sequencer", partition_ids)
        with pytest.raises(FencedError):
            await StateStore(pool, assignment).load_states([b"stored"])
