"""`auth` and `tls` in the API, the importer, the dashboard and `doctor`."""

import asyncio
import json
from base64 import b64encode

import pytest
import trustme

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.outcomes import wait_for_terminal_deliveries
from tests.support.receiver_auth import (
    CLIENT_SECRET,
    build_oauth2,
    create_token_server,
    get_ca_pem,
    issue_client_certificate,
)
from tests.support.tenants import make_idempotency_header
from tests.support.waiting import wait_until
from tidings.control.doctor.endpoint import run_endpoint_checks
from tidings.core.encryption import Keyring
from tidings.core.errors import RequestError

CA = trustme.CA()
TLS = issue_client_certificate(CA, days=(-1, 10)) | {"ca": get_ca_pem(CA)}
KEY_LINE = TLS["key"].splitlines()[1]
BASIC = {"type": "basic", "username": "zoë", "password": " pass:word-71c2 "}
BASIC_HEADER = "Basic " + b64encode("zoë: pass:word-71c2 ".encode()).decode()


async def load_credentials(engine, endpoint_id, owner):
    query = "select encrypted_credentials, internal_id from endpoints where id = $1 and owner = $2"
    ciphertext, internal_id = await engine.db.fetchrow(query, endpoint_id, owner)
    return Keyring(engine.settings.decode_master_keys()).decrypt_credentials(ciphertext, str(internal_id))


async def test_each_kind_authenticates_and_no_credential_is_readable(engine, tenant, receiver):
    token_server, mocks = create_token_server(receiver), [receiver.create_endpoint() for _ in range(3)]
    payment_members = {"name": "Bank", "url": mocks[0].url, "auth": BASIC, "tls": TLS}
    views = await asyncio.gather(
        tenant.key.post("/v1/webhooks", payment_members, headers=make_idempotency_header()),
        tenant.create_audit_webhook(mocks[1], ["webhook_endpoint.update"], auth=BASIC, tls=TLS),
        tenant.create_message_endpoint(mocks[2], auth=build_oauth2(token_server.url), tls=TLS),
    )
    assert [view["auth"]["type"] for view in views] == ["basic", "basic", "oauth2"]
    assert views[2]["auth"]["tokenUrl"] == token_server.url
    assert views[2]["tls"]["subject"].startswith("CN=client.test")
    await engine.publish("payments", tenant.build_payment())
    await engine.publish("messages", *(tenant.build_message() for _ in range(5)))
    await mocks[2].wait_for_requests(5)

    path = f"/v1/endpoints/{views[2]['id']}"
    views.append(await tenant.key.patch(path, {"description": "An unrelated edit keeps the token."}))
    await tenant.key.post(f"{path}/test")
    requests = await mocks[2].wait_for_requests(6)
    assert {request.headers["Authorization"] for request in requests} == {"Bearer access-token-1"}
    for mock in mocks[:2]:
        assert (await mock.wait_for_requests())[0].headers["Authorization"] == BASIC_HEADER
    views.append(await tenant.key.patch(path, {"auth": build_oauth2(token_server.url, scope="write")}))
    await tenant.key.post(f"{path}/test")
    assert (await mocks[2].wait_for_requests(7))[-1].headers["Authorization"] == "Bearer access-token-2"
    assert b'"changed":["auth"]' in (await mocks[1].wait_for_requests(2))[-1].body

    topics = await asyncio.gather(*map(engine.read_records, ("audit", "events", "deliveries", "attempts")))
    rows = await engine.db.fetch("select endpoints::text, encrypted_credentials from endpoints")
    text = json.dumps(views) + engine.read_log() + repr(topics) + repr([tuple(row) for row in rows])
    for secret in CLIENT_SECRET, "word-71c2", BASIC_HEADER, "access-token-", KEY_LINE:
        assert secret not in text


async def test_a_failing_token_server_is_the_error_of_its_own_endpoint_only(engine, tenant, receiver):
    token_server, mock = receiver.create_endpoint(default_response=503), receiver.create_endpoint()
    failing = await tenant.create_message_endpoint(mock, auth=build_oauth2(token_server.url), retryDelays=[])
    healthy = await tenant.create_message_endpoint(mock)
    await engine.publish("messages", tenant.build_message())
    assert (await wait_for_terminal_deliveries(engine, healthy, 1))[0]["state"] == "delivered"

    async def get_last_error():
        return (await tenant.key.get(f"/v1/endpoints/{failing['id']}"))["lastError"]

    expected = f"The OAuth token server {receiver.hosts[0]} responded with status 503."
    assert (await wait_until(get_last_error), len(mock.requests)) == (expected, 1)
    checks = await run_endpoint_checks(engine.settings, failing["id"])
    assert [(check.name, check.detail) for check in checks if check.status != "ok"] == [("oauth", expected)]


async def test_invalid_credentials_are_rejected_by_member(tenant, receiver):
    url = receiver.create_endpoint().url
    for members, code, member in [
        ({"auth": BASIC | {"username": "a:b"}}, "INVALID_AUTH", "auth.username"),
        ({"auth": BASIC | {"password": "a\nb"}}, "INVALID_REQUEST", "auth.password"),
        ({"auth": BASIC | {"type": "digest"}}, "INVALID_REQUEST", "auth.type"),
        ({"auth": BASIC, "headers": {"authorization": "x"}}, "INVALID_AUTH", "headers"),
        ({"auth": build_oauth2(url.replace("https", "http"))}, "INVALID_URL", "auth.tokenUrl"),
        ({"auth": build_oauth2("https://login.test/token")}, "INVALID_URL", "auth.tokenUrl"),
        ({"tls": TLS | {"key": issue_client_certificate(CA)["key"]}}, "INVALID_TLS", "tls.key"),
        ({"tls": issue_client_certificate(CA, days=(-2, -1))}, "INVALID_TLS", "tls.certificate"),
    ]:
        response = await tenant.key.call("POST", "/v1/endpoints", {"url": url, **members})
        assert response.status_and_code == (400, code)
        assert member in response.json["error"]["message"]


async def test_imported_credentials_must_be_set_again_for_another_origin(tenant, receiver, import_endpoint):
    with pytest.raises(RequestError, match=r"Line 1: `tls\.certificate` and `tls\.key`"):
        await import_endpoint(tenant, tls={"key": TLS["key"]})
    await import_endpoint(tenant, auth=BASIC, tls=TLS)
    await import_endpoint(tenant, "payments", id="wh_1", auth=BASIC, headers={"X-Key": "1"})
    assert (await tenant.user.get("/v1/webhooks/wh_1", projectId=tenant.project))["headerNames"] == ["X-Key"]
    path, new_url = "/v1/endpoints/ep_1", f"https://{receiver.hosts[1]}/unused"
    same_origin = await tenant.key.patch(path, {"url": f"{receiver.origin}/other"})
    assert same_origin["auth"]
    assert same_origin["tls"]["expiresAt"]
    for members, missing in ({}, "`auth`"), ({"auth": BASIC}, "`tls`"), ({"tls": None}, "`auth`"):
        response = await tenant.key.call("PATCH", path, {"url": new_url, **members})
        assert response.status_and_code == (400, "CREDENTIALS_REQUIRED")
        assert missing in response.json["error"]["message"]
    moved = await tenant.key.patch(path, {"url": new_url, "auth": None, "tls": TLS})
    assert (moved["auth"], moved["tls"]) == (None, same_origin["tls"])


async def test_the_form_keeps_replaces_and_removes_credentials(engine, tenant, receiver):
    url, token_server = receiver.create_endpoint().url, create_token_server(receiver)
    section, client = get_section_path(tenant, "messages"), DashboardClient(engine)
    visible = {"url": url, "auth.type": "oauth2", "auth.token_url": token_server.url, "auth.client_id": "app"}
    visible |= {"tls.ca": TLS["ca"].replace("\n", "\r\n"), "timeout_seconds": "30", "retry_delays": "5, 60"}
    hidden = {
        "auth.client_secret": CLIENT_SECRET,
        "tls.certificate": TLS["certificate"],
        "tls.key": TLS["key"],
    }
    async with client.http:
        await client.get(await create_sign_in_link(engine, tenant.user_id))
        assert (await client.submit(f"{section}/new", **visible, **hidden)).status == 200
        [view] = (await tenant.key.get("/v1/endpoints"))["endpoints"]
        assert (view["timeoutSeconds"], view["retryDelays"]) == (30, [5, 60])
        path = f"{section}/endpoints/{view['id']}"
        page, form = await client.get(path), await client.get(f"{path}/edit")
        assert f"Expires on {view['tls']['expiresAt'][:10]}" in page.text
        assert 'value="5, 60"' in form.html
        assert not any(secret in page.html + form.html for secret in ("9f27c1", KEY_LINE))
        checks = await run_endpoint_checks(engine.settings, view["id"])
        assert {check.name: check.status for check in checks}.items() >= {
            ("certificate", "warn"),
            ("ca", "ok"),
            ("oauth", "ok"),
        }

        async def submit_edit(**fields):
            response = await client.submit(f"{path}/edit", **visible | fields)
            return response.status, await load_credentials(engine, view["id"], f"project:{tenant.project}")

        status, saved = await submit_edit()
        assert (status, saved.auth.client_secret, saved.tls.key) == (200, CLIENT_SECRET, TLS["key"].strip())
        assert await submit_edit(**{"auth.token_url": url}) == (400, saved)
        assert await submit_edit(**{"tls.ca": ""}) == (400, saved)
        _, saved = await submit_edit(
            **{f"auth.{name}": BASIC[name] for name in BASIC}, **{"tls.remove": "on"}
        )
        assert (saved.auth.password, saved.tls.key, saved.tls.ca) == (BASIC["password"], None, TLS["ca"])
        _, saved = await submit_edit(**{"auth.type": "", "tls.ca": ""})
        assert (saved.auth, saved.tls) == (None, None)
