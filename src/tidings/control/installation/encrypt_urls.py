"""The step of `tidings migrate` that encrypts endpoint URLs which are stored in plaintext."""

from tidings.control.installation import rekey_queries
from tidings.core.encryption import Keyring
from tidings.core.errors import ConfigurationError
from tidings.settings import Settings
from tidings.storage.pool import Connection


async def encrypt_urls(tx: Connection, settings: Settings) -> None:
    """Move each plaintext URL into its endpoint's encrypted credentials.

    Raises ConfigurationError if an endpoint has a plaintext URL and no master key decrypts its credentials.
    This includes the case where no master key is set. The error rolls `tx` back.
    """
    async for endpoints in rekey_queries.iterate_plaintext_url_batches(tx):
        if not settings.master_key:
            raise ConfigurationError(
                "TIDINGS_MASTER_KEY is not set, and `tidings migrate` needs it to encrypt the stored endpoint"
                " URLs. Nothing was changed. Set it to the value that `api` and `sender` use."
            )
        keyring = Keyring(settings.decode_master_keys())
        encrypted = {}
        for endpoint in endpoints:
            try:
                encrypted[endpoint.internal_id] = keyring.encrypt_credentials(
                    keyring.decrypt_endpoint_credentials(endpoint), endpoint.internal_id
                )
            except ConfigurationError:
                raise ConfigurationError(
                    f"No key in TIDINGS_MASTER_KEY decrypts endpoint {endpoint.id} of {endpoint.owner}, so"
                    " nothing was changed. Add its key to the list, or delete the endpoint."
                ) from None
        await rekey_queries.replace_plaintext_urls(tx, encrypted)
