"""Bad input, paging and searching, over plain HTTP."""

import asyncio

from tests.support.dashboard import get_section_path
from tests.support.history import seed_history
from tidings.kinds.messages.kind import MESSAGES


async def test_rejected_form_names_the_cause_and_keeps_its_input(tenant, owner_client, receiver):
    valid_fields = {"url": receiver.create_endpoint().url, "description": "Kept"}
    for kind, fields, expected_text in (
        ("audit", {"url": "https://localhost/x", "choice": "all"}, "localhost"),
        ("audit", {"choice": "selected"}, "at least one event"),
        ("messages", {"rate_limit": "fast"}, "Invalid rate limit"),
        ("messages", {"rate_limit": "nan"}, "Invalid rate limit"),
        ("messages", {"types": "a\0b"}, "control characters"),
        ("messages", {"headers": "A: 1\r\n\r\nA: 2"}, "Line 3 of the headers"),
        ("messages", {"headers": "Host: x"}, "Host is reserved"),
    ):
        page = await owner_client.submit(get_section_path(tenant, kind) + "/new", **valid_fields | fields)
        assert (page.status, expected_text in page.text) == (400, True), fields
        assert "Kept" in [field.get("value") for field in page.find_all("input")]


async def test_the_form_sets_shows_and_clears_each_request_format(tenant, owner_client, receiver):
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())
    form = f"{get_section_path(tenant, 'messages')}/endpoints/{endpoint['id']}/edit"
    for name in *MESSAGES.formats, None:
        assert (await owner_client.submit(form, url=endpoint["url"], format=name or "")).status == 200
        assert (await tenant.key.get(f"/v1/endpoints/{endpoint['id']}"))["format"] == name
        options = (await owner_client.get(form)).find_all("option")
        assert next((option["value"] for option in options if "selected" in option), None) == name


async def test_invalid_url_returns_an_html_error_page(tenant, owner_client):
    base = get_section_path(tenant, "payments")
    for path, status in (
        (f"{base}/deliveries?q=a%00b", 400),
        (f"{base}/deliveries?state=lost", 400),
        (f"{base}/deliveries?cursor=7", 400),
        (f"{base}/deliveries/7", 404),
        (f"{base}/endpoints/%00", 404),
        (f"/dashboard/projects/{tenant.project}/audit", 404),
        ("/dashboard/static/..%2Fapp.py", 404),
    ):
        page = await owner_client.get(path)
        assert (page.status, page.response.content_type) == (status, "text/html"), path
    assert (await owner_client.request("POST", f"{base}/new", data={"name": "x" * 2**21})).status == 413


async def test_disabling_from_an_outdated_page_conflicts(tenant, owner_client, receiver):
    endpoint = await tenant.create_payment_webhook(receiver.create_endpoint())
    path = f"{get_section_path(tenant, 'payments')}/endpoints/{endpoint['id']}"
    form = (await owner_client.get(path)).hidden_fields
    await tenant.key.put(f"/v1/webhooks/{endpoint['id']}", {"enabled": True, "version": 1})
    page = await owner_client.request("POST", f"{path}/off", data=form)
    assert (page.status, "changed after you opened" in page.text) == (409, True)
    assert (await tenant.key.get("/v1/webhooks"))["endpoints"][0]["enabled"]


async def test_pagination_returns_each_sparse_match_once(engine, tenant, owner_client, receiver):
    endpoint = await tenant.create_payment_webhook(receiver.create_endpoint())
    await seed_history(engine.db, endpoint["id"], 4500, delivered="n <= 30 or n = 2501")
    path, delivery_ids = get_section_path(tenant, "payments") + "/deliveries", []
    query = "?state=delivered"
    while query:
        page = await owner_client.get(path + query)
        delivery_ids, query = delivery_ids + page.delivery_ids, page.next_page_url
    assert len(delivery_ids) == 31
    assert delivery_ids == sorted(set(delivery_ids), reverse=True)


async def test_search_accepts_record_key_webhook_event_and_delivery_ids(
    engine, tenant, owner_client, receiver
):
    audit, messages = receiver.create_endpoint(), receiver.create_endpoint()
    endpoints = await asyncio.gather(
        tenant.create_audit_webhook(audit), tenant.create_message_endpoint(messages)
    )
    await engine.publish(
        "audit", tenant.build_audit_record(uid="8812"), tenant.build_audit_record(uid="8813")
    )
    await engine.publish(
        "messages", tenant.build_message(id="inv-7-paid", key="inv_7"), tenant.build_message()
    )
    await asyncio.gather(*(tenant.wait_for_deliveries(endpoint, "delivered", 2) for endpoint in endpoints))
    [request] = await messages.wait_for_requests(where=lambda request: "key" in request.json)
    for kind, names in (
        ("audit", ["8812", "msg_audit_8812"]),
        ("messages", ["inv-7-paid", " inv_7 ", request.id]),
    ):
        path = get_section_path(tenant, kind) + "/deliveries"
        [id_] = (await owner_client.get(path, q=names[0])).delivery_ids
        for name in *names, id_, (await tenant.user.get(f"/v1/deliveries/{id_}"))["eventId"].upper():
            assert (await owner_client.get(path, q=name)).delivery_ids == [id_], name
        assert (await owner_client.get(path, q=names[0], state="dead")).delivery_ids == []
