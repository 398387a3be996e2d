"""`signature: "ed25519"`, verified with the `standardwebhooks` library and with Svix's `v1a` scheme."""

import asyncio
import json
from base64 import b64decode

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from standardwebhooks import WebhookAsymmetric, WebhookVerificationError

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.outcomes import has_valid_signature
from tidings.core.ed25519 import derive_public_key, generate_private_key
from tidings.core.signing import generate_secret


def verify_v2a(endpoint, request):
    verifier = WebhookAsymmetric(endpoint["signingId"], [endpoint["publicKey"]])
    return verifier.verify(request.body, dict(request.headers))


async def send_test_event(tenant, endpoint, mock):
    request_count = len(mock.requests)
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/test")
    return (await mock.wait_for_requests(request_count + 1))[-1]


async def test_each_format_verifies_with_the_public_key_alone(engine, receiver):
    tenant, key = await engine.create_tenant(), generate_private_key()
    formats = (None, "outpost-standard", "svix")
    mocks = [receiver.create_endpoint() for _ in formats]
    endpoints = await asyncio.gather(
        *(
            tenant.create_message_endpoint(mock, signature="ed25519", format=name, secret=key)
            for mock, name in zip(mocks, formats, strict=True)
        )
    )
    assert {endpoint["publicKey"] for endpoint in endpoints} == {derive_public_key(key)}
    assert "whsk_" not in json.dumps(endpoints)
    await engine.publish("messages", tenant.build_message(data={"total": 1}))
    [standard], [outpost], [svix] = [await mock.wait_for_requests() for mock in mocks]

    assert verify_v2a(endpoints[0], standard)["data"] == verify_v2a(endpoints[1], outpost) == {"total": 1}
    with pytest.raises(WebhookVerificationError):  # the same key, but another endpoint's signing id
        verify_v2a(endpoints[1], standard)
    version, signature = svix.headers["svix-signature"].split(",")
    content = f"{svix.headers['svix-id']}.{svix.headers['svix-timestamp']}.".encode() + svix.body
    public_key = Ed25519PublicKey.from_public_bytes(
        b64decode(endpoints[2]["publicKey"].removeprefix("whpk_"))
    )
    public_key.verify(b64decode(signature), content)
    assert version == "v1a"


async def test_changing_the_signature_or_rotating_keeps_the_old_key_during_the_overlap(engine, receiver):
    tenant, mock = await engine.create_tenant(), receiver.create_endpoint()
    original = await tenant.create_message_endpoint(mock)
    path = f"/v1/endpoints/{original['id']}"
    assert (original["publicKey"], original["signingId"]) == (None, None)
    switched = await tenant.key.patch(path, {"signature": "ed25519"})
    assert "secret" not in await tenant.key.patch(path, {"signature": "ed25519"})
    rotated = await tenant.key.post(f"{path}/rotate", {})
    assert rotated["secret"] == rotated["publicKey"] != switched["publicKey"]
    reverted = await tenant.key.patch(path, {"signature": None})
    assert reverted["publicKey"] is None

    request = await send_test_event(tenant, original, mock)
    assert all(has_valid_signature(endpoint["secret"], request) for endpoint in (original, reverted))
    assert all(verify_v2a(endpoint, request) for endpoint in (switched, rotated))
    response = await tenant.key.call("PATCH", path, {"format": "outpost"})
    assert response.status_and_code == (400, "INVALID_SECRET")


async def test_a_key_or_format_that_does_not_fit_the_signature_is_rejected(engine, receiver):
    tenant, url = await engine.create_tenant(), receiver.create_endpoint().url
    for members in [
        {"signature": "ed25519", "secret": generate_secret()},
        {"signature": "ed25519", "format": "outpost"},
        {"signature": "rsa"},
        {"secret": generate_private_key()},
    ]:
        response = await tenant.key.call("POST", "/v1/endpoints", {"url": url, **members})
        assert response.status == 400
        assert "signature" in response.json["error"]["message"]


async def test_an_imported_key_keeps_its_signing_id_and_the_dashboard_shows_the_public_key(engine, receiver):
    tenant, mock, key = await engine.create_tenant(), receiver.create_endpoint(), generate_private_key()
    record = {"kind": "messages", "projectId": tenant.project, "url": mock.url, "enabled": True}
    record |= {"signature": "ed25519", "secret": key}
    lines = "\n".join(json.dumps(record | {"id": endpoint_id}) for endpoint_id in ("ep_1", "ep.2"))
    await engine.run_cli_json("endpoints", "import", "-", "--yes", stdin=lines.encode())
    endpoints = [await tenant.key.get(f"/v1/endpoints/{endpoint_id}") for endpoint_id in ("ep_1", "ep.2")]
    assert endpoints[0]["signingId"] == "ep_1"
    for endpoint in endpoints:
        assert verify_v2a(endpoint, await send_test_event(tenant, endpoint, mock))

    client, path = DashboardClient(engine), f"{get_section_path(tenant, 'messages')}/endpoints/ep_1"
    async with client.http:
        await client.get(await create_sign_in_link(engine, tenant.user_id))
        assert derive_public_key(key) in (await client.get(path)).text
        rotated = await client.submit(f"{path}/rotate", overlap="0")
        assert ("whpk_" in rotated.text, "whsk_" in rotated.html) == (True, False)
        assert "whsec_" in (await client.submit(f"{path}/edit", url=mock.url, signature="")).text
