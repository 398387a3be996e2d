"""`auth`, `tls`, `signature`, `timeoutSeconds` and `retryDelays` together with `ordered` and `batch`."""

import pytest
import trustme
from standardwebhooks import WebhookAsymmetric

from tests.support.outcomes import wait_for_terminal_deliveries
from tests.support.receiver import HANG
from tests.support.receiver_auth import build_oauth2, create_token_server, issue_client_certificate

BATCH = {"maxEvents": 3, "maxWaitMs": 200}


@pytest.mark.parametrize(
    "options",
    [{"ordered": True}, {"ordered": True, "batch": BATCH}, {"batch": BATCH, "format": "cloudevents"}],
    ids=["ordered", "ordered-batch", "cloudevents-batch"],
)
async def test_a_401_and_a_timeout_lose_nothing_and_keep_the_order(engine, receiver, options):
    tenant, token_server = await engine.create_tenant(), create_token_server(receiver)
    mock = receiver.create_endpoint(401, HANG)
    endpoint = await tenant.create_message_endpoint(
        mock,
        auth=build_oauth2(token_server.url),
        tls=issue_client_certificate(trustme.CA()),
        signature="ed25519",
        timeoutSeconds=2,
        retryDelays=[1] * 5,
        **options,
    )
    await engine.publish("messages", *(tenant.build_message(key="k", data=index) for index in range(6)))
    deliveries = await wait_for_terminal_deliveries(engine, endpoint, 6)
    assert {delivery["state"] for delivery in deliveries} == {"delivered"}
    assert max(delivery["attempts"] for delivery in deliveries) >= 2
    assert len(token_server.requests) == 2

    verifier = WebhookAsymmetric(endpoint["signingId"], [endpoint["publicKey"]])
    bodies = [verifier.verify(request.body, dict(request.headers)) for request in mock.requests]
    events = [event for body in bodies[2:] for event in (body if "batch" in options else [body])]
    indexes = list(dict.fromkeys(event["data"] for event in events))
    assert (indexes if "ordered" in options else sorted(indexes)) == list(range(6))
