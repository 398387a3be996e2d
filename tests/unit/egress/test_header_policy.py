import pytest

from tidings.core import signing
from tidings.core.errors import RequestError
from tidings.egress.header_policy import check_headers
from tidings.kinds.payments import signing as payments_signing

SIGNATURE_HEADERS = [
    name
    for sign in (signing.sign_standard_webhooks, payments_signing.build_signature_headers)
    for name in sign(["whsec_AAAA"], "id", 0, b"")
]
RESERVED = [
    *SIGNATURE_HEADERS,
    "Host",
    "Content-Length",
    "Content-Type",
    "Transfer-Encoding",
    "User-Agent",
    "Expect",
]


def get_error_message(headers):
    with pytest.raises(RequestError) as caught:
        check_headers(headers)
    assert caught.value.code == "INVALID_HEADER"
    assert "s3cr3t" not in caught.value.message
    return caught.value.message


def test_ordinary_headers_are_kept():
    headers = {"Authorization": " Splunk a=b ", "DD-API-KEY": "k", "x_empty": ""}
    assert check_headers(headers) == {**headers, "Authorization": "Splunk a=b"}


@pytest.mark.parametrize("name", RESERVED)
def test_the_engines_headers_are_reserved_in_any_spelling(name):
    for spelling in name.lower(), name.upper(), name.title(), name.replace("-", "_"):
        assert "reserved" in get_error_message({spelling: "s3cr3t"})


@pytest.mark.parametrize("character", "\r\n\0\x7f\x85é\u2028\ud800", ids=ascii)
def test_only_printable_ascii_is_accepted(character):
    assert "X-Token" in get_error_message({"X-Token": f"s3cr3t{character}"})
    assert "name" in get_error_message({f"X-Token{character}": "s3cr3t"})


@pytest.mark.parametrize("name", ["", "Host ", ":path", "Authorization: s3cr3t", "a" * 129])
def test_a_name_is_one_token(name):
    assert "name" in get_error_message({name: "s3cr3t"})


def test_count_size_and_duplicates_are_limited():
    assert len(check_headers({f"X-{index}": "" for index in range(20)})) == 20
    assert "20" in get_error_message({f"X-{index}": "" for index in range(21)})
    assert check_headers({"X": "a" * 8191})
    assert "8,192" in get_error_message({"X": "a" * 8192})
    assert "more than once" in get_error_message({"X-A": "s3cr3t", "x-a": "s3cr3t"})
