"""A broker that limits the lifetime of SASL sessions."""

import json
import time

import pytest

from tests.support.engine import Engine
from tests.support.secured_broker import SecuredKafka
from tests.support.tenants import make_unique_id

SESSION_LIFETIME_SECONDS = 8


@pytest.mark.slow
async def test_every_role_reconnects_without_a_warning(tmp_path, servers, receiver):
    kafka = SecuredKafka(tmp_path)
    kafka.properties["connections.max.reauth.ms"] = SESSION_LIFETIME_SECONDS * 1000
    with kafka:
        engine = Engine(
            (kafka.bootstrap, servers[1]),
            receiver,
            partitions=2,
            **await kafka.create_login(make_unique_id("u")),
        )
        await kafka.grant_acls((await engine.run_cli("topics", "--format", "acl")).stdout)
        async with engine:
            await engine.start()
            tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
            endpoint = await tenant.create_message_endpoint(mock_endpoint)
            log_offset, message_count = len(engine.read_log()), 0
            deadline = time.monotonic() + 4 * SESSION_LIFETIME_SECONDS
            while time.monotonic() < deadline:
                await engine.publish("messages", tenant.build_message())
                message_count += 1
                await mock_endpoint.wait_for_requests(message_count)
            assert len(mock_endpoint.requests) == message_count
            await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/test")  # relayed by the housekeeper
            await mock_endpoint.wait_for_requests(message_count + 1)
            lines = map(json.loads, engine.read_log()[log_offset:].splitlines())
            assert [line for line in lines if line["level"] != "info"] == []
