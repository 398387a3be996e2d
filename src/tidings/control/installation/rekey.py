"""`tidings rekey`: re-encrypts every stored secret with the first master key."""

from msgspec import Struct

from tidings.control.auditing import write_audit_entries
from tidings.control.installation import rekey_queries
from tidings.control.progress import ProgressCallback, ignore_progress
from tidings.core.encryption import Keyring
from tidings.core.errors import ConfigurationError
from tidings.runtime import Runtime
from tidings.storage import config_cache
from tidings.storage.schema import KEY_CHECK


class RekeyResult(Struct):
    secrets: int
    rekeyed: int  # excludes secrets that were already encrypted with the first key


def can_decrypt(keyring: Keyring, ciphertext: bytes, associated_data: str) -> bool:
    try:
        keyring.decrypt(ciphertext, associated_data)
    except ConfigurationError:
        return False
    return True


async def rekey_secrets(runtime: Runtime, on_progress: ProgressCallback = ignore_progress) -> RekeyResult:
    """Re-encrypt every secret with the first master key.

    One transaction updates all secrets and `installation.key_check`. A key that passes the start-up check
    therefore decrypts every secret. If any secret cannot be decrypted with the master keys, the function
    raises ConfigurationError and changes nothing.
    """
    keyring = runtime.keyring
    primary_keyring = Keyring(runtime.settings.decode_master_keys()[:1])
    secret_count = rekeyed_count = 0
    async with config_cache.config_transaction(runtime.pool) as tx:
        total_count = await rekey_queries.count_secrets(tx)
        async for rows in rekey_queries.iterate_secret_batches(tx):
            reencrypted = {}
            for internal_id, endpoint_id, owner, ciphertext in rows:
                if can_decrypt(primary_keyring, ciphertext, internal_id):
                    continue
                if not can_decrypt(keyring, ciphertext, internal_id):
                    raise ConfigurationError(
                        f"No key in TIDINGS_MASTER_KEY decrypts the secret of endpoint {endpoint_id} of"
                        f" {owner}, so nothing was changed. Add its key to the list, or delete the endpoint."
                    )
                reencrypted[internal_id] = primary_keyring.encrypt(
                    keyring.decrypt(ciphertext, internal_id), internal_id
                )
            if reencrypted:
                await rekey_queries.replace_credentials(tx, reencrypted)
            secret_count += len(rows)
            rekeyed_count += len(reencrypted)
            on_progress("Encrypting", secret_count / total_count)
        await rekey_queries.replace_key_check(tx, primary_keyring.encrypt(b"", KEY_CHECK))
        details = {"secrets": secret_count, "rekeyed": rekeyed_count}
        await write_audit_entries(tx, runtime.actor, "operator.rekey", details=details)
    return RekeyResult(secret_count, rekeyed_count)
