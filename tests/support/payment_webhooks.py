"""A payment endpoint with its mock receiver, and history queries for the payment tests."""

import hashlib
import hmac
from dataclasses import dataclass

from tests.support.tenants import make_idempotency_header
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.storage import config_cache

RETRY_LATER_RESPONSE = (429, {"Retry-After": "3600"})  # a response that leaves the delivery pending


@dataclass
class PaymentWebhook:
    tenant: object
    mock_endpoint: object
    api: object  # the client that created the endpoint
    fields: dict  # from the latest API response

    @classmethod
    async def create(cls, tenant, mock_endpoint, api=None):
        return cls(
            tenant, mock_endpoint, api or tenant.key, await tenant.create_payment_webhook(mock_endpoint, api)
        )

    def __getitem__(self, name):
        return self.fields[name]

    async def call(self, method, action="", body=None, api=None, **options):
        path = f"/v1/webhooks/{self['id']}{action}"
        return await (api or self.api).call(method, path, body, projectId=self.tenant.project, **options)

    async def _update(self, method, action, members, **options):
        response = await self.call(method, action, {"version": self["version"], **members}, **options)
        assert response.status == 200, response.body
        self.fields |= response.json

    async def set_enabled(self, enabled):
        await self._update("PUT", "", {"enabled": enabled})

    async def rotate_secret(self):
        await self._update("POST", "/rotate", {}, headers=make_idempotency_header())

    async def retry(self, delivery):
        return await self.call("POST", "/retry", {"deliveryId": delivery["id"]})

    async def backdate_creation(self):
        """Set the endpoint's creation time to a week ago."""
        async with config_cache.config_transaction(self.tenant.engine.db) as tx:
            await tx.execute(
                "update endpoints set created_at = $2 where id = $1",
                self["id"],
                clock.get_time_ms() - 7 * clock.DAY_MS,
            )

    async def wait_for_delivery(self, state, attempts=0):
        """Return the only delivery in `state` once it has at least `attempts` attempts."""

        async def list_matching_deliveries():
            return [
                delivery
                for delivery in await self.tenant.wait_for_deliveries(self, state)
                if delivery["attempts"] >= attempts
            ]

        [delivery] = await wait_until(list_matching_deliveries, interval=0.1)
        return delivery

    async def list_attempts(self, delivery):
        return (await self.api.get(f"/v1/deliveries/{delivery['id']}"))["attempts"]

    async def wait_for_stream(self, payment_id, count):
        """Wait for `count` requests for `payment_id`, and return their bodies in version order."""
        requests = await self.mock_endpoint.wait_for_requests(
            count, lambda request: request.json["data"].get("paymentId") == payment_id
        )
        return sorted((request.json for request in requests), key=lambda body: body["version"])


def is_signed_with(secret, request):
    signed_content = f"{request.id}.{request.headers['X-Route-Timestamp']}.".encode() + request.body
    return (
        request.headers["X-Route-Signature"]
        == "v1=" + hmac.new(secret.encode(), signed_content, hashlib.sha256).hexdigest()
    )


def format_time_ago(milliseconds):
    return clock.format_rfc3339(clock.get_time_ms() - milliseconds)


def get_event_names(bodies):
    return [body["type"].removeprefix("payment.") for body in bodies]


async def wait_for_audit_entries(tenant, operation, count):
    async def get_if_complete():
        log = await tenant.user.get(f"/v1/organizations/{tenant.organization}/audit-log", operation=operation)
        return len(log["items"]) >= count and log["items"]

    return await wait_until(get_if_complete, interval=0.1)


async def wait_for_record_outcomes(tenant, count):
    """Wait for `count` record outcomes, and return record id -> (outcome, reason)."""

    async def get_if_complete():
        query = "select record_id, outcome, reason from record_outcomes where owner = $1"
        rows = await tenant.engine.db.fetch(query, f"project:{tenant.project}")
        return len(rows) >= count and {id_: (outcome, reason) for id_, outcome, reason in rows}

    return await wait_until(get_if_complete, interval=0.1)


async def wait_for_polled_events(api, payment_id, count):
    """Wait until polling returns `count` events of `payment_id`, and return each one's (version, name)."""

    async def get_if_complete():
        response = await api.call("GET", f"/v1/payments/{payment_id}/events")
        return response.status == 200 and len(response.json) >= count and response.json

    bodies = await wait_until(get_if_complete, interval=0.1)
    return list(zip((body["version"] for body in bodies), get_event_names(bodies), strict=True))
