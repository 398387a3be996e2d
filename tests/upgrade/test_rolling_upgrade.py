"""The earlier release is fenced out by `migrate`, and can be brought back from a backup."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial

import pytest
from aiokafka.protocol.admin import DeleteGroupsRequest

from tests.support.backups import Backup
from tests.support.fault_injection import delete_topic
from tests.support.tenants import Tenant
from tests.support.waiting import wait_until
from tests.upgrade.release import UpgradableEngine, extract_release
from tests.upgrade.scenario import ROLES
from tidings.kafka import clients

pytestmark = pytest.mark.slow

PAYMENT_COUNT = 20


class Load:
    """Publishes one version of every payment, and one message for each payment, in each round."""

    def __init__(self, engine, tenant, payments_mock, messages_mock):
        self.engine, self.tenant = engine, tenant
        self.payments_mock, self.messages_mock = payments_mock, messages_mock
        self.round_count = 0

    async def publish_round(self):
        number = self.round_count + 1
        keys = [f"pay_{index}" for index in range(PAYMENT_COUNT)]
        event_type = ("submitted", "requires_attention")[number % 2]
        data = {"round": number}
        payments = [self.tenant.build_payment(key, event_type, data=data) for key in keys]
        await self.engine.produce("payments", *payments)
        await self.engine.produce(
            "messages", *(self.tenant.build_message(data=data, key=key) for key in keys)
        )
        self.round_count = number

    @asynccontextmanager
    async def publish_continuously(self):
        stop = asyncio.Event()

        async def publish_until_stopped():
            while not stop.is_set():
                await self.publish_round()
                await asyncio.sleep(0.1)  # sets the rate

        task = asyncio.create_task(publish_until_stopped())
        yield
        stop.set()
        await task

    def get_bodies(self):
        """Maps (kind, key, version) to the distinct bodies that were received."""
        bodies = defaultdict(set)
        for request in self.payments_mock.requests:
            bodies["payment", request.json["data"]["paymentId"], request.json["version"]].add(request.body)
        for request in self.messages_mock.requests:
            bodies["message", request.json["key"], request.json["sequence"]].add(request.body)
        return bodies

    async def wait_for_rounds(self, round_count):
        await wait_until(lambda: len(self.get_bodies()) >= 2 * PAYMENT_COUNT * round_count, 180, interval=0.5)

    async def assert_each_version_has_one_body(self):
        await self.wait_for_rounds(self.round_count)
        bodies = self.get_bodies()
        assert bodies.keys() == {
            (kind, f"pay_{index}", version)
            for kind in ("payment", "message")
            for index in range(PAYMENT_COUNT)
            for version in range(1, self.round_count + 1)
        }
        for (_, _, version), [body] in bodies.items():
            assert b'"round":%d' % version in body.replace(b" ", b"")


@pytest.fixture
async def load(servers, receiver, tmp_path):
    """The earlier release, with each role in its own process, and a tenant that has two endpoints."""
    async with UpgradableEngine(servers, receiver, extract_release(tmp_path), partitions=2) as engine:
        await asyncio.gather(*(engine.start(role) for role in ROLES))
        await engine.operator.post("/admin/v1/origins", {"origin": receiver.origin})
        load = Load(
            engine, await Tenant.create(engine), receiver.create_endpoint(), receiver.create_endpoint()
        )
        await load.tenant.create_payment_webhook(load.payments_mock)
        await load.tenant.create_message_endpoint(load.messages_mock)
        yield load


async def test_migrating_under_load_and_replacing_role_by_role_loses_nothing(load):
    engine = load.engine
    old_runs = {run.roles[0]: run for run in engine.runs}
    async with load.publish_continuously():
        await load.wait_for_rounds(5)
        await engine.upgrade()
        # Upstream roles go first, so that the earlier sender and projector would meet the new formats.
        for role in ROLES:
            await old_runs[role].stop()
            await engine.start(role)
    await load.assert_each_version_has_one_body()

    async def is_history_complete():
        query = "select count(*) from deliveries where state = 'delivered'"
        return await engine.db.fetchval(query) == 2 * PAYMENT_COUNT * load.round_count

    await wait_until(is_history_complete, 120, interval=0.5)


async def test_one_migrate_upgrades_and_grows_under_load_but_a_lower_count_changes_nothing(load):
    engine = load.engine
    async with load.publish_continuously():
        await load.wait_for_rounds(2)
        del engine.environ["PYTHONPATH"]
        assert "has 2 partitions" in (await engine.run_cli("migrate", partitions=1)).stderr
        assert await engine.db.fetchval("select max(version) from migrations") == 1
        engine.environ["TIDINGS_PARTITIONS"] = "5"
        assert (await engine.run_cli_json("migrate"))["partitions"] == 5
        await engine.stop()
        await engine.start()
    await load.assert_each_version_has_one_body()


async def delete_fanout_group(engine):
    """Sends the request of `kafka-consumer-groups.sh --delete`, until the group is empty."""
    group = clients.get_group_name(engine.settings, "fanout")
    async with clients.open_admin_client(engine.settings) as admin:

        async def is_deleted():
            response = await admin._send_request(DeleteGroupsRequest([group]))
            return response.results == [(group, 0)]

        await wait_until(is_deleted, interval=0.5)


async def has_more_changes(engine, record_count):
    return len(await engine.read_records("configuration")) > record_count


async def test_a_rollback_loses_no_delivery_and_its_changes_survive_the_next_upgrade(
    load, receiver, tmp_path
):
    engine, api = load.engine, load.tenant.key
    endpoint = await load.tenant.create_message_endpoint(receiver.create_endpoint(), types=["unused.type"])
    endpoint_path = f"/v1/endpoints/{endpoint['id']}"
    await load.publish_round()
    await load.wait_for_rounds(1)
    backup = await Backup.create(engine, tmp_path / "dump")
    await engine.stop()
    await engine.upgrade()
    await engine.start(*(role for role in ROLES if role != "sender"))
    await load.publish_round()

    async def has_unsent_deliveries():
        query = "select count(*) from deliveries where state <> 'skipped'"
        return await engine.db.fetchval(query) == 4 * PAYMENT_COUNT

    await wait_until(has_unsent_deliveries, 120, interval=0.5)
    # Leave a record in `configuration` that would enable the endpoint.
    for enabled in False, True:
        earlier_records = await engine.read_records("configuration")
        await api.patch(endpoint_path, {"enabled": enabled})
        await wait_until(partial(has_more_changes, engine, len(earlier_records)), interval=0.5)
    await engine.stop()

    await backup.restore()
    await delete_fanout_group(engine)
    await delete_topic(engine, "configuration")
    engine.select_earlier_release()
    await engine.start()
    await api.patch(endpoint_path, {"enabled": False})
    await load.publish_round()
    await load.assert_each_version_has_one_body()

    await engine.stop()
    await engine.upgrade()
    assert await engine.db.fetchval("select enabled from endpoints where id = $1", endpoint["id"]) is False
