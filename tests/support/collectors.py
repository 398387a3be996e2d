"""OTLP/HTTP collectors on loopback. Both return spans in OTLP's JSON encoding, with hexadecimal ids."""

import asyncio
import base64
import json
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.waiting import wait_until
from tidings.local.ports import LOOPBACK, find_free_port


@dataclass
class Span:
    name: str
    trace_id: str
    id: str
    parent_id: str | None
    attributes: dict  # the resource's attributes too. Every value is a string.
    links: set  # of span ids
    is_error: bool


def _parse_spans(request, decode_id):
    return [
        Span(
            span["name"],
            decode_id(span["traceId"]),
            decode_id(span["spanId"]),
            decode_id(span.get("parentSpanId", "")) or None,
            {
                item["key"]: str(*item["value"].values())
                for item in group["resource"]["attributes"] + span.get("attributes", [])
            },
            {decode_id(link["spanId"]) for link in span.get("links", ())},
            span.get("status", {}).get("code") == 2,
        )
        for group in request["resourceSpans"]
        for scope in group["scopeSpans"]
        for span in scope["spans"]
    ]


class _Collector:
    def __init__(self):
        self.port = find_free_port()
        self.environ = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{LOOPBACK}:{self.port}",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }

    async def wait_for_spans(self, count, where):
        """Returns the spans that satisfy `where`, once there are at least `count`."""
        await wait_until(lambda: sum(map(where, self.get_spans())) >= count)
        return list(filter(where, self.get_spans()))

    async def wait_for_ancestry(self, traceparent, count):
        """Returns the span of the header `traceparent` and its ancestors: `count` spans, oldest first."""
        spans, span_id = [], traceparent.split("-")[2]
        for _ in range(count):
            [span] = await self.wait_for_spans(1, lambda span, span_id=span_id: span.id == span_id)
            spans, span_id = [span, *spans], span.parent_id
        return spans


class MockCollector(_Collector):
    def __init__(self):
        super().__init__()
        self.bodies, self._spans = [], []
        self.can_respond = asyncio.Event()
        self.can_respond.set()

    def get_spans(self):
        return self._spans

    async def _handle_request(self, request):
        self.bodies.append(body := await request.content.read())
        await self.can_respond.wait()
        message = MessageToDict(ExportTraceServiceRequest.FromString(body), use_integers_for_enums=True)
        self._spans += _parse_spans(message, lambda text: base64.b64decode(text).hex())
        return web.Response()

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle_request, access_log=None))
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, self.port).start()
        return self

    async def __aexit__(self, *_):
        self.can_respond.set()
        await self._runner.cleanup()


class RealCollector(_Collector):
    """The OpenTelemetry Collector at `program_path`, which writes the spans to a file in `directory`."""

    def __init__(self, program_path, directory):
        super().__init__()
        self._program_path, self._config_file = program_path, directory / "collector.yaml"
        self._output_file = directory / "spans.jsonl"

    def get_spans(self):
        *lines, _ = self._output_file.read_text().split("\n")  # the last line can be incomplete
        return [span for line in lines for span in _parse_spans(json.loads(line), str)]

    async def __aenter__(self):
        config = {
            "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"{LOOPBACK}:{self.port}"}}}},
            "exporters": {"file": {"path": str(self._output_file)}},
            "service": {
                "pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["file"]}},
                "telemetry": {"metrics": {"level": "none"}},
            },
        }
        self._config_file.write_text(json.dumps(config))
        self._process = subprocess.Popen([self._program_path, f"--config=file:{self._config_file}"])

        def is_listening():
            assert self._process.poll() is None
            with suppress(OSError), socket.create_connection((LOOPBACK, self.port)):
                return True

        await wait_until(is_listening)
        return self

    async def __aexit__(self, *_):
        self._process.kill()
        self._process.wait()
