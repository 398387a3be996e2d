"""Signs the tokens of Amazon MSK's IAM access control. A token is a presigned URL, in base64url."""

import os
from collections.abc import Mapping
from time import monotonic
from typing import Any

from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.core.kafka_login import MskIamLogin
from tidings.core.token_grant import Token
from tidings.kafka.tokens.provider import TokenProvider

try:
    from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    from botocore.credentials import CredentialProvider
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session
except ImportError:
    raise ConfigurationError(
        "AWS_MSK_IAM needs the `msk` extra, `tidings[msk]`: run `pip install '.[msk]'` in Tidings' source."
    ) from None

# A signature is valid for 15 minutes, or until its temporary credentials expire. The AWS SDK refreshes
# credentials that expire within 10 minutes, so LIFETIME_SECONDS must be below 10 minutes.
RENEWAL_INTERVAL_SECONDS = 240
LIFETIME_SECONDS = 540

_CREDENTIALS_HINT = "Check the instance's or pod's IAM role, AWS_PROFILE, or AWS_ACCESS_KEY_ID."


class _DefaultCredentialProvider(CredentialProvider):  # type: ignore[misc]
    def load(self) -> Any:
        """Resolve the provider chain again, so that rotated credential files are read."""
        if (credentials := Session().get_credentials()) is None:
            raise UnavailableError(f"AWS_MSK_IAM found no AWS credentials. {_CREDENTIALS_HINT}")
        return credentials.get_frozen_credentials()


class MskTokenProvider(TokenProvider):
    timeout_message = f"AWS_MSK_IAM timed out while loading the AWS credentials. {_CREDENTIALS_HINT}"

    def __init__(self, login: MskIamLogin, setting_names: Mapping[str, str]) -> None:
        super().__init__()
        try:
            self._region = login.region or os.getenv("AWS_REGION") or Session().get_config_variable("region")
        except BotoCoreError as error:
            raise ConfigurationError(
                f"AWS_MSK_IAM cannot read AWS_PROFILE or AWS_CONFIG_FILE: {type(error).__name__}."
            ) from None
        if not self._region:
            raise ConfigurationError(f"AWS_MSK_IAM needs the cluster's region in {setting_names['region']}.")
        self.refusal_message = (
            f"Kafka refuses the AWS credentials of AWS_MSK_IAM. Check {setting_names['region']}"
            f" ({self._region}), and that the IAM policy allows kafka-cluster:Connect."
        )

    def fetch_token(self) -> Token:
        try:
            value, _ = MSKAuthTokenProvider.generate_auth_token_from_credentials_provider(
                self._region, _DefaultCredentialProvider()
            )
        except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
            # The error's message is omitted, because it can contain the output of a `credential_process`.
            code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
            raise UnavailableError(
                f"AWS_MSK_IAM cannot load the AWS credentials: {code or type(error).__name__}."
                f" {_CREDENTIALS_HINT}"
            ) from None
        return Token(value, monotonic() + RENEWAL_INTERVAL_SECONDS, monotonic() + LIFETIME_SECONDS)
