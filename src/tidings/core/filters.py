"""Filters: JSON patterns in the syntax of Outpost's destination filters, matched against an input document.

A filter is compiled to nested predicates. One parsed `Document` can be matched against many filters.
"""

import json
from collections.abc import Collection, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec
from msgspec import Raw

from tidings.core.expressions import build_field_error, parse_expression_text
from tidings.core.filter_operators import COMPARISONS, MISSING, Predicate, StepBudget, compile_equality

MAX_CONDITIONS = 256

_LOGICAL_OPERATORS = "$or", "$and", "$not"
# Comparing an `int` with a `Decimal` takes time quadratic in its digits, so long integers become `Decimal`s.
_LONG_INTEGER = b"0" * 100
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_CLAMPED_EXPONENT = 10**15


def _parse_decimal(text: str) -> Decimal:
    try:
        return Decimal(text)
    except InvalidOperation:
        # The exponent is outside the range of `Decimal`. Clamping it changes no comparison result, because
        # the exponents in a filter are far smaller than _CLAMPED_EXPONENT.
        mantissa, _, exponent = text.lower().partition("e")
        return Decimal(f"{mantissa}e{'-' if exponent.startswith('-') else ''}{_CLAMPED_EXPONENT}")


_decode = msgspec.json.Decoder(float_hook=_parse_decimal).decode


class Document:
    """A JSON document, parsed with no loss of numeric precision. Raises `ValueError` if `text` is invalid."""

    __slots__ = ("value",)

    def __init__(self, text: bytes | Raw) -> None:
        text = bytes(text)
        if _LONG_INTEGER in text.translate(_DIGITS_TO_ZERO):
            self.value = json.loads(text, parse_int=Decimal, parse_float=_parse_decimal)
        else:
            self.value = _decode(text)


class Filter:
    """A compiled filter.

    Raises `RequestError` if `source` is invalid. Error messages refer to the filter as `name`. If
    `root_members` is given, a filter that refers to any other top-level member is invalid.
    """

    def __init__(self, source: str, name: str = "filter", root_members: Collection[str] = ()) -> None:
        self._pattern = parse_expression_text(source, name)
        if not isinstance(self._pattern, dict):
            raise build_field_error(name, "must be an object")
        if _count_conditions(self._pattern) > MAX_CONDITIONS:
            raise build_field_error(name, f"has more than {MAX_CONDITIONS} conditions")
        self._predicate = _compile_pattern(self._pattern, name)
        if root_members:
            _check_root_members(self._pattern, name, root_members)

    def matches(self, document: Document) -> bool:
        """Raises `StepLimitError` if the evaluation takes more than MAX_STEPS."""
        return self._predicate(document.value, StepBudget())

    def find_mismatch(self, document: Document) -> str | None:
        """Return the path of the first condition that `document` fails, or None if `document` matches.

        An example path is `data.total.$gte`. A path does not descend into an array or a logical operator.
        Raises `StepLimitError` as `matches` does.
        """
        if self.matches(document):
            return None
        return ".".join(_walk_mismatch(self._pattern, document.value))


def _walk_mismatch(pattern: Any, value: Any) -> Iterator[str]:
    if not isinstance(pattern, dict) or type(value) is list or value is MISSING:
        return
    for key, operand in _sort_conditions(pattern):
        if not _compile_pattern({key: operand}, "")(value, StepBudget()):
            yield key
            if not _is_operator(key) and type(value) is dict:
                yield from _walk_mismatch(operand, value.get(_get_member_name(key), MISSING))
            return


def _is_operator(key: str) -> bool:
    return key.startswith("$") and not key.startswith("$$")


def _get_member_name(key: str) -> str:
    """Return the name that `key` selects. `$$ref` selects the member `$ref`."""
    return key.removeprefix("$")


def _applies_to_whole_value(key: str) -> bool:
    return key in COMPARISONS or key == "$not"


def _sort_conditions(pattern: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the items of `pattern` in the order of evaluation."""
    return sorted(pattern.items(), key=lambda item: not _applies_to_whole_value(item[0]))


def _count_conditions(pattern: Any) -> int:
    """Return the maximum number of predicates that `pattern` evaluates for a value without arrays."""
    if isinstance(pattern, dict):
        return max(1, sum(1 if key in COMPARISONS else _count_conditions(pattern[key]) for key in pattern))
    return max(1, sum(map(_count_conditions, pattern))) if isinstance(pattern, list) else 1


def _count_steps(pattern: Any) -> int:
    """Return the cost of matching `pattern` against one array element. Each node of `pattern` is one step."""
    if isinstance(pattern, dict):
        return 1 + sum(1 if key in COMPARISONS else _count_steps(pattern[key]) for key in pattern)
    return 1 + sum(map(_count_steps, pattern)) if isinstance(pattern, list) else 1


def _check_root_members(pattern: Any, location: str, root_members: Collection[str]) -> None:
    for key, operand in pattern.items() if isinstance(pattern, dict) else ():
        if key in _LOGICAL_OPERATORS:
            for branch in [operand] if key == "$not" else operand:
                _check_root_members(branch, f"{location}.{key}", root_members)
        elif key not in root_members:
            names = ", ".join(f"`{member}`" for member in root_members)
            raise build_field_error(f"{location}.{key}", f"is not a top-level member. Those are {names}")


def _compile_pattern(pattern: Any, location: str) -> Predicate:
    """Return the predicate for `pattern`. `location` is the pattern's path in error messages."""
    if isinstance(pattern, list):
        return _compile_contains_all(pattern, location)
    if not isinstance(pattern, dict):
        return _match_value_or_element(compile_equality(pattern), 1)
    if not any(map(_is_operator, pattern)):
        return _compile_members(pattern, location)
    # If the value is an array, comparisons and `$not` apply to the whole array. All other conditions must be
    # satisfied by the same element.
    predicates: list[Predicate] = []
    element_predicates: list[Predicate] = []
    for key, operand in pattern.items():
        predicate = _compile_condition(key, operand, location)
        (predicates if _applies_to_whole_value(key) else element_predicates).append(predicate)
    if element_predicates:
        predicates.append(_match_value_or_element(_match_all(element_predicates), _count_steps(pattern)))
    return _match_all(predicates)


def _compile_members(pattern: dict[str, Any], location: str) -> Predicate:
    """Compile a `pattern` that has no operator among its keys."""
    members = [
        (_get_member_name(key), _compile_pattern(pattern[key], f"{location}.{key}")) for key in pattern
    ]

    def matches(value: Any, budget: StepBudget) -> bool:
        if type(value) is not dict:
            return type(value) is list and matches_element(value, budget)
        for name, predicate in members:  # noqa: SIM110 - `all` with a generator takes twice as long
            if not predicate(value.get(name, MISSING), budget):
                return False
        return True

    matches_element = _match_any_element(matches, _count_steps(pattern))
    return matches


def _compile_condition(key: str, operand: Any, parent_location: str) -> Predicate:
    if not _is_operator(key):
        return _compile_members({key: operand}, parent_location)
    location = f"{parent_location}.{key}"
    if key in COMPARISONS:
        return COMPARISONS[key](operand, location)
    if key == "$not":
        negated = _compile_pattern(operand, location)
        return lambda value, budget: not negated(value, budget)
    if key not in _LOGICAL_OPERATORS:
        names = " ".join((*COMPARISONS, *_LOGICAL_OPERATORS))
        raise build_field_error(location, f"is not an operator. The operators are `{names}`")
    if not isinstance(operand, list) or not operand:
        raise build_field_error(location, "must be an array of at least one filter")
    branches = [_compile_pattern(branch, f"{location}[{index}]") for index, branch in enumerate(operand)]
    if key == "$and":
        return _match_all(branches)
    return lambda value, budget: any(branch(value, budget) for branch in branches)


def _compile_contains_all(pattern: list[Any], location: str) -> Predicate:
    matches_all = _match_all(
        [
            _match_any_element(_compile_pattern(item, f"{location}[{index}]"), _count_steps(item))
            for index, item in enumerate(pattern)
        ]
    )
    return lambda value, budget: type(value) is list and matches_all(value, budget)


def _match_all(predicates: list[Predicate]) -> Predicate:
    def matches(value: Any, budget: StepBudget) -> bool:
        for predicate in predicates:  # noqa: SIM110 - `all` with a generator takes twice as long
            if not predicate(value, budget):
                return False
        return True

    return predicates[0] if len(predicates) == 1 else matches


def _match_any_element(predicate: Predicate, step_count: int) -> Predicate:
    def matches(elements: list[Any], budget: StepBudget) -> bool:
        for element in elements:
            budget.consume_steps(step_count)
            if predicate(element, budget):
                return True
        return False

    return matches


def _match_value_or_element(predicate: Predicate, step_count: int) -> Predicate:
    """Extend `predicate` to arrays: an array matches if any element matches, at any nesting depth."""

    def matches(value: Any, budget: StepBudget) -> bool:
        return matches_element(value, budget) if type(value) is list else predicate(value, budget)

    matches_element = _match_any_element(matches, step_count)
    return matches
