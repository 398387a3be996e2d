"""The whole engine behind an egress proxy."""

from urllib.parse import urlsplit

from tests.support.mock_network import MockNetwork, serve_tunnel
from tests.support.waiting import wait_until


async def test_deliveries_go_through_the_proxy_and_the_address_rule_still_holds(
    new_engine, receiver, tmp_path
):
    network, allowed, blocked = (
        MockNetwork(tmp_path),
        receiver.create_endpoint(),
        receiver.create_endpoint(own_origin=True),
    )
    async with network.stack:
        proxy = await network.start_server(serve_tunnel, tls=False)
        engine = await new_engine(partitions=1, egress_proxy=f"http://me:hidden@127.0.0.1:{proxy.port}")
        engine.spawn("sender", egress_exempt=receiver.hosts[0])  # only the first origin is exempt
        await engine.start("api", "sequencer", "fanout", "projector")
        tenant = await engine.create_tenant()
        await engine.operator.post("/admin/v1/origins", {"origin": blocked.origin})
        await tenant.create_message_endpoint(allowed)
        blocked_endpoint = await tenant.create_message_endpoint(blocked)
        await engine.publish("messages", tenant.build_message())
        await allowed.wait_for_requests()

        async def list_attempted_deliveries():
            return [
                delivery
                for delivery in await tenant.wait_for_deliveries(blocked_endpoint)
                if delivery["attempts"]
            ]

        [delivery] = await wait_until(list_attempted_deliveries)
        assert "private" in str(await engine.operator.get(f"/v1/deliveries/{delivery['id']}"))
        ports = {int(request.split()[1].rpartition(b":")[2]) for request in proxy.requests}
        assert (ports, blocked.requests) == ({urlsplit(allowed.url).port}, [])
        assert "hidden" not in engine.read_log()
