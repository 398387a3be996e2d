"""Publishing over HTTP."""

import asyncio
import json

import pytest

PAYMENTS, MESSAGES, AUDIT = (f"/v1/publish/{kind}" for kind in ("payments", "messages", "audit"))


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


async def get_published_records(engine, kind, tenant):
    return [
        json.loads(value)
        for value in await engine.read_records(kind)
        if tenant.project.encode() in (value or b"")
    ]


async def test_records_are_in_kafka_in_order_before_the_response(engine, tenant):
    first, *rest = [tenant.build_payment(id=str(index)) for index in range(1000)]
    single_response, batch_response = (
        await engine.operator.call("POST", PAYMENTS, first),
        await engine.operator.call("POST", PAYMENTS, rest),
    )
    assert [(response.status, response.json) for response in (single_response, batch_response)] == [
        (202, {"accepted": 1}),
        (202, {"accepted": 999}),
    ]
    assert await get_published_records(engine, "payments", tenant) == [first, *rest]


async def test_one_invalid_record_rejects_the_batch_and_reports_its_index(engine, tenant):
    valid_record = tenant.build_payment()
    for invalid_record, code in [
        ({"projectId": tenant.project, "type": "payment.created"}, "INVALID_RECORD"),
        (7, "INVALID_RECORD"),
        (tenant.build_payment(type="attesting", network="mainnet"), "NOT_ON_NETWORK"),
        (tenant.build_payment(data={"memo": "x" * 256 * 1024}), "RECORD_TOO_LARGE"),
        (tenant.build_payment(data={"deep": json.loads("[" * 70 + "]" * 70)}), "RECORD_TOO_DEEP"),
    ]:
        for api in engine.operator, tenant.key:
            response = await api.call(
                "POST", PAYMENTS, [valid_record, valid_record, invalid_record, valid_record]
            )
            assert (*response.status_and_code, response.json["error"]["index"]) == (400, code, 2)
    assert await get_published_records(engine, "payments", tenant) == []


async def test_oversized_or_malformed_request_is_rejected(engine, tenant):
    for body, expected_error in [
        ([tenant.build_payment()] * 1001, (400, "TOO_MANY_RECORDS")),
        (b"[" * 100_000, (400, "RECORD_TOO_DEEP")),
        (b"", (400, "INVALID_JSON")),
        (b'[{"paymentId": "\xff"}]', (400, "INVALID_JSON")),
    ]:
        assert (await engine.operator.call("POST", PAYMENTS, body)).status_and_code == expected_error

    async def generate_infinite_body():
        while True:
            yield b" " * 65536

    headers = {"Authorization": f"Bearer {engine.operator.token}"}
    async with engine.session.post(
        engine.operator.base_url + PAYMENTS, data=generate_infinite_body(), headers=headers
    ) as response:
        assert response.status == 413


async def test_byte_order_mark_and_crlf_are_accepted(engine, tenant):
    body = b"\xef\xbb\xbf\r\n" + json.dumps([tenant.build_payment()], indent=1).replace("\n", "\r\n").encode()
    await engine.operator.post(PAYMENTS, body)
    assert await get_published_records(engine, "payments", tenant) == [tenant.build_payment()]


async def test_api_key_sets_its_project_and_policy_on_records(engine, tenant):
    key = await tenant.create_api_key("payroll")
    await key.post(PAYMENTS, {"paymentId": "pay_1", "type": "payment.created"})
    await key.post(MESSAGES, {"type": "invoice.paid", "data": {}})
    assert await get_published_records(engine, "payments", tenant) == [
        tenant.build_payment(policyId="payroll")
    ]
    assert await get_published_records(engine, "messages", tenant) == [tenant.build_message()]


async def test_api_key_cannot_publish_to_another_project_or_policy_or_to_audit(engine, tenant):
    other_tenant = await engine.create_tenant()
    for path, own_record, foreign_record in [
        (PAYMENTS, tenant.build_payment(), other_tenant.build_payment()),
        (PAYMENTS, tenant.build_payment(), tenant.build_payment(policyId="payroll")),
        (
            PAYMENTS,
            tenant.build_payment(),
            {"schema": None, "payload": json.dumps(other_tenant.build_payment())},
        ),
        (PAYMENTS, tenant.build_payment(), {"schema": None, "payload": other_tenant.build_payment()}),
        (MESSAGES, tenant.build_message(), other_tenant.build_message()),
    ]:
        response = await tenant.key.call("POST", path, [own_record, foreign_record])
        assert (*response.status_and_code, response.json["error"]["index"]) == (403, "FORBIDDEN", 1)
    assert (await tenant.key.call("POST", AUDIT, tenant.build_audit_record())).status_and_code == (
        403,
        "FORBIDDEN",
    )
    assert (
        await get_published_records(engine, "payments", tenant)
        == await get_published_records(engine, "payments", other_tenant)
        == []
    )


async def test_publishing_is_forbidden_for_sessions_and_keys_without_the_scope(tenant):
    key = await tenant.create_api_key(scopes=["webhooks:read", "webhooks:write"])
    responses = await asyncio.gather(
        *(api.call("POST", PAYMENTS, tenant.build_payment()) for api in (key, tenant.user))
    )
    assert [response.status_and_code for response in responses] == [(403, "SCOPE_REQUIRED")] * 2
