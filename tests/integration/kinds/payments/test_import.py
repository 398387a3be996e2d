"""`tidings endpoints import`."""

import asyncio
import json
from collections import Counter

import pytest
from standardwebhooks import Webhook

from tests.support.operations_log import wait_for_log_entries
from tests.support.payment_webhooks import PaymentWebhook, is_signed_with, wait_for_audit_entries
from tests.support.tenants import Tenant, make_idempotency_header
from tidings.control.endpoints.importer.service import import_endpoints
from tidings.core.errors import RequestError
from tidings.core.signing import generate_secret
from tidings.runtime import open_runtime

SECRET = generate_secret()


def encode_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


@pytest.fixture
def build_line(tenant, receiver):
    def build(kind="payments", id="we_1", **members):
        owner = {"organizationId": tenant.organization} if kind == "audit" else {"projectId": tenant.project}
        common = {"url": f"{receiver.origin}/unused", "secret": SECRET, "enabled": True}
        return {"kind": kind, "id": id, **owner, **common, **members}

    return build


@pytest.fixture
async def import_records(engine):
    """Calls the import service directly, to avoid the cost of starting a process."""
    async with open_runtime(engine.settings) as runtime:
        yield lambda *records: import_endpoints(
            runtime, list(enumerate(encode_lines(*records).splitlines(), 1)), apply=True
        )


async def get_webhooks_by_id(tenant, api=None):
    overview = await (api or tenant.user).get("/v1/webhooks", projectId=tenant.project)
    return {endpoint["id"]: endpoint for endpoint in overview["endpoints"]}


async def test_after_a_preview_all_three_kinds_deliver_with_their_old_secrets(
    engine, tenant, receiver, build_line
):
    payments, audit, messages = (receiver.create_endpoint() for _ in range(3))
    text_secret = "whsec_not-base64_but-what-was-issued"
    records = encode_lines(
        build_line(url=payments.url, secret=text_secret, policyId=None, version=7),
        build_line("audit", url=audit.url, events=["release.create"]),
        build_line("messages", "we_2", url=messages.url, events=["invoice.*"], headers={"X-Token": "t"}),
    )
    file = engine.directory / f"{tenant.project}.jsonl"
    file.write_bytes(b"\xef\xbb\xbf" + records.replace(b"\n", b"\r\n\r\n"))

    preview = await engine.run_cli("endpoints", "import", file)
    assert preview.stdout.splitlines() == [
        "To import: 3 (1 audit, 1 messages, 1 payments)",
        "This was a preview. Add --yes to import.",
    ]
    assert await get_webhooks_by_id(tenant) == {}
    result = await engine.run_cli_json("endpoints", "import", file, "--yes")
    assert (result["applied"], result["new"], result["existing"]) == (True, 3, 0)
    assert (await get_webhooks_by_id(tenant))["we_1"]["version"] == 7

    await engine.publish("payments", tenant.build_payment())
    await engine.publish("audit", tenant.build_audit_record("release.delete"), tenant.build_audit_record())
    await engine.publish("messages", tenant.build_message("user.created"), tenant.build_message())
    [payment], [entry], [message] = (
        await payments.wait_for_requests(),
        await audit.wait_for_requests(),
        await messages.wait_for_requests(),
    )
    assert is_signed_with(text_secret, payment)
    assert Webhook(SECRET).verify(entry.body, dict(entry.headers))["api"]["operation"] == "release.create"
    assert Webhook(SECRET).verify(message.body, dict(message.headers))["type"] == "invoice.paid"
    assert message.headers["X-Token"] == "t"
    [logged] = await wait_for_log_entries(tenant.engine, operation="operator.import", target=tenant.project)
    assert "@" in logged["actor"]["name"]
    details = [entry["unmapped"] for entry in await wait_for_audit_entries(tenant, "operator.import", 2)]
    assert sorted(details, key=len) == [{"endpoints": 1}, {"endpoints": 2, "project_id": tenant.project}]


async def test_one_invalid_line_imports_nothing_and_is_reported_without_its_secret(
    engine, tenant, build_line
):
    records = (
        encode_lines(build_line(policyId=None))
        + b"\n"
        + encode_lines(build_line(id="we_2", secret="whsec_hush"))
    )
    result = await engine.run_cli("endpoints", "import", "-", "--yes", stdin=records)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Line 3: A payment secret is" in result.stderr
    assert "hush" not in result.stderr
    assert await get_webhooks_by_id(tenant) == {}


async def test_an_endpoint_with_no_scope_is_attributed_from_its_evidence(tenant, build_line, import_records):
    payroll = await tenant.create_api_key("payroll")
    evidence = {
        "no key": ([], True),
        "one policy": (["payroll"], False),
        "key or sign-in": (["payroll"], True),
        "two policies": (["default", "payroll"], False),
    }
    result = await import_records(
        *(
            build_line(id=id_, version=4, evidence={"keyPolicies": policies, "recentSignIn": signed_in})
            for id_, (policies, signed_in) in evidence.items()
        ),
        build_line(id="off", enabled=False, evidence={"keyPolicies": ["payroll"], "recentSignIn": False}),
        build_line(id="no evidence"),
        build_line(id="recorded", policyId="default"),
    )
    assert (result.policy_assigned, result.review_required) == (2, 3)
    stored_fields = {
        id_: (
            endpoint["policy_id"],
            endpoint["enabled"],
            endpoint["version"],
            endpoint["scope_review_required"],
        )
        for id_, endpoint in (await get_webhooks_by_id(tenant)).items()
    }
    assert stored_fields == {
        "no key": (None, True, 4, False),
        "one policy": ("payroll", True, 4, False),
        "key or sign-in": (None, False, 5, True),
        "two policies": (None, False, 5, True),
        "off": ("payroll", False, 1, False),
        "no evidence": (None, False, 2, True),
        "recorded": ("default", True, 1, False),
    }
    assert set(await get_webhooks_by_id(tenant, payroll)) == {"one policy", "off"}
    for operation, ids in (
        ("webhook.policy_scope_assigned", {"one policy", "off"}),
        ("webhook.scope_review_required", {"key or sign-in", "two policies", "no evidence"}),
    ):
        entries = await wait_for_audit_entries(tenant, operation, len(ids))
        assert {entry["resources"][0]["uid"] for entry in entries} == ids
        assert {entry["actor"]["user"]["type"] for entry in entries} == {"System"}


async def test_only_a_user_who_manages_webhooks_ends_a_review(
    engine, tenant, receiver, build_line, import_records
):
    mock_endpoint, viewer = receiver.create_endpoint(), await engine.sign_in("viewer")
    await engine.operator.put(
        f"/admin/v1/organizations/{tenant.organization}/members/viewer", {"role": "viewer"}
    )
    await import_records(build_line(url=mock_endpoint.url))
    webhook = PaymentWebhook(tenant, mock_endpoint, tenant.user, (await get_webhooks_by_id(tenant))["we_1"])
    enable_body = {"enabled": True, "version": webhook["version"]}
    assert (await webhook.call("PUT", "", enable_body, tenant.key)).status == 404
    assert (await webhook.call("PUT", "", enable_body, viewer)).status_and_code == (403, "ROLE_REQUIRED")
    await webhook.set_enabled(False)
    assert webhook["scope_review_required"]
    await webhook.set_enabled(True)
    assert (webhook["scope_review_required"], webhook["policy_id"]) == (False, None)
    await tenant.create_api_key("any")  # creates the policy
    await engine.publish("payments", tenant.build_payment(policyId="any"))
    await mock_endpoint.wait_for_requests()


async def test_importing_again_undoes_nothing_that_the_tenant_has_done_since(
    tenant, build_line, import_records
):
    records = [build_line(id=id_, policyId="default") for id_ in ("same", "rotated", "deleted")]
    runs = await asyncio.gather(import_records(*records), import_records(*records))
    assert sorted((result.new, result.existing) for result in runs) == [(0, 3), (3, 0)]
    await PaymentWebhook(
        tenant, None, tenant.key, (await get_webhooks_by_id(tenant))["rotated"]
    ).rotate_secret()
    await tenant.key.delete("/v1/webhooks/deleted")
    before = await get_webhooks_by_id(tenant)
    repeated = await import_records(*records)
    assert (repeated.new, repeated.differing_lines) == (0, [2, 3])
    assert await get_webhooks_by_id(tenant) == before


async def test_two_tenants_may_use_one_id(engine, tenant, receiver, build_line, import_records):
    tenants_and_mocks = [
        (tenant, receiver.create_endpoint()),
        (await engine.create_tenant(), receiver.create_endpoint()),
    ]
    await import_records(
        *(
            build_line(projectId=owner.project, url=mock_endpoint.url, policyId="default")
            for owner, mock_endpoint in tenants_and_mocks
        )
    )
    await engine.publish("payments", *(owner.build_payment(owner.project) for owner, _ in tenants_and_mocks))
    for owner, mock_endpoint in tenants_and_mocks:
        await owner.key.post("/v1/webhooks/we_1/test")
        assert {request.json["projectId"] for request in await mock_endpoint.wait_for_requests(2)} == {
            owner.project
        }
        deliveries = (await owner.key.get("/v1/deliveries", endpointId="we_1"))["items"]
        assert {delivery["subject"] for delivery in deliveries} <= {owner.project, None}
    ambiguous = await engine.operator.call("GET", "/v1/deliveries", endpointId="we_1")
    assert ambiguous.status_and_code == (400, "PROJECT_REQUIRED")


async def test_the_api_validation_rules_apply_and_every_error_is_listed(
    engine, tenant, build_line, import_records
):
    free, business = await asyncio.gather(Tenant.create(engine, "free"), Tenant.create(engine, "business"))
    await import_records(build_line("messages", "taken"))
    invalid_lines = [
        (build_line(id="a", url="http://your-app-domain.com"), "must begin with https://"),
        (build_line(id="b", url="https://your-app-domain.com:8443"), "default port"),
        (build_line(id="c", policyId="unheard-of"), "no policy `unheard-of`"),
        (build_line(id="d", evidence={"keyPolicies": ["gone"], "recentSignIn": False}), "no policy `gone`"),
        (build_line(id="e", projectId="nobody's"), "no project `nobody's`"),
        (build_line(id="f", organizationId=tenant.organization), "needs `projectId`, and no other owner"),
        (build_line(id="g", events=["payment.created"]), "has no `events`"),
        (build_line(id="h", policy_id=None), "unknown field `policy_id`"),
        (build_line(id="a"), "the same `id` on line 1"),
        (build_line(id="taken"), "of the kind `messages` with that `id`"),
        (build_line(id="a\x00"), "control characters"),
        (build_line("audit", "a", secret="whsec_not-base64_but-what-was-issued"), "base64"),
        (build_line("audit", "b", events=["no.such"]), "no operation `no.such`"),
        (build_line("audit", "c", organizationId=free.organization), "Business or Enterprise plan"),
        (
            build_line("audit", organizationId=business.organization, events=["operator.import"]),
            "not available",
        ),
        (build_line("messages", "m", events=["é" * 128]), "not a type or a pattern"),
        (build_line("messages", "n", headers={"Host": "elsewhere"}), "Host"),
        (build_line("email"), "`$.kind`"),
    ]
    with pytest.raises(RequestError) as caught:
        await import_records(*(record for record, _ in invalid_lines))
    _, *messages = caught.value.message.splitlines()
    for number, (message, (_, expected_text)) in enumerate(zip(messages, invalid_lines, strict=True), 1):
        assert message.startswith(f"Line {number}: ")
        assert expected_text in message


async def test_imported_audit_webhooks_count_towards_the_limit_of_five(
    tenant, receiver, build_line, import_records
):
    deleted, _ = await asyncio.gather(
        *(tenant.create_audit_webhook(receiver.create_endpoint()) for _ in range(2))
    )
    await tenant.user.delete(f"/v1/organizations/{tenant.organization}/webhooks/{deleted['id']}")
    records = [build_line("audit", f"we_{index}", enabled=False) for index in range(5)]
    with pytest.raises(RequestError, match=r"imported\.\nLine 5: An owner can have at most 5"):
        await import_records(*records)
    assert (await import_records(*records[:4])).new == 4
    assert (await import_records(*records[:4])).existing == 4


@pytest.mark.parametrize(
    ("kind", "other", "path", "members"),
    [
        ("payments", "messages", "/v1/webhooks", {"name": "New"}),
        ("messages", "payments", "/v1/endpoints", {}),
    ],
)
async def test_a_project_has_at_most_100_endpoints_of_each_kind_and_a_delete_frees_a_slot(
    tenant, receiver, build_line, import_records, kind, other, path, members
):
    async def create():
        body = {"url": receiver.create_endpoint().url, **members}
        return (await tenant.key.call("POST", path, body, headers=make_idempotency_header())).status_and_code

    # The payment endpoints among them are ones that the key cannot see.
    await import_records(
        *(build_line(kind, f"we_{index}", enabled=False) for index in range(98)), build_line(other, "other")
    )
    responses = await asyncio.gather(*(create() for _ in range(8)))
    assert Counter(responses) == {(201, None): 2, (409, "WEBHOOK_LIMIT"): 6}
    with pytest.raises(RequestError, match="Line 1: An owner can have at most 100"):
        await import_records(build_line(kind, "more"))
    await tenant.user.delete(f"{path}/we_0", projectId=tenant.project)
    assert await create() == (201, None)


@pytest.mark.parametrize(("kind", "count"), [("audit", 3), ("payments", 51), ("messages", 51)])
async def test_concurrent_imports_cannot_exceed_a_limit(build_line, import_records, kind, count):
    files = [[build_line(kind, f"{name}{index}", enabled=False) for index in range(count)] for name in "abc"]
    results = await asyncio.gather(*(import_records(*records) for records in files), return_exceptions=True)
    assert [type(result) for result in results if isinstance(result, BaseException)] == [RequestError] * 2


async def test_ten_thousand_endpoints_are_one_change_of_configuration(new_engine, build_line):
    engine = await new_engine()
    await engine.db.execute("insert into organizations (id, name, plan) values ('org', 'Org', 'free')")
    await engine.db.execute(
        "insert into projects (id, organization_id) select n, 'org' from generate_series(0, 99) n"
    )
    records = encode_lines(
        *(build_line(id=f"we_{index}", projectId=str(index % 100)) for index in range(10_000))
    )
    assert (await engine.run_cli_json("endpoints", "import", "-", "--yes", stdin=records))["new"] == 10_000
    counts = await engine.db.fetchrow("select count(*), count(distinct revision) from endpoints")
    assert tuple(counts) == (10_000, 1)
