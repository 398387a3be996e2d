"""The options `filter`, `template` and `format: "cloudevents"`, from saving them to history."""

import asyncio
import html
import json
import re
from pathlib import Path

import msgspec
from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from cloudevents.core.formats.json import JSONFormat

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.outcomes import get_outcomes, has_valid_signature, wait_for_complete_history

RECIPES_PAGE = Path(__file__).parents[4] / "docs/how-to/slack-and-splunk.md"
ALL_TIME = {"since": "2020-01-01T00:00:00Z"}
EXACT_FILTER = '{"data":{"total":{"$gt":0.10000000000000000001,"$lt":1E+400},"a":{"$not":"\\u0000"}}}'
EXACT_TEMPLATE = '{"zz":"{{data.total}}","a":[1.10,-0,1e2],"text":"Paid {{data.total}}"}'


async def publish_exact(tenant, data, **members):
    """Publishes a message whose `data` is the JSON text `data`."""
    record = json.dumps(tenant.build_message(data="DATA", **members)).replace('"DATA"', data)
    await tenant.key.post("/v1/publish/messages", record.encode())


async def get_traced_delivery(engine, record_id):
    [event] = (await engine.operator.get(f"/admin/v1/trace/{record_id}?body=true"))["events"]
    [delivery] = event["deliveries"]
    return delivery


async def test_digits_and_member_order_survive_the_api_the_form_and_delivery(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    options = f'"filter":{EXACT_FILTER},"template":{EXACT_TEMPLATE}'
    spaced_options = options.replace(",", ", ")
    endpoint = await tenant.key.post(
        "/v1/endpoints", f'{{"url":"{mock_endpoint.url}",{spaced_options}}}'.encode()
    )
    path = f"/v1/endpoints/{endpoint['id']}"
    assert options.encode() in (await tenant.key.call("GET", path)).body

    client, form_path = (
        DashboardClient(engine),
        f"{get_section_path(tenant, 'messages')}/endpoints/{endpoint['id']}/edit",
    )
    async with client.http:
        await client.get(await create_sign_in_link(engine, tenant.user_id))
        form = await client.get(form_path)
        fields = {
            name: html.unescape(text)
            for name, text in re.findall(r'<textarea id="(\w+)"[^>]*>([^<]*)', form.html)
        }
        assert (
            await client.submit(form_path, url=mock_endpoint.url, description="Saved", **fields)
        ).status == 200
    saved = await tenant.key.call("GET", path)
    assert saved.json["description"] == "Saved" and options.encode() in saved.body

    await publish_exact(tenant, '{"total":0.1}', key="k")
    await publish_exact(tenant, '{"total":0.100000000000000000020}', key="k")
    [request] = await mock_endpoint.wait_for_requests(1)
    total = b"0.100000000000000000020"
    assert request.body == b'{"zz":%b,"a":[1.10,-0,1e2],"text":"Paid %b"}' % (total, total)
    assert has_valid_signature(endpoint["secret"], request)

    for members, name in [
        ({"filter": {"data": {"$regex": "a"}}}, "filter.data.$regex"),
        ({"filter": {"topic": "a"}}, "filter.topic"),
        ({"filter": "text"}, "filter"),
        ({"template": {"a": "{{b"}}, "template.a"),
    ]:
        response = await tenant.key.call("PATCH", path, members)
        assert response.status == 400 and f"`{name}`" in response.json["error"]["message"]
    cleared = await tenant.key.patch(path, {"filter": {}, "template": None})
    assert (cleared["filter"], cleared["template"]) == (None, None)


async def test_an_excluded_event_has_no_delivery_and_is_explained_and_backfilled(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, filter={"data": {"total": {"$gte": 100}}})
    path = f"/v1/endpoints/{endpoint['id']}"
    messages = [
        tenant.build_message(data={"total": total}, id=f"{tenant.project}-{total}") for total in (1, 50, 100)
    ]
    await engine.publish("messages", *messages)
    await tenant.key.post(f"{path}/test")  # a test event ignores the filter
    await wait_for_complete_history(engine)
    assert await get_outcomes(engine, endpoint, 2) == [
        ("invoice.paid", "delivered"),
        ("webhook.test", "delivered"),
    ]
    query = (
        "select count(*) from deliveries d join endpoints e on e.internal_id = d.endpoint where e.owner = $1"
    )
    assert await engine.db.fetchval(query, f"project:{tenant.project}") == 2

    await tenant.key.patch(path, {"filter": {"data": {"total": {"$gt": 1}}}})
    delivery = await get_traced_delivery(engine, messages[1]["id"])
    assert [delivery[name] for name in ("state", "reason", "filter", "failedCondition")] == [
        "skipped",
        "filtered_out",
        '{"data":{"total":{"$gte":100}}}',
        "data.total.$gte",
    ]
    assert "data.total.$gte" in (await engine.run_cli("trace", delivery["id"])).stdout

    assert (await tenant.key.post(f"{path}/replay", ALL_TIME | {"backfill": True}))["matched"] == 1
    await tenant.wait_for_deliveries(endpoint, "delivered", 3)
    assert sorted(request.json["data"].get("total", 0) for request in mock_endpoint.requests) == [0, 50, 100]


async def test_an_event_over_a_limit_ends_alone_with_its_reason(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(
        mock_endpoint, filter={"data": {"$not": 1}}, template=["{{data}}"] * 3
    )
    await engine.publish(
        "messages",
        tenant.build_message("long.array", [0] * 50_001),
        tenant.build_message("long.text", "x" * 200_000),
        tenant.build_message("short", 2),
    )
    assert await get_outcomes(engine, endpoint, 3) == [
        ("long.array", "filter_limit_exceeded"),
        ("long.text", "template_output_too_large"),
        ("short", "delivered"),
    ]
    assert [request.json for request in mock_endpoint.requests] == [[2, 2, 2]]
    [dead] = await tenant.wait_for_deliveries(endpoint, "dead", 1)
    assert (await tenant.key.get(f"/v1/deliveries/{dead['id']}"))["attempts"] == []


async def test_history_shows_each_attempts_body_after_the_template_changes(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(500, 500, 500)
    endpoint = await tenant.create_message_endpoint(mock_endpoint, template={"first": "é {{data}}"})
    path = f"/v1/endpoints/{endpoint['id']}"
    await engine.publish("messages", tenant.build_message(data=1))
    [delivery] = await tenant.wait_for_deliveries(endpoint, "dead", 1)
    await tenant.key.patch(path, {"template": {"second": "{{data}}"}, "format": "cloudevents"})
    await tenant.key.post(f"{path}/replay", ALL_TIME)
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await tenant.key.patch(path, {"template": {"third": 3}, "format": None})

    sent_bodies = [request.body.decode() for request in mock_endpoint.requests]
    assert (sent_bodies[0], json.loads(sent_bodies[-1])["data"]) == ('{"first":"é 1"}', {"second": 1})
    for detail in (
        await tenant.key.get(f"/v1/deliveries/{delivery['id']}"),
        await get_traced_delivery(engine, delivery["id"]),
    ):
        assert [attempt.get("body", detail["body"]) for attempt in detail["attempts"]] == sent_bodies


async def test_the_cloudevents_library_reads_a_structured_request(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, format="cloudevents")
    await publish_exact(tenant, '{"total":1.10}', key="inv_7")
    [request] = await mock_endpoint.wait_for_requests(1)
    assert request.headers.getall("Content-Type") == ["application/cloudevents+json"]
    assert has_valid_signature(endpoint["secret"], request) and b'"data":{"total":1.10}' in request.body
    event = from_http_event(HTTPMessage(dict(request.headers), request.body))
    assert event.get_data() == {"total": 1.1}
    attributes = dict(event.get_attributes())
    assert abs(attributes.pop("time").timestamp() - request.at) < 600
    assert attributes == {
        "specversion": "1.0",
        "id": request.id,
        "source": f"/projects/{tenant.project}",
        "type": "invoice.paid",
        "subject": "inv_7",
        "subjectsequence": "1",
        "datacontenttype": "application/json",
    }


async def test_a_filtered_ordered_batch_of_cloudevents_has_each_templated_event_in_order(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(500)
    options = {
        "filter": {"data": {"$nin": [2, 5]}},
        "template": {"number": "{{data}}"},
        "ordered": True,
        "batch": {"maxEvents": 3, "maxWaitMs": 200},
    }
    endpoint = await tenant.create_message_endpoint(mock_endpoint, **options, format="cloudevents")
    path = f"/v1/endpoints/{endpoint['id']}"
    refused = await tenant.key.call("PATCH", path, {"format": None})  # the template alone has no id
    assert refused.status == 400 and "`batch`" in refused.json["error"]["message"]
    await tenant.key.post(f"{path}/pause")
    await engine.publish("messages", *(tenant.build_message(data=number, key="k") for number in range(1, 9)))
    await tenant.wait_for_deliveries(endpoint, "pending", 6)
    await tenant.key.post(f"{path}/resume")
    deliveries = await tenant.wait_for_deliveries(endpoint, "delivered", 6)

    _, *requests = mock_endpoint.requests
    for request in requests:
        assert request.headers.getall("Content-Type") == ["application/cloudevents-batch+json"]
        assert has_valid_signature(endpoint["secret"], request)
    assert max(len(request.json) for request in requests) > 1
    # The library has no reader for batch mode, so it reads each item.
    items = [
        bytes(item)
        for request in requests
        for item in msgspec.json.decode(request.body, type=list[msgspec.Raw])
    ]
    events = [JSONFormat().read(None, item) for item in items]
    assert [event.get_data() for event in events] == [{"number": number} for number in (1, 3, 4, 6, 7, 8)]
    assert {event.get_id() for event in events} == {delivery["eventId"] for delivery in deliveries}
    assert (await tenant.key.get(f"/v1/deliveries/{deliveries[0]['id']}"))["body"].encode() in items


async def test_the_slack_and_splunk_recipes_send_the_documented_requests(engine, receiver):
    page = RECIPES_PAGE.read_text(encoding="utf-8")
    slack_recipe, splunk_recipe = map(json.loads, re.findall(r"```json\n(.*?)```", page, re.DOTALL))
    tenant = await engine.create_tenant()
    slack, splunk, audit_splunk = (receiver.create_endpoint() for _ in range(3))
    await asyncio.gather(
        tenant.key.post("/v1/endpoints", slack_recipe | {"url": slack.url}),
        tenant.key.post("/v1/endpoints", splunk_recipe | {"url": splunk.url}),
    )
    await tenant.create_audit_webhook(audit_splunk, **splunk_recipe | {"url": audit_splunk.url})
    await publish_exact(tenant, '{"customer": "Bo", "total": 99}', key="k")
    await publish_exact(tenant, re.search(r"For `(.*?)` the channel", page)[1], key="k")
    await engine.publish("audit", tenant.build_audit_record())

    [request] = await slack.wait_for_requests(1)
    [block] = request.json["blocks"]
    assert block["text"] == {"type": "plain_text", "text": re.search(r"```text\n(.*)\n", page)[1]}
    requests = await splunk.wait_for_requests(2)
    assert sorted(request.json["event"]["data"]["customer"] for request in requests) == ["Ada", "Bo"]
    [audit_request] = await audit_splunk.wait_for_requests(1)
    assert audit_request.json["event"]["api"]["operation"] == "release.create"
    for request in *requests, audit_request:
        assert request.headers["Authorization"].startswith("Splunk ")
        assert request.json.keys() == {"source", "sourcetype", "event"}
