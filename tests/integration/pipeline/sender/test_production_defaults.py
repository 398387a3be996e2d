"""The sender with the defaults that other tests override: its retry schedules, and its rules for addresses.

The sender runs in the test's process, so that the test can inject a clock and a resolver.
"""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.support.mock_network import MockNetwork
from tests.support.outcomes import get_attempts, parse_unix_seconds
from tests.support.tenants import Tenant, make_idempotency_header
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.egress import ip_policy, sockets
from tidings.egress.client import Client
from tidings.pipeline.sender import role
from tidings.runtime import open_runtime

OTHER_ROLES = "api", "sequencer", "fanout", "projector"
HOUR = 3600
# The delays in seconds, from docs/reference/retries.md.
DOCUMENTED_DELAYS = {
    "payments": [10, 40, 160, 640, 2560, 10240, 40960],
    "audit": [10, 20, 40, 80, 160],
    "messages": [5, 60, 300, 1800, 2 * HOUR, 5 * HOUR, 10 * HOUR, 14 * HOUR, 18 * HOUR, 20 * HOUR],
}
PUBLIC_HOST, PRIVATE_HOST = "hooks.your-app-domain.com", "intranet.your-app-domain.com"
PUBLIC_ADDRESS = "127.0.0.2"  # the test declares this loopback address public


@asynccontextmanager
async def run_sender(engine):
    async with open_runtime(engine.settings) as runtime:
        task = asyncio.create_task(role.run(runtime))
        try:
            yield
        finally:
            runtime.stop.set()
            await task


@pytest.mark.slow
async def test_each_default_schedule_runs_to_its_end_on_an_injected_clock(new_engine, receiver, monkeypatch):
    engine = await new_engine(
        partitions=1, payment_retry_delays=None, audit_retry_delays=None, message_retry_delays=None
    )
    await engine.start(*OTHER_ROLES)
    tenant = await engine.create_tenant()
    mocks = {kind: receiver.create_endpoint(default_response=500) for kind in DOCUMENTED_DELAYS}
    endpoints = {
        "payments": await tenant.create_payment_webhook(mocks["payments"]),
        "audit": await tenant.create_audit_webhook(mocks["audit"]),
        "messages": await tenant.create_message_endpoint(mocks["messages"]),
    }
    await engine.publish("payments", tenant.build_payment())
    await engine.publish("audit", tenant.build_audit_record())
    await engine.publish("messages", tenant.build_message())
    injected_time = SimpleNamespace(ms=clock.get_time_ms())
    monkeypatch.setattr(clock, "get_time_ms", lambda: injected_time.ms)

    async def get_due_times_if_idle():
        """Return the due times of the unfinished deliveries, once each is stored and none is due."""
        due_times = [row["due_at"] for row in await engine.db.fetch("select due_at from backlog")]
        unfinished_count = sum(len(mocks[kind].requests) <= len(DOCUMENTED_DELAYS[kind]) for kind in mocks)
        is_idle = len(due_times) == unfinished_count and all(
            due_at > injected_time.ms for due_at in due_times
        )
        return is_idle and SimpleNamespace(due_times=due_times)

    async with run_sender(engine):
        while due_times := (await wait_until(get_due_times_if_idle)).due_times:
            injected_time.ms = min(due_times)

    for kind, delays in DOCUMENTED_DELAYS.items():
        [delivery] = await tenant.wait_for_deliveries(endpoints[kind], "dead", 1)
        assert (delivery["reason"], len(mocks[kind].requests)) == ("attempts_exhausted", len(delays) + 1)
        times = [parse_unix_seconds(attempt["at"]) for attempt in await get_attempts(engine, delivery)]
        for delay, (earlier, later) in zip(delays, pairwise(times), strict=True):
            assert delay <= round(later - earlier, 3) <= 1.2 * delay, kind
    assert (await tenant.key.get(f"/v1/endpoints/{endpoints['messages']['id']}"))["enabled"]


async def test_a_public_host_name_is_reached_on_port_443_with_no_exemption(new_engine, tmp_path, monkeypatch):
    network, dialed, server_names = MockNetwork(tmp_path), [], []
    network.dns |= {PUBLIC_HOST: [PUBLIC_ADDRESS], PRIVATE_HOST: ["127.0.0.1"]}
    context = network.ca.create_server_context(PUBLIC_HOST)
    context.sni_callback = lambda _socket, name, _context: server_names.append(name)
    async with network.stack:
        server, connect = await network.start_server(tls=context), sockets.connect

        async def connect_to_mock_server(address, port):  # binding port 443 would need root
            dialed.append((address, port))
            return await connect("127.0.0.1", server.port)

        monkeypatch.setattr(sockets, "connect", connect_to_mock_server)
        monkeypatch.setattr(ip_policy, "is_public", lambda address: address == PUBLIC_ADDRESS)
        monkeypatch.setattr(role, "Client", partial(Client, dns_lookup=network.resolve))
        engine = await new_engine(partitions=1, egress_exempt=None, ca_file=network.ca.ca_file)
        await engine.start(*OTHER_ROLES)
        tenant = await Tenant.create(engine)
        await engine.operator.post("/admin/v1/origins", {"origin": f"https://{PUBLIC_HOST}"})
        body = {"name": "Payments", "url": f"https://{PUBLIC_HOST.upper()}:443/hook?a=1"}
        webhook = await tenant.key.post("/v1/webhooks", body, headers=make_idempotency_header())
        private_endpoint = await tenant.key.post("/v1/endpoints", {"url": f"https://{PRIVATE_HOST}/hook"})
        async with run_sender(engine):
            await engine.publish("payments", tenant.build_payment())
            await engine.publish("messages", tenant.build_message())
            await tenant.wait_for_deliveries(webhook, "delivered", 1)
            [refused] = await tenant.wait_for_deliveries(private_endpoint, "dead", 1)

    [request] = server.requests
    assert request.startswith(b"POST /hook?a=1 HTTP/1.1\r\n")
    assert f"\r\nHost: {PUBLIC_HOST}\r\n".encode() in request
    assert (dialed, server_names) == ([(PUBLIC_ADDRESS, 443)], [PUBLIC_HOST])
    assert (refused["lastStatus"], "private" in refused["lastError"]) == (None, True)
