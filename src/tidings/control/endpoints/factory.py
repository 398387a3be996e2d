"""Builds an endpoint's row and encrypted credentials, for the endpoint service and the importer."""

from typing import Any

from tidings.core import ed25519
from tidings.core.config import Endpoint
from tidings.core.endpoint_options import EndpointOptions
from tidings.core.signing import Credentials, generate_secret
from tidings.kafka.topology import generate_endpoint_id
from tidings.runtime import Runtime


def generate_secret_for(options: EndpointOptions) -> str:
    """Return a new secret of the type that `options.signature` requires."""
    return ed25519.generate_private_key() if options.signature else generate_secret()


def build_credential_columns(
    runtime: Runtime, internal_id: str, credentials: Credentials, origin: str
) -> dict[str, Any]:
    """Encrypt `credentials`, and return the endpoint's URL and credential columns.

    Only `origin` is stored as plaintext: the URL's path and query are part of `credentials`.
    """
    encrypted_credentials = runtime.keyring.encrypt_credentials(credentials, internal_id)
    return {"url": origin, "origin": origin, "encrypted_credentials": encrypted_credentials}


def build_endpoint(
    runtime: Runtime, credentials: Credentials, origin: str, endpoint_index: int, **fields: Any
) -> Endpoint:
    """Return a new, unsaved endpoint. Its `id` defaults to its `internal_id` if `fields` has no `id`.

    `endpoint_index` is the owner's current number of endpoints of this kind, excluding deleted endpoints.
    """
    internal_id = generate_endpoint_id(fields["owner"], endpoint_index, runtime.partitions)
    fields.setdefault("id", internal_id)
    columns = build_credential_columns(runtime, internal_id, credentials, origin)
    return Endpoint(internal_id=internal_id, **columns, **fields)
