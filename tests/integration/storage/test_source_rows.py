"""What a change of a source does to its checkpoints."""

from tests.support.source_topics import SourceTopic
from tidings.storage import sources
from tidings.storage.config_cache import config_transaction, load_config


async def test_start_applies_only_to_a_new_source_or_a_new_topic(new_engine):
    engine = await new_engine(partitions=1)
    async with SourceTopic(engine) as topic, SourceTopic(engine, 1) as other_topic:
        await topic.produce({}, {})
        created = await topic.put_source({}, "orders")
        assert await topic.put_source({}, "orders") == created
        assert await engine.db.fetchval("select bool_and(length(topic_id) = 32) from source_checkpoints")
        await sources.save_report(engine.db, created, {0: 3, 1: 4}, None)
        await sources.save_report(engine.db, created, {1: None}, "An error.")
        state = await topic.get_state("orders")
        assert (state.lag, state.error, state.expired_count) == (7, "An error.", 0)

        changed = await topic.put_source({}, "orders", "audit", start="earliest")
        assert (changed.id, changed.version) == (created.id, 2)
        assert await sources.get_offsets(engine.db, changed) == {0: 2, 1: 0}
        assert (await load_config(engine.db, "Tidings", ["sources"])).sources == {"orders": changed}

        moved = await other_topic.put_source({}, "orders")
        assert await sources.get_offsets(engine.db, created) == {}
        assert await sources.get_offsets(engine.db, moved) == {0: 0}
        assert (await topic.get_state("orders")).reported_at is None

        async with config_transaction(engine.db) as tx:
            assert await sources.delete_source(tx, "orders")
            assert not await sources.delete_source(tx, "orders")
        assert await sources.list_sources(engine.db) == []
        assert await engine.db.fetchval("select count(*) from source_checkpoints") == 0
        recreated = await topic.put_source({}, "orders", start="earliest")
        assert await sources.get_offsets(engine.db, recreated) == {0: 0, 1: 0}
