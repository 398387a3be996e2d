"""A TypeScript client from `openapi-typescript`, with its defaults, compiles strictly and works."""

import asyncio
import os

import pytest

from tests.deploy.tools import run_command
from tests.support.manual import read_code_blocks
from tests.support.polling import Poller

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Appended to the documented example. Each `@ts-expect-error` fails the compilation if its line is accepted.
FURTHER_CALLS = """
const endpoint = await client.POST("/v1/endpoints", { body: { url: process.env.RECEIVER_URL! } });
const path = { id: endpoint.data!.id };
const edited = await client.PATCH("/v1/endpoints/{id}", {
  params: { path },
  body: { types: ["none"], auth: { type: "basic", username: "u", password: "p" } },
});
const rotated = await client.POST("/v1/endpoints/{id}/rotate", { params: { path } });
const payment = await client.POST("/v1/publish/payments", {
  body: [{ paymentId: 9, type: "payment.created", data: { amount: "1.00" }, receipts: { source: true } }],
});
const page = await client.GET("/v1/messages", { params: { query: { type: "none" } } });
const cursor: string = page.data!.nextCursor;
const denied = await client.GET("/admin/v1/status");
const code: components["schemas"]["ErrorCode"] = denied.error!.error.code;
console.log(edited.data!.types, rotated.response.status, payment.data!.accepted, cursor.length > 0, code);

export function readAmount(event: components["schemas"]["PaymentEvent"]): unknown {
  return event.data.amount;
}
export function makeInvalidCalls() {
  // @ts-expect-error
  if (denied.error?.error.code === "NO_SUCH_CODE") return;
  // @ts-expect-error
  client.POST("/v1/publish/messages", { body: { data: {} } });
  // @ts-expect-error
  client.POST("/v1/publish/payments", { body: { paymentId: "p", type: "payment.misspelt" } });
}
"""


async def test_the_documented_client_compiles_and_publishes(engine, receiver, tmp_path):
    tenant = await engine.create_tenant()
    [example], scripts = (
        read_code_blocks("how-to/generate-a-client.md", language) for language in ("ts", "sh")
    )
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "publish.ts").write_text(example + FURTHER_CALLS)
    environ = os.environ | {
        "TIDINGS_URL": tenant.key.base_url,
        "TIDINGS_KEY": tenant.key.token,
        "RECEIVER_URL": receiver.create_endpoint().url,
        "NO_COLOR": "1",
    }

    output = await asyncio.to_thread(run_command, "sh", "-ec", "".join(scripts), cwd=tmp_path, env=environ)

    assert output.splitlines()[-2:] == ["Accepted: 1", "[ 'none' ] 200 1 true OPERATOR_ONLY"]
    [message] = await Poller(tenant.key).wait_for_items(1)
    assert (message["type"], message["data"]) == ("invoice.paid", {"total": 25})
