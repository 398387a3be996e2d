import time

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tidings.core.errors import ConflictError
from tidings.core.signing import Credentials, decode_secret, generate_secret, sign_standard_webhooks
from tidings.kinds.payments.signing import build_signature_headers

EXAMPLE_SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"  # from the Standard Webhooks libraries' tests
SENT_AT = 1614265330


def test_standard_webhooks_matches_the_known_answer():
    id_ = "msg_p5jXN8AQM9LWM0D4loKWxJek"
    assert sign_standard_webhooks([EXAMPLE_SECRET], id_, SENT_AT, b'{"test": 2432232314}') == {
        "webhook-id": id_,
        "webhook-timestamp": "1614265330",
        "webhook-signature": "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
    }


@pytest.mark.parametrize("secrets", [[EXAMPLE_SECRET], [EXAMPLE_SECRET, "whsec_older"]])
def test_the_payment_signature_matches_the_known_answer_and_uses_only_the_newest_secret(secrets):
    id_ = "3f2b6c1e-8d4a-4f6b-9a2e-7c5d1b0e4a93"
    assert build_signature_headers(secrets, id_, SENT_AT, f'{{"id":"{id_}"}}'.encode()) == {
        "X-Route-Event-Id": id_,
        "X-Route-Timestamp": "1614265330",
        "X-Route-Signature": "v1=6209f0bec9b4f6d671ff3dd3a3d44c4a6318a7fd888037116c05e844f5cab538",
    }


def test_the_old_secret_verifies_only_during_the_overlap():
    old_secret, current_secret = generate_secret(), generate_secret()
    credentials = Credentials(current_secret, old_secret, previous_until=1000)

    def verify_signature(secret, now):
        headers = sign_standard_webhooks(credentials.get_active_secrets(now), "id", int(time.time()), b"[1]")
        return Webhook(secret).verify(b"[1]", headers)

    assert (
        verify_signature(old_secret, 999)
        == verify_signature(current_secret, 999)
        == verify_signature(current_secret, 1000)
        == [1]
    )
    with pytest.raises(WebhookVerificationError):
        verify_signature(old_secret, 1000)


def test_each_replaced_secret_signs_until_its_own_expiry_time():
    credentials = Credentials("a").rotate_secret("b", 0, 100).rotate_secret("c", 10, 20)
    assert [credentials.get_active_secrets(now) for now in (29, 30, 99, 100)] == [
        ("c", "b", "a"),
        ("c", "a"),
        ("c", "a"),
        ("c",),
    ]


def test_only_unexpired_secrets_count_towards_the_limit():
    credentials = Credentials("0")
    for index in range(1, 5):
        credentials = credentials.rotate_secret(str(index), 0, 1000 * index)
    with pytest.raises(ConflictError, match="1970-01-01T00:00:01"):
        credentials.rotate_secret("5", 999, 1)
    assert credentials.rotate_secret("5", 1000, 1).get_active_secrets(1000) == ("5", "4", "3", "2", "1")


def test_a_secret_may_lack_its_prefix_or_padding():
    secret = generate_secret()
    assert len(decode_secret(secret)) == 32
    assert decode_secret(secret.removeprefix("whsec_").rstrip("=")) == decode_secret(secret)


def test_a_secret_that_is_not_base64_is_rejected():
    with pytest.raises(ValueError, match="base64"):
        decode_secret("whsec_not*base64!!")


def test_the_repr_of_credentials_contains_no_secret():
    assert "hidden" not in repr(Credentials("hidden", "hidden", headers={"Authorization": "hidden"}))
