"""Converts the start of a response body to text that contains none of the endpoint's secrets.

Error pages often quote the request's path or headers, possibly escaped or truncated. This module therefore
also searches the body after decoding URL, JSON and HTML escapes, and matches a long secret by its prefix.
"""

import base64
import html
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from os.path import commonprefix

from msgspec import Struct

from tidings.core.receiver_auth import BasicAuth, OAuth2Auth
from tidings.core.signing import SECRET_PREFIX, Credentials
from tidings.core.token_grant import format_basic_authorization
from tidings.egress import url_policy

MAX_TEXT_BYTES = 1024
# The search extends past MAX_TEXT_BYTES, so that it finds a secret that spans the truncation point.
SEARCHED_BYTES = MAX_TEXT_BYTES + 256
PREFIX_BYTES = 16  # for a secret longer than this, a prefix of this length counts as a match
MIN_SUBSTRING_BYTES = 8  # a secret shorter than this matches only as a whole word
MAX_DECODING_PASSES = 2  # levels of nested escaping; a URL inside a JSON string has two
# A tenant controls both the secrets and the body, so the CPU time needs a bound. Each pattern search, each
# match, and every PREFIX_BYTES of matched text cost one unit.
MAX_SEARCH_COST = 2000
PLACEHOLDER = b"[redacted]"

_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n")) + b"\x7f"
_SEPARATOR = re.compile(r"""[\s/?&=,;:"]+""")
_ESCAPE = re.compile(
    rb"%([0-9a-f]{2})|\\u(d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|[0-9a-f]{4})|\\([^0-9a-z])|(&#?\w{1,8};)"
)
_PARTIAL_ESCAPE = re.compile(rb"(?:%\w?|\\\w{0,4}|&#?\w{0,8})\Z")


class Redactor(Struct, frozen=True, gc=False):
    credentials: Credentials
    tokens: tuple[str, ...] = ()  # the OAuth access tokens that the attempt sent

    def __repr__(self) -> str:
        return "Redactor(…)"

    def redact_body(self, body: bytes, *, is_complete: bool) -> str:
        """Return at most MAX_TEXT_BYTES of `body` as text. `is_complete` is false if `body` was cut off."""
        token_prefixes = (token[:SEARCHED_BYTES] for token in self.tokens)  # a token may be 64 KiB long
        patterns = _build_patterns((*_list_secrets(self.credentials), *token_prefixes))
        # Control bytes are removed first, so that a secret in UTF-16 is found. PostgreSQL also rejects NUL.
        data = body[:SEARCHED_BYTES].translate(None, _CONTROL_BYTES)
        is_cut_off = not is_complete or len(body) > SEARCHED_BYTES
        parts, position = list[bytes](), 0
        for start, end in sorted(_find_spans(data, patterns, is_cut_off)):
            if start > position or not parts:
                parts += data[position:start], PLACEHOLDER
            position = max(position, end)
        text = (b"".join(parts) + data[position:]).decode(errors="replace")
        return text.encode()[:MAX_TEXT_BYTES].decode(errors="ignore")


def _list_secrets(credentials: Credentials) -> Iterator[str]:
    for secret in credentials.get_active_secrets(0):
        yield secret.removeprefix(SECRET_PREFIX)
    yield from _list_url_secrets(credentials.url)
    for value in credentials.headers.values():
        yield from _list_header_secrets(value)
    match credentials.auth:
        case BasicAuth(username=username, password=password):
            yield from _list_header_secrets(format_basic_authorization(username, password))
        case OAuth2Auth(client_secret=client_secret, token_url=token_url):
            yield client_secret
            yield from _list_url_secrets(token_url)


@lru_cache(maxsize=1024)
def _list_url_secrets(url: str) -> tuple[str, ...]:
    target = url_policy.parse_url(url)[1]
    path, _, query = target.partition("?")
    values = (parameter.partition("=")[2] for parameter in query.split("&"))
    return tuple(text for text in (target, path, query, *values, *_split_tokens(target)) if text != "/")


def _list_header_secrets(value: str) -> Iterator[str]:
    scheme, _, parameters = value.partition(" ")
    yield from (value, parameters, *_split_tokens(value))
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield from base64.b64decode(parameters).decode().split(":", 1)


def _split_tokens(text: str) -> Iterator[str]:
    """Yield the parts of `text` that could be secrets. Short words, such as `api`, are skipped."""
    for part in _SEPARATOR.split(text):
        if len(part) >= MIN_SUBSTRING_BYTES or (len(part) >= 4 and not part.isalpha()):
            yield part


@lru_cache(maxsize=1024)
def _build_patterns(secrets: tuple[str, ...]) -> frozenset[bytes]:
    """Return the lower-case byte strings to search for: each secret as given, decoded, and form-encoded."""
    patterns = {secret.encode().lower() for secret in secrets if secret}
    patterns |= {_decode_escapes(pattern, range(len(pattern) + 1))[0] for pattern in patterns}
    patterns |= {pattern.replace(b" ", b"+") for pattern in patterns}
    return frozenset(patterns | {pattern.replace(b"+", b" ") for pattern in patterns})


def _find_spans(data: bytes, patterns: frozenset[bytes], is_cut_off: bool) -> list[tuple[int, int]]:
    """Return the start and end offset of each match in `data`.

    If the search cost exceeds MAX_SEARCH_COST, return one span that covers all of `data`.
    """
    text, spans, cost = data.lower(), [], 0
    offsets: Sequence[int] = range(len(text) + 1)
    for remaining_passes in reversed(range(MAX_DECODING_PASSES + 1)):
        if is_cut_off and (partial_escape := _PARTIAL_ESCAPE.search(text)):
            text = text[: partial_escape.start()]
            spans.append((offsets[len(text)], len(data)))
            offsets = offsets[: len(text) + 1]
        if (cost := cost + len(patterns)) > MAX_SEARCH_COST:
            return [(0, len(data))]
        for pattern in patterns:
            for start, end in _find_matches(text, pattern, is_cut_off):
                if (cost := cost + 1 + (end - start) // PREFIX_BYTES) > MAX_SEARCH_COST:
                    return [(0, len(data))]
                if len(pattern) >= MIN_SUBSTRING_BYTES or not _is_inside_word(text, start, end):
                    spans.append((offsets[start], offsets[end]))
        if not remaining_passes or not _ESCAPE.search(text):
            break
        text, offsets = _decode_escapes(text, offsets)
    return spans


def _find_matches(text: bytes, pattern: bytes, is_cut_off: bool) -> Iterator[tuple[int, int]]:
    """Yield each match of `pattern`, or of at least its first PREFIX_BYTES.

    If `is_cut_off`, a shorter prefix of `pattern` also matches at the end of `text`.
    """
    prefix, start = pattern[:PREFIX_BYTES], 0
    while (start := text.find(prefix, start)) >= 0:
        end = start + len(commonprefix([text[start : start + len(pattern)], pattern]))  # noqa: RUF071 (no path)
        yield start, end
        start = max(start + 1, end - len(prefix) + 1)  # the next occurrence may overlap this one
    if is_cut_off and text[-1:] in prefix:
        for length in range(1, len(prefix)):
            if text.endswith(prefix[:length]):
                yield len(text) - length, len(text)


def _is_inside_word(text: bytes, start: int, end: int) -> bool:
    return any(0 < index < len(text) and text[index - 1 : index + 1].isalnum() for index in (start, end))


def _decode_escapes(text: bytes, offsets: Sequence[int]) -> tuple[bytes, list[int]]:
    """Decode one level of escapes in `text`. Return the decoded text and its offsets.

    `offsets[i]` is the offset of `text[i]` in the original data, and the last item is the end offset. The
    returned offsets have the same meaning for the decoded text.
    """
    decoded, decoded_offsets, position = bytearray(), list[int](), 0
    for match in _ESCAPE.finditer(text):
        replacement = _decode_escape(match).lower()
        decoded += text[position : match.start()] + replacement
        decoded_offsets += *offsets[position : match.start()], *[offsets[match.start()]] * len(replacement)
        position = match.end()
    return bytes(decoded + text[position:]), [*decoded_offsets, *offsets[position:]]


def _decode_escape(match: re.Match[bytes]) -> bytes:
    percent_digits, utf16_digits, escaped_character, entity = match.groups()
    if percent_digits:
        return bytes.fromhex(percent_digits.decode())
    if utf16_digits:
        return bytes.fromhex(utf16_digits.decode().replace("\\u", "")).decode("utf-16-be", "replace").encode()
    return escaped_character or html.unescape(entity.decode()).encode()
