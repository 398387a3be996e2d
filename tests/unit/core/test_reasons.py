"""Every reason code that a user can see has its sentences in the shared table."""

import ast
import re
from pathlib import Path
from typing import get_args

import tidings
from tidings.control.endpoints.status import HoldReason
from tidings.core.endpoint_health import DisabledReason
from tidings.core.reasons import REASON_TEXTS, describe_reason
from tidings.kinds.payments import reducer, state_machine

_REASON_FUNCTION_PATTERN = re.compile(r"_?get_(\w+_)?(skip|pending|no_delivery)_reason")


def list_returned_codes():
    """Return the string literals that the functions for skipped and pending deliveries can return."""
    functions = [
        node
        for path in Path(tidings.__file__).parent.rglob("*.py")
        if "_reason(" in (source := path.read_text(encoding="utf-8"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and _REASON_FUNCTION_PATTERN.fullmatch(node.name)
    ]
    returned = [
        node.value for function in functions for node in ast.walk(function) if isinstance(node, ast.Return)
    ]
    branches = [
        branch
        for value in returned
        for branch in ((value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,))
    ]
    return {branch.value for branch in branches if isinstance(branch, ast.Constant) and branch.value}


def test_every_code_has_a_text():
    payment_codes = {
        value.reason
        for module in (reducer, state_machine)
        for value in vars(module).values()
        if isinstance(value, state_machine.NoEvent)
    }
    codes = {*payment_codes, *list_returned_codes(), *get_args(HoldReason), *get_args(DisabledReason)}
    assert {"payment_ended", "while_disabled", "rate_limited", "gone"} <= codes
    assert codes - REASON_TEXTS.keys() == set()


def test_every_text_is_whole_sentences_even_for_an_unknown_code():
    assert [code for code, text in REASON_TEXTS.items() if not re.fullmatch(r"[A-Z\d].*\.", text)] == []
    assert describe_reason("from_a_later_release") == "From a later release."
