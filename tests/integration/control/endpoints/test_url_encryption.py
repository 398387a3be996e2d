"""The path and query of an endpoint's URL are stored only in encrypted form."""

import json
import uuid

import pytest

from tests.support.tenants import make_idempotency_header
from tidings import settings
from tidings.control.installation.migrate import migrate_installation
from tidings.core.encryption import Keyring
from tidings.core.endpoint_options import EndpointOptions
from tidings.core.errors import ConfigurationError
from tidings.core.signing import generate_secret
from tidings.storage import endpoints, schema

ORIGIN = "https://hooks.example.com"


async def test_path_and_query_are_sent_and_shown_but_not_stored_in_plaintext(
    engine, tenant, receiver, import_endpoint
):
    mock_endpoints = payments, audit, messages, imported = [receiver.create_endpoint() for _ in range(4)]
    for mock_endpoint in mock_endpoints:
        mock_endpoint.url += "/private-path?token=private-query"
    webhook = await tenant.create_payment_webhook(payments)
    await tenant.key.post(
        f"/v1/webhooks/{webhook['id']}/rotate", {"version": 1}, headers=make_idempotency_header()
    )
    assert (await tenant.create_audit_webhook(audit))["url"] == audit.url
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint(), headers={"X-Token": "t"})
    edited = await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"url": messages.url})
    assert (edited["url"], edited["headerNames"]) == (messages.url, ["X-Token"])
    secret = generate_secret()
    await import_endpoint(tenant, url=imported.url, secret=secret)

    query = "select e::text from endpoints e where owner = any($1)"
    rows = await engine.db.fetch(query, [f"project:{tenant.project}", f"organization:{tenant.organization}"])
    assert len(rows) == 4
    assert "private" not in repr([row[0] for row in rows])

    await engine.publish("payments", tenant.build_payment())
    await engine.publish("audit", tenant.build_audit_record())
    await engine.publish("messages", tenant.build_message())
    for mock_endpoint in mock_endpoints:
        [request] = await mock_endpoint.wait_for_requests()
        assert mock_endpoint.origin + request.path == mock_endpoint.url
    assert (await tenant.key.get("/v1/webhooks"))["endpoints"][0]["url"] == payments.url
    assert (await import_endpoint(tenant, url=imported.url, secret=secret)).differing_lines == []
    assert (await import_endpoint(tenant, url=imported.url + "2", secret=secret)).differing_lines == [1]


async def test_the_audit_entry_of_an_edit_lists_the_url_only_if_it_changed(tenant, receiver):
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())
    audit = receiver.create_endpoint()
    await tenant.create_audit_webhook(audit, events=["webhook_endpoint.update"])
    path = f"/v1/endpoints/{endpoint['id']}"
    await tenant.key.patch(path, {"url": endpoint["url"], "description": "Renamed"})
    [renamed] = await audit.wait_for_requests(1)
    await tenant.key.patch(path, {"url": endpoint["url"] + "/moved"})
    _, moved = await audit.wait_for_requests(2)
    assert b'"changed":["name"]' in renamed.body
    assert b'"changed":["url"]' in moved.body


async def create_first_schema(engine):
    """Replace the engine's tables with those of the first migration."""
    await engine.db.execute("drop schema public cascade; create schema public")
    await engine.db.execute(schema.read_migrations()[1])
    await engine.db.execute("create table migrations (version int primary key)")
    await engine.db.execute("insert into migrations values (1)")
    await engine.db.execute(
        "insert into installation (topic_prefix, partitions) values ($1, 1)", engine.prefix
    )


async def insert_plaintext_endpoint(engine, keyring, credentials, *, deleted=False):
    """Insert a paused endpoint as release 0.1 stored it, and return its `internal_id`."""
    internal_id = str(uuid.uuid4())
    await engine.db.execute(
        """insert into endpoints (key, id, profile, owner, url, origin, sealed, deleted)
        values ($1::text::uuid, $1, 'messages', 'project:p', $2, $3, $4, $5)""",
        internal_id,
        f"{ORIGIN}/private/{internal_id}?token=é",
        ORIGIN,
        b"" if deleted else keyring.encrypt(json.dumps(credentials).encode(), internal_id),
        deleted,
    )
    await engine.db.execute("insert into pauses (scope) values ($1)", internal_id)
    return internal_id


async def test_migrate_encrypts_stored_urls_and_removes_pauses_of_deleted_endpoints(new_engine, monkeypatch):
    monkeypatch.setattr("tidings.control.installation.rekey_queries._BATCH_SIZE", 2)
    engine = await new_engine(partitions=1)
    keyring = Keyring(engine.settings.decode_master_keys())
    await create_first_schema(engine)
    stored = {"secret": "new", "previous": "old", "previous_until": 1000, "headers": {"X-Token": "t"}}
    internal_ids = [await insert_plaintext_endpoint(engine, keyring, stored) for _ in range(3)]
    await insert_plaintext_endpoint(engine, keyring, stored, deleted=True)
    await engine.db.execute("update endpoints set rate_limit = 0.001, format = 'svix' where not deleted")
    await engine.db.execute("insert into pauses (scope) values ('all'), ('project:p')")

    with pytest.raises(ConfigurationError, match=r"TIDINGS_MASTER_KEY.*endpoint URLs"):
        await migrate_installation(settings.read_settings(engine.build_environ(master_key=None)))
    undecryptable_id = await insert_plaintext_endpoint(engine, Keyring([bytes(32)]), stored)
    with pytest.raises(ConfigurationError, match=f"endpoint {undecryptable_id} of project:p"):
        await migrate_installation(engine.settings)
    assert await schema.get_applied_versions(engine.db) == {1}
    assert await engine.db.fetchval("select count(*) from endpoints where url like '%private%'") == 5

    await engine.db.execute(
        "update endpoints set deleted = true, sealed = '' where id = $1", undecryptable_id
    )
    await migrate_installation(engine.settings)
    assert await engine.db.fetchval("select array_agg(distinct url) from endpoints") == [ORIGIN]
    for internal_id in internal_ids:
        [endpoint] = await endpoints.find_endpoints(engine.db, internal_id=internal_id)
        credentials = keyring.decrypt_endpoint_credentials(endpoint)
        assert credentials.url == f"{ORIGIN}/private/{internal_id}?token=é"
        assert (credentials.get_active_secrets(999), credentials.get_active_secrets(1000)) == (
            ("new", "old"),
            ("new",),
        )
        assert endpoint.options == EndpointOptions(rate_limit=0.001, format="svix")
        assert (credentials.headers, endpoint.version) == ({"X-Token": "t"}, 1)
        # A sender of release 0.1 parses this as JSON. If that worked, it would post to the bare origin.
        with pytest.raises(json.JSONDecodeError):
            json.loads(keyring.decrypt(endpoint.encrypted_credentials, internal_id))
    scopes = await engine.db.fetchval("select array_agg(scope) from pauses where not deleted")
    assert set(scopes) == {"all", "project:p", *internal_ids}
    assert (
        await migrate_installation(settings.read_settings(engine.build_environ(master_key=None)))
    ).migrations == []
