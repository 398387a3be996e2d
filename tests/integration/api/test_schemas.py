"""The published schemas are current, and describe what the engine reads and writes."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tests.support.tenants import Tenant
from tidings.api.schema_export import build_documents

SCHEMA_DIRECTORY = Path(__file__).parents[3] / "schemas"


def load_schema(name):
    return json.loads((SCHEMA_DIRECTORY / name).read_text())


def test_saved_schemas_match_the_models():
    current = json.loads(json.dumps(build_documents()))
    assert {str(path.relative_to(SCHEMA_DIRECTORY)) for path in SCHEMA_DIRECTORY.rglob("*.json")} == set(
        current
    )
    assert [name for name in current if load_schema(name) != current[name]] == [], "Run `make schemas`."


async def test_api_serves_the_saved_openapi_document_without_authentication(engine):
    assert await engine.create_api_client("").get("/openapi.json") == load_schema("openapi.json"), (
        "Run `make schemas`."
    )


async def test_real_records_and_bodies_conform_to_their_schemas(engine, receiver):
    tenant = await engine.create_tenant()
    records = {
        "payments": tenant.build_payment(),
        "audit": tenant.build_audit_record(),
        "messages": tenant.build_message(key="k"),
    }
    mock_endpoints = {kind: receiver.create_endpoint(500) for kind in records}
    webhook, *_ = await asyncio.gather(
        tenant.create_payment_webhook(mock_endpoints["payments"]),
        tenant.create_audit_webhook(mock_endpoints["audit"]),
        tenant.create_message_endpoint(mock_endpoints["messages"]),
    )
    await engine.produce(
        "payments", {"projectId": tenant.project}, tenant.build_payment(), tenant.build_payment()
    )
    for kind, record in records.items():
        await engine.publish(kind, record)
        Draft202012Validator(load_schema(f"topics/{kind}.json")).validate(record)
        Draft202012Validator(load_schema(f"bodies/{kind}.json")).validate(
            (await mock_endpoints[kind].wait_for_requests())[0].json
        )
    await tenant.wait_for_deliveries(webhook, "delivered", 1)
    for topic in "events", "deliveries", "attempts", "rejects":
        values = await engine.read_records(topic)
        tenant_values = [
            value
            for value in values
            if topic == "rejects" or tenant.project.encode() in value or webhook["id"].encode() in value
        ]
        assert tenant_values, topic
        for value in tenant_values:
            Draft202012Validator(load_schema(f"topics/{topic}.json")).validate(json.loads(value))


@pytest.mark.parametrize(
    ("phases", "examples"),
    [
        ("examples,fuzzing", 3),
        pytest.param("examples,coverage,fuzzing", 20, marks=[pytest.mark.slow, pytest.mark.timeout(1800)]),
    ],
    ids=["short", "long"],
)
async def test_generated_requests_cause_no_server_error_or_schema_violation(
    new_engine, receiver, tmp_path, phases, examples
):
    engine = await new_engine()
    await engine.start("api")  # with no sender, no generated URL is ever contacted
    await engine.operator.put("/admin/v1/enterprises/ent", {"name": "Test"})
    tenant = await Tenant.create(engine, enterprise="ent")
    payments, audit, messages = await asyncio.gather(
        tenant.create_payment_webhook(receiver.create_endpoint()),
        tenant.create_audit_webhook(receiver.create_endpoint()),
        tenant.create_message_endpoint(receiver.create_endpoint()),
    )
    # Generated ids would only yield 404, so most requests use the ids of existing resources.
    existing_ids = {
        "^/v1/webhooks": {"id": payments["id"], "projectId": tenant.project},
        "^/v1/endpoints": {"id": messages["id"], "projectId": tenant.project},
        "^/v1/(payments|deliveries)": {"projectId": tenant.project},
        "^/v1/organizations": {"id": audit["id"], "owner": tenant.organization},
        "^/v1/enterprises": {"owner": "ent"},
        "^/admin/v1/enterprises/[^/]+/": {"id": "ent"},
        "^/admin/v1/organizations/[^/]+/": {"id": tenant.organization},
        "^/admin/v1/projects/[^/]+/": {"id": tenant.project},
    }
    (tmp_path / "schemathesis.toml").write_text(
        "".join(
            f'[[operations]]\ninclude-path-regex = "{paths}"\nexclude-method = "DELETE"\n'
            + "".join(f'parameters.{name} = "{value}"\n' for name, value in parameters.items())
            for paths, parameters in existing_ids.items()
        )
    )
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{engine.operator.base_url}/openapi.json"),
        f"--header=Authorization: Bearer {engine.operator.token}",
        "--checks=not_a_server_error,response_schema_conformance",
        f"--phases={phases}",
        f"--max-examples={examples}",
        "--suppress-health-check=all",
        "--generation-database=none",
        "--seed=1",
        "--no-color",
    ]
    process = await asyncio.to_thread(
        subprocess.run,
        command,
        cwd=tmp_path,
        env=os.environ | {"no_proxy": "*"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert await engine.db.fetchval("select count(*) from endpoints") > 3, (
        "No generated request created an endpoint."
    )
    print(process.stdout)  # the run's summary, for `pytest -rP`
