"""The validation of the Kafka login settings and parameters."""

import pytest

from tidings.core.errors import ConfigurationError
from tidings.core.kafka_login import OAuthLogin, parse_extensions
from tidings.settings import read_settings

OAUTH = {
    "SECURITY_PROTOCOL": "SASL_SSL",
    "SASL_MECHANISM": "OAUTHBEARER",
    "USERNAME": "client",
    "PASSWORD": "hidden",
    "OAUTH_TOKEN_URL": "https://login.example.com/token?tenant=1",
}
MSK_IAM = {"SECURITY_PROTOCOL": "SASL_SSL", "SASL_MECHANISM": "AWS_MSK_IAM"}


def read_kafka_settings(values):
    environ = {f"TIDINGS_KAFKA_{name}": value for name, value in (values | {"BROKERS": "kafka:9093"}).items()}
    return read_settings(environ | {"TIDINGS_DATABASE_URL": "postgresql://db/tidings"})


@pytest.mark.parametrize("values", [OAUTH, OAUTH | {"SECURITY_PROTOCOL": "SASL_PLAINTEXT"}, MSK_IAM])
def test_a_complete_login_is_accepted(values):
    assert read_kafka_settings(values).kafka_sasl_mechanism == values["SASL_MECHANISM"]


@pytest.mark.parametrize(
    ("base", "name", "value"),
    [
        (OAUTH, "SECURITY_PROTOCOL", "SSL"),
        (OAUTH, "USERNAME", ""),
        (OAUTH, "PASSWORD", ""),
        *(
            (OAUTH, "OAUTH_TOKEN_URL", url)
            for url in (
                *("", "file:///hidden", "https://a:hidden@b.example/", "https:///hidden", "https://[hidden"),
                *("https://b.example:hidden/", "https://b.example/hidden path", "https://b..example/"),
            )
        ),
        *(
            (OAUTH, "OAUTH_EXTENSIONS", text)
            for text in ("hidden", "a=", "auth=hidden", "a=1,b_c=2", "a=\x01b")
        ),
        (MSK_IAM, "SECURITY_PROTOCOL", "SASL_PLAINTEXT"),
        (MSK_IAM, "USERNAME", "user"),
        (MSK_IAM, "PASSWORD", "hidden"),
        (MSK_IAM, "OAUTH_SCOPE", "kafka"),
        ({}, "OAUTH_TOKEN_URL", "https://login.example.com/hidden"),
        ({}, "OAUTH_EXTENSIONS", "a=hidden"),
    ],
)
def test_an_invalid_setting_is_named_without_its_value(base, name, value):
    with pytest.raises(ConfigurationError, match=f"^TIDINGS_KAFKA_{name} ") as raised:
        read_kafka_settings(base | {name: value})
    assert "hidden" not in str(raised.value)


def test_an_extension_value_may_contain_commas_and_equals_signs():
    assert parse_extensions("a=1,2 , b = x=y") == {"a": "1,2", "b": "x=y"}
    assert parse_extensions(None) == {}


def test_a_login_validates_its_parameters_and_hides_its_secret():
    parameters = {"token_url": OAUTH["OAUTH_TOKEN_URL"], "client_id": "client", "client_secret": "hidden"}
    assert "hidden" not in repr(OAuthLogin(**parameters))
    for name, value in ("token_url", "ftp://login.example.com"), ("extensions", {"a-b": "c"}):
        with pytest.raises(ValueError, match=f"`{name}`"):
            OAuthLogin(**parameters | {name: value})
