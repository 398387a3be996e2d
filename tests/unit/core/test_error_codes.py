"""`ErrorCode`, which the OpenAPI document publishes, lists exactly the codes that the engine reports."""

import ast
import re
from pathlib import Path
from typing import get_args

from tidings.core.error_codes import ErrorCode

SOURCE_DIRECTORY = Path(__file__).parents[3] / "src" / "tidings"
# These packages have codes of their own, which no API response contains.
EXCLUDED_PACKAGES = {"cli", "client", "dashboard"}


def find_reported_codes(source):
    """Yields each upper-case literal argument of a call that builds an error, other than its last."""
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and re.search("error|__init__", ast.unparse(call.func), re.IGNORECASE):
            for argument in call.args[:-1]:
                for node in (
                    [argument.body, argument.orelse] if isinstance(argument, ast.IfExp) else [argument]
                ):
                    if isinstance(node, ast.Constant) and re.fullmatch("[A-Z][A-Z_]+", str(node.value)):
                        yield node.value


def test_the_list_equals_the_codes_in_the_source():
    reported_codes = {
        code
        for path in SOURCE_DIRECTORY.rglob("*.py")
        if path.relative_to(SOURCE_DIRECTORY).parts[0] not in EXCLUDED_PACKAGES
        for code in find_reported_codes(path.read_text())
    }
    assert set(get_args(ErrorCode)) == reported_codes, "Update `ErrorCode` in core/error_codes.py."
