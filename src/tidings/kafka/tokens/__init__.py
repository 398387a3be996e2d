"""Access tokens for SASL OAUTHBEARER, from an OAuth server or signed for Amazon MSK."""

from collections.abc import Mapping

from tidings.core.kafka_login import OAuthLogin, TokenLogin
from tidings.kafka.tokens.provider import TokenProvider


def create_token_provider(login: TokenLogin, setting_names: Mapping[str, str] | None = None) -> TokenProvider:
    """Return a provider for `login`. Raises ConfigurationError if `login` cannot work in this environment.

    `setting_names` maps each field of `login` to its name in error messages. The default is the field's name.
    """
    names = {field: f"`{field}`" for field in login.__struct_fields__} | dict(setting_names or {})
    if isinstance(login, OAuthLogin):
        from tidings.kafka.tokens.oauth import OAuthTokenProvider

        return OAuthTokenProvider(login, names)
    from tidings.kafka.tokens.msk import MskTokenProvider

    return MskTokenProvider(login, names)
