"""A record's `traceparent` continues through the stages, but only while tracing is on."""

import secrets

import pytest

from tests.support.collectors import MockCollector
from tests.support.engine import Engine
from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until

slow = pytest.mark.slow

STAGE_SPANS = ["sequence messages", "route messages", "deliver messages"]


def make_traceparent(flags="01"):
    return f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-{flags}"


def get_trace_id(traceparent):
    return traceparent.split("-")[1]


async def publish_over_http(engine, traceparent, record, expected_status=202):
    response = await engine.operator.call(
        "POST", "/v1/publish/messages", record, headers={"traceparent": traceparent}
    )
    assert response.status == expected_status, response.body


async def produce_to_each_partition(engine, traceparent, record):
    """Produces a copy of the keyed `record` to every partition, so that all copies but one are forwarded."""
    for partition in range(engine.settings.partitions):
        await engine.produce(
            "messages", record, partition=partition, headers=[("traceparent", traceparent.encode())]
        )
    return engine.settings.partitions


async def create_endpoint(engine, *responses, **members):
    tenant, mock_endpoint = await engine.create_tenant(), engine.receiver.create_endpoint(*responses)
    await tenant.create_message_endpoint(mock_endpoint, **members)
    return tenant, mock_endpoint


@pytest.fixture(scope="module")
async def collector():
    async with MockCollector() as mock_collector:
        yield mock_collector


@pytest.fixture(scope="module")
async def traced_engine(servers, receiver, collector):
    async with Engine(servers, receiver, partitions=2) as engine:
        engine.environ |= collector.environ
        await engine.start()
        yield engine


async def test_with_tracing_off_a_traceparent_reaches_no_topic_and_no_request(engine):
    tenant, mock_endpoint = await create_endpoint(engine)
    traceparent = make_traceparent()
    await publish_over_http(engine, traceparent, tenant.build_message())
    count = await produce_to_each_partition(engine, traceparent, tenant.build_message(key="k"))
    requests = await mock_endpoint.wait_for_requests(count + 1)
    assert not any("traceparent" in request.headers for request in requests)
    for topic in "events", "deliveries":
        values = [value for value in await engine.read_records(topic) if tenant.project.encode() in value]
        assert values and not any(b"traceparent" in value for value in values)


@slow
async def test_each_attempt_is_a_child_span_and_no_span_has_a_secret(traced_engine, collector):
    tenant, mock_endpoint = await traced_engine.create_tenant(), traced_engine.receiver.create_endpoint(500)
    mock_endpoint.url += "/hidden-path?token=hidden-query"
    endpoint = await tenant.create_message_endpoint(mock_endpoint, headers={"X-Key": "hidden-header"})
    traceparent = make_traceparent()
    await publish_over_http(
        traced_engine, traceparent, tenant.build_message(data="hidden-body", key="hidden-key")
    )
    # The retry is read from the backlog.
    first, retry = [
        await collector.wait_for_ancestry(request.headers["traceparent"], 4)
        for request in await mock_endpoint.wait_for_requests(2)
    ]
    assert [span.name for span in first] == ["publish messages", *STAGE_SPANS]
    assert [span.attributes["tidings.role"] for span in first] == ["api", "sequencer", "fanout", "sender"]
    assert f"00-{first[0].trace_id}-{first[0].parent_id}-01" == traceparent
    assert (first[:3], first[2].attributes["tidings.delivery.count"]) == (retry[:3], "1")
    [delivery] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    for span, attempt, status in (first[3], "1", "500"), (retry[3], "2", "200"):
        expected = {
            "service.name": "tidings",
            "server.address": "localhost",
            "http.response.status_code": status,
            "tidings.attempt": attempt,
            "tidings.delivery.id": delivery["id"],
            "tidings.endpoint.id": endpoint["id"],
        }
        assert span.attributes.items() >= expected.items()
        assert (span.is_error, span.trace_id) == (status == "500", first[0].trace_id)
    exported = b"".join(collector.bodies)
    assert b"hidden" not in exported and endpoint["secret"].encode() not in exported


@slow
async def test_a_forwarded_record_keeps_its_trace(traced_engine, collector):
    tenant, mock_endpoint = await create_endpoint(traced_engine)
    traceparent = make_traceparent()
    count = await produce_to_each_partition(traced_engine, traceparent, tenant.build_message(key="k"))
    for request in await mock_endpoint.wait_for_requests(count):
        spans = await collector.wait_for_ancestry(request.headers["traceparent"], 3)
        assert [span.name for span in spans] == STAGE_SPANS
        assert f"00-{spans[0].trace_id}-{spans[0].parent_id}-01" == traceparent


@slow
async def test_a_source_record_keeps_its_trace(traced_engine, collector):
    tenant, mock_endpoint = await create_endpoint(traced_engine)
    traceparent = make_traceparent()
    async with SourceTopic(traced_engine) as topic:
        await topic.put_source({"projectId": tenant.project, "type": "a", "key": "k", "data": "{{value}}"})
        await topic.produce({"n": 1}, headers=[("traceparent", traceparent.encode())])
        [request] = await mock_endpoint.wait_for_requests()
    spans = await collector.wait_for_ancestry(request.headers["traceparent"], 3)
    assert f"00-{spans[0].trace_id}-{spans[0].parent_id}-01" == traceparent


@slow
async def test_a_batch_links_to_each_traced_event(traced_engine, collector):
    tenant, mock_endpoint = await create_endpoint(traced_engine, batch={"maxEvents": 4, "maxWaitMs": 60_000})
    sampled = [make_traceparent(), make_traceparent()]
    for traceparent in "none", make_traceparent("00"), *sampled:
        await publish_over_http(traced_engine, traceparent, tenant.build_message())
    [request] = await mock_endpoint.wait_for_requests()
    [batch] = await collector.wait_for_ancestry(request.headers["traceparent"], 1)
    assert (batch.parent_id, batch.attributes["tidings.delivery.count"], len(batch.links)) == (None, "4", 2)
    linked = await collector.wait_for_spans(2, lambda span: span.id in batch.links)
    assert {span.trace_id for span in linked} == set(map(get_trace_id, sampled))


@slow
async def test_a_malformed_header_is_ignored(traced_engine):
    tenant, mock_endpoint = await create_endpoint(traced_engine)
    valid = make_traceparent()
    texts = ["", valid[:-1], f"ff{valid[2:]}", f"00-{'0' * 32}{valid[35:]}", f"{valid},{valid}", "é" * 55]
    for text in texts:
        await publish_over_http(traced_engine, text, tenant.build_message())
    values = [*map(str.encode, texts), None, b"\xff\x00", f"{valid}\r\nX: y".encode(), b"0" * 100_000]
    for value in values:
        await traced_engine.produce(
            "messages", tenant.build_message(key="k"), headers=[("traceparent", value)]
        )
    requests = await mock_endpoint.wait_for_requests(len(texts) + len(values))
    assert not any("traceparent" in request.headers for request in requests)


@slow
async def test_an_unsampled_trace_is_propagated_and_an_endpoints_own_header_is_kept(traced_engine, collector):
    tenant, mock_endpoint = await create_endpoint(traced_engine)
    own_header_endpoint = traced_engine.receiver.create_endpoint()
    await tenant.create_message_endpoint(own_header_endpoint, headers={"TraceParent": "own"})
    unsampled, sampled = make_traceparent("00"), make_traceparent()
    for count, traceparent in enumerate([unsampled, sampled], 1):
        await publish_over_http(traced_engine, traceparent, tenant.build_message())
        header = (await mock_endpoint.wait_for_requests(count))[-1].headers["traceparent"]
        assert (get_trace_id(header), header[-2:]) == (get_trace_id(traceparent), traceparent[-2:])
    await collector.wait_for_ancestry(header, 4)  # each role exports its spans in order
    assert get_trace_id(unsampled) not in {span.trace_id for span in collector.get_spans()}
    for request in await own_header_endpoint.wait_for_requests(2):
        assert request.headers.getall("traceparent") == ["own"]


@slow
async def test_a_rejected_record_ends_its_trace_with_the_error_code(traced_engine, collector):
    traceparent = make_traceparent()
    await traced_engine.produce("messages", b"{", headers=[("traceparent", traceparent.encode())])
    await publish_over_http(traced_engine, traceparent, {"type": "a"}, expected_status=400)
    spans = await collector.wait_for_spans(2, lambda span: span.trace_id == get_trace_id(traceparent))
    assert {(span.name, span.is_error, span.attributes["error.type"]) for span in spans} == {
        ("sequence messages", True, "INVALID_JSON"),
        ("publish messages", True, "INVALID_RECORD"),
    }


@slow
async def test_a_stalled_collector_blocks_neither_delivery_nor_shutdown(traced_engine, collector):
    tenant, mock_endpoint = await create_endpoint(traced_engine)
    collector.can_respond.clear()
    export_count, message_count = len(collector.bodies), 3000  # more than the SDK's queue holds
    for _ in range(message_count // 1000):
        await publish_over_http(traced_engine, make_traceparent(), [tenant.build_message()] * 1000)
    await mock_endpoint.wait_for_requests(message_count)
    await wait_until(lambda: len(collector.bodies) > export_count)
    assert await traced_engine.runs[0].stop() == 0
    assert "restarting" not in traced_engine.read_log()
