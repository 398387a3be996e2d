import json

import msgspec
import pytest
from hypothesis import given, settings

from tests.support.factories import (
    NOW,
    assert_storable,
    decode_body,
    get_rejection,
    make_endpoint,
    mutated_json,
    parse_record,
    reduce_record,
    reduce_to_event,
    verify_body,
)
from tests.support.unique_key_table import UniqueKeyTable
from tidings.core.config import ApiKey, Config
from tidings.core.errors import ForbiddenError, InvalidRecordError, RequestError
from tidings.core.events import Event
from tidings.core.records import RecordOrigin
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.messages.event_types import check_patterns
from tidings.kinds.messages.kind import MESSAGES

RECORD = {"id": "m1", "projectId": "prj", "type": "invoice.paid", "data": {"total": 1}}
API_KEY = ApiKey("k", b"", "prj", "default", ["events:write"])
OWNER = "project:prj"


def test_a_body_is_signed_and_its_id_is_the_headers():
    event = reduce_to_event(MESSAGES, RECORD)
    assert (event.webhook_id, event.record_id) == (None, "m1")
    assert verify_body(MESSAGES, event) == {
        "id": event.id,
        "type": "invoice.paid",
        "timestamp": "2026-10-16T20:00:00.000Z",
        "data": {"total": 1},
    }


@pytest.mark.parametrize(
    "data",
    ['{"z": 10.10,\r\n  "a" : 18446744073709551616, "z": 1E2}', '"é🎉 \\u0000 \\u00e9"', "null", "[ ]"],
)
def test_data_arrives_byte_for_byte(data):
    event = reduce_to_event(MESSAGES, f'{{"data": {data} , "projectId": "p", "type": "t"}}'.encode())
    assert bytes(event.body).endswith(f'"data":{data}}}'.encode())


def test_messages_of_one_key_are_numbered_without_gaps_though_their_type_repeats():
    stream_state = None
    for sequence in range(1, 12):
        result = reduce_record(
            MESSAGES, RECORD | {"key": "inv_7"}, RecordOrigin(0, sequence, NOW), stream_state=stream_state
        )
        stream_state, (event,) = result.state, result.events
        body = decode_body(event)
        assert (body["key"], body["sequence"]) == (event.subject, event.version) == ("inv_7", sequence)


def test_only_a_message_with_a_key_has_a_stream():
    assert parse_record(MESSAGES, RECORD | {"key": "inv_7"}).stream == "inv_7"
    assert parse_record(MESSAGES, RECORD).stream is None
    assert reduce_record(MESSAGES, RECORD).state is None


def test_a_repeated_id_is_a_duplicate_within_its_project_whatever_its_key():
    unique_keys = UniqueKeyTable()
    assert not unique_keys.is_duplicate(MESSAGES, RECORD)
    assert unique_keys.is_duplicate(MESSAGES, RECORD | {"key": "other"}, RecordOrigin(1, 7, NOW))
    assert not unique_keys.is_duplicate(MESSAGES, RECORD | {"projectId": "other"}, RecordOrigin(2, 7, NOW))


def test_a_missing_id_is_taken_from_the_record_header():
    assert parse_record(MESSAGES, RECORD | {"id": None}, RecordOrigin(0, 0, NOW, header_id="h")).id == "h"
    assert (
        "`id`"
        in get_rejection(MESSAGES, RECORD | {"id": None}, RecordOrigin(0, 0, NOW, header_id="\x00")).message
    )


@pytest.mark.parametrize("name", ["projectId", "type", "data"])
def test_a_missing_member_is_named(name):
    assert (
        f"`{name}`"
        in get_rejection(
            MESSAGES, {member: value for member, value in RECORD.items() if member != name}
        ).message
    )


@pytest.mark.parametrize("name", ["id", "projectId", "key", "type"])
@pytest.mark.parametrize("value", ["", "a\x00", "é" * 128, []], ids=["empty", "nul", "long", "list"])
def test_an_unusable_id_is_rejected_by_name(name, value):
    error = get_rejection(MESSAGES, RECORD | {name: value})
    assert error.code == "INVALID_RECORD"
    assert name in error.message


@pytest.mark.parametrize("name", ["invoice.*", "*", "paid\n", "a\tb", "\x85", "é" * 128])
def test_a_type_has_no_wildcard_or_control_character(name):
    assert "`type`" in get_rejection(MESSAGES, RECORD | {"type": name}).message


@pytest.mark.parametrize(
    ("types", "name", "reason"),
    [
        (None, "invoice.paid", None),
        (["*"], "invoice.paid", None),
        (["invoice.paid"], "invoice.paid", None),
        (["invoice.*"], "invoice.paid", None),
        (["invoice.*"], "invoice.line.added", None),
        (["invoice.line.*"], "invoice.line.added", None),
        (["invoice.*"], "invoice", "not_subscribed"),
        (["invoice.*"], "invoices.paid", "not_subscribed"),
        (["invoice"], "invoice.paid", "not_subscribed"),
        (["Invoice.paid"], "invoice.paid", "not_subscribed"),
    ],
)
def test_an_endpoint_subscribes_to_types_by_name_or_pattern(types, name, reason):
    event = reduce_to_event(MESSAGES, RECORD | {"type": name})
    assert (
        MESSAGES.get_filter_skip_reason(event, make_endpoint(MESSAGES, OWNER, types=types), Config())
        == reason
    )


@pytest.mark.parametrize("pattern", ["", "a\n*", "\x00", "é" * 128, "a" * 256, "tidings.*", "tidings.other"])
def test_a_pattern_that_can_never_match_is_rejected(pattern):
    valid_patterns = ["*", "invoice.*", "user-2.signed_up", "tidings.endpoint.failing"]
    check_patterns(valid_patterns)
    with pytest.raises(RequestError):
        check_patterns([*valid_patterns, pattern])


def test_an_empty_list_of_types_is_rejected():
    with pytest.raises(RequestError, match="empty"):
        check_patterns([])


def test_a_message_is_for_its_own_projects_message_endpoints():
    config, expected_endpoint = Config(), make_endpoint(MESSAGES, OWNER)
    for candidate in (
        expected_endpoint,
        make_endpoint(MESSAGES, "project:other", "e2"),
        make_endpoint(AUDIT, OWNER, "e3"),
    ):
        config.add_endpoint(candidate)
    assert list(MESSAGES.find_candidate_endpoints(reduce_to_event(MESSAGES, RECORD), config)) == [
        expected_endpoint
    ]


@pytest.mark.parametrize(("enabled_at", "reason"), [(NOW, None), (NOW + 1, "before_enabled")])
def test_a_message_from_before_the_endpoint_was_enabled_is_skipped(enabled_at, reason):
    target = make_endpoint(MESSAGES, OWNER, enabled_at=enabled_at)
    assert MESSAGES.get_timing_skip_reason(reduce_to_event(MESSAGES, RECORD), target) == reason


def test_a_test_event_is_signed_and_needs_no_subscription():
    target = make_endpoint(MESSAGES, OWNER, types=["invoice.paid"])
    test_event = MESSAGES.build_test_event(target, Config(), NOW)
    body = verify_body(MESSAGES, test_event)
    assert (body["id"], body["type"], body["data"]) == (
        test_event.id,
        "webhook.test",
        {"endpointId": target.id},
    )
    assert test_event.endpoint == target.internal_id
    assert MESSAGES.get_filter_skip_reason(test_event, target, Config()) is None


def test_every_failure_but_410_is_retried_for_about_three_days():
    assert [status for status in range(300, 600) if not MESSAGES.is_retryable_status(status)] == [410]
    assert 2.5 < sum(MESSAGES.retry_delays) / 86_400 < 3.5


@pytest.mark.parametrize("project", [b"", b'"projectId":null,', b'"projectId":"prj",'])
def test_a_key_publishes_to_its_own_project_with_data_untouched(project):
    event = reduce_to_event(
        MESSAGES,
        MESSAGES.apply_api_key_scope(b'{%s"type":"t","data":{"b": 10.10, "a":1}}' % project, API_KEY),
    )
    assert event.owner == OWNER
    assert b'{"b": 10.10, "a":1}' in bytes(event.body)


@pytest.mark.parametrize(
    "value",
    [json.dumps(RECORD | {"projectId": "other"}).encode(), b'{"projectId":"prj","projectId":"other"}'],
)
def test_a_key_cannot_publish_to_another_project(value):
    with pytest.raises(ForbiddenError):
        MESSAGES.apply_api_key_scope(value, API_KEY)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(mutated_json(RECORD | {"key": "inv_7"}))
def test_a_mutated_record_is_rejected_or_yields_a_storable_event(value):
    try:
        event = reduce_to_event(MESSAGES, value)
    except InvalidRecordError as error:
        assert_storable(error.message)
    else:
        assert verify_body(MESSAGES, event)["id"] == event.id
        assert_storable(*msgspec.structs.astuple(event))
        assert msgspec.json.decode(msgspec.json.encode(event), type=Event) == event
