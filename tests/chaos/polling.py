"""Polling consumers for a fault run, and the check that each got its messages exactly once and in order."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import cycle

import aiohttp

from tests.chaos.load import ExpectedRequest

IDLE_INTERVAL_SECONDS = 0.5
REQUEST_TIMEOUT_SECONDS = 6
CATCH_UP_TIMEOUT_SECONDS = 120


def find_violations(acknowledged, published, polled):
    """Returns the violations of each invariant. `polled` lists ExpectedRequests in the order received."""
    counts, last_steps, out_of_order = Counter(polled), defaultdict(int), []
    for message in counts:
        if message.step != last_steps[message.subject] + 1:
            out_of_order.append(message)
        last_steps[message.subject] = message.step
    return {
        "a poller got every acknowledged message": list(acknowledged - counts.keys()),
        "a poller got no message twice": [message for message, count in counts.items() if count > 1],
        "a poller got only its project's messages": list(counts.keys() - published),
        "a poller got each key's messages in order": out_of_order,
    }


class Pollers:
    """One consumer for each project that has message endpoints. Every second one filters by type."""

    def __init__(self, engine, endpoints, load, api_urls):
        self._engine, self._load, self._api_urls = engine, load, api_urls
        self._endpoints = {endpoint.name: endpoint for endpoint in endpoints if endpoint.kind == "messages"}
        self._polled = {endpoint.tenant.project: [] for endpoint in self._endpoints.values()}
        self._rejections = []
        self._empty_page_counts = Counter()

    async def _poll_project(self, tenant, query):
        api = self._engine.create_api_client(tenant.key.token)
        for api.base_url in cycle(self._api_urls):
            items = []
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                    response = await api.call("GET", "/v1/messages", **query)
                if response.status == 200:
                    page = response.json
                    items, query["cursor"] = page["items"], page["nextCursor"]
                    self._empty_page_counts[tenant.project] += not items
                elif response.status != 503:
                    self._rejections.append(response.body)
            self._polled[tenant.project] += (
                ExpectedRequest(tenant.project, item["key"], item["data"]["step"]) for item in items
            )
            if len(items) < 100:
                await asyncio.sleep(IDLE_INTERVAL_SECONDS)

    async def run(self):
        """Polls until cancelled."""
        tenants = {endpoint.tenant.project: endpoint.tenant for endpoint in self._endpoints.values()}
        queries = cycle([{}, {"type": "invoice.paid"}])
        await asyncio.gather(
            *(self._poll_project(tenant, dict(next(queries))) for tenant in tenants.values())
        )

    async def wait_until_caught_up(self):
        """Call once history is current. Waits until each poller has requested and got an empty page since."""
        # The first empty page can be the response to an earlier request.
        required_counts = {project: self._empty_page_counts[project] + 2 for project in self._polled}
        with suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_TIMEOUT_SECONDS):
                while not self._empty_page_counts >= Counter(required_counts):  # noqa: ASYNC110
                    await asyncio.sleep(IDLE_INTERVAL_SECONDS)

    def _select_messages(self, expected_requests):
        """Returns the messages in `expected_requests`, with the project in place of the endpoint."""
        return {
            expected._replace(endpoint=self._endpoints[expected.endpoint].tenant.project)
            for expected in expected_requests
            if expected.endpoint in self._endpoints
        }

    def check_invariants(self, check_result):
        violations = find_violations(
            self._select_messages(self._load.acknowledged),
            self._select_messages(self._load.published),
            [message for messages in self._polled.values() for message in messages],
        )
        for invariant, cases in violations.items():
            check_result.record_violations(invariant, cases)
        check_result.record_violations("no poll was rejected", self._rejections)
