"""Reading the `markers` topic at start-up."""

import json
from uuid import uuid4

from tidings.core import clock
from tidings.core.markers import hash_identifier


def make_marker_record(**members):
    now = clock.get_time_ms()
    return {"id": str(uuid4()), "kind": "cancel", "issuedAt": now, "until": now} | members


async def test_invalid_records_are_logged_and_skipped_by_migrate_and_by_a_role(new_engine):
    engine, valid = await new_engine(), make_marker_record()
    invalid = [
        b"junk",
        None,
        b"",
        b'{"id": "\xff"}',
        b'{"unknown":' + b"[" * 200_000,
        [],
        {"kind": "erase"},
        make_marker_record(id="x"),
        make_marker_record(id=uuid4().hex),
        make_marker_record(kind="other"),
        make_marker_record(until=10**30),
        make_marker_record(issuedAt=-1),
        make_marker_record(type="\0"),
        make_marker_record(endpoint="x"),
        make_marker_record(kind="erase"),
        make_marker_record(kind="erase", owners=["project:plain"]),
        make_marker_record(kind="erase", actor=hash_identifier("user"), withdrawnAt=1),
    ]
    await engine.produce("markers", *invalid, valid, key=b"x")

    result = await engine.run_cli("migrate", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["migrations"] == []
    await engine.start("housekeeper")

    assert [row["id"] for row in await engine.db.fetch("select id from markers")] == [valid["id"]]
    for output in result.stderr, engine.read_log():
        logged = [offset for offset in range(len(invalid) + 1) if f"at offset {offset} of" in output]
        assert logged == list(range(len(invalid)))
