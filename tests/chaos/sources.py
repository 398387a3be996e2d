"""The sources of a fault run, and the checks that are specific to them."""

from tests.support.source_topics import SourceTopic

PARTITION_COUNT = 5  # differs from the engine's count, so that records change partition
TEMPLATES = {
    # It maps no id, so its records get position ids.
    "messages": {
        "projectId": "{{value.projectId}}",
        "type": "{{value.type}}",
        "key": "{{key}}",
        "data": "{{value.data}}",
    },
    "payments": "{{value}}",
}


async def create_sources(engine, broker_count):
    """Returns the topic of each kind's source. The run's servers are discarded, so nothing is deleted."""
    topics, replica_count = {}, min(broker_count, 3)
    for kind, template in TEMPLATES.items():
        config = {"min.insync.replicas": "2" if replica_count == 3 else "1"}
        topic = SourceTopic(engine, PARTITION_COUNT, replica_count, **config)
        await topic.create()
        await engine.operator.put(
            f"/admin/v1/sources/{kind}", {"topic": topic.name, "kind": kind, "record": template}
        )
        topics[kind] = topic.name
    return topics


async def check_invariants(check_result, engine):
    """The checks of loss and order cover every record, so they need no counterpart here."""
    outcomes = await engine.db.fetch(
        "select source_position, reason from record_outcomes where source_position is not null"
    )
    # Record ids expire after a day, so they must not be what drops a repeat.
    check_result.record_violations(
        "every repeat of a source's record was dropped by its offset", map(tuple, outcomes)
    )
    rows = await engine.db.fetch(
        """select name, sum(next_offset), sum(expired_count + reset_count)
        from sources join source_checkpoints on stage = id group by name"""
    )
    check_result.record_violations(
        "every source read records, and skipped or rewound none",
        TEMPLATES.keys() - {name for name, read_count, reset_count in rows if read_count and not reset_count},
    )
