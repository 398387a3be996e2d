"""The verifiers in docs/how-to/receive.md, run on real deliveries and on tampered copies of them."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tidings.core import signing
from tidings.kinds.payments import signing as payments_signing
from tidings.local.servers import cache, steps

DOCUMENT_PATH = Path(__file__).parents[3] / "docs" / "how-to" / "receive.md"

# Each driver reads a list of [is_payment, secret, headers, body] and prints each result or error message.
DRIVERS = {
    "python": """
import sys
results = []
for is_payment, secret, headers, body in json.load(sys.stdin):
    try:
        results.append((verify_payment if is_payment else verify_standard)(secret, headers, body.encode()))
    except ValueError as error:
        results.append(str(error))
print(json.dumps(results))
""",
    "js": """
import { json } from "node:stream/consumers";
console.log(JSON.stringify((await json(process.stdin)).map(([isPayment, secret, headers, body]) => {
  try {
    return (isPayment ? verifyPayment : verifyStandard)(secret, headers, Buffer.from(body));
  } catch (error) {
    return error.message;
  }
})));
""",
}
MISMATCH, STALE = "The signature does not match", "The timestamp is not within five minutes of now"


def get_node_executable():
    if installed := shutil.which("node"):
        return installed
    program = cache.Program(
        "Node.js", cache.get_java_program().directory.with_name("nodejs-22"), "nodejs 22.*"
    )
    steps.run_steps(program.fetch_in_steps())
    return program.directory / "bin" / "node"


def lowercase_names(headers):
    return {name.lower(): value for name, value in headers.items()}


def generate_cases(is_payment, secret, request):
    """Yield pairs of a verifier's arguments and its expected result."""
    headers, body = lowercase_names(request.headers), request.body.decode()
    sign, name = (
        (payments_signing.build_signature_headers, "x-route-signature")
        if is_payment
        else (signing.sign_standard_webhooks, "webhook-signature")
    )

    def build_signed_headers(id_=request.id, skew_seconds=0):
        return lowercase_names(sign([secret], id_, int(time.time()) + skew_seconds, request.body))

    yield [is_payment, secret, headers, body], request.json
    yield [is_payment, secret, headers, body + " "], MISMATCH
    yield [is_payment, signing.generate_secret(), headers, body], MISMATCH
    yield [is_payment, secret, headers | {name: "é"}, body], MISMATCH
    yield [is_payment, secret, {}, body], STALE
    yield [is_payment, secret, build_signed_headers(skew_seconds=-400), body], STALE
    yield [is_payment, secret, build_signed_headers(skew_seconds=400), body], STALE
    if is_payment:
        yield [is_payment, secret, build_signed_headers("another"), body], "The body is another event's"


@pytest.fixture(scope="module")
async def deliveries(engine, receiver):
    tenant, (payments, audit, messages) = (
        await engine.create_tenant(),
        [receiver.create_endpoint() for _ in range(3)],
    )
    webhook, audit_webhook, endpoint = await asyncio.gather(
        tenant.create_payment_webhook(payments),
        tenant.create_audit_webhook(audit),
        tenant.create_message_endpoint(messages),
    )
    rotated = await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/rotate")  # so both secrets sign
    await engine.produce(
        "payments", json.dumps(tenant.build_payment(data={"to": "Zoë"}), ensure_ascii=False).encode()
    )
    await engine.publish("audit", tenant.build_audit_record())
    await engine.publish("messages", tenant.build_message())
    [payment], [entry], [message] = (
        await payments.wait_for_requests(),
        await audit.wait_for_requests(),
        await messages.wait_for_requests(),
    )
    return [
        (True, webhook["secret"], payment),
        (False, audit_webhook["secret"], entry),
        (False, endpoint["secret"], message),
        (False, rotated["secret"], message),
    ]


@pytest.mark.parametrize("language", DRIVERS)
async def test_the_example_accepts_real_deliveries_and_nothing_else(deliveries, language):
    [example] = re.findall(rf"```{language}\n(.*?)```", DOCUMENT_PATH.read_text(), re.DOTALL)
    command = (
        [sys.executable, "-c"]
        if language == "python"
        else [get_node_executable(), "--input-type=module", "-e"]
    )
    calls, expected = zip(
        *(case for delivery in deliveries for case in generate_cases(*delivery)), strict=True
    )
    process = subprocess.run(
        [*command, example + DRIVERS[language]], input=json.dumps(calls), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == list(expected)
