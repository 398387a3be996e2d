"""Finding, exporting and republishing rejected records, and tracing one project."""

import asyncio
import json
import os
import re
import subprocess
import sys
from io import BytesIO
from pathlib import Path

from tests.support.dashboard import DashboardClient, create_sign_in_link
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.control.history import reject_export
from tidings.control.history.rejects import RejectFilter
from tidings.runtime import Runtime

PAGE = (Path(__file__).parents[4] / "docs/how-to/correct-rejects.md").read_text(encoding="utf-8")


async def list_rejects(engine, **query):
    return (await engine.operator.get("/admin/v1/rejects", **query))["items"]


async def wait_for_rejects(engine, count, **query):
    async def get_if_complete():
        return len(items := await list_rejects(engine, **query)) == count and items

    return await wait_until(get_if_complete, interval=0.1)


def encode_misspelt_message(tenant, members=""):
    """Return a pretty-printed message that has `event` instead of `type`."""
    text = f'{{\n "projectId": "{tenant.project}", "key": "k", "event": "a", {members}\n "data": 10.10\n}}'
    return text.encode()


async def test_the_documented_commands_deliver_the_corrected_records_with_their_ids(
    engine, receiver, tmp_path
):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint)
    ids = [f"m-{index}" for index in range(120)]  # more than a page
    await engine.produce("messages", *(encode_misspelt_message(tenant, f'"id": "{id_}",') for id_ in ids))
    await engine.produce(
        "messages", encode_misspelt_message(tenant), partition=1, headers=[("id", b"header")]
    )
    await engine.produce("payments", tenant.build_payment(type="unknown"))
    for id_ in ids[-1], "header", "pay_1":
        await wait_for_rejects(engine, 1, projectId=tenant.project, id=id_)

    environ = engine.build_environ() | {
        "PROJECT": tenant.project,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    result = await asyncio.to_thread(
        subprocess.run,
        ["sh", "-ec", script],
        env=environ,
        cwd=tmp_path,
        capture_output=True,
        encoding="utf-8",
    )
    assert (result.returncode, result.stderr) == (0, "Exported records: 121 messages.\n")
    assert "Object missing required field `type`." in result.stdout
    exported_lines = (tmp_path / "rejects.jsonl").read_text().splitlines()
    assert [json.loads(line)["id"] for line in exported_lines] == [*ids, "header"]
    requests = await mock_endpoint.wait_for_requests(121)
    assert all(request.body.endswith(b'"data":10.10}') for request in requests)

    async def get_traced_outcomes():
        trace = await engine.operator.get("/admin/v1/trace/header", projectId=tenant.project)
        return trace["events"] and ([record["outcome"] for record in trace["records"]], trace["events"])

    outcomes, [event] = await wait_until(get_traced_outcomes, interval=0.1)
    assert (outcomes, event["version"]) == (["rejected", "accepted"], 121)


async def test_filters_select_the_same_records_in_the_api_the_export_and_the_dashboard(engine, monkeypatch):
    tenant = await engine.create_tenant()
    owners = {"projectId": tenant.project, "organizationId": tenant.organization}
    payments = [tenant.build_payment(id=id_, network=id_) for id_ in ("mainnet", "testnet", "unknown")]
    await engine.produce("payments", *payments, tenant.build_payment("pay_erased", "unknown"))
    await engine.produce("audit", {"organizationId": tenant.organization}, headers=[("id", b"audit")])
    await engine.produce("messages", f'{{"projectId": "{tenant.project}", "id": "cut", "da'.encode())
    newest, *_ = await wait_for_rejects(engine, 5, **owners)
    erasure = {"project": tenant.project, "payment": "pay_erased", "yes": True}
    await engine.operator.post("/admin/v1/erasures", erasure)

    for query, expected_ids in (
        ({"kind": "payments"}, {"testnet", "unknown"}),
        ({"code": "network_mismatch"}, {"testnet"}),
        ({"id": "pay_1", "code": "INVALID_RECORD"}, {"unknown"}),
        ({"since": newest["at"], "until": newest["at"]}, {"cut"}),
        ({"until": "2020-01-01T00:00:00Z"}, set()),
    ):
        assert {item["id"] for item in await list_rejects(engine, **owners, **query)} == expected_ids, query
    assert (await engine.operator.call("GET", "/admin/v1/rejects", kind="other")).status == 400

    # A reject that history has and Kafka does not, as after the topic's retention.
    await engine.db.execute(
        """insert into record_outcomes (id, kind, record_origin, outcome, reason, message, owner)
        select (left(id::text, 24) || '000000000000')::uuid, kind, '0:999999999',
            outcome, reason, message, owner
        from record_outcomes where owner = $1 and record_id = 'unknown'""",
        f"project:{tenant.project}",
    )
    monkeypatch.setattr(reject_export, "PAGE_SIZE", 1)
    runtime, output = Runtime(engine.settings, engine.db, 4), BytesIO()
    summary = await reject_export.export_rejects(runtime, RejectFilter(*owners.values()), output)
    assert (summary.counts, summary.missing_count) == ({"payments": 2, "audit": 1, "messages": 1}, 1)
    *payment_lines, audit_line, message_line = map(json.loads, output.getvalue().splitlines())
    assert payment_lines == payments[1:]
    assert audit_line == {"uid": "audit", "organizationId": tenant.organization}
    assert (message_line["id"], message_line["unparsed"][-3:]) == ("cut", '"da')

    operator, owner = DashboardClient(engine), DashboardClient(engine)
    async with operator.http, owner.http:
        await operator.get(await create_sign_in_link(engine))
        await owner.get(await create_sign_in_link(engine, tenant.user_id))
        page = await operator.get(
            "/dashboard/operator/rejects", projectId=tenant.project, code="INVALID_RECORD", hours="1", kind=""
        )
        assert "Trace unknown" in page.text
        assert "Trace testnet" not in page.text
        [export_url] = [link["href"] for link in page.find_all("a") if "/export?" in link["href"]]
        download = await operator.get(export_url)
        assert json.loads(download.html) == payments[2]
        assert download.response.content_disposition.filename == "rejects-payments-1-of-2.jsonl"
        assert (await owner.get(export_url)).status == 403
        assert (await operator.get("/dashboard/operator/rejects/export", projectId="unknown")).status == 404
        assert (
            "No rejected record matches" in (await operator.get("/dashboard/operator/rejects", id="?")).text
        )


async def test_a_trace_for_one_project_omits_another_tenant_with_the_same_id(engine):
    tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    payment_id = make_unique_id("pay")
    await engine.publish(
        "payments", *[owner.build_payment(payment_id) for owner in (tenant, other_tenant)] * 2
    )

    async def get_complete_trace():
        response = await engine.operator.call("GET", f"/admin/v1/trace/{payment_id}")
        return len(response.json.get("records", ())) == 4 and response.json

    events = (await wait_until(get_complete_trace, interval=0.1))["events"]
    trace = await engine.run_cli_json("trace", payment_id, "--project", tenant.project)
    assert [item["owner"] for item in trace["records"] + trace["events"]] == [f"project:{tenant.project}"] * 3
    [other_id] = [event["id"] for event in events if event["owner"] == f"project:{other_tenant.project}"]
    assert (
        await engine.operator.call("GET", f"/admin/v1/trace/{other_id}", projectId=tenant.project)
    ).status == 404
