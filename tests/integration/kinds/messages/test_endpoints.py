"""A message endpoint's options: types, secrets, headers and formats, and who may set them."""

import asyncio
import base64
import hmac
import json
import os
import time

import pytest
from standardwebhooks import Webhook

from tests.support.outcomes import (
    get_traced_outcome,
    has_valid_signature,
    parse_unix_seconds,
    wait_for_terminal_deliveries,
)
from tests.support.waiting import wait_until
from tidings.control.erasure import queries as erasure_queries
from tidings.core.signing import generate_secret
from tidings.egress.url_policy import check_url
from tidings.kinds.messages.kind import MESSAGES
from tidings.storage import config_cache

DATA = b'{ "z": 10.10,\n\t"a": [18446744073709551616, 1E2, -0.0], "e": "\\u00e9 \xc3\xa9 \\/" }'


def encode_with_raw_data(tenant, data, **members):
    return json.dumps(tenant.build_message(data="DATA", **members)).encode().replace(b'"DATA"', data)


async def publish_and_get_request(tenant, mock_endpoint):
    count = len(mock_endpoint.requests)
    await tenant.engine.publish("messages", tenant.build_message())
    return (await mock_endpoint.wait_for_requests(count + 1))[-1]


async def test_endpoints_get_their_own_projects_types_by_name_or_pattern(engine, receiver):
    tenant, other, mock_endpoints = (
        await engine.create_tenant(),
        await engine.create_tenant(),
        [receiver.create_endpoint(own_origin=True)],
    )
    names = ["invoice.line.added", "invoice.paid", "invoices.sent", "user.created"]
    subscriptions = [(None, names), (["invoice.*"], names[:2]), (["user.created"], names[3:])]
    mock_endpoints += receiver.create_endpoint(), receiver.create_endpoint()
    endpoints = [
        await tenant.create_message_endpoint(mock_endpoints[index], types=types)
        for index, (types, _) in enumerate(subscriptions)
    ]
    await engine.operator.put(
        f"/admin/v1/organizations/{tenant.organization}", {"name": "Test", "plan": "free"}
    )
    records = [tenant.build_message(name, id=f"{tenant.project}:{name}") for name in names]
    await engine.publish("messages", other.build_message(), *records)
    for endpoint, mock_endpoint, (_, subscribed_types) in zip(
        endpoints, mock_endpoints, subscriptions, strict=True
    ):
        expected = ["delivered" if name in subscribed_types else "not_subscribed" for name in names]
        assert [await get_traced_outcome(engine, endpoint, record["id"]) for record in records] == expected
        assert sorted(request.json["type"] for request in mock_endpoint.requests) == subscribed_types


def test_a_url_may_have_any_port():
    url = "https://hooks.acme.com:8443/in"
    assert check_url(url, any_port=MESSAGES.allows_any_port, exempt=()).url == url


async def test_data_arrives_byte_for_byte_through_kafka_and_http(engine, receiver):
    tenant, mock_endpoint, started_at = await engine.create_tenant(), receiver.create_endpoint(), time.time()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.produce("messages", encode_with_raw_data(tenant, DATA))
    await tenant.key.post("/v1/publish/messages", b'[{"type": "invoice.paid", "data": %s}]' % DATA)
    for request in await mock_endpoint.wait_for_requests(2):
        envelope = {"id": request.id, "type": "invoice.paid", "timestamp": request.json["timestamp"]}
        assert (
            request.body == json.dumps(envelope, separators=(",", ":"))[:-1].encode() + b',"data":%s}' % DATA
        )
        assert started_at - 1 < parse_unix_seconds(envelope["timestamp"]) <= request.at
        assert has_valid_signature(endpoint["secret"], request)


async def test_repeated_ids_on_any_partition_are_dropped_and_leave_no_gap_in_a_sequence(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    records = [
        tenant.build_message(id=f"{key}-{index}", key=key, data=index)
        for index in range(1, 11)
        for key in "ab"
    ]
    await engine.produce("messages", *records, tenant.build_message(id="keyless"))
    await mock_endpoint.wait_for_requests(21)
    for partition in range(4):
        later = [tenant.build_message(key=key, data=11 + partition) for key in "ab"]
        await engine.produce(
            "messages", *records, tenant.build_message(id="keyless"), *later, partition=partition
        )
        await mock_endpoint.wait_for_requests(23 + 2 * partition)
    assert len(await wait_for_terminal_deliveries(engine, endpoint, 29)) == 29
    keyed = [request.json for request in mock_endpoint.requests if "key" in request.json]
    numbered = sorted((body["key"], body["sequence"], body["data"]) for body in keyed)
    assert numbered == [(key, index, index) for key in "ab" for index in range(1, 15)]


async def test_both_secrets_verify_during_an_overlap_and_only_the_new_one_after_it(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    secrets = [endpoint["secret"]]

    async def rotate(**overlap):
        secrets.append((await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/rotate", overlap))["secret"])

    async def verify_with_each_secret():
        request = await publish_and_get_request(tenant, mock_endpoint)
        return [has_valid_signature(secret, request) for secret in secrets]

    await rotate()
    assert await verify_with_each_secret() == [True, True]
    await rotate(overlapSeconds=0)
    assert await verify_with_each_secret() == [False, False, True]
    await rotate(overlapSeconds=1)
    overlap_end = time.time() + 1
    await wait_until(lambda: time.time() > overlap_end)
    assert await verify_with_each_secret() == [False, False, False, True]


async def test_a_supplied_secret_and_extra_headers_are_used_and_never_shown_again(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    secret = "whsec_" + base64.b64encode(os.urandom(24)).decode()
    endpoint = await tenant.create_message_endpoint(
        mock_endpoint, secret=secret, headers={"Authorization": "Bearer hush"}
    )
    path = f"/v1/endpoints/{endpoint['id']}"
    await tenant.key.post(f"{path}/test")
    [request] = await mock_endpoint.wait_for_requests()
    assert has_valid_signature(secret, request)
    assert (request.json["type"], request.headers["Authorization"]) == ("webhook.test", "Bearer hush")
    exposed_text = (
        json.dumps([await tenant.key.get(path), await tenant.key.get("/v1/endpoints")]) + engine.read_log()
    )
    assert secret[6:] not in exposed_text
    assert "hush" not in exposed_text


async def test_invalid_options_are_rejected_and_nothing_is_stored(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    for members, expected_text in [
        ({"url": mock_endpoint.url.replace("localhost", "127.0.0.1")}, "IP address"),
        ({"types": ["invoice\n"]}, "`$.types[0]`"),
        ({"secret": "whsec_c2hvcnQ="}, "24 to 75 bytes"),
        ({"rateLimit": 0}, "rateLimit"),
        ({"format": "xml"}, "format"),
        ({"headers": {"Svix-Id": "1"}}, "reserved"),
        ({"headers": {"X-Token": "a\r\nHost: b"}}, "one line"),
    ]:
        response = await tenant.key.call("POST", "/v1/endpoints", {"url": mock_endpoint.url} | members)
        assert response.status == 400
        assert expected_text in response.json["error"]["message"]
    assert (await tenant.key.get("/v1/endpoints"))["endpoints"] == []


async def test_an_endpoint_is_managed_by_its_projects_writers_and_hidden_from_others(engine, receiver):
    tenant, other = await engine.create_tenant(), await engine.create_tenant()
    path = f"/v1/endpoints/{(await tenant.create_message_endpoint(receiver.create_endpoint()))['id']}"
    reader = await tenant.create_api_key(scopes=["webhooks:read"])
    changes = [("POST", f"{path}/{action}") for action in ("rotate", "test", "pause", "resume")]
    for api, status in (other.key, 404), (other.user, 404), (reader, 403):
        for method, target in [*changes, ("PATCH", path), ("DELETE", path)]:
            assert (await api.call(method, target, {}, projectId=tenant.project)).status == status
    assert (await other.key.call("GET", path)).status == 404
    for api in tenant.user, engine.operator:
        await api.patch(path, {"types": [api.token[:3]]}, projectId=tenant.project)
        assert (await reader.get(path))["types"] == [api.token[:3]]
    await tenant.key.delete(path)
    assert (await reader.call("GET", path)).status == 404


@pytest.mark.parametrize(
    ("name", "prefix"), [("svix", "svix"), ("svix", "webhook"), ("outpost-standard", "webhook")]
)
async def test_another_senders_format_signs_the_bare_data_under_its_names(engine, receiver, name, prefix):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, format=name)
    await engine.produce("messages", encode_with_raw_data(tenant, DATA, key='a,"data":'))
    [request] = await mock_endpoint.wait_for_requests()
    assert request.body == DATA
    headers = {
        f"webhook-{part}": request.headers[f"{prefix}-{part}"] for part in ("id", "timestamp", "signature")
    }
    assert Webhook(endpoint["secret"]).verify(request.body, headers) == json.loads(DATA)
    assert request.headers.get("webhook-topic") == ("invoice.paid" if name == "outpost-standard" else None)
    [delivery] = await wait_for_terminal_deliveries(engine, endpoint, 1)
    assert (await tenant.key.get(f"/v1/deliveries/{delivery['id']}"))["body"].encode() == DATA
    [event] = (await engine.operator.get(f"/admin/v1/trace/{delivery['id']}?body=true"))["events"]
    assert event["deliveries"][0]["body"].encode() == DATA


async def test_outposts_own_format_signs_the_body_with_each_secret_as_text(engine, receiver):
    tenant, mock_endpoint, old = (
        await engine.create_tenant(),
        receiver.create_endpoint(),
        "whsec_" + os.urandom(32).hex(),
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint, format="outpost", secret=old)
    path = f"/v1/endpoints/{endpoint['id']}"
    new = (await tenant.key.post(f"{path}/rotate"))["secret"]
    await engine.produce("messages", encode_with_raw_data(tenant, DATA))
    [request] = await mock_endpoint.wait_for_requests()
    signatures = [hmac.new(secret.encode(), DATA, "sha256").hexdigest() for secret in (new, old)]
    assert request.body == DATA
    assert request.headers["x-outpost-signature"] == "v0={},{}".format(*signatures)
    assert request.headers["x-outpost-topic"] == "invoice.paid"
    assert request.headers["x-outpost-event-id"]
    assert time.strptime(request.headers["x-outpost-timestamp"], "%Y-%m-%dT%H:%M:%SZ")

    await tenant.key.patch(path, {"format": None})
    enveloped = await publish_and_get_request(tenant, mock_endpoint)
    assert enveloped.json["type"] == "invoice.paid"
    assert has_valid_signature(new, enveloped)


async def test_an_imported_endpoint_keeps_its_secret_and_format(engine, receiver):
    tenant, mock_endpoint, secret = (
        await engine.create_tenant(),
        receiver.create_endpoint(),
        generate_secret(),
    )
    line = {
        "kind": "messages",
        "id": "ep_1",
        "projectId": tenant.project,
        "url": mock_endpoint.url,
        "enabled": True,
    }
    line |= {"secret": secret, "format": "svix"}
    await engine.run_cli_json("endpoints", "import", "-", "--yes", stdin=json.dumps(line).encode())
    request = await publish_and_get_request(tenant, mock_endpoint)
    assert (request.body, request.headers["svix-id"]) == (b"{}", request.id)
    assert has_valid_signature(secret, request)


async def test_a_create_that_waited_for_an_erasure_leaves_no_endpoint_behind(engine, receiver):
    tenant = await engine.create_tenant()
    owner = f"project:{tenant.project}"

    async def is_blocked_on_lock():
        return await engine.db.fetchval(
            "select count(*) from pg_stat_activity where datname = current_database() "
            "and wait_event_type = 'Lock' and query like '%from installation for update'"
        )

    async with config_cache.config_transaction(engine.db) as tx:
        create = asyncio.create_task(
            tenant.key.call("POST", "/v1/endpoints", {"url": receiver.create_endpoint().url})
        )
        await wait_until(is_blocked_on_lock)
        await erasure_queries.delete_tenants(tx, [owner])
    assert (await create).status_and_code == (404, "NOT_FOUND")
    assert not await engine.db.fetch("select from endpoints where owner = $1", owner)
