"""Tenants, records and publishers for the benchmarks."""

import asyncio
import json
import time
import uuid
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import confluent_kafka
import msgspec

from tests.bench.builds import has_release_schema
from tests.support.tenants import ALL_SCOPES, make_unique_id
from tidings.control.auth.principals import KEY_PREFIX, generate_token, hash_token
from tidings.core.encryption import Keyring
from tidings.core.signing import Credentials, generate_secret
from tidings.kafka.topology import generate_endpoint_id
from tidings.storage import config_cache
from tidings.storage.config_lease import DEFAULT_LEASE_SECONDS
from tidings.storage.pool import transaction

PAYMENT_LIFECYCLE = ["created", "preparing", "awaiting_action", "submitted", "completed"]
# The size of a request body without its padding, by kind.
ENVELOPE_BYTES = {"payments": 270, "audit": 450, "messages": 120}


@dataclass
class EndpointSet:
    """The endpoints of a set of tenants. Each tenant has a project and an organization with its id."""

    group: str
    kind: str
    tenants: list
    keys: dict
    endpoints_per_tenant: int

    def build_records(self, count, size=450, key_count=None):
        """Returns (tenant, key, value) tuples, round-robin over the tenants. A payment has five records.

        With `key_count`, each tenant's messages use that many message keys in turn.
        """
        padding = "x" * max(size - ENVELOPE_BYTES[self.kind], 0)
        records = []
        for index in range(count):
            round_number, tenant = index // len(self.tenants), self.tenants[index % len(self.tenants)]
            subject, id_ = f"{tenant}_{round_number // len(PAYMENT_LIFECYCLE)}", f"r{index}"
            if self.kind == "payments":
                type_ = f"payment.{PAYMENT_LIFECYCLE[round_number % len(PAYMENT_LIFECYCLE)]}"
                record = {
                    "id": id_,
                    "projectId": tenant,
                    "paymentId": subject,
                    "type": type_,
                    "data": {"note": padding},
                }
            elif self.kind == "audit":
                record = {
                    "uid": id_,
                    "organizationId": tenant,
                    "operation": "patch.create",
                    "details": {"note": padding},
                }
            else:
                record = {"id": id_, "projectId": tenant, "type": "invoice.paid", "data": {"note": padding}}
                if key_count:
                    subject = record["key"] = f"{tenant}_{round_number % key_count}"
            records.append((tenant, subject.encode(), json.dumps(record).encode()))
        return records


class _CurrentSchema:
    """How the working tree stores an endpoint."""

    columns = "internal_id, kind, encrypted_credentials"
    partition_count_column = "partition_count"
    generate_endpoint_id = staticmethod(generate_endpoint_id)
    encrypt_credentials = staticmethod(Keyring.encrypt_credentials)
    config_transaction = staticmethod(config_cache.config_transaction)


class _ReleaseSchema:
    """How release 0.1.0 stores an endpoint."""

    columns = "key, profile, sealed"
    partition_count_column = "partitions"

    @staticmethod
    def generate_endpoint_id(*_):
        return str(uuid.uuid4())

    @staticmethod
    def encrypt_credentials(keyring, credentials, internal_id):
        return keyring.encrypt(msgspec.json.encode(credentials), internal_id)

    @staticmethod
    @asynccontextmanager
    async def config_transaction(pool):
        async with transaction(pool) as tx:
            await tx.execute("select from installation for update")
            yield tx
        await asyncio.sleep(DEFAULT_LEASE_SECONDS)


async def create_endpoint_set(
    engine,
    sink,
    tenant_count,
    endpoints_per_tenant=1,
    kind="payments",
    behavior=lambda index: "ok",
    first_port_index=0,
    options=None,
):
    """Inserts directly into the tables, since thousands of API calls would take longer than the run."""
    group, keyring = make_unique_id("g"), Keyring(engine.settings.decode_master_keys())
    schema = _ReleaseSchema if await has_release_schema(engine) else _CurrentSchema
    tenant_ids = [f"{group}_{index}" for index in range(tenant_count)]
    api_keys, endpoints = {id_: generate_token(KEY_PREFIX) for id_ in tenant_ids}, []
    owner_type, types = ("organization", ["patch.create"]) if kind == "audit" else ("project", None)
    partition_count = await engine.db.fetchval(f"select {schema.partition_count_column} from installation")
    for index in range(tenant_count * endpoints_per_tenant):
        owner = f"{owner_type}:{tenant_ids[index // endpoints_per_tenant]}"
        internal_id = schema.generate_endpoint_id(owner, index % endpoints_per_tenant, partition_count)
        url = sink.build_url(first_port_index + index, group, behavior(index))
        encrypted_credentials, origin = (
            schema.encrypt_credentials(keyring, Credentials(generate_secret()), internal_id),
            "/".join(url.split("/")[:3]),
        )
        endpoints.append((internal_id, owner, url, origin, encrypted_credentials))
    async with schema.config_transaction(engine.db) as tx:
        await tx.execute(
            "insert into organizations (id, name, plan) select i, i, 'business' from unnest($1::text[]) i",
            tenant_ids,
        )
        await tx.execute(
            "insert into projects (id, organization_id) select i, i from unnest($1::text[]) i", tenant_ids
        )
        await tx.execute("insert into policies select i, 'default' from unnest($1::text[]) i", tenant_ids)
        await tx.execute(
            """insert into api_keys (id, token_hash, project_id, policy_id, scopes)
            select i, h, i, 'default', $3 from unnest($1::text[], $2::bytea[]) k (i, h)""",
            tenant_ids,
            [hash_token(api_keys[id_]) for id_ in tenant_ids],
            ALL_SCOPES,
        )
        await tx.execute(
            "insert into origins (origin) select unnest($1::text[]) on conflict do nothing",
            {endpoint[3] for endpoint in endpoints},
        )
        # Release 0.1.0 has no `options` column.
        column, value, arguments = (
            (", options", ", $8::text::jsonb", [json.dumps(options)]) if options else ("", "", [])
        )
        await tx.execute(
            f"""insert into endpoints ({schema.columns}, id, owner, url, origin, types{column})
            select k::uuid, $6, s, k, w, u, o, $7{value}
            from unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::bytea[]) e (k, w, u, o, s)""",
            *zip(*endpoints, strict=True),
            kind,
            types,
            *arguments,
        )
    return EndpointSet(group, kind, tenant_ids, api_keys, endpoints_per_tenant)


async def unsubscribe_endpoints(engine, tenant, count):
    """Subscribes `count` of the project's endpoints to a type that no workload publishes."""
    async with config_cache.config_transaction(engine.db) as tx:
        await tx.execute(
            """update endpoints set types = '{user.created}'
            where internal_id in (select internal_id from endpoints where owner = $1 limit $2)""",
            f"project:{tenant}",
            count,
        )


@contextmanager
def _open_producer(engine, topic, settings):
    """Yields a librdkafka producer that has the metadata of `topic`, and then flushes it."""
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": engine.brokers, "partitioner": "murmur2_random"} | settings
    )
    producer.list_topics(topic, timeout=10)
    yield producer
    assert producer.flush(120) == 0


async def publish_to_kafka(engine, endpoint_set, records, partitioner="murmur2_random", topic=None):
    """The default `partitioner` is Java's and Tidings' own. With another, most records are forwarded."""
    topic = topic or engine.get_topic_name(endpoint_set.kind)

    def publish_records():
        settings = {"enable.idempotence": True, "queue.buffering.max.messages": 1_000_000}
        with _open_producer(engine, topic, settings | {"partitioner": partitioner}) as producer:
            for _, key, value in records:
                producer.produce(topic, value, key)

    await asyncio.to_thread(publish_records)


def add_publish_time(value):
    """Adds the current time to a record as the member `sent`, from which the sink computes the latency."""
    return value.replace(b'"note"', b'"sent": %f, "note"' % time.time())


async def publish_at_rate(engine, endpoint_set, records, rate, compression="none"):
    """Produces `rate` records a second to Kafka, each with its publish time in the member `sent`."""
    topic = engine.get_topic_name(endpoint_set.kind)

    def publish_records():
        # No idempotence, because librdkafka would delay the first records while it gets a producer id.
        with _open_producer(engine, topic, {"compression.type": compression}) as producer:
            started_at = time.time()
            for index, (_, key, value) in enumerate(records):
                time.sleep(max(started_at + index / rate - time.time(), 0))
                producer.produce(topic, add_publish_time(value), key)

    await asyncio.to_thread(publish_records)
