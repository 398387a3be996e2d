import json

import pytest

from tests.support.tenants import make_unique_id
from tidings.control.publishing.validation import MAX_RECORDS


def encode_json_lines(*records):
    return "".join(
        f"{record if isinstance(record, str) else json.dumps(record)}\n" for record in records
    ).encode()


async def test_a_file_with_a_bom_and_crlf_is_delivered_with_its_numbers_unchanged(engine, receiver, tmp_path):
    tenant, mock_endpoint, file = (
        await engine.create_tenant(),
        receiver.create_endpoint(),
        tmp_path / "records.json",
    )
    await tenant.create_message_endpoint(mock_endpoint)
    data = '{"total": 10.10, "wei": 123456789012345678901234567890}'
    record = json.dumps(tenant.build_message(data="DATA")).replace('"DATA"', data)
    file.write_text(f"[\n{record},\n\n{record}\n]\n", encoding="utf-8-sig", newline="\r\n")

    result = await engine.run_cli_json("publish", "messages", file, "--wait")

    assert result["published"] == 2
    assert [delivery["state"] for event in result["events"] for delivery in event["deliveries"]] == [
        "delivered"
    ] * 2
    assert [data.encode() in request.body for request in mock_endpoint.requests] == [True, True]


async def test_a_record_with_no_delivery_reports_the_reason(engine):
    tenant = await engine.create_tenant()
    first, unchanged = tenant.build_payment(id="first"), tenant.build_payment()

    result = await engine.run_cli(
        "publish", "payments", "-", "--wait", stdin=encode_json_lines(first, first, unchanged)
    )

    assert result.returncode == 0, result.stderr
    for reason in "No endpoint was in scope", "duplicate", "suppressed":
        assert result.stdout.count(reason) == 1, result.stdout


async def test_a_record_rejected_by_the_sequencer_fails_the_wait(engine):
    tenant = await engine.create_tenant()
    reparented = tenant.build_payment(type="submitted", parent={"paymentId": "pay_0", "leg": 1, "legs": 2})
    await engine.run_cli(
        "publish", "payments", "-", "--wait", stdin=encode_json_lines(tenant.build_payment())
    )

    result = await engine.run_cli(
        "publish",
        "payments",
        "-",
        "--wait",
        stdin=encode_json_lines(tenant.build_payment("pay_2"), reparented),
    )

    assert result.returncode == 1 and "Line 2 was published, and then rejected: `parent`" in result.stderr


@pytest.mark.parametrize(
    ("invalid_record", "cause"),
    [
        ('{"projectId": "p", "type": "a.b"}', "missing required field `data`"),
        ('{"projectId": "p",}', "not JSON"),
        (json.dumps({"projectId": "p", "type": "a.b", "data": "x" * 2**18}), "256 KiB"),
    ],
    ids=["incomplete", "not JSON", "too large"],
)
async def test_an_invalid_record_is_reported_by_line_and_nothing_is_published(engine, invalid_record, cause):
    project = make_unique_id("prj")
    valid_records = [{"projectId": project, "type": "a.b", "data": {}}] * (MAX_RECORDS + 1)

    result = await engine.run_cli(
        "publish", "messages", "-", stdin=encode_json_lines(*valid_records, "", invalid_record)
    )

    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Line {MAX_RECORDS + 3}: ") and cause in result.stderr
    assert not [
        value for value in await engine.read_records("messages") if project.encode() in (value or b"")
    ]


@pytest.mark.parametrize(("file", "cause"), [("-", "contains no records"), ("absent.json", "Cannot read")])
async def test_an_empty_or_missing_file_is_an_error(engine, file, cause):
    result = await engine.run_cli("publish", "audit", file)

    assert result.returncode == 1 and cause in result.stderr
