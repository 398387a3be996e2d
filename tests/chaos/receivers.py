"""The endpoints of a fault run, and the requests that their receivers got."""

import asyncio
import hashlib
import json
import ssl
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec

from tests.chaos.load import ExpectedRequest
from tests.support.order_checker import OrderChecker

TENANT_COUNT = 4  # whose endpoints have no options; as many more have `ordered` or `batch`
ORDERED, BATCH = {"ordered": True}, {"batch": {"maxEvents": 20, "maxWaitMs": 200}}
OVERLOAD_THRESHOLD_SECONDS = 1.0  # for one TLS connection to be accepted


@dataclass
class Endpoint:
    name: str
    kind: str
    tenant: object
    policy: str = "default"
    is_always_healthy: bool = True  # no fault is injected into its receiver
    options: dict = field(default_factory=dict)
    order_checker: OrderChecker = field(default_factory=OrderChecker)
    response: object = 200
    id: str = ""
    last_new_event_at: float = 0.0  # when it last accepted an event for the first time


class ReceivedRequest(NamedTuple):
    id: str
    version: int
    body_md5: bytes


def create_unrecorded_endpoint(receiver, response, **options):
    """Returns a MockEndpoint that keeps no requests, since there will be millions."""
    mock_endpoint = receiver.create_endpoint(default_response=response, **options)
    mock_endpoint.requests = deque(maxlen=0)
    return mock_endpoint


def _parse_event(name, raw_body, webhook_id=None):
    """`webhook_id` is None for an item of a batch, whose id is in its body."""
    body, body_md5 = json.loads(raw_body), hashlib.md5(raw_body).digest()
    if "metadata" in body:
        uid = body["metadata"]["uid"]
        return ExpectedRequest(name, uid, 1), ReceivedRequest(webhook_id or f"msg_audit_{uid}", 1, body_md5)
    subject, version = body.get("key") or body["data"]["paymentId"], body.get("sequence") or body["version"]
    expected = ExpectedRequest(name, subject, body["data"]["step"])
    return expected, ReceivedRequest(webhook_id or body["id"], version, body_md5)


def _parse_request(endpoint, request):
    """Returns an (ExpectedRequest, ReceivedRequest) pair for each event of `request`."""
    if "batch" not in endpoint.options:
        return [_parse_event(endpoint.name, request.body, request.id)]
    items = msgspec.json.decode(request.body, type=list[msgspec.Raw])
    return [_parse_event(endpoint.name, bytes(item)) for item in items]


class Receivers:
    def __init__(self):
        self.endpoints = []
        self.first_requests = {}  # ExpectedRequest -> its first ReceivedRequest
        self.inconsistent = set()  # each ExpectedRequest that was repeated with another id, version or body
        self.accepted_at = {}  # ExpectedRequest -> the time of its first 200 response
        self.failure_counts = Counter()  # ExpectedRequest -> the number of requests that failed or hung
        self.batch_sizes = Counter()  # the number of events -> the number of such requests
        self.duplicates = []  # for each duplicate request, the time of the first 200 response
        # Intervals, in Unix milliseconds, in which the receivers were overloaded and so caused any timeouts.
        self.overloaded_intervals = []

    async def monitor_overload(self, receiver):
        """Records the intervals in which this process, which runs every receiver, is starved of CPU."""
        context = ssl.create_default_context(cafile=receiver.ca.ca_file)
        port = receiver.hosts[0].split(":")[1]
        while True:
            started_at = time.time()
            with suppress(OSError):
                _, writer = await asyncio.open_connection("127.0.0.1", int(port), ssl=context)
                writer.transport.abort()
            if (now := time.time()) - started_at > OVERLOAD_THRESHOLD_SECONDS:
                self.overloaded_intervals.append((int(started_at * 1000), int(now * 1000)))
            await asyncio.sleep(0.5)

    def handle_request(self, endpoint, request):
        events = _parse_request(endpoint, request)
        if "batch" in endpoint.options:
            self.batch_sizes[len(events)] += 1
        if "ordered" in endpoint.options:
            positions = [(expected.subject, expected.step) for expected, _ in events]
            endpoint.order_checker.record_request(positions, endpoint.response == 200)
        for expected, received in events:
            if self.first_requests.setdefault(expected, received) != received:
                self.inconsistent.add(expected)
            if expected in self.accepted_at:
                self.duplicates.append(self.accepted_at[expected])
            elif endpoint.response == 200:
                self.accepted_at[expected] = endpoint.last_new_event_at = time.monotonic()
            if endpoint.response != 200:
                self.failure_counts[expected] += 1
        return endpoint.response

    async def create_endpoints(self, engine):
        tenants = [await engine.create_tenant() for _ in range(TENANT_COUNT)]
        for n, tenant in enumerate(tenants):
            self.endpoints += [
                Endpoint(f"payments-{n}", "payments", tenant),
                Endpoint(f"payments-{n}-other", "payments", tenant, "other", is_always_healthy=n > 0),
                Endpoint(f"messages-{n}", "messages", tenant, is_always_healthy=n > 0),
                Endpoint(f"audit-{n}", "audit", tenant),
            ]
        first, second, third, fourth = [await engine.create_tenant() for _ in range(TENANT_COUNT)]
        failing_endpoint = partial(Endpoint, is_always_healthy=False)
        self.endpoints += [
            Endpoint("payments-ordered", "payments", first, options=ORDERED),
            Endpoint("messages-ordered-batch", "messages", first, options=ORDERED | BATCH),
            Endpoint("audit-batch", "audit", first, options=BATCH),
            failing_endpoint("payments-ordered-failing", "payments", second, options=ORDERED),
            failing_endpoint("messages-ordered-failing", "messages", second, options=ORDERED),
            failing_endpoint("messages-batch-failing", "messages", third, options=BATCH),
            failing_endpoint("messages-ordered-batch-failing", "messages", fourth, options=ORDERED | BATCH),
        ]
        await asyncio.gather(*(self._create_endpoint(engine, endpoint) for endpoint in self.endpoints))
        # Subscribed to nothing that is published: its deliveries are skipped, and a request is out of scope.
        await self._create_endpoint(engine, Endpoint("bystander", "messages", tenants[1]), types=["other.*"])

    async def _create_endpoint(self, engine, endpoint, **members):
        tenant, mock_endpoint = (
            endpoint.tenant,
            create_unrecorded_endpoint(engine.receiver, partial(self.handle_request, endpoint)),
        )
        if endpoint.kind == "payments":
            response = await tenant.create_payment_webhook(
                mock_endpoint, await tenant.create_api_key(endpoint.policy), **endpoint.options
            )
        elif endpoint.kind == "messages":
            response = await tenant.create_message_endpoint(mock_endpoint, **endpoint.options, **members)
        else:
            response = await tenant.create_audit_webhook(mock_endpoint, **endpoint.options)
        endpoint.id = response["id"]
