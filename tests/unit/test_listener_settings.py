"""The settings of the two listeners, and the base URLs that follow from them."""

import pytest

from tidings.core.errors import ConfigurationError
from tidings.settings import read_settings


def build_settings(**values):
    values = {"kafka_brokers": "127.0.0.1:9092", "database_url": "postgresql://127.0.0.1/db"} | values
    return read_settings({f"TIDINGS_{name.upper()}": value for name, value in values.items()})


@pytest.mark.parametrize(
    ("values", "expected_tenant_url", "expected_operator_url"),
    [
        ({"listen": "0.0.0.0:80"}, "http://0.0.0.0:80", "http://0.0.0.0:80"),
        ({"public_url": "https://a.example/"}, "https://a.example", "https://a.example"),
        ({"listen": "private:80", "public_listen": "public:81"}, "http://public:81", "http://private:80"),
        ({"listen": "[::]:80", "public_listen": "public:81"}, "http://public:81", "http://127.0.0.1:80"),
        (
            {
                "public_listen": "public:81",
                "public_url": "https://a.example",
                "operator_url": "https://b.example/",
            },
            "https://a.example",
            "https://b.example",
        ),
    ],
)
def test_base_urls(values, expected_tenant_url, expected_operator_url):
    settings = build_settings(**values)

    assert (settings.base_url, settings.operator_base_url) == (expected_tenant_url, expected_operator_url)


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"public_listen": "8081"}, "TIDINGS_PUBLIC_LISTEN must be host:port"),
        ({"public_listen": "0.0.0.0:8080"}, "TIDINGS_PUBLIC_LISTEN must not use the port of TIDINGS_LISTEN"),
        ({"operator_url": "https://b.example"}, "TIDINGS_OPERATOR_URL needs TIDINGS_PUBLIC_LISTEN"),
        ({"public_listen": "public:81", "operator_url": "b.example"}, "TIDINGS_OPERATOR_URL must begin with"),
    ],
)
def test_invalid_listener_settings_are_rejected(values, expected_error):
    with pytest.raises(ConfigurationError, match=expected_error):
        build_settings(**values)
