"""The body and the id of a batch."""

import json

import pytest
from msgspec import Raw

from tidings.core.endpoint_options import BatchOptions, EndpointOptions
from tidings.core.events import Event
from tidings.kinds.messages.kind import MESSAGES
from tidings.pipeline.sender.request_builder import InvalidEventError, render_batch_payload
from tidings.pipeline.sender.scheduler.batching import MAX_BATCH_BYTES

BATCH = BatchOptions(max_events=10, max_wait_ms=0)


def make_event(id_, size=2):
    body = Raw(b'"%b"' % (b"x" * (size - 2)))
    return Event(
        id=id_, kind="messages", owner="project:p", type="t", log_append_time=0, created_at=0, body=body
    )


def render_batch(*events, **options):
    return render_batch_payload(MESSAGES, EndpointOptions(batch=BATCH, **options), events)


@pytest.mark.parametrize(("excess_bytes", "expected_count"), [(0, 2), (1, 1)])
def test_a_body_may_be_exactly_1_mib(excess_bytes, expected_count):
    payload = render_batch(
        make_event("a", 100), make_event("b", MAX_BATCH_BYTES - 103 + excess_bytes), make_event("c")
    )
    assert payload.event_count == len(json.loads(payload.body)) == expected_count
    assert len(payload.body) == (102 if excess_bytes else MAX_BATCH_BYTES)


def test_only_batches_of_the_same_events_share_an_id():
    ids = [render_batch(*map(make_event, event_ids)).event.id for event_ids in ("ab", "ab", "a", "ac")]
    assert ids[0] == ids[1] and len({*ids, "a"}) == 4


def test_an_event_that_cannot_be_rendered_is_named_by_its_index():
    with pytest.raises(InvalidEventError) as raised:
        render_batch(make_event("a"), make_event("b", 300_000), template='["{{.}}","{{.}}"]')
    assert (raised.value.index, raised.value.reason) == (1, "template_output_too_large")
