import pytest

from tests.support.factories import (
    NOW,
    decode_body,
    get_rejection,
    make_endpoint,
    parse_record,
    reduce_to_event,
)
from tidings.core.config import Config, Project
from tidings.core.endpoint_health import Health
from tidings.core.records import RecordOrigin
from tidings.kinds.audit import catalogue
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.messages.kind import MESSAGES

TRANSITIONS = ["failing", "recovered", "disabled"]
FAILING_TYPE = "tidings.endpoint.failing"
INTERNAL_ORIGIN = RecordOrigin(0, 0, NOW, internal=True)
CONFIG = Config(projects={"prj": Project("prj", "org")})
FAILING_ENDPOINT = make_endpoint(MESSAGES, "project:prj", "failing", types=[FAILING_TYPE])


def build_publications(transition, attempt_time_ms=NOW):
    health = Health(failing_since=NOW - 1000, last_attempt_at=attempt_time_ms, last_status=503)
    return dict(MESSAGES.build_health_events(transition, FAILING_ENDPOINT, health, CONFIG))


def build_operational_event(transition):
    return reduce_to_event(MESSAGES, build_publications(transition)["messages"], INTERNAL_ORIGIN)


@pytest.mark.parametrize("transition", TRANSITIONS)
def test_an_operational_event_is_a_message_of_the_endpoints_project(transition):
    event = build_operational_event(transition)
    assert (event.type, event.owner, event.is_operational) == (
        f"tidings.endpoint.{transition}",
        "project:prj",
        True,
    )
    assert decode_body(event)["data"] == {
        "endpointId": "id-failing",
        "origin": "https://hooks.example.com",
        "failingSince": "2026-10-16T19:59:59.000Z",
        "lastStatus": 503,
        "lastError": None,
    }


@pytest.mark.parametrize("transition", TRANSITIONS)
def test_no_publication_contains_the_urls_path_or_query(transition):
    assert b"secret" not in b"".join(build_publications(transition).values())


def test_a_producer_cannot_publish_an_operational_event():
    assert get_rejection(MESSAGES, build_publications("failing")["messages"]).code == "RESERVED_TYPE"


@pytest.mark.parametrize(
    ("types", "reason"),
    [
        ([FAILING_TYPE], None),
        (None, "not_subscribed"),
        (["*"], "not_subscribed"),
        (["tidings.*"], "not_subscribed"),
    ],
)
def test_an_operational_event_reaches_only_subscribers_to_its_exact_name(types, reason):
    subscriber = make_endpoint(MESSAGES, "project:prj", types=types)
    assert MESSAGES.get_filter_skip_reason(build_operational_event("failing"), subscriber, CONFIG) == reason


def test_an_operational_event_never_reaches_the_endpoint_that_it_is_about():
    assert (
        MESSAGES.get_filter_skip_reason(build_operational_event("failing"), FAILING_ENDPOINT, CONFIG)
        == "about_itself"
    )


def test_an_operational_events_id_depends_on_the_transition_and_the_attempt_time():
    def get_record_id(transition, attempt_time_ms):
        return parse_record(
            MESSAGES, build_publications(transition, attempt_time_ms)["messages"], INTERNAL_ORIGIN
        ).id

    assert get_record_id("failing", NOW) == get_record_id("failing", NOW)
    assert (
        len(
            {get_record_id("failing", NOW), get_record_id("failing", NOW + 1), get_record_id("disabled", NOW)}
        )
        == 3
    )


def test_only_disabling_an_endpoint_is_audited():
    assert [transition for transition in TRANSITIONS if "audit" in build_publications(transition)] == [
        "disabled"
    ]
    event = reduce_to_event(AUDIT, build_publications("disabled")["audit"])
    body = decode_body(event)
    assert (event.owner, event.type) == ("organization:org", "webhook_endpoint.disable")
    assert catalogue.find_operation(event.type, CONFIG)
    assert body["actor"]["user"]["type"] == "System"
    assert body["resources"] == [{"type": "webhook_endpoint", "uid": "id-failing"}]
