"""Reading records from files in different JSON layouts and encodings."""

import pytest

from tidings.cli.runner import read_records
from tidings.core.errors import RequestError

FIRST, SECOND = b'{"total": 10.10}', '{"to": "Zoë\u2028"}'.encode()


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content):
        (tmp_path / "records").write_bytes(content)
        return read_records(str(tmp_path / "records"))

    return write_and_read


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", []),
        (b" [\n] ", []),
        (FIRST + b"\n" + SECOND, [(1, FIRST), (2, SECOND)]),
        (b"\xef\xbb\xbf" + FIRST + b"\r\n\r\n  " + SECOND + b" \r\n\r\n", [(1, FIRST), (3, SECOND)]),
        (FIRST + b"\r" + SECOND + b"\r", [(1, FIRST), (2, SECOND)]),
        (b"[\n " + FIRST + b",\n\n " + SECOND + b"\n]\n", [(2, FIRST), (4, SECOND)]),
        (b'\r\n{\r\n "a": [1]\r\n}\r\n' + FIRST, [(2, b'{\r\n "a": [1]\r\n}'), (5, FIRST)]),
        (b'{"n": ' + b"9" * 5000 + b"}", [(1, b'{"n": ' + b"9" * 5000 + b"}")]),
    ],
    ids=["empty", "empty array", "lines", "windows", "cr", "array", "pretty", "long number"],
)
def test_each_record_has_its_line_number_and_exact_bytes(read_content, content, expected):
    assert read_content(content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FIRST + b'\n{"cut": 1\n' + SECOND, "Line 2: the record is not JSON"),
        (b'{\n"a": 1,\n"b": yes\n}', "at line 3, column 6"),
        (b"[" + FIRST + b"\n" + SECOND + b"]", "Line 2: expected `,` or `]`"),
        (FIRST + b'\n{"to": "Zo\xeb"}', "Line 2 is not UTF-8"),
        (FIRST + b"\n" + b'{"a":' * 200_000, "Line 2: the record nests too deeply"),
    ],
    ids=["truncated", "pretty", "no comma", "latin-1", "deep"],
)
def test_a_syntax_error_reports_its_line_number(read_content, content, message):
    with pytest.raises(RequestError, match=message):
        read_content(content)


def test_a_missing_file_error_includes_the_path(tmp_path):
    with pytest.raises(RequestError, match=r"absent\.jsonl: No such file"):
        read_records(str(tmp_path / "absent.jsonl"))
