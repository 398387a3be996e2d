"""Overlapping rotations, and secrets that another sender issued."""

import base64
import hmac
import os

import pytest

from tests.support.outcomes import has_valid_signature
from tidings.core.signing import generate_secret


async def publish_and_receive(tenant, mock_endpoint):
    request_count = len(mock_endpoint.requests)
    await tenant.engine.publish("messages", tenant.build_message())
    return (await mock_endpoint.wait_for_requests(request_count + 1))[-1]


async def test_every_secret_signs_during_its_overlap_and_a_sixth_is_refused(tenant, receiver):
    mock_endpoint = receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    path, secrets = f"/v1/endpoints/{endpoint['id']}/rotate", [endpoint["secret"]]
    secrets += [(await tenant.key.post(path))["secret"] for _ in range(4)]
    request = await publish_and_receive(tenant, mock_endpoint)
    assert [has_valid_signature(secret, request) for secret in secrets] == [True] * 5

    response = await tenant.key.call("POST", path, {})
    assert response.status_and_code == (409, "TOO_MANY_SECRETS")
    assert "overlapSeconds" in response.json["error"]["message"]

    secrets.append((await tenant.key.post(path, {"overlapSeconds": 0}))["secret"])
    request = await publish_and_receive(tenant, mock_endpoint)
    assert [has_valid_signature(secret, request) for secret in secrets] == [False] * 5 + [True]


@pytest.mark.parametrize("secret", [os.urandom(32).hex(), "a secret, chosen by hand"], ids=["hex", "text"])
async def test_an_outpost_secret_without_a_prefix_is_the_hmac_key(tenant, receiver, import_endpoint, secret):
    created, imported = receiver.create_endpoint(), receiver.create_endpoint()
    await import_endpoint(tenant, url=imported.url, secret=secret, format="outpost")
    assert (await tenant.create_message_endpoint(created, secret=secret, format="outpost"))[
        "secret"
    ] == secret
    for request in await publish_and_receive(tenant, created), *await imported.wait_for_requests():
        expected = hmac.new(secret.encode(), request.body, "sha256").hexdigest()
        assert request.headers["x-outpost-signature"] == f"v0={expected}"


async def test_the_longest_svix_secret_signs_with_or_without_its_prefix(tenant, receiver, import_endpoint):
    created, imported = receiver.create_endpoint(), receiver.create_endpoint()
    encoded_key = base64.b64encode(os.urandom(75)).decode()
    await import_endpoint(tenant, url=imported.url, secret=f"whsec_{encoded_key}", format="svix")
    await tenant.create_message_endpoint(created, secret=encoded_key)
    for request in await publish_and_receive(tenant, created), *await imported.wait_for_requests():
        assert has_valid_signature(f"whsec_{encoded_key}", request)


async def test_a_format_that_cannot_use_an_active_secret_is_refused(tenant, receiver):
    mock_endpoint = receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, secret="not base64!", format="outpost")
    path = f"/v1/endpoints/{endpoint['id']}"
    assert (await tenant.key.call("PATCH", path, {"format": None})).status_and_code == (400, "INVALID_SECRET")
    await tenant.key.post(f"{path}/rotate")
    assert (await tenant.key.call("PATCH", path, {"format": "svix"})).status_and_code == (
        400,
        "INVALID_SECRET",
    )
    secret = (await tenant.key.post(f"{path}/rotate", {"overlapSeconds": 0}))["secret"]
    await tenant.key.patch(path, {"format": "svix"})
    assert has_valid_signature(secret, await publish_and_receive(tenant, mock_endpoint))


async def test_an_unusable_secret_is_refused_without_being_quoted(tenant, receiver):
    for secret, format_name in (
        ("whsec_" + base64.b64encode(bytes(76)).decode(), "svix"),
        (generate_secret().replace("whsec_", "whsk_"), "svix"),
        ("a secret, chosen by hand", "outpost-standard"),
        ("two\nlines", "outpost"),
        ("x" * 256, "outpost"),
    ):
        body = {"url": receiver.create_endpoint().url, "secret": secret, "format": format_name}
        response = await tenant.key.call("POST", "/v1/endpoints", body)
        assert response.status_and_code == (400, "INVALID_SECRET")
        assert secret not in response.json["error"]["message"]
