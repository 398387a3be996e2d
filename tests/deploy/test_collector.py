"""The OpenTelemetry Collector shows one trace from the producer to the attempt."""

import asyncio

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.deploy.tools import get_collector_path
from tests.support.collectors import RealCollector
from tidings.client import Client, KafkaPublisher, Message

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # the first run compiles the collector

ENGINE_SPANS = ["sequence messages", "route messages", "deliver messages"]


async def test_one_trace_reaches_from_each_python_publisher_to_the_attempt(new_engine, receiver, tmp_path):
    async with RealCollector(get_collector_path(), tmp_path) as collector:
        engine = await new_engine(partitions=2)
        engine.environ |= collector.environ
        await engine.start()
        tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
        await tenant.create_message_endpoint(mock_endpoint)
        provider = TracerProvider()
        url = f"{collector.environ['OTEL_EXPORTER_OTLP_ENDPOINT']}/v1/traces"
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url), schedule_delay_millis=100))
        settings = engine.settings
        cases = [
            (Client(settings.base_url, settings.operator_token), ["publish messages", *ENGINE_SPANS]),
            (KafkaPublisher(engine.brokers, topic_prefix=engine.prefix), ENGINE_SPANS),
        ]
        for request_count, (publisher, expected_names) in enumerate(cases, 1):
            with publisher, provider.get_tracer("shop").start_as_current_span("checkout") as producer_span:
                await asyncio.to_thread(
                    publisher.publish, Message(project_id=tenant.project, type="a", data={})
                )
            request = (await mock_endpoint.wait_for_requests(request_count))[-1]
            spans = await collector.wait_for_ancestry(request.headers["traceparent"], len(expected_names) + 1)
            assert [span.name for span in spans] == ["checkout", *expected_names]
            assert {span.trace_id for span in spans} == {f"{producer_span.context.trace_id:032x}"}
            assert spans[0].parent_id is None
            assert spans[-1].attributes["http.response.status_code"] == "200"
        provider.shutdown()
