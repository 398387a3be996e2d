"""Runs the earlier release, and stops it with unfinished work in every stage and table.

Only the CLI, the HTTP API and Kafka are used, so nothing here depends on either version's modules or SQL.
"""

import asyncio
from dataclasses import dataclass, field

from tests.support.receiver import MockEndpoint
from tests.support.tenants import Tenant, make_idempotency_header
from tests.support.waiting import wait_until

ROLES = ("api", "sequencer", "fanout", "sender", "projector", "housekeeper")
URL_SUFFIX = "/hooks/a%2Fb?token=s3cret&tag=x+y"
EXTRA_HEADERS = {"X-Api-Key": "header-secret"}
SEQUENCE_KEY = "order-1"
# One message, one audit record and one payment are left at each of these points of the pipeline.
STAGES = ("projected", "unprojected", "unsent", "unrouted", "unread")
REPLAYED_COUNT = 3
ERASED_IDS = ("pay_erased", "erased-key", "erased-project-key")


@dataclass
class Endpoint:
    mock_endpoint: MockEndpoint
    id: str
    secret: str

    @property
    def path(self):
        return f"/v1/endpoints/{self.id}"


@dataclass
class Scenario:
    engine: object
    tenant: Tenant = None
    erased_tenant: Tenant = None
    revoked_key: object = None
    idempotency_header: dict = field(default_factory=make_idempotency_header)
    endpoints: dict[str, Endpoint] = field(default_factory=dict)
    rotated_secret: str = None
    replay_job_id: str = None
    # The API's responses under the earlier release.
    saved_deliveries: list = None
    saved_endpoints: list = None
    saved_pauses: list = None

    async def run_release(self):
        runs = {role: self.engine.spawn(role) for role in ROLES}
        await asyncio.gather(*(run.wait_until_ready() for run in runs.values()))
        await self._create_configuration()
        await self._create_history()
        await self._erase_cancel_and_replay()
        await self._save_responses()
        await self._stop_stage_by_stage(runs)

    async def list_deliveries(self, endpoint_name=None, **query):
        if endpoint_name:
            query["endpointId"] = self.endpoints[endpoint_name].id
        page = await self.engine.operator.get("/v1/deliveries", **query)
        assert page["nextCursor"] is None
        return page["items"]

    async def wait_for_deliveries(self, endpoint_name, state, count):
        async def has_count():
            return len(await self.list_deliveries(endpoint_name, state=state)) == count

        await wait_until(has_count, interval=0.1)

    async def trace(self, identifier):
        """The records and events in history under `identifier`."""
        response = await self.engine.operator.call("GET", f"/admin/v1/trace/{identifier}")
        assert response.status in (200, 404)
        return response.json.get("records", []) + response.json.get("events", [])

    def build_transfer(self, leg, type):
        parent = {"paymentId": "pay_parent", "leg": leg, "legs": 2, "intermediateWallet": "0xabc"}
        return self.tenant.build_payment(f"pay_leg_{leg}", type, parent=parent)

    async def create_payment_endpoint(self, url):
        body = {"name": "Payments", "url": url}
        return await self.tenant.key.call("POST", "/v1/webhooks", body, headers=self.idempotency_header)

    async def _create_configuration(self):
        engine, receiver = self.engine, self.engine.receiver
        self.tenant, self.erased_tenant, self.retracted_tenant, _ = await asyncio.gather(
            Tenant.create(engine),
            Tenant.create(engine),
            Tenant.create(engine),
            engine.operator.post("/admin/v1/origins", {"origin": receiver.origin}),
        )

        def register(name, mock_endpoint, response):
            self.endpoints[name] = Endpoint(mock_endpoint, response["id"], response["secret"])

        async def create_message_endpoint(name, *, type=None, response=200, url_suffix="", **options):
            mock_endpoint = receiver.create_endpoint(default_response=response)
            options |= {"url": mock_endpoint.url + url_suffix, "types": [f"{type or name}.*"]}
            register(name, mock_endpoint, await self.tenant.key.post("/v1/endpoints", options))

        await asyncio.gather(
            create_message_endpoint("messages", url_suffix=URL_SUFFIX, headers=EXTRA_HEADERS),
            create_message_endpoint("retry_soon", response=503),
            create_message_endpoint("retry_later", response=(503, {"Retry-After": "3600"})),
            create_message_endpoint("replayed"),
            create_message_endpoint("replay_blocked", type="replayed"),
            *map(create_message_endpoint, ("operator_paused", "tenant_paused", "disabled", "erased")),
        )
        mock_endpoint = receiver.create_endpoint()
        register(
            "payments",
            mock_endpoint,
            (await self.create_payment_endpoint(mock_endpoint.url + URL_SUFFIX)).json,
        )
        mock_endpoint = receiver.create_endpoint()
        register("audit", mock_endpoint, await self.tenant.create_audit_webhook(mock_endpoint))
        mock_endpoint = receiver.create_endpoint()
        register(
            "erased_project", mock_endpoint, await self.erased_tenant.create_message_endpoint(mock_endpoint)
        )

        self.revoked_key = await self.tenant.create_api_key()
        rotation, *_ = await asyncio.gather(
            self.tenant.key.post(f"{self.endpoints['messages'].path}/rotate"),
            self.tenant.key.post(f"{self.endpoints['tenant_paused'].path}/pause"),
            self.tenant.key.patch(self.endpoints["disabled"].path, {"enabled": False}),
            engine.operator.delete(f"/admin/v1/keys/{self.revoked_key.id}"),
            engine.run_cli_json("pause", "--endpoint", self.endpoints["operator_paused"].id),
        )
        self.rotated_secret = rotation["secret"]

    async def _publish_stage_records(self, stage):
        tenant = self.tenant
        message = tenant.build_message(
            f"messages.{stage}", {"note": "Zoë"}, id=f"id-{stage}", key=SEQUENCE_KEY
        )
        await self.engine.produce("messages", message)
        await self.engine.produce(
            "audit", tenant.build_audit_record(uid=f"uid-{stage}", actor={"uid": f"actor-{stage}"})
        )
        await self.engine.produce("payments", tenant.build_payment(f"pay_{stage}"))

    def _build_records_to_retract(self):
        """Return a payment under review, a transfer of an unannounced parent, and a wrong outcome of each."""
        build_payment = self.retracted_tenant.build_payment
        review = {"type": None, "fact": "send_uncertain", "approval": True, "actionId": "approval"}
        parent = {"paymentId": "pay_unannounced", "leg": 2, "legs": 2}
        return [
            build_payment("pay_review") | review,
            build_payment("pay_review", "completed", id="wrong"),
            build_payment("pay_review", "failed", id="suppressed"),
            build_payment("pay_transfer", "completed", id="wrong", parent=parent),
        ]

    async def _create_history(self):
        tenant = self.tenant
        await self._publish_stage_records("projected")
        single_types = ("retry_soon", "retry_later", "operator_paused", "tenant_paused", "disabled")
        await self.engine.produce(
            "messages",
            b"not JSON",
            *(tenant.build_message(f"{name}.sent") for name in single_types),
            *[tenant.build_message("replayed.sent")] * REPLAYED_COUNT,
            tenant.build_message("tenant_paused.cancelled"),
            tenant.build_message("erased.sent", key="erased-key"),
            self.retracted_tenant.build_message("payment.completed", id="wrong", key="invoice"),
            self.erased_tenant.build_message(key="erased-project-key"),
        )
        await self.engine.publish(
            "payments",
            tenant.build_payment("pay_midway", "created", id="observation-1"),
            tenant.build_payment("pay_midway", "submitted", id="observation-2"),
            tenant.build_payment("pay_erased"),
            tenant.build_payment("pay_parent"),
            self.build_transfer(1, "completed"),
            *self._build_records_to_retract(),
        )
        for expected in (
            *((name, "delivered", 1) for name in ("messages", "audit", "erased", "erased_project")),
            *((name, "delivered", REPLAYED_COUNT) for name in ("replayed", "replay_blocked")),
            *((name, "pending", 1) for name in ("retry_soon", "retry_later", "operator_paused")),
            ("tenant_paused", "pending", 2),
            ("payments", "delivered", 7),
        ):
            await self.wait_for_deliveries(*expected)

    async def _erase_cancel_and_replay(self):
        run_cli_json, project = self.engine.run_cli_json, ("--project", self.tenant.project)
        for identifier in ERASED_IDS:
            assert await self.trace(identifier)
        await asyncio.gather(
            run_cli_json("erase", *project, "--payment", "pay_erased", "--yes"),
            # In the earlier release, `--payment` also erases a message key.
            run_cli_json("erase", *project, "--payment", "erased-key", "--yes"),
            run_cli_json("erase", "--project", self.erased_tenant.project, "--yes"),
            run_cli_json("cancel", *project, "--type", "tenant_paused.cancelled", "--yes"),
            self.tenant.key.post(f"{self.endpoints['replay_blocked'].path}/pause"),
        )
        # A job with a rate limit stays running while one of its endpoints is paused.
        selection = ("--type", "replayed.*", "--state", "delivered", "--rate", "100")
        self.replay_job_id = (await run_cli_json("replay", *project, *selection, "--yes"))["jobId"]
        await self.endpoints["replayed"].mock_endpoint.wait_for_requests(2 * REPLAYED_COUNT)

    async def _save_responses(self):
        async def has_first_attempt():
            [delivery] = await self.list_deliveries("retry_later", state="pending")
            return delivery["attempts"] == 1

        await wait_until(has_first_attempt)
        operator = self.engine.operator
        self.saved_deliveries = [
            await operator.get(f"/v1/deliveries/{delivery['id']}")
            for name in ("messages", "payments", "audit", "retry_later")
            for delivery in await self.list_deliveries(name)
        ]
        self.saved_endpoints = (await self.tenant.key.get("/v1/endpoints"))["endpoints"]
        self.saved_pauses = (await operator.get("/admin/v1/status"))["pauses"]

    async def _stop_stage_by_stage(self, runs):
        await asyncio.gather(runs["housekeeper"].stop(), runs["projector"].stop())
        for stage, output_topic, next_role in (
            ("unprojected", None, "sender"),
            ("unsent", "deliveries", "fanout"),
            ("unrouted", "events", "sequencer"),
        ):
            await self._publish_stage_records(stage)
            await self._wait_for_stage_output(stage, output_topic)
            await runs[next_role].stop()
        await self._publish_stage_records("unread")
        # With no housekeeper running, the test event stays in the outbox.
        await self.tenant.key.post(f"{self.endpoints['messages'].path}/test")
        await runs["api"].stop()

    async def _wait_for_stage_output(self, stage, topic):
        """Waits for the events of `stage` in `topic`, or at the receivers if `topic` is None."""

        async def has_events():
            if topic:
                output = b"".join(await self.engine.read_records(topic))
            else:
                output = b"".join(
                    request.body
                    for endpoint in self.endpoints.values()
                    for request in endpoint.mock_endpoint.requests
                )
            return all(f"{prefix}{stage}".encode() in output for prefix in ("messages.", "actor-", "pay_"))

        await wait_until(has_events, interval=0.2)
