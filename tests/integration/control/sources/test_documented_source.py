"""The definition in the how-to page delivers a topic's records, and its preview is what the page shows."""

import json
import re
from pathlib import Path

from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until

PAGE = Path(__file__).parents[4] / "docs/how-to/sources.md"


async def test_the_documented_source_previews_and_delivers_as_shown(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint)
    page = PAGE.read_text(encoding="utf-8").replace('"demo"', f'"{tenant.project}"')
    value, definition, expected_preview, *_ = re.findall(r"```(?:json|text)\n(.*?)```", page, re.DOTALL)
    async with SourceTopic(engine) as topic:
        path, body = f"/admin/v1/sources/{topic.name}", json.loads(definition) | {"topic": topic.name}
        await topic.produce(value.strip().encode(), {"status": "draft"}, {"status": "paid"}, key=b"ord_1")
        windows_file = json.dumps(body, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
        preview = await engine.run_cli("sources", "preview", topic.name, "-", stdin=windows_file)
        assert preview.stdout == expected_preview

        await engine.operator.put(path, body)
        await topic.produce(value.strip().replace("paid", "shipped").encode(), key=b"ord_1")
        [request] = await mock_endpoint.wait_for_requests()
        assert (request.json["type"], request.json["key"]) == ("order.shipped", "ord_1")
        assert b"120.50" in request.body

        async def is_caught_up():
            source = await engine.operator.get(path)
            return (source["state"], source["lag"]) == ("running", 0)

        await wait_until(is_caught_up, interval=0.2)
        await engine.operator.delete(path)
