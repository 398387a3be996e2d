"""Pruning deletes only the markers and tombstones that can no longer matter."""

from uuid import uuid4

import msgspec

from tidings.control.erasure.marker_pruning import prune_markers
from tidings.control.erasure.recovery import apply_marker, recover_markers
from tidings.core import clock
from tidings.core.markers import Marker, hash_identifier
from tidings.runtime import Runtime
from tidings.storage import history_writer, pauses, retention, tenants
from tidings.storage.config_cache import ConfigCache
from tidings.storage.pool import transaction


async def test_obsolete_markers_are_pruned_and_start_up_does_not_recover_them(new_engine, monkeypatch):
    engine, start = await new_engine(), clock.get_time_ms()
    runtime = Runtime(engine.settings, engine.db, 4)
    members = {
        "erasure": {"action": "erase", "until": start, "actor": hash_identifier("user")},
        "stop": {"action": "stop", "until": start},
        "ended": {"action": "cancel", "until": start},
        "open": {"action": "cancel", "until": start + 1000 * clock.DAY_MS},
    }
    names = {str(uuid4()): name for name in members}
    records = [Marker(id=id_, issued_at=start, **members[name]) for id_, name in names.items()]
    await engine.produce("markers", *map(msgspec.json.encode, records))
    await recover_markers(runtime)

    async def prune_and_restart(day, stage_day):
        monkeypatch.setattr(clock, "get_time_ms", lambda: start + day * clock.DAY_MS)
        await engine.db.execute("update checkpoints set watermark = $1", start + stage_day * clock.DAY_MS)
        await prune_markers(runtime)
        await recover_markers(runtime)
        return {names[row["id"]] for row in await engine.db.fetch("select id from markers")}

    assert await prune_and_restart(8, 8) == set(members)
    assert await prune_and_restart(89, 89) == {"erasure", "ended", "open"}
    assert await prune_and_restart(200, 0) == {"erasure", "ended", "open"}
    await history_writer.create_partitions(engine.db, [start // clock.DAY_MS])
    assert await prune_and_restart(200, 200) == {"erasure", "ended", "open"}
    await engine.db.execute(
        f"drop table {', '.join(f'{table}_{start // clock.DAY_MS}' for table in history_writer.TABLES)}"
    )
    assert await prune_and_restart(200, 200) == {"erasure", "open"}


async def test_a_cache_that_missed_a_pruned_tombstone_drops_its_row(new_engine):
    engine = await new_engine()
    db, origins = engine.db, ["https://removed.example", "https://recent.example", "https://kept.example"]
    for origin in origins:
        await tenants.upsert_row(db, "origins", origin=origin)
    await pauses.add_pause(db, "all")
    cache = ConfigCache(db, "Tidings")

    async def poll_cache():
        async with db.acquire() as connection:
            await cache._poll_once(connection)
        return cache.config.origins, cache.config.pauses

    assert await poll_cache() == (set(origins), {"all"})
    await tenants.delete_row(db, "origins", origin=origins[0])
    await pauses.remove_pause(db, "all")
    revision = await retention.get_revision(db)
    await tenants.delete_row(db, "origins", origin=origins[1])
    await retention.delete_tombstones(db, revision)
    # The cache applies an erasure incrementally, which must not replace the reload.
    erasure = Marker(
        id=str(uuid4()),
        action="erase",
        issued_at=1,
        until=1,
        owners=frozenset({hash_identifier("project:a")}),
    )
    async with transaction(db) as tx:
        await apply_marker(tx, erasure, {})

    assert {row[0] for row in await db.fetch("select origin from origins")} == set(origins[1:])
    assert not await db.fetch("select from pauses")
    assert await poll_cache() == ({origins[2]}, set())
