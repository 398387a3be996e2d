"""The commands of docs/how-to/bad-deploy.md, run as they are printed, on the default retry schedule."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.engine import DEFAULTS
from tests.support.outcomes import get_outcomes
from tests.support.payment_webhooks import wait_for_polled_events, wait_for_record_outcomes
from tests.support.polling import Poller
from tidings.core import clock

PAGE = (Path(__file__).parents[4] / "docs/how-to/bad-deploy.md").read_text(encoding="utf-8")


def is_wrong(request):
    return b"wrong" in request.body


def split_words(output):
    """Return the words of `output`, without times and table rules."""
    return re.sub(r"\S+Z\b|─", "", output).split()


async def test_the_receiver_ends_with_every_right_event_and_no_wrong_one(new_engine, receiver, tmp_path):
    engine = await new_engine(**dict.fromkeys(DEFAULTS) | {"partitions": 1})
    await engine.start()
    tenant = await engine.create_tenant()
    # The receiver fails on a wrong event, so each has a retry scheduled.
    mock_endpoint = receiver.create_endpoint(
        default_response=lambda request: 500 if is_wrong(request) else 200
    )
    webhook, endpoint = await asyncio.gather(
        tenant.create_payment_webhook(mock_endpoint), tenant.create_message_endpoint(mock_endpoint)
    )
    earlier_records = tenant.build_payment(id="obs-1"), tenant.build_payment(type="submitted", id="obs-2")
    await engine.publish("payments", *earlier_records)
    await mock_endpoint.wait_for_requests(2)

    environ = engine.build_environ() | {
        "PROJECT": tenant.project,
        "SINCE": clock.format_rfc3339(clock.get_time_ms()),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    suppressed = tenant.build_payment(type="failed", id="obs-4")
    wrong_outcome = tenant.build_payment(type="completed", id="obs-3", data={"note": "wrong"})
    await engine.publish("payments", wrong_outcome, suppressed)
    await engine.publish("messages", tenant.build_message(id="m-1", key="inv_1", data={"total": "wrong"}))
    await mock_endpoint.wait_for_requests(2, is_wrong)
    await wait_for_record_outcomes(tenant, 1)
    corrected_records = {
        "payments": [tenant.build_payment(type="requires_attention", id="obs-3"), suppressed],
        "messages": [tenant.build_message(id="m-1", key="inv_1", data={"total": 10})],
    }
    for kind, records in corrected_records.items():
        (tmp_path / f"corrected-{kind}.jsonl").write_text("\n".join(map(json.dumps, records)))

    async def run_script(script):
        return await asyncio.to_thread(
            subprocess.check_output, ["sh", "-ec", script], env=environ, cwd=tmp_path, encoding="utf-8"
        )

    pause, set_until, preview, retract, publish, resume = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    [expected_output] = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
    await run_script(pause)
    environ["UNTIL"] = (await run_script(set_until + "echo $UNTIL")).strip()
    preview_output = await run_script(preview)
    assert "Would retract 2 events." in preview_output
    assert "obs-4" in preview_output
    output = await run_script(retract)
    assert split_words(output.replace(tenant.project, "prj_1")) == split_words(expected_output)
    mock_endpoint.requests.clear()
    await run_script(publish + resume)

    assert await get_outcomes(engine, webhook, 5) == [
        ("payment.completed", "cancelled_by_operator"),
        *(
            (f"payment.{name}", "delivered")
            for name in ("created", "failed", "requires_attention", "submitted")
        ),
    ]
    assert await get_outcomes(engine, endpoint, 2) == [
        ("invoice.paid", "cancelled_by_operator"),
        ("invoice.paid", "delivered"),
    ]
    bodies = [request.json for request in mock_endpoint.requests]
    assert sorted((body.get("version") or body["sequence"], body["type"]) for body in bodies) == [
        (2, "invoice.paid"),
        (4, "payment.requires_attention"),
        (5, "payment.failed"),
    ]
    assert [version for version, _ in await wait_for_polled_events(tenant.key, "pay_1", 4)] == [1, 2, 4, 5]
    assert [item["data"] for item in await Poller(tenant.key).wait_for_items(1)] == [{"total": 10}]
