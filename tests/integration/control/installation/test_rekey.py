"""Replacing a leaked master key, by the steps in docs/how-to/replace-master-key.md."""

import asyncio
import base64
import os
from itertools import count

import pytest
from standardwebhooks import Webhook

from tests.support.waiting import wait_until
from tidings import settings
from tidings.control.doctor import installation
from tidings.control.installation.rekey import can_decrypt, rekey_secrets
from tidings.core.encryption import Keyring
from tidings.core.errors import ConfigurationError
from tidings.runtime import open_runtime
from tidings.storage import endpoints


def generate_key():
    return base64.b64encode(os.urandom(32)).decode()


async def get_master_key_check(engine, keys):
    checks = await installation.run_checks(
        settings.read_settings(engine.build_environ(master_key=keys)), ["operator"]
    )
    return next((check.status, check.fix) for check in checks if check.name == "master key")


async def test_a_leaked_key_is_replaced_under_traffic_with_no_delivery_missed(new_engine, receiver):
    engine, mock_endpoint = await new_engine(partitions=2), receiver.create_endpoint()
    old_key, new_master_key = engine.environ["TIDINGS_MASTER_KEY"], generate_key()
    engine.spawn("sequencer", "fanout", master_key=None)
    sender = engine.spawn("sender")
    api, tenant = await engine.start("api"), await engine.create_tenant()
    auth = {"type": "basic", "username": "user", "password": "pass"}
    endpoint, sent = await tenant.create_message_endpoint(mock_endpoint, auth=auth), []
    await api.stop()

    async def produce_messages():
        for index in count():
            await engine.produce("messages", tenant.build_message(data={"n": index}), partition=index % 2)
            sent.append(index)
            await asyncio.sleep(0.1)

    async def wait_for_new_delivery():
        sent_count = len(sent)
        await mock_endpoint.wait_for_requests(1, lambda request: request.json["data"]["n"] > sent_count)

    async def replace_sender(old_sender, keys):
        new_sender = await engine.start("sender", master_key=keys)
        await old_sender.stop()
        await wait_for_new_delivery()
        return new_sender

    producer_task = asyncio.create_task(produce_messages())
    try:
        await wait_for_new_delivery()
        sender = await replace_sender(sender, f"{old_key},{new_master_key}")
        sender = await replace_sender(sender, f"{new_master_key},{old_key}")
        assert await get_master_key_check(engine, f"{new_master_key},{old_key}") == (
            "warn",
            "Run `tidings rekey`.",
        )
        assert await engine.run_cli_json("rekey", master_key=f"{new_master_key},{old_key}") == {
            "secrets": 1,
            "rekeyed": 1,
        }
        # No housekeeper is running, so the audit entry is still in the outbox.
        assert (
            await engine.db.fetchval(
                "select count(*) from outbox where position('operator.rekey' in value) > 0"
            )
            == 1
        )
        await wait_for_new_delivery()
        await replace_sender(sender, new_master_key)
    finally:
        producer_task.cancel()
    await wait_until(lambda: {request.json["data"]["n"] for request in mock_endpoint.requests} >= set(sent))
    for request in mock_endpoint.requests:
        Webhook(endpoint["secret"]).verify(request.body, dict(request.headers))
        assert request.headers["Authorization"] == "Basic dXNlcjpwYXNz"

    [stored] = await endpoints.find_endpoints(engine.db)
    assert stored.version == 1
    assert not can_decrypt(
        Keyring([base64.b64decode(old_key)]), stored.encrypted_credentials, stored.internal_id
    )
    assert [(await get_master_key_check(engine, key))[0] for key in (old_key, new_master_key)] == [
        "fail",
        "ok",
    ]


async def test_an_undecryptable_secret_is_reported_and_nothing_is_changed(new_engine, monkeypatch):
    monkeypatch.setattr("tidings.control.installation.rekey_queries._BATCH_SIZE", 2)
    engine, new_master_key, unknown_key = await new_engine(partitions=1), generate_key(), generate_key()
    old_key = engine.environ["TIDINGS_MASTER_KEY"]
    for index, key in enumerate([old_key, old_key, old_key, old_key, unknown_key]):
        internal_id = f"00000000-0000-0000-0000-00000000000{index}"
        ciphertext = Keyring([base64.b64decode(key)]).encrypt(b"{}", internal_id)
        url_columns = {"url": "https://localhost/", "origin": "https://localhost"}
        await endpoints.insert_endpoint(
            engine.db,
            internal_id=internal_id,
            id=f"ep_{index}",
            kind="messages",
            owner="project:p",
            encrypted_credentials=ciphertext,
            **url_columns,
        )

    async def run_rekey(keys):
        async with open_runtime(settings.read_settings(engine.build_environ(master_key=keys))) as runtime:
            return (await rekey_secrets(runtime)).rekeyed

    assert (await get_master_key_check(engine, old_key))[0] == "fail"
    with pytest.raises(ConfigurationError, match="endpoint ep_4 of project:p"):
        await run_rekey(f"{new_master_key},{old_key}")
    with pytest.raises(ConfigurationError, match="does not hold the key"):
        await run_rekey(new_master_key)
    assert await run_rekey(f"{new_master_key},{old_key},{unknown_key}") == 5
    assert await run_rekey(new_master_key) == 0
