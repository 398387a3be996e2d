"""How the decoder finds schemas, against a stand-in registry that can fail on demand."""

import asyncio
import json
import random
import socket
import traceback
from base64 import b64encode

import pytest

from tests.support.schema_registry import MockSchemaRegistry
from tests.support.serializers import build_consumer_record, create_flat_serializer, create_serializer
from tidings.core.errors import ConfigurationError, InvalidRecordError, UnavailableError
from tidings.local.certificates import LocalCA
from tidings.local.ports import LOOPBACK, find_free_port
from tidings.registry import cache, client
from tidings.registry.decoder import RecordDecoder
from tidings.settings import read_settings

LOGIN = ("reader", "p@ss/w:rd")


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(cache, "CONFIRMATION_DELAY_SECONDS", 0.01)
    with MockSchemaRegistry() as mock_registry:
        yield mock_registry


def create_decoder(url, ca_file=""):
    environ = {
        "TIDINGS_KAFKA_BROKERS": "localhost:9092",
        "TIDINGS_DATABASE_URL": "postgresql://localhost/tidings",
        "TIDINGS_SCHEMA_REGISTRY_URL": url,
        "TIDINGS_SCHEMA_REGISTRY_CA_FILE": str(ca_file),
    }
    return RecordDecoder(read_settings(environ))


async def decode_record(decoder, *arguments, **options):
    """Returns the key and the value."""
    await decoder.load_schemas([record := build_consumer_record(*arguments, **options)])
    decoded = decoder.decode_record(record)
    return json.loads(bytes(decoded.key)), json.loads(bytes(decoded.value))


@pytest.mark.parametrize("schema_type", ["AVRO", "PROTOBUF"])
async def test_a_schema_is_fetched_once_and_then_outlasts_an_outage(registry, schema_type):
    row = {"id": 2**63 - 1, "name": "a", "ratio": 0.5, "is_paid": True}
    value, decoder = (
        create_flat_serializer(registry.url, schema_type, row)("orders", row),
        create_decoder(registry.url),
    )
    with pytest.raises(UnavailableError, match="not loaded"):
        decoder.decode_record(build_consumer_record(value))
    await decoder.load_schemas([build_consumer_record(value)] * 100)
    registry.forced_response = 503, {}
    assert await decode_record(decoder, value) == (None, row)
    assert registry.requested_paths == ["/schemas/ids/1"]


async def test_a_guid_is_read_from_a_header_or_a_prefix(registry):
    serialize, headers = create_serializer(registry.url, "AVRO", "long", uses_header=True), []
    value, key = serialize("orders", 0, headers), serialize("orders", 7, headers, is_key=True)
    decoder, (_, prefix) = create_decoder(registry.url), headers[0]
    assert await decode_record(decoder, value, key, [("__value_schema_id", b"stale"), *headers]) == (7, 0)
    assert await decode_record(decoder, prefix + value, prefix + key) == (7, 0)
    assert await decode_record(decoder, None, key, headers) == (7, None)
    with pytest.raises(InvalidRecordError, match=r"The key does not match schema .*: bytes remain"):
        await decode_record(decoder, value, key + b"x", headers)
    registry.supports_guids = False
    with pytest.raises(InvalidRecordError, match="does not support GUIDs"):
        await decode_record(create_decoder(registry.url), prefix + value)


@pytest.mark.parametrize(
    "response",
    [
        (500, {"error_code": 50001}),
        (429, {}),
        (401, {"error_code": 401}),
        (403, {"error_code": 40301}),
        (404, {"error_code": 404}),
        (404, "a proxy's page"),
        (302, {}),
        (200, "a login page"),
        (200, {"schema": "x" * client.MAX_RESPONSE_BYTES}),
    ],
    ids=lambda response: str(response)[:30],
)
async def test_any_indefinite_response_is_unavailable_and_is_not_cached(registry, response):
    value, decoder = (
        registry.register_schema("orders-value", '"long"') + b"\x02",
        create_decoder(registry.url),
    )
    registry.forced_response = response
    for data in value, b"\x01" + bytes(17):
        with pytest.raises(UnavailableError):
            await decode_record(decoder, data)
    with pytest.raises(UnavailableError):
        await decoder.check_registry()
    registry.forced_response = None
    await decoder.check_registry()
    assert await decode_record(decoder, value) == (None, 1)


async def test_a_login_and_a_private_ca_work_and_no_error_reveals_the_login(tmp_path, monkeypatch):
    ca = LocalCA(tmp_path)
    with MockSchemaRegistry(LOGIN, ca) as registry, socket.create_server((LOOPBACK, 0)) as silent_server:
        value = registry.register_schema("orders-value", '"long"') + b"\x02"
        assert await decode_record(create_decoder(registry.url + "/", ca.ca_file), value) == (None, 1)
        origin = registry.url.rpartition(":")[0]
        for decoder, expected in [
            (create_decoder(registry.url.replace("reader", "reader2"), ca.ca_file), "refused the login"),
            (create_decoder(registry.url), "TIDINGS_SCHEMA_REGISTRY_CA_FILE"),
            (create_decoder(registry.url, tmp_path / "ca.lock"), "no readable PEM certificate"),
            (create_decoder(f"{origin}:{find_free_port()}"), "is unreachable"),
            (create_decoder(""), "TIDINGS_SCHEMA_REGISTRY_URL is not set"),
            (create_decoder(f"{origin}:{silent_server.getsockname()[1]}"), "did not respond"),
        ]:
            if expected == "did not respond":
                monkeypatch.setattr(client, "REQUEST_TIMEOUT_SECONDS", 0.05)
            with pytest.raises(UnavailableError, match=expected) as raised:
                await decode_record(decoder, value)
            text = "".join(traceback.format_exception(raised.value, limit=0))
            assert "reader" not in text and "p%40ss" not in text and LOGIN[1] not in text


@pytest.mark.parametrize(
    "url", ["u:hunter2@host", "https://u:hunter2/x@host", "https://u:1#hunter2@host", "https://u:hunter2@["]
)
def test_an_invalid_url_is_refused_without_quoting_it(url):
    with pytest.raises(ConfigurationError, match="TIDINGS_SCHEMA_REGISTRY_URL") as raised:
        create_decoder(url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value, limit=0))


async def test_an_unusable_schema_makes_its_records_invalid(registry):
    decoder, missing = create_decoder(registry.url), {"name": "a", "subject": "a/b", "version": 1}
    for prefix, expected in [
        ((99).to_bytes(5), "schema 99: it is not in the schema registry"),
        (bytes(5), "schema 0: the id is out of range"),
        ((2**31).to_bytes(5), "the id is out of range"),
        (registry.register_schema("s", "{"), "not a valid Avro schema"),
        (registry.register_schema("s", "<a/>", "XSD"), "XSD, is not supported"),
        (registry.register_schema("s", '"a"', references=[missing]), "its reference a is not in"),
        (registry.register_schema("s", " " * 2**20 + '"long"'), "larger than 1024 KiB"),
    ]:
        with pytest.raises(InvalidRecordError, match=expected):
            await decode_record(decoder, prefix + b"\x02")


async def test_a_lagging_replica_rejects_nothing(registry, monkeypatch):
    handle_request = registry.handle_request

    def register_after_response(*request):
        response = handle_request(*request)
        registry.register_schema("orders-value", '"long"')
        return response

    monkeypatch.setattr(registry, "handle_request", register_after_response)
    assert await decode_record(create_decoder(registry.url), (1).to_bytes(5) + b"\x02") == (None, 1)


async def test_an_unknown_id_is_looked_up_again_after_its_ttl(registry, monkeypatch):
    decoder, value = create_decoder(registry.url), (1).to_bytes(5) + b"\x02"
    for _ in range(20):
        with pytest.raises(InvalidRecordError):
            await decode_record(decoder, value)
    assert len(registry.requested_paths) == 2
    registry.register_schema("orders-value", '"long"')
    expired_at = cache.monotonic() + cache.FAILURE_TTL_SECONDS
    monkeypatch.setattr(cache, "monotonic", lambda: expired_at)
    registry.forced_response = 503, {}
    with pytest.raises(UnavailableError):
        await decode_record(decoder, value)
    registry.forced_response = None
    assert await decode_record(decoder, value) == (None, 1)


async def test_many_unknown_ids_are_looked_up_in_paced_rounds(registry, monkeypatch):
    monkeypatch.setattr(cache, "MAX_LOAD_SECONDS", cache.CONFIRMATION_DELAY_SECONDS)
    decoder = create_decoder(registry.url)
    records = [build_consumer_record((index + 1).to_bytes(5)) for index in range(40)]
    for round_count in 1, 2:
        with pytest.raises(UnavailableError, match="still waiting"):
            await decoder.load_schemas(records)
        assert len(registry.requested_paths) == round_count * 2 * cache.LOOKUPS_PER_ROUND
    await asyncio.wait_for(decoder.load_schemas(records), 60)
    assert len(registry.requested_paths) == 2 * len(records)
    for record in records:
        with pytest.raises(InvalidRecordError):
            decoder.decode_record(record)


async def test_a_key_is_decoded_only_with_a_schema_of_its_topics_keys(registry):
    decoder = create_decoder(registry.url)
    key = registry.register_schema("users-key", '"long"') + b"\x80\x80\x01"  # also the long 25,198,593
    assert await decode_record(decoder, b"1", key, topic="users") == (8192, 1)
    assert await decode_record(decoder, b"1", key, topic="mirror.users") == (8192, 1)
    named_key = registry.register_schema("shop.Key", '"int"') + b"\x02"
    assert await decode_record(decoder, b"1", named_key, topic="users") == (1, 1)
    value_prefix = registry.register_schema("orders-value", {"type": "long"})
    for binary_key, topic in [
        (key, "orders"),
        (value_prefix + b"\x80\x80\x01", "orders"),
        (key + b"trailing bytes", "users"),
        ((1_800_000_000_000).to_bytes(8), "orders"),
        (b"\x01" + bytes(31), "orders"),
    ]:
        assert await decode_record(decoder, b"1", binary_key, topic=topic) == (
            b64encode(binary_key).decode(),
            1,
        )
    registry.forced_response = 403, {"error_code": 40301}
    assert await decode_record(decoder, b"1", key, topic="other") == (b64encode(key).decode(), 1)


async def test_long_keys_cause_one_round_of_lookups_and_do_not_wait_for_an_outage(registry, monkeypatch):
    decoder, rng = create_decoder(registry.url), random.Random(23)

    async def check_keys(max_key):
        keys = [rng.randrange(max_key).to_bytes(8) for _ in range(2000)]
        await decoder.load_schemas(records := [build_consumer_record(b"1", key) for key in keys])
        decoded_keys = [bytes(decoder.decode_record(record).key) for record in records]
        assert decoded_keys == [b'"%b"' % b64encode(key) for key in keys]

    await check_keys(2**24)
    assert registry.requested_paths == []
    await check_keys(2**48)
    registry.forced_response = 503, {}
    await check_keys(2**48)
    assert len(registry.requested_paths) == 2 * cache.LOOKUPS_PER_ROUND
    expired_at = cache.monotonic() + cache.KEY_FAILURE_TTL_SECONDS
    monkeypatch.setattr(cache, "monotonic", lambda: expired_at)
    await check_keys(2**48)
    assert len(registry.requested_paths) == 2 * cache.LOOKUPS_PER_ROUND + 1
