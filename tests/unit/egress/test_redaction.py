import html
import json
import string
from base64 import b64encode
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidings.core.receiver_auth import BasicAuth, OAuth2Auth
from tidings.core.signing import Credentials
from tidings.egress.redaction import MAX_TEXT_BYTES, Redactor

SECRET = "whsec_" + b64encode(bytes(range(200, 232))).decode()
URL = "https://shop.test/api/T0A1/Zq8xW3pLk9Vb2Nm7Rt5Y?token=p%2Fq9&v=2"
HEADERS = {"Authorization": "Splunk hunter", "Cookie": "theme=dark; session=8f14e45f"}
ENCODERS = [
    str,
    str.upper,
    html.escape,
    quote_plus,
    lambda text: quote(text, safe=""),
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    lambda text: "".join(f"&#x{ord(character):X};" for character in text),
    lambda text: quote(quote(text)),
    lambda text: html.escape(json.dumps(text)[1:-1]),
]


def redact(body, *, is_complete=True, tokens=(), **members):
    credentials = Credentials(SECRET, **{"url": URL, "headers": HEADERS} | members)
    data = body if isinstance(body, bytes) else body.encode()
    return Redactor(credentials, tokens).redact_body(data, is_complete=is_complete)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Cannot POST /api/T0A1/Zq8xW3pLk9Vb2Nm7Rt5Y?token=p%2Fq9&v=2.", "Cannot POST [redacted]."),
        ("no team T0A1, bad token p/q9", "no team [redacted], bad token [redacted]"),
        ("bad key Zq8xW3pLk9Vb2Nm7R...", "bad key [redacted]..."),
        ('{"got": "hunter", "session": "8f14e45f"}', '{"got": "[redacted]", "session": "[redacted]"}'),
        (f"expected {SECRET}", "expected whsec_[redacted]"),
        ("The api returned 422 for hunters / Zoë", "The api returned 422 for hunters / Zoë"),
        ("got hunter".encode("utf-16-le"), "got [redacted]"),
        (b"\x00\x1b[2J\xff\r\nline", "[2J\ufffd\nline"),
    ],
)
def test_secrets_are_redacted_and_other_text_is_kept(body, expected):
    assert redact(body) == expected


def test_credentials_and_tokens_are_redacted():
    encoded = b64encode("zoë:pass word".encode()).decode()
    assert redact(f"{encoded}, zo\\u00eb, pass+word", auth=BasicAuth("zoë", "pass word")) == ", ".join(
        ["[redacted]"] * 3
    )
    auth = OAuth2Auth("https://login.test/t", "app", "client-secret")
    assert redact("app, client-secret, ey.J", auth=auth, tokens=("ey.J",)) == "app, [redacted], [redacted]"
    assert redact("GET / failed", url="https://shop.test/") == "GET / failed"


def test_a_body_that_is_too_costly_to_search_is_redacted_whole():
    headers = {f"X-{length}": "1" * length for length in range(1, 8)}
    assert redact("text " + "1" * 1000, headers=headers) == "[redacted]"


@pytest.mark.parametrize("encode", ENCODERS)
def test_no_part_of_a_secret_remains_where_the_body_is_cut_off(encode):
    secret = "Q/Z+Q&Z<Q/Z+Q&Z<QZQZ"
    encoded, headers = encode(secret), {"X-Key": secret}
    for length in range(len(encoded)):
        assert redact("." * (MAX_TEXT_BYTES - length) + encoded, headers=headers).strip(".") in "[redacted]"
        assert redact(encoded[:length], is_complete=False, headers=headers) in ("", "[redacted]")


@settings(derandomize=True, deadline=None)
@given(
    st.text(string.ascii_letters + string.digits + string.punctuation + "é😀", min_size=8, max_size=60),
    st.sampled_from(ENCODERS[:1] + ENCODERS[2:]),
)
def test_any_password_is_redacted_in_any_encoding(password, encode):
    assert redact(f"\t{encode(password)}\t", auth=BasicAuth("", password)) == "\t[redacted]\t"


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([b"%", b"\\u", b"d83d", b"&#", b";", b"x110000", b"0"]) | st.binary()),
    st.booleans(),
)
def test_any_body_gives_bounded_text_that_postgresql_accepts(parts, is_complete):
    text = redact(b"".join(parts) * 40, is_complete=is_complete)
    assert len(text.encode()) <= MAX_TEXT_BYTES
    assert "\0" not in text


def test_a_token_longer_than_the_searched_bytes_is_redacted():
    token = "".join(f"t{number}" for number in range(10_000))
    redactor = Redactor(Credentials(secret=SECRET, url=URL), (token,))
    assert "t1t2" not in redactor.redact_body(f"invalid: {token}".encode(), is_complete=True)
