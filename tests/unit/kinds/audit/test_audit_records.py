import json
from uuid import UUID

import msgspec
import pytest

from tests.support.factories import NOW, decode_body, get_rejection, parse_record, reduce_to_event
from tests.support.unique_key_table import UniqueKeyTable
from tidings.core import clock, ids
from tidings.core.config import ApiKey, Config
from tidings.core.errors import ForbiddenError
from tidings.core.records import RecordOrigin
from tidings.kinds.audit.entries import build_audit_entry
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.audit.record import Actor, Resource

RECORD = {"uid": "8812", "organizationId": "org_1", "operation": "patch.promote"}


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"operation": None}, "operation"),
        ({"operation": "a\x00b"}, "operation"),
        ({"organizationId": None}, "enterpriseId"),
        ({"organizationId": ""}, "organizationId"),
        ({"organizationId": "é" * 128}, "organizationId"),
        ({"enterpriseId": "a\nb"}, "enterpriseId"),
        ({"uid": 1.5}, "uid"),
        ({"uid": True}, "uid"),
        ({"uid": 10**255}, "uid"),
        ({"time": -1}, "time"),
        ({"time": 2**63}, "time"),
        ({"time": "yesterday"}, "time"),
        ({"actor": {"type": "robot"}}, "actor.type"),
        ({"actor": {"uid": "\x00"}}, "actor.uid"),
        ({"actor": {"session": {"uid": "\t"}}}, "actor.session.uid"),
        ({"actor": {"token": {}}}, "actor.token"),
        ({"correlationId": "\r"}, "correlationId"),
        ({"resources": [{"type": "patch"}]}, "resources"),
        ({"ip": "203.0.113"}, "ip"),
        ({"details": [1]}, "details"),
    ],
)
def test_an_unusable_record_is_rejected_with_its_cause(overrides, expected_text):
    error = get_rejection(AUDIT, RECORD | overrides)
    assert error.code == "INVALID_RECORD"
    assert expected_text in error.message


@pytest.mark.parametrize("uid", ["1.2", "é", " a", "a ", "a\r\nHost: b"])
def test_a_uid_that_cannot_go_into_a_header_is_rejected(uid):
    assert "`uid`" in get_rejection(AUDIT, RECORD | {"uid": uid}).message
    assert (
        "`uid`"
        in get_rejection(AUDIT, RECORD | {"uid": None}, RecordOrigin(0, 0, NOW, header_id=uid)).message
    )


def test_the_producers_uid_names_the_event_in_body_and_header():
    event = reduce_to_event(AUDIT, RECORD)
    assert decode_body(event)["metadata"]["uid"] == event.record_id == "8812"
    assert event.webhook_id == "msg_audit_8812"


@pytest.mark.parametrize(("uid", "expected"), [(None, "from-header"), ("own", "own"), (0, "0")])
def test_only_a_missing_uid_is_taken_from_the_record_header(uid, expected):
    assert (
        parse_record(AUDIT, RECORD | {"uid": uid}, RecordOrigin(0, 0, NOW, header_id="from-header")).id
        == expected
    )


def test_a_record_with_no_uid_gets_a_uuid_and_is_never_a_duplicate():
    record = RECORD | {"uid": None}
    event = reduce_to_event(AUDIT, record)
    assert event.webhook_id == f"msg_audit_{UUID(decode_body(event)['metadata']['uid'])}"
    unique_keys = UniqueKeyTable()
    assert not any(
        unique_keys.is_duplicate(AUDIT, record, RecordOrigin(0, offset, NOW)) for offset in range(2)
    )


def test_a_repeated_uid_is_a_duplicate_but_a_reread_record_is_not():
    unique_keys = UniqueKeyTable()
    assert not unique_keys.is_duplicate(AUDIT, RECORD)
    assert not unique_keys.is_duplicate(AUDIT, RECORD)
    assert unique_keys.is_duplicate(AUDIT, RECORD | {"uid": 8812}, RecordOrigin(0, 8, NOW))
    [expires_at] = unique_keys.expiry_times.values()
    assert expires_at >= NOW + clock.DAY_MS


def test_deduplication_is_per_owner():
    owners = [{}, {"organizationId": "org_2"}, {"organizationId": None, "enterpriseId": "org_1"}]
    unique_keys = UniqueKeyTable()
    for offset, owner in enumerate(owners):
        assert not unique_keys.is_duplicate(AUDIT, RECORD | owner, RecordOrigin(0, offset, NOW))


def test_a_record_that_names_both_owners_is_the_organizations():
    assert parse_record(AUDIT, RECORD | {"enterpriseId": "ent_1"}).owner == "organization:org_1"


def test_an_events_id_depends_on_its_record_and_not_the_configuration():
    event = reduce_to_event(AUDIT, RECORD)
    assert (ids.get_id_timestamp(event.id), event.record_origin) == (NOW, "0:7")
    assert reduce_to_event(AUDIT, RECORD, config=Config(brand="Other")).id == event.id
    assert reduce_to_event(AUDIT, RECORD, RecordOrigin(0, 8, NOW)).id != event.id


@pytest.mark.parametrize(("time", "expected"), [(None, NOW), (NOW - 5, NOW - 5), (0, 0)])
def test_time_defaults_to_the_log_append_time(time, expected):
    event = reduce_to_event(AUDIT, RECORD | {"time": time})
    assert (decode_body(event)["time"], event.created_at, event.log_append_time) == (expected, expected, NOW)


def test_an_event_names_its_actor_so_that_it_can_be_erased():
    assert reduce_to_event(AUDIT, RECORD | {"actor": {"uid": 12}}).actor == "12"


def test_no_api_key_may_publish_an_audit_record():
    with pytest.raises(ForbiddenError):
        AUDIT.apply_api_key_scope(
            json.dumps(RECORD).encode(), ApiKey("k", b"", "prj_1", "default", ["events:write"])
        )


@pytest.mark.parametrize("owner", ["organization:org:1", "enterprise:ent_1"])
@pytest.mark.parametrize(
    ("actor", "type_id", "uid"),
    [
        (Actor.for_user("u1"), 1, "u1"),
        (Actor.for_api_key("key_1"), 4, "key_1"),
        (Actor.for_operator(), 99, None),
        (Actor.for_system(), 3, None),
    ],
)
def test_the_engines_own_entry_becomes_an_event_of_its_owner(owner, actor, type_id, uid):
    before = clock.get_time_ms()
    resources = [Resource("webhook_endpoint", "e1")]
    topic, value = build_audit_entry(
        owner, "webhook_endpoint.update", actor, resources=resources, details={"on": False}
    )
    event = reduce_to_event(AUDIT, value)
    body = decode_body(event)
    assert (topic, event.owner, event.type, event.actor) == ("audit", owner, "webhook_endpoint.update", uid)
    assert before <= event.created_at <= clock.get_time_ms()
    assert body["actor"]["user"]["type_id"] == type_id
    assert body["resources"] == msgspec.to_builtins(resources)
    assert body["unmapped"]["on"] is False


def test_each_entry_has_a_uid_of_its_own():
    values = [
        build_audit_entry("organization:o", "operator.replay", Actor.for_operator())[1] for _ in range(2)
    ]
    assert len({parse_record(AUDIT, value).id for value in values}) == 2


def test_a_project_has_no_audit_log():
    with pytest.raises(ValueError, match="neither"):
        build_audit_entry("project:p", "operator.replay", Actor.for_operator())
