"""The decoders of the internal topics skip an item that PostgreSQL could not store."""

from uuid import uuid4

import msgspec
import pytest
from msgspec.structs import replace

from tests.support.factories import NOW, reduce_to_event
from tidings.core.events import Delivery
from tidings.core.ids import make_delivery_id
from tidings.kafka.codecs import decode_deliveries
from tidings.kinds.messages.kind import MESSAGES


@pytest.mark.parametrize("value", [2**63, -(2**64)])
@pytest.mark.parametrize("field_name", ["issued_at", "expires_at", "generation", "run"])
def test_a_delivery_with_an_integer_that_overflows_its_column_is_skipped(field_name, value):
    event, endpoint = reduce_to_event(MESSAGES, {"projectId": "p", "type": "t", "data": 1}), str(uuid4())
    delivery = Delivery(
        id=make_delivery_id(event.id, endpoint),
        endpoint=endpoint,
        generation=0,
        expires_at=NOW,
        event=event,
        run=1,
        issued_at=NOW,
    )
    record = msgspec.json.encode([replace(delivery, **{field_name: value}), delivery])
    assert decode_deliveries(record) == [delivery]
