"""The rate limiter, the body budget and derived record ids, without a server."""

import asyncio
from contextlib import AsyncExitStack, suppress
from unittest.mock import Mock

import pytest
from aiohttp import StreamReader
from aiohttp.test_utils import make_mocked_request

from tidings.admission import body, rate_limit
from tidings.admission.body import MIB, BodyBudget, OverloadedError, extend_deadline
from tidings.admission.rate_limit import RateLimitedError, RateLimiter
from tidings.api.publish_idempotency import derive_record_ids


def count_admitted(limiter, owner):
    """Send 1,000 requests at one instant."""
    admitted_count = 0
    for _ in range(1000):
        with suppress(RateLimitedError):
            limiter.consume_token(owner)
            admitted_count += 1
    return admitted_count


def test_each_tenant_gets_200_requests_at_once_and_then_10_a_second():
    get_time = Mock(return_value=0)
    limiter = RateLimiter(get_time)
    assert [count_admitted(limiter, owner) for owner in "aab"] == [200, 0, 200]
    for get_time.return_value, expected_count in (1, 10), (1.5, 5), (3600, 200):
        assert count_admitted(limiter, "a") == expected_count


def test_limiter_evicts_idle_tenants_and_keeps_active_ones():
    limiter = RateLimiter(lambda: 0)
    assert count_admitted(limiter, "idle") == count_admitted(limiter, "active") == 200
    for index in range(rate_limit.MAX_BUCKETS):
        limiter.consume_token(str(index))
        with pytest.raises(RateLimitedError):
            limiter.consume_token("active")
    assert count_admitted(limiter, "idle") == 200


def make_request(chunk):
    payload = StreamReader(Mock(), 64 * MIB, loop=asyncio.get_running_loop())
    payload.feed_data(chunk)
    payload.feed_eof()
    return make_mocked_request("POST", "/", payload=payload)


async def test_large_bodies_of_many_clients_leave_budget_for_small_ones():
    budget, large_chunk = BodyBudget(), bytes(8 * MIB)

    async def count_held_bodies(stack, client_id, chunk):
        held_count = 0
        with suppress(OverloadedError):
            while held_count < 100:
                await stack.enter_async_context(budget.read_body(make_request(chunk), client_id, 16 * MIB))
                held_count += 1
        return held_count

    for _ in range(2):  # the second pass shows that every byte was released
        async with AsyncExitStack() as stack:
            assert [await count_held_bodies(stack, client, large_chunk) for client in "abc"] == [4, 3, 0]
            assert [await count_held_bodies(stack, client, bytes(MIB)) for client in "ac"] == [4, 20]


def test_deadline_follows_a_steady_upload_but_not_a_trickle_or_a_stall():
    steady_deadline = trickle_deadline = body.READ_TIMEOUT_SECONDS
    for now in range(1, 100):
        steady_deadline = extend_deadline(steady_deadline, now, body.MIN_BYTES_PER_SECOND)
        trickle_deadline = extend_deadline(trickle_deadline, now, 1)
        assert steady_deadline > now + 1
    assert trickle_deadline < body.READ_TIMEOUT_SECONDS + 1
    assert extend_deadline(10, 1, 15 * MIB) == 1 + body.READ_TIMEOUT_SECONDS


def test_derived_id_depends_on_the_key_the_index_and_the_record():
    ids = derive_record_ids("key", [b"{}", b"{}"])
    assert ids == derive_record_ids("key", [b"{}", b"{}"])
    assert len({*ids, *derive_record_ids("other", [b"{}"]), *derive_record_ids("key", [b"[]"])}) == 4
