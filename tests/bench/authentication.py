"""Endpoint set-ups for the throughput of Ed25519 signatures, and of `auth` with `tls`."""

import msgspec
import trustme
from msgspec.structs import replace

from tests.support.receiver_auth import issue_client_certificate
from tidings.core.ed25519 import generate_private_key
from tidings.core.encryption import Keyring
from tidings.core.receiver_auth import BasicAuth, TlsSettings
from tidings.storage import config_cache, endpoints


async def use_ed25519(engine, endpoint_set):
    await _update_endpoints(engine, endpoint_set, {"signature": "ed25519"}, secret=generate_private_key())


async def use_auth_and_tls(engine, endpoint_set):
    tls = msgspec.convert(issue_client_certificate(trustme.CA()), TlsSettings)
    await _update_endpoints(engine, endpoint_set, {}, auth=BasicAuth("user", "password"), tls=tls)


async def _update_endpoints(engine, endpoint_set, options, **credential_members):
    keyring = Keyring(engine.settings.decode_master_keys())
    owners = [f"project:{tenant}" for tenant in endpoint_set.tenants]
    async with config_cache.config_transaction(engine.db) as tx:
        for endpoint in await endpoints.find_endpoints(tx, owners=owners):
            credentials = replace(keyring.decrypt_endpoint_credentials(endpoint), **credential_members)
            await endpoints.update_endpoint(
                tx,
                endpoint.internal_id,
                options=replace(endpoint.options, **options),
                encrypted_credentials=keyring.encrypt_credentials(credentials, endpoint.internal_id),
            )
