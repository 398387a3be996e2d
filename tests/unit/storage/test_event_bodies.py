"""The stored encoding of an event's body."""

import json

import pytest

from tidings.storage import event_bodies


@pytest.mark.parametrize(("count", "is_compressed"), [(0, False), (1, False), (100, True), (100_000, True)])
def test_a_body_is_compressed_only_if_that_is_smaller_and_both_forms_decode(count, is_compressed):
    body = json.dumps(["invoice"] * count).encode()
    encoded = event_bodies.encode_body(body)
    assert len(encoded) < len(body) if is_compressed else encoded == body
    for stored in body, encoded:
        assert event_bodies.decode_body(stored) == body
        prefix = stored[: event_bodies.MAX_FRAME_HEADER_BYTES]
        assert event_bodies.get_decoded_size(prefix, len(stored)) == len(body)
    assert event_bodies.is_same_body(body, encoded)
    assert not event_bodies.is_same_body(body, encoded[:-1])
