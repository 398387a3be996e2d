import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from tidings.core.errors import RequestError
from tidings.egress.url_policy import check_origin, check_url


def validate_url(url, any_port=False, exempt=()):
    return check_url(url, any_port=any_port, exempt=exempt)


def get_error_message(url, **options):
    with pytest.raises(RequestError) as caught:
        validate_url(url, **options)
    assert caught.value.code == "INVALID_URL"
    assert "s3cr3t" not in caught.value.message
    return caught.value.message


@pytest.mark.parametrize(
    ("url_host", "host"),
    [
        ("Shop.COM.", "shop.com"),
        ("shop.com:443", "shop.com"),
        ("straße.de", "xn--strae-oqa.de"),
        ("XN--STRAE-OQA.de", "xn--strae-oqa.de"),
        ("ｓｈｏｐ。ｃｏｍ。", "shop.com"),
        ("my_app.r1---x.com", "my_app.r1---x.com"),
        ("a" * 63 + ".com", "a" * 63 + ".com"),
        ("notexample.com", "notexample.com"),
        ("localhost.1.com", "localhost.1.com"),
    ],
)
def test_a_host_is_canonicalized(url_host, host):
    target = validate_url(f"HTTPS://{url_host}/Hook")
    assert (target.url, target.origin) == (f"https://{host}/Hook", f"https://{host}")
    assert check_origin(f"https://{url_host}/", exempt=()) == target.origin


@pytest.mark.parametrize(
    "path_and_query", ["", "/", "?", "?a=b", "//a/../b", "/%2f%7E?a=%2B+%zz&&b=@:", "/café"]
)
def test_path_and_query_are_kept_as_given(path_and_query):
    assert validate_url(f"https://shop.com{path_and_query}").url == f"https://shop.com{path_and_query}"


INVALID_HOSTS = {
    "valid host": [
        *("", ".", "a..com", ".a.com", "a.com..", "-a.com", "a-.com", "*.a.com", "a%2ecom", "a.com\\b.com"),
        *("a" * 64 + ".com", "a." * 127 + "com", "xn--.com", "xn--a.com", "a／b.com", "a＠b.com"),
        *("[shop.com]", "[fe80::1%25eth0]"),
    ],
    "IP address": [
        *("8.8.8.8", "127.0.0.1", "127.0.0.1.", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "a.0X7f"),
        *("１２７。０。０。１", "[::1]", "[::ffff:127.0.0.1]", "[2606:4700::1]"),
    ],
    "public host": [
        *(
            "localhost",
            "LOCALHOST.",
            "a.localhost",
            "ｌｏｃａｌｈｏｓｔ",
            "shop",
            "printer.local",
            "shop.test.",
        ),
        *("db.internal", "example.com", "a.example.org", "a.home.arpa", "a.onion", "a.corp", "a.lan"),
    ],
    "port": ["shop.com:8443", "shop.com:", "shop.com:0", "shop.com:65536", "shop.com:４４３", "a:s3cr3t"],
    "password": ["me:s3cr3t@shop.com", "@shop.com", "shop.com\\@other.com"],
}


@pytest.mark.parametrize(
    ("expected_text", "host"),
    [(expected_text, host) for expected_text, hosts in INVALID_HOSTS.items() for host in hosts],
)
def test_an_invalid_host_is_rejected_with_its_cause(expected_text, host):
    assert expected_text in get_error_message(f"https://{host}/s3cr3t?s3cr3t")


@pytest.mark.parametrize(
    ("url", "expected_text"),
    [
        *[(url, "https://") for url in ("", "shop.com", "http://shop.com", "https:/a.com", "httpſ://a.com")],
        *[
            (f"https://shop.com/s3cr3t{character}", "control")
            for character in " \t\r\n\0\x7f\x85\u2028\ud800"
        ],
        ("https://shop.com/#", "fragment"),
        ("https://shop.com/".ljust(2049, "a"), "2,048"),
        ("https://straße.de/".ljust(2048, "a"), "2,048"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_malformed_url_is_rejected_with_its_cause(url, expected_text):
    assert expected_text in get_error_message(url)


def test_the_longest_url_and_another_port_can_be_allowed():
    assert (
        validate_url("https://shop.com:8443/".ljust(2048, "a"), any_port=True).origin
        == "https://shop.com:8443"
    )


def test_an_exemption_covers_one_host_and_port_however_spelled():
    exempt = ["LocalHost.:8443", "[0:0::1]:9", "127.0.0.1:9", "straße.test:443", "a..b:1"]
    for authority in "localhost:8443", "[::1]:9", "127.0.0.1:9", "xn--strae-oqa.test":
        assert validate_url(f"https://{authority}/a", exempt=exempt).origin == f"https://{authority}"
    for authority in "localhost:8444", "a.localhost:8443", "127.1:9", "me@localhost:8443":
        get_error_message(f"https://{authority}/", any_port=True, exempt=exempt)
    get_error_message("http://localhost:8443/", exempt=exempt)


@pytest.mark.parametrize("origin", ["https://shop.com/a", "https://shop.com?", "https://localhost", "a.com"])
def test_an_origin_must_be_a_public_host_without_path_or_query(origin):
    with pytest.raises(RequestError):
        check_origin(origin, exempt=())


FRAGMENTS = st.sampled_from([*"./:@[]?#%\\-_。ßİ１a0", "xn--", "0x", "443", "shop", ".com"]) | st.characters()
TEXT = st.lists(FRAGMENTS, max_size=5).map("".join)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(TEXT, st.sampled_from(["", "a.com", "a.com/", "a.com:8"]), TEXT)
def test_any_text_is_rejected_or_is_canonical_and_parsed_identically_by_yarl(before, middle, after):
    try:
        target = validate_url(f"https://{before}{middle}{after}", any_port=True)
    except RequestError:
        return
    assert validate_url(target.url, any_port=True) == target
    assert target.origin.isascii()
    assert f"https://{URL(target.url, encoded=True).host_port_subcomponent}" == target.origin


@pytest.mark.parametrize("login", ["me", "me:s3cr3t", "me:s3cr3t#1", "me:s3cr3t/1", "me:s3cr3t?1"])
def test_a_url_with_a_login_names_the_authorization_header(login):
    assert "`Authorization` in `headers`" in get_error_message(f"https://{login}@shop.com/")
