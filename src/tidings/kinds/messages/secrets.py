"""Validates a message endpoint's secrets against its `format` and `signature` options."""

from collections.abc import Sequence

from tidings.core import ed25519
from tidings.core.endpoint_options import EndpointOptions, FormatName
from tidings.core.errors import RequestError
from tidings.core.records import MAX_ID_BYTES, is_id
from tidings.core.signing import check_secret, is_standard_secret

# This format uses the secret's text as the HMAC key. Every other format decodes the secret as base64.
_TEXT_KEY_FORMAT: FormatName = "outpost"


def check_message_secret(secret: str, options: EndpointOptions) -> str:
    """Return `secret`, or raise RequestError if it is not a valid secret for `options`."""
    if options.signature:
        if not ed25519.is_private_key(secret):
            raise RequestError(
                "INVALID_SECRET",
                "With `signature: ed25519`, `secret` must be `whsk_` followed by the base64 of a 32-byte "
                "seed, or of the seed and its public key.",
            )
    elif options.format != _TEXT_KEY_FORMAT:
        if secret.startswith(ed25519.PRIVATE_KEY_PREFIX):
            raise RequestError("INVALID_SECRET", "A `whsk_` key in `secret` requires `signature: ed25519`.")
        check_secret(secret)
    elif not is_id(secret):
        raise RequestError(
            "INVALID_SECRET", f"`secret` must be 1 to {MAX_ID_BYTES} bytes, without control characters."
        )
    return secret


def check_signature_option(options: EndpointOptions) -> None:
    if options.signature and options.format == _TEXT_KEY_FORMAT:
        raise RequestError(
            "INVALID_REQUEST",
            f"`signature` cannot be set with `format: {_TEXT_KEY_FORMAT}`, which defines only HMAC.",
        )


def check_format_change(active_secrets: Sequence[str], format_name: str | None) -> None:
    """Raise RequestError unless each of `active_secrets` is a valid secret for `format_name`."""
    hmac_secrets = [secret for secret in active_secrets if not ed25519.is_private_key(secret)]
    if format_name == _TEXT_KEY_FORMAT and len(hmac_secrets) < len(active_secrets):
        raise RequestError(
            "INVALID_SECRET",
            f"`format` cannot be `{_TEXT_KEY_FORMAT}` while an Ed25519 key signs for this endpoint. "
            "Clear `signature`, and change `format` after the overlap.",
        )
    if format_name != _TEXT_KEY_FORMAT and not all(map(is_standard_secret, hmac_secrets)):
        raise RequestError(
            "INVALID_SECRET",
            f"`format` must stay `{_TEXT_KEY_FORMAT}` while a secret that is not a Standard Webhooks key "
            "signs for this endpoint. Rotate the secret, and change `format` after the overlap.",
        )
