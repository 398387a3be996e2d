"""On a broker with ACLs, a source needs exactly what `tidings topics --source-topic` prints."""

import json

import pytest
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from tests.support.engine import Engine
from tests.support.secured_broker import SecuredKafka

pytestmark = pytest.mark.slow

DEFINITION = json.dumps({"topic": "orders", "kind": "audit", "record": "{{value}}"}).encode()


async def test_a_forbidden_topic_is_refused_until_its_acls_are_granted(servers, receiver, tmp_path):
    with SecuredKafka(tmp_path) as kafka:
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka.bootstrap)
        await admin.start()
        await admin.create_topics([NewTopic("orders", 1, 1)])
        await admin.close()
        engine = Engine(
            (kafka.bootstrap, servers[1]), receiver, partitions=1, **await kafka.create_login("all")
        )

        async def grant_acls(*options, **login):
            script = (await engine.run_cli("topics", "--format", "acl", *options, **login)).stdout
            await kafka.grant_acls(script)

        async def get_sources_check(login):
            result = await engine.run_cli("doctor", "--json", "--role", "sequencer", **login)
            return next(check for check in json.loads(result.stdout)["checks"] if check["name"] == "sources")

        await grant_acls()
        async with engine:
            source_acl = "orders --operation Describe --operation Read"
            script = (await engine.run_cli("topics", "--format", "acl", "--source-topic", "orders")).stdout
            await kafka.grant_acls(script.replace(source_acl, "orders --operation Describe"))
            refused = await engine.run_cli("sources", "put", "orders", "-", stdin=DEFINITION)
            assert "`topic` is `orders`, on which the Kafka principal lacks" in refused.stderr
            await kafka.grant_acls(script)
            for command in "preview", "put":
                await engine.run_cli_json("sources", command, "orders", "-", stdin=DEFINITION)

            login = await kafka.create_login("sequencer")
            await grant_acls("--role", "sequencer", database_url=None, **login)
            assert (
                "Describe, Read on topic orders, and ACLs on 1 more"
                in (await get_sources_check(login))["detail"]
            )
            await grant_acls("--role", "sequencer", **login)
            assert "No sequencer has reported" in (await get_sources_check(login))["detail"]
