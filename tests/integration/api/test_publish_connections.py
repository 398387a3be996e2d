"""Publish requests that bypass aiohttp's router, and those that share a write to Kafka."""

import asyncio
import json
from contextlib import asynccontextmanager, closing
from http.client import parse_headers
from io import BytesIO

from tests.support.http import ApiResponse


@asynccontextmanager
async def connect_to_api(engine):
    reader, writer = await asyncio.open_connection(*engine.settings.address)
    with closing(writer):
        async with asyncio.timeout(30):
            yield reader, writer


def build_request(tenant, records, target="/v1/publish/messages HTTP/1.1", header=""):
    body = json.dumps(records)
    return (
        f"POST {target}\r\nHost: api\r\nAuthorization: Bearer {tenant.key.token}\r\n{header}"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


async def read_response(reader):
    status_line = await reader.readline()
    headers = dict(parse_headers(BytesIO(await reader.readuntil(b"\r\n\r\n"))))
    body = await reader.readexactly(int(headers["Content-Length"]))
    return ApiResponse(int(status_line.split()[1]), headers, body)


async def test_pipelined_requests_get_their_own_responses_in_order(engine):
    tenant = await engine.create_tenant()
    message = tenant.build_message()
    async with connect_to_api(engine) as (reader, writer):
        writer.write(
            build_request(tenant, message)
            + build_request(tenant, {})
            + build_request(tenant, [message, message])
            + build_request(tenant, message, "/v1/publish/messages?wait=1 HTTP/1.1")
            + build_request(tenant, message, header="Connection: close\r\n")
        )
        cached, invalid, array, with_query, last = [await read_response(reader) for _ in range(5)]
        assert await reader.read() == b""
    assert [(response.status, response.json) for response in (cached, array, last)] == [
        (202, {"accepted": count}) for count in (1, 2, 1)
    ]
    assert invalid.status_and_code == (400, "INVALID_RECORD")
    assert with_query.status_and_code == (400, "INVALID_REQUEST")
    # aiohttp itself serializes the last response.
    assert last.headers == cached.headers | {"Connection": "close", "Date": last.headers["Date"]}
    assert cached.headers["Date"].endswith(" GMT")


async def test_expect_header_and_http_1_0_are_supported(engine):
    tenant = await engine.create_tenant()
    request = build_request(tenant, tenant.build_message(), header="Expect: 100-continue\r\n")
    body_offset = request.index(b"\r\n\r\n") + 4
    async with connect_to_api(engine) as (reader, writer):
        writer.write(request[:body_offset])
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(request[body_offset:])
        assert (await read_response(reader)).status == 202
        target, header = "/v1/publish/messages HTTP/1.0", "Connection: keep-alive\r\n"
        writer.write(build_request(tenant, tenant.build_message(), target, header))
        response = await read_response(reader)
        assert (response.status, response.headers["Connection"]) == (202, "keep-alive")


async def test_concurrent_clients_records_are_each_written_once_and_in_order(engine):
    tenant, client_count, request_count = await engine.create_tenant(), 16, 20

    async def publish_sequentially(key):
        async with connect_to_api(engine) as (reader, writer):
            for number in range(request_count):
                writer.write(build_request(tenant, {"type": "counted", "key": key, "data": number}))
                assert (await read_response(reader)).status == 202

    numbers_by_key = {f"key-{index}": [] for index in range(client_count)}
    await asyncio.gather(*map(publish_sequentially, numbers_by_key))
    for value in await engine.read_records("messages"):
        if tenant.project.encode() in (value or b""):
            record = json.loads(value)
            numbers_by_key[record["key"]].append(record["data"])
    assert list(numbers_by_key.values()) == [list(range(request_count))] * client_count
