"""The marker index agrees with a linear scan, and reads only the markers that could match."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw, convert
from msgspec.structs import replace

from tidings.core.events import Delivery, Event, RecordOutcome
from tidings.core.ids import get_id_timestamp, make_time_ordered_id
from tidings.core.marker_index import Markers
from tidings.core.markers import Marker, hash_identifier

OWNERS = ["project:a", "project:b", "organization:a"]
SUBJECTS = ["1042", "project:a"]
KIND_NAMES = ["payments", "messages", "audit"]


def make_delivery(at=5, owner="project:a", kind="messages", subject=None, actor=None, **members):
    event = Event(
        id=make_time_ordered_id(at),
        kind=kind,
        owner=owner,
        type="invoice.paid",
        log_append_time=at,
        created_at=at,
        body=Raw(b"{}"),
        subject=subject,
        actor=actor,
    )
    return Delivery(id="d", generation=0, expires_at=0, event=event, **{"endpoint": "e1"} | members)


def sample_optional(*values):
    return st.none() | st.sampled_from(values)


def sample_hashes(values):
    return st.none() | st.frozensets(
        st.sampled_from([hash_identifier(value) for value in values]), min_size=1
    )


timestamps = st.integers(0, 4)
selectors = {
    "id": st.sampled_from("abcdef"),
    "issued_at": timestamps,
    "since": st.integers(0, 2),
    "until": timestamps,
    "owners": sample_hashes(OWNERS),
    "subjects": sample_hashes([*SUBJECTS, ""]),
    "actor": sample_optional(hash_identifier("user")),
    "event": sample_optional(make_time_ordered_id(2)),
    "event_kind": sample_optional(*KIND_NAMES),
}
marker_lists = st.lists(
    st.builds(Marker, action=st.just("erase"), **selectors)
    | st.builds(
        Marker, action=st.sampled_from(["cancel", "stop"]), endpoint=sample_optional("e1"), **selectors
    ),
    max_size=6,
)
deliveries = st.builds(
    make_delivery,
    at=timestamps,
    owner=st.sampled_from(OWNERS),
    kind=st.sampled_from(KIND_NAMES),
    subject=sample_optional(*SUBJECTS),
    actor=sample_optional("user"),
    endpoint=st.sampled_from(["e1", "e2"]),
    trigger=st.sampled_from(["event", "replay"]),
    issued_at=timestamps,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(marker_lists, st.lists(deliveries, min_size=5, max_size=5))
def test_the_index_agrees_with_a_linear_scan(markers: list[Marker], deliveries: list[Delivery]):
    index, current = Markers(markers), {marker.id: marker for marker in markers}.values()
    erasures = [marker for marker in current if marker.action == "erase"]
    for delivery in deliveries:
        expected = [marker for marker in current if marker.terminates_delivery(delivery)]
        assert index.find_terminating_marker(delivery) in (expected or [None])
        event = delivery.event
        assert index.is_erased(event) == any(marker.terminates_delivery(delivery) for marker in erasures)
        outcome = RecordOutcome(
            id=event.id,
            kind=event.kind,
            record_origin="",
            outcome="rejected",
            reason="",
            subject=event.subject,
        )
        labels = outcome.id, get_id_timestamp(outcome.id), outcome.kind, None, outcome.subject, None
        assert index.is_erased(outcome) == any(marker.matches_record(*labels) for marker in erasures)


def test_a_lookup_evaluates_no_marker_of_another_selector_or_an_earlier_period(monkeypatch):
    base = Marker(id="", action="erase", issued_at=9, until=9)
    project = frozenset({hash_identifier("project:a")})
    markers = [
        replace(base, id=f"{number}/{variant}", **members)
        for number in range(200)
        for variant, members in enumerate(
            [
                {"owners": frozenset({hash_identifier(f"project:{number}")})},
                {
                    "owners": frozenset({hash_identifier(f"project:{number}")}),
                    "subjects": frozenset({hash_identifier("key")}),
                },
                {"owners": project, "subjects": frozenset({hash_identifier(str(number))})},
                {"actor": hash_identifier(str(number))},
                {"action": "cancel", "owners": project, "endpoint": f"other{number}"},
                {"action": "cancel", "owners": project, "until": 4},
                {"action": "stop", "owners": project, "issued_at": 10 + number},
            ]
        )
    ]
    index, evaluated, covers = Markers(markers), [], Marker.matches_record
    monkeypatch.setattr(
        Marker, "matches_record", lambda *labels: evaluated.append(labels[0]) or covers(*labels)
    )
    delivery = make_delivery(subject="key")

    assert (index.find_terminating_marker(delivery), index.is_erased(delivery.event), evaluated) == (
        None,
        False,
        [],
    )
    assert index.is_erased(make_delivery(subject="7").event)
    assert len(evaluated) == 1


def test_the_summary_changes_only_for_endpoints_that_a_marker_could_select():
    endpoints = {"p1": "project:a", "p2": "project:b", "org": "organization:a", "ent": "enterprise:a"}
    base = Marker(id="m", action="cancel", issued_at=7, until=9)
    for members, expected in [
        ({}, {"p1", "p2", "org", "ent"}),
        ({"endpoint": "p2"}, {"p2"}),
        ({"owners": frozenset({hash_identifier("organization:a")})}, {"org", "ent"}),
        ({"owners": frozenset({hash_identifier("project:a")}), "event_kind": "payments"}, {"p1"}),
        ({"action": "erase", "actor": hash_identifier("user")}, {"org", "ent"}),
    ]:
        index = Markers([replace(base, **members)])
        summaries = {key: index.summarize_for_endpoint(key, owner) for key, owner in endpoints.items()}
        assert summaries == {key: (1, 7, 9) if key in expected else None for key in endpoints}


def test_the_last_erasure_time_is_the_latest_matching_one_before_the_record():
    base = Marker(
        id="", action="erase", issued_at=0, until=0, owners=frozenset({hash_identifier("project:a")})
    )
    subjects = frozenset({hash_identifier("1042")})
    index = Markers(
        [
            replace(base, id="project", until=10),
            replace(base, id="payment", until=20, subjects=subjects, event_kind="payments"),
            replace(base, id="key", until=30, subjects=subjects, event_kind="messages"),
            replace(base, id="cancellation", until=40, action="cancel"),
        ]
    )

    def get_time(kind, owner, before):
        return index.get_max_erasure_until(
            kind, hash_identifier(owner), hash_identifier("1042"), None, before=before
        )

    assert [get_time("payments", "project:a", before) for before in (10, 11, 21, 50)] == [0, 10, 20, 20]
    assert (get_time("messages", "project:a", 50), get_time("payments", "project:b", 50)) == (30, 0)


def test_a_stored_erasure_with_no_event_kind_covers_both_a_payment_and_a_message_key():
    stored = {"id": "m", "kind": "erase", "issuedAt": 9, "until": 9}
    selectors = {"owners": [hash_identifier("project:a")], "subjects": [hash_identifier("1042")]}
    index = Markers([convert(stored | selectors, Marker)])
    for kind in "payments", "messages":
        assert index.is_erased(make_delivery(kind=kind, subject="1042").event)


def test_an_event_is_cancelled_only_by_a_cancellation_for_every_endpoint():
    event = make_delivery().event
    owners = frozenset([hash_identifier("project:a")])
    cancellation = Marker(id="a", action="cancel", issued_at=9, until=9, owners=owners, type="invoice.*")
    assert Markers([cancellation]).is_cancelled(event)
    assert Markers([replace(cancellation, dependent_events=frozenset([event.id]))]).is_cancelled(event)
    for changes in (
        {"endpoint": "e1"},
        {"action": "stop"},
        {"until": 4},
        {"type": "order.*"},
        {"owners": frozenset([hash_identifier("project:b")])},
        {"dependent_events": frozenset([make_time_ordered_id(6)])},
    ):
        assert not Markers([replace(cancellation, **changes)]).is_cancelled(event), changes


def test_a_later_run_overrides_a_cancellation_but_not_a_retraction():
    run, cancellation = make_delivery(issued_at=10), Marker(id="a", action="cancel", issued_at=9, until=9)
    assert not cancellation.terminates_delivery(run)
    assert replace(cancellation, is_retraction=True).terminates_delivery(run)
