"""Bodies are checked against OCSF 1.8.0, the newest schema that `ocsf-json-schema` carries."""

import msgspec
import pytest
from hypothesis import given, settings
from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from tests.support.factories import (
    NOW,
    assert_storable,
    decode_body,
    make_endpoint,
    mutated_json,
    reduce_to_event,
    verify_body,
)
from tidings.core.config import Config, Operation
from tidings.core.errors import InvalidRecordError
from tidings.core.events import Event
from tidings.kinds.audit.catalogue import BUILT_IN_OPERATIONS
from tidings.kinds.audit.kind import AUDIT

SCHEMA = Draft202012Validator(
    OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0")).get_class_schema("api_activity", [])
)
MINIMAL_RECORD = {"organizationId": "org_1", "operation": "patch.promote"}
USER_ACTOR = {
    "type": "user",
    "uid": "u1",
    "name": "Kim",
    "email": "kim@example.com",
    "session": {"uid": "s1", "createdTime": NOW - 9, "issuer": "console", "isMfa": False},
    "token": {"uid": "k1", "name": "ci"},
}
FULL_RECORD = MINIMAL_RECORD | {
    "uid": "8812",
    "time": NOW,
    "scheduled": False,
    "actor": USER_ACTOR,
    "ip": "203.0.113.9",
    "userAgent": "cli/1.0",
    "correlationId": "req-1",
    "resources": [{"type": "patch", "uid": "41"}],
    "details": {"app_id": "a1"},
}
ORG = {"uid": "org_1"}


def validate_body(event):
    body = verify_body(AUDIT, event)
    SCHEMA.validate(body)
    assert body["type_uid"] == 600300 + body["activity_id"]
    assert body["metadata"]["version"] == "1.9.0"
    assert body["time"] == event.created_at
    return body


def render_body(record, config=None):
    return validate_body(reduce_to_event(AUDIT, record, config=config))


def test_the_schema_rejects_a_numeric_id_and_a_null():
    body = render_body(FULL_RECORD)
    assert not SCHEMA.is_valid(body | {"resources": [{"uid": 41}]})
    assert not SCHEMA.is_valid(body | {"http_request": None})


@pytest.mark.parametrize("operation", BUILT_IN_OPERATIONS.values(), ids=BUILT_IN_OPERATIONS)
def test_every_operation_yields_a_valid_signed_event(operation):
    body = render_body(FULL_RECORD | {"operation": operation.name})
    assert (body["api"]["operation"], body["activity_id"]) == (operation.name, operation.activity_id)


def test_a_persons_event_carries_the_whole_request():
    body = render_body(FULL_RECORD)
    person = {"uid": "u1", "name": "Kim", "email_addr": "kim@example.com", "type_id": 1, "type": "User"}
    assert body["actor"] == {
        "user": person | {"org": ORG},
        "session": {"uid": "s1", "created_time": NOW - 9, "issuer": "console", "is_mfa": False},
    }
    assert body["metadata"] == {
        "version": "1.9.0",
        "uid": "8812",
        "product": {"name": "Tidings", "vendor_name": "Tidings"},
        "tenant_uid": "org_1",
        "log_name": "audit",
        "correlation_uid": "req-1",
    }
    assert body["api"] == {"operation": "patch.promote", "token": {"uid": "k1", "name": "ci"}}
    assert body["src_endpoint"] == {"ip": "203.0.113.9"}
    assert body["http_request"] == {"user_agent": "cli/1.0"}
    assert body["resources"] == [{"type": "patch", "uid": "41"}]
    assert body["unmapped"] == {"app_id": "a1"}


def test_a_service_account_has_no_email():
    user = render_body(FULL_RECORD | {"actor": USER_ACTOR | {"type": "service_account"}})["actor"]["user"]
    assert user == {"uid": "u1", "name": "Kim", "type_id": 4, "type": "Service", "org": ORG}


def test_staff_are_shown_with_no_identity_credential_or_address():
    body = render_body(FULL_RECORD | {"actor": USER_ACTOR | {"type": "staff"}})
    staff = {"name": "Tidings staff", "type_id": 99, "type": "tidings_staff", "org": ORG}
    assert body["actor"] == {"user": staff}
    assert body["api"] == {"operation": "patch.promote"}
    assert body["src_endpoint"] == {"name": "unknown"}
    assert "http_request" not in body


@pytest.mark.parametrize("actor", [None, {"type": "system", "name": "cron"}])
def test_the_system_acts_under_the_brand_and_is_the_default_actor(actor):
    user = render_body(MINIMAL_RECORD | {"actor": actor}, Config(brand="Acme"))["actor"]["user"]
    assert user == {"name": "Acme", "type_id": 3, "type": "System", "org": ORG}


def test_a_person_with_neither_id_nor_name_is_unknown():
    assert render_body(MINIMAL_RECORD | {"actor": {}})["actor"]["user"]["name"] == "unknown"


def test_an_email_that_ocsf_cannot_hold_moves_to_unmapped():
    body = render_body(MINIMAL_RECORD | {"actor": {"uid": "u1", "email": "josé@example.com"}})
    assert "email_addr" not in body["actor"]["user"]
    assert body["unmapped"] == {"actor_email": "josé@example.com"}


def test_numeric_ids_become_strings():
    def render_with_id(id_):
        actor = {"uid": id_, "session": {"uid": id_}, "token": {"uid": id_}}
        ids = {"uid": id_, "organizationId": id_, "correlationId": id_}
        return render_body(MINIMAL_RECORD | ids | {"actor": actor, "resources": [{"uid": id_}]})

    assert render_with_id(2**64 + 1) == render_with_id("18446744073709551617")
    assert render_with_id(0) == render_with_id("0")


def test_nulls_are_left_out():
    sparse = MINIMAL_RECORD | {"actor": {"uid": "u1"}, "resources": [{"uid": "1"}]}
    nulls = {"actor": dict.fromkeys(USER_ACTOR) | {"uid": "u1"}, "resources": [{"uid": "1", "type": None}]}
    assert render_body(dict.fromkeys(FULL_RECORD) | MINIMAL_RECORD | nulls) == render_body(sparse)
    assert b"null" not in bytes(reduce_to_event(AUDIT, dict.fromkeys(FULL_RECORD) | MINIMAL_RECORD).body)


@pytest.mark.parametrize(
    ("ip", "expected"),
    [
        ("2001:0DB8:0000:0000:0000:0000:0000:0001", {"ip": "2001:db8::1"}),
        ("0000:0000:0000:0000:0000:ffff:203.100.113.109", {"ip": "203.100.113.109"}),
        ("fe80::1%eth0", {"ip": "fe80::1"}),
        (" 203.0.113.9 ", {"ip": "203.0.113.9"}),
        ("", {"name": "unknown"}),
    ],
)
def test_addresses_are_normalised(ip, expected):
    assert render_body(MINIMAL_RECORD | {"ip": ip})["src_endpoint"] == expected


def test_details_keep_their_digits():
    details = b'{"wei":18446744073709551617,"amount":10.10,"more":[1E2, "\\u0000", null]}'
    event = reduce_to_event(AUDIT, b'{"organizationId":"o","operation":"app.update","details":%s}' % details)
    assert bytes(event.body).endswith(b'"unmapped":%s}' % details)


def test_an_enterprises_own_event_names_it_and_no_organization():
    body = render_body({"enterpriseId": 7, "operation": "enterprise_domain.add", "details": {"domain": "a"}})
    assert body["unmapped"] == {"domain": "a", "enterprise_id": "7"}
    assert "tenant_uid" not in body["metadata"]
    assert "org" not in body["actor"]["user"]


def test_an_unknown_operation_is_logged_as_other_until_the_operator_adds_it():
    record = MINIMAL_RECORD | {"operation": "widget.create"}
    body = render_body(record)
    assert (body["activity_id"], body["activity_name"]) == (99, "widget.create")
    config = Config(operations={"widget.create": Operation("widget.create", 1, False, False)})
    assert render_body(record, config)["activity_id"] == 1


@pytest.mark.parametrize("owner_type", ["organization", "enterprise"])
def test_a_test_event_matches_the_documented_body(owner_type):
    event = AUDIT.build_test_event(make_endpoint(AUDIT, f"{owner_type}:1234"), Config(brand="Shorebird"), NOW)
    expected = {
        "class_uid": 6003,
        "category_uid": 6,
        "activity_id": 99,
        "type_uid": 600399,
        "severity_id": 1,
        "status_id": 1,
        "time": 1792180800000,
        "metadata": {
            "version": "1.9.0",
            "uid": event.id,
            "tenant_uid": "1234",
            "product": {"name": "Shorebird", "vendor_name": "Shorebird"},
        },
        "api": {"operation": "webhook.test"},
        "actor": {"user": {"name": "Shorebird", "type_id": 3, "type": "System", "org": {"uid": "1234"}}},
        "src_endpoint": {"name": "unknown"},
        "unmapped": {},
    }
    if owner_type == "enterprise":
        del expected["metadata"]["tenant_uid"], expected["actor"]["user"]["org"]
        expected["unmapped"] = {"enterprise_id": "1234"}
    assert validate_body(event) == expected
    assert (event.webhook_id, event.endpoint) == (f"msg_ping_{event.id}", "e1")


def test_two_test_events_in_one_millisecond_differ():
    webhook = make_endpoint(AUDIT, "organization:o")
    assert (
        len(
            {decode_body(AUDIT.build_test_event(webhook, Config(), NOW))["metadata"]["uid"] for _ in range(2)}
        )
        == 2
    )


@settings(derandomize=True, deadline=None, max_examples=400)
@given(mutated_json(FULL_RECORD))
def test_a_mutated_record_is_rejected_or_yields_a_valid_storable_event(value):
    try:
        event = reduce_to_event(AUDIT, value)
    except InvalidRecordError as error:
        assert_storable(error.message)
    else:
        validate_body(event)
        assert_storable(*msgspec.structs.astuple(event))
        assert msgspec.json.decode(msgspec.json.encode(event), type=Event) == event
