"""The receivers in the how-to pages for `ordered` and `batch`, run on real deliveries."""

import re
from pathlib import Path

HOW_TO_DIRECTORY = Path(__file__).parents[4] / "docs" / "how-to"


def load_example(page_name):
    source, *_ = re.findall(r"```python\n(.*?)```", (HOW_TO_DIRECTORY / page_name).read_text(), re.DOTALL)
    exec(source, namespace := {})
    return namespace


async def test_the_ordered_receiver_applies_each_message_once(engine, receiver):
    tenant, example, seen_ids = await engine.create_tenant(), load_example("deliver-in-order.md"), set()

    def apply_and_fail_once(request):
        example["apply_message"](request.json)
        is_repeat = request.id in seen_ids
        seen_ids.add(request.id)
        return 200 if is_repeat else 500

    mock_endpoint = receiver.create_endpoint(default_response=apply_and_fail_once)
    endpoint = await tenant.create_message_endpoint(mock_endpoint, ordered=True)
    await engine.publish(
        "messages",
        *(tenant.build_message(key=key, data={"amount": amount}) for amount in (1, 20, 300) for key in "ab"),
    )
    await tenant.wait_for_deliveries(endpoint, "delivered", 6)
    rows = example["db"].execute("select * from accounts order by key").fetchall()
    example["db"].close()
    assert (rows, len(mock_endpoint.requests)) == ([("a", 321, 3), ("b", 321, 3)], 12)


async def test_the_batch_receiver_stores_each_message_once(engine, receiver):
    tenant, statuses = await engine.create_tenant(), []
    example = load_example("deliver-in-batches.md")

    def store_and_fail_once(request):
        statuses.append(example["receive_batch"](endpoint["secret"], request.headers, request.body))
        return statuses[-1] if len(statuses) > 1 else 500

    mock_endpoint = receiver.create_endpoint(default_response=store_and_fail_once)
    endpoint = await tenant.create_message_endpoint(
        mock_endpoint, batch={"maxEvents": 3, "maxWaitMs": 60_000}
    )
    await engine.publish("messages", *(tenant.build_message() for _ in range(6)))
    deliveries = await tenant.wait_for_deliveries(endpoint, "delivered", 6)
    request = mock_endpoint.requests[0]
    assert example["receive_batch"](endpoint["secret"], request.headers, request.body + b" ") == 400
    stored_ids = [row[0] for row in example["db"].execute("select id from inbox order by id")]
    example["db"].close()
    assert (stored_ids, set(statuses)) == (sorted(delivery["eventId"] for delivery in deliveries), {204})
