"""The demo: publishes sample records of each kind and verifies their signatures at a local receiver."""

import asyncio
from contextlib import suppress

import msgspec

from tidings.control.progress import ignore_progress
from tidings.control.publishing.file import publish_records
from tidings.core.errors import TidingsError
from tidings.kinds.registry import KINDS
from tidings.local import demo_tenant
from tidings.local.installation import Installation
from tidings.local.listeners import open_listener
from tidings.local.receiver import ReceivedRequest, ReceiverResponse, RequestLogger
from tidings.runtime import open_runtime

SETTING_OVERRIDES = {"TIDINGS_MESSAGE_RETRY_DELAYS": "1,1,1"}
DELIVERY_TIMEOUT_SECONDS = 90

_PAYMENT = {"projectId": demo_tenant.ID, "paymentId": "pay_1", "data": {"amount": "25.00", "currency": "USD"}}
SAMPLES: dict[str, list[dict[str, object]]] = {
    "payments": [{**_PAYMENT, "type": f"payment.{state}"} for state in ("created", "submitted", "completed")],
    "audit": [
        {
            "organizationId": demo_tenant.ID,
            "operation": "release.create",
            "actor": {"type": "user", "uid": demo_tenant.ID},
            "resources": [{"type": "release", "uid": "1.4.0"}],
        }
    ],
    "messages": [
        {"projectId": demo_tenant.ID, "type": "invoice.paid", "key": "inv_7", "data": {"total": 25}}
    ],
}


class DemoReceiver:
    """Responds 503 to the first delivery of kind `messages`, and records each body that it accepts."""

    def __init__(self) -> None:
        self.accepted_bodies: set[bytes] = set()
        self._failed_body: bytes | None = None  # the body of the request that received the 503
        self._body_accepted = asyncio.Event()

    async def respond(self, request: ReceivedRequest) -> ReceiverResponse:
        if self._failed_body is None and request.kind.name == "messages":
            self._failed_body = request.body
            return ReceiverResponse(503, "the receiver fails on purpose")
        self.accepted_bodies.add(request.body)
        self._body_accepted.set()
        return ReceiverResponse(
            200, "the retry, with the same id and bytes" if request.body == self._failed_body else None
        )

    async def wait_for_deliveries(self, expected_count: int) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DELIVERY_TIMEOUT_SECONDS):
                while len(self.accepted_bodies) < expected_count:
                    self._body_accepted.clear()
                    await self._body_accepted.wait()
        if len(self.accepted_bodies) < expected_count:
            raise TidingsError(
                f"Only {len(self.accepted_bodies)} of {expected_count} events were delivered and verified."
            )


async def run_demo(installation: Installation, log_request: RequestLogger) -> int:
    """Publish SAMPLES and return the event count. Raises TidingsError unless every event is delivered."""
    receiver = DemoReceiver()
    published_count = 0
    async with (
        open_runtime(installation.settings) as runtime,
        open_listener(runtime, installation.data_directory, SAMPLES, receiver.respond, log_request),
    ):
        for kind, records in SAMPLES.items():
            lines = list(enumerate(map(msgspec.json.encode, records), 1))
            published_count += len(await publish_records(runtime, KINDS[kind], lines, ignore_progress))
            await receiver.wait_for_deliveries(published_count)
    return published_count
