"""A database restore revives neither a deleted source nor a replaced definition."""

import asyncio

from msgspec import Raw

from tests.support.backups import Backup
from tests.support.source_topics import SourceTopic
from tidings.control.doctor.installation import run_checks
from tidings.control.installation.migrate import migrate_installation
from tidings.control.sources import service
from tidings.control.sources.models import SourceFields
from tidings.runtime import Runtime


async def get_sources_check(engine):
    return next(check for check in await run_checks(engine.settings, ["api"]) if check.name == "sources")


async def test_a_restore_deletes_a_deleted_source_and_holds_an_edited_one(new_engine, tmp_path):
    engine = await new_engine(partitions=1)
    runtime = Runtime(engine.settings, engine.db, 1)

    async def get_states():
        return {source.name: source.state for source in await service.list_sources(runtime)}

    async with SourceTopic(engine) as topic:
        original = SourceFields(topic=topic.name, kind="messages", record=Raw(b'"{{value}}"'))
        edited = SourceFields(topic=topic.name, kind="messages", record=Raw(b'"{{value.public}}"'))
        names = "deleted", "edited", "recreated", "unchanged"
        await asyncio.gather(*(service.put_source(runtime, name, original) for name in names))
        backup = await Backup.create(engine, tmp_path / "dump")
        await asyncio.gather(*(service.delete_source(runtime, name) for name in ("deleted", "recreated")))
        await asyncio.gather(
            service.put_source(runtime, "edited", edited),
            service.put_source(runtime, "recreated", edited),
            service.put_source(runtime, "unchanged", original),
        )
        rows = await engine.db.fetch("select value from outbox where topic = 'configuration'")
        assert not [row for row in rows if b"value.public" in row["value"]]
        await engine.produce("configuration", *[row["value"] for row in rows])

        await backup.restore()
        assert (await migrate_installation(engine.settings)).held_sources == ["edited", "recreated"]
        assert await get_states() == {"edited": "held", "recreated": "held", "unchanged": "pending"}
        assert "The source edited is held" in (await get_sources_check(engine)).detail

        await asyncio.gather(
            service.put_source(runtime, "edited", edited), service.put_source(runtime, "recreated", original)
        )
        assert (await migrate_installation(engine.settings)).held_sources == []
        await topic.delete()
        check = await get_sources_check(engine)
        assert (check.status, check.detail.partition(",")[0]) == ("fail", f"Kafka has no topic {topic.name}")
