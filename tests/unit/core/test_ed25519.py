"""Known answers from the Standard Webhooks specification and from the tests of the Svix server."""

import base64

import pytest

from tidings.core import ed25519
from tidings.core.signing import sign_standard_webhooks, sign_svix

SVIX_KEY = "whsk_6Xb/dCcHpPea21PS1N9VY/NZW723CEc77N4rJCubMbfVKIDij2HKpMKkioLlX0dRqSKJp4AJ6p9lMicMFs6Kvg=="
SPECIFICATION_KEY = "whsk_4uKPjji/dhB8w6GW3YYDnIMYvXcdHrvH6lidTr4Z+EY="


def test_v2a_matches_the_example_of_the_specification():
    body = (
        b'{"type":"contact.created","timestamp":"2022-11-03T20:26:10.344522Z",'
        b'"data":{"id":"1f81eb52-5198-4599-803e-771906343485"}}'
    )
    headers = sign_standard_webhooks(
        [SPECIFICATION_KEY],
        "msg_2KWPBgLlAfxdpx2AI54pPJ85f4W",
        1674087231,
        body,
        "ep_2fVZdC8Kx9TR4ZoCqHWt3NnLgRb",
    )
    assert headers["webhook-signature"] == (
        "v2a,kG9XaxZjAEpKB8KeQQb5G1Xp73YH5Rf5gxoWe7cg1kYMiyspdtZXe9w+dAwKeOurAwxfqmlOG/QR4m9s37DzAg=="
    )
    assert ed25519.derive_public_key(SPECIFICATION_KEY) == "whpk_uWKK13PfwqyOgrqT0OrWKcS2uVD7e89+oUKnkoPjx7w="


def test_v1a_matches_the_svix_server():
    headers = sign_svix([SVIX_KEY], "msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, b'{"test": 2432232314}')
    assert headers["webhook-signature"] == (
        "v1a,hnO3f9T8Ytu9HwrXslvumlUpqtNVqkhqw/enGzPCXe5BdqzCInXqYXFymVJaA7AZdpXwVLPo3mNl8EM+m7TBAg=="
    )
    assert ed25519.derive_public_key(SVIX_KEY) == "whpk_1SiA4o9hyqTCpIqC5V9HUakiiaeACeqfZTInDBbOir4="


@pytest.mark.parametrize(
    "text",
    [
        *("whsk_" + base64.b64encode(bytes(length)).decode() for length in (0, 31, 33, 64, 65)),
        SPECIFICATION_KEY.removeprefix("whsk_"),
        SPECIFICATION_KEY.replace("whsk_", "whpk_"),
        "whsk_é",
    ],
)
def test_a_key_of_another_length_or_with_the_wrong_public_half_is_invalid(text):
    assert not ed25519.is_private_key(text)
