"""The comparison operators of filters, and the step budget that bounds one evaluation."""

import operator
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from tidings.core.expressions import build_field_error

MAX_STEPS = 50_000
CHARACTERS_PER_STEP = 128  # a substring search consumes one step for this many characters

MISSING = object()  # the value of a member that does not exist
# Check these with `type(value)` instead of `isinstance`, because `bool` is a subclass of `int`.
_NUMBER_TYPES = int, Decimal


class StepLimitError(ValueError):
    """Evaluating a filter would take more than MAX_STEPS."""

    def __init__(self) -> None:
        super().__init__(f"The filter needs more than {MAX_STEPS:,} steps for this input.")


class StepBudget:
    """Limits the steps of one filter evaluation. Unlike a timeout, the limit is deterministic.

    Only operations whose cost depends on the input size consume steps.
    """

    remaining_steps = MAX_STEPS

    def consume_steps(self, step_count: int) -> None:
        self.remaining_steps -= step_count
        if self.remaining_steps < 0:
            raise StepLimitError


type Predicate = Callable[[Any, StepBudget], bool]


def compile_equality(operand: Any) -> Predicate:
    """Return a predicate for deep equality with `operand`. `1.0` equals `1`, and `true` does not."""
    if isinstance(operand, Decimal):
        return lambda value, budget: type(value) in _NUMBER_TYPES and value == operand
    if isinstance(operand, str):
        return lambda value, budget: type(value) is str and value == operand
    if not isinstance(operand, list | dict):
        return lambda value, budget: value is operand
    items = operand.items() if isinstance(operand, dict) else enumerate(operand)
    is_array = isinstance(operand, list)
    children = {key: compile_equality(child) for key, child in items}

    def equals_container(value: Any, budget: StepBudget) -> bool:
        if not isinstance(value, list if is_array else dict) or len(value) != len(children):
            return False
        budget.consume_steps(len(children))
        return (isinstance(value, list) or value.keys() == children.keys()) and all(
            equals(value[key], budget) for key, equals in children.items()
        )

    return equals_container


def _compile_eq(operand: Any, location: str) -> Predicate:
    return compile_equality(operand)


def _compile_neq(operand: Any, location: str) -> Predicate:
    equals = compile_equality(operand)
    return lambda value, budget: value is not MISSING and not equals(value, budget)


def _compile_ordering(compare: Callable[[Any, Any], bool], operand: Any, location: str) -> Predicate:
    if not isinstance(operand, Decimal | str):
        raise build_field_error(location, "must be a number or a string")
    types = (str,) if isinstance(operand, str) else _NUMBER_TYPES
    return lambda value, budget: type(value) in types and compare(value, operand)


def _compile_membership(expected: bool, operand: Any, location: str) -> Predicate:
    """Compile `$in` (`expected` is True) or `$nin`. Neither matches a value of an unsupported type."""
    if any(isinstance(item, list | dict) for item in (operand if isinstance(operand, list) else [operand])):
        raise build_field_error(location, "must be a scalar or an array of scalars")
    if isinstance(operand, list):
        # Two sets, because Python considers True equal to 1.
        numbers = frozenset(item for item in operand if isinstance(item, Decimal))
        others = frozenset(item for item in operand if not isinstance(item, Decimal))

        def is_listed(value: Any, budget: StepBudget) -> bool:
            if value is MISSING or type(value) in (list, dict):
                return False
            return (value in (numbers if type(value) in _NUMBER_TYPES else others)) is expected

        return is_listed
    equals = compile_equality(operand)

    def contains(value: Any, budget: StepBudget) -> bool:
        if type(value) is list:
            budget.consume_steps(len(value))
            return any(equals(element, budget) for element in value) is expected
        if type(value) is str and isinstance(operand, str):
            budget.consume_steps(len(value) // CHARACTERS_PER_STEP)
            return (operand in value) is expected
        return False

    return contains


def _compile_affix(has_affix: Callable[[str, Any], bool], operand: Any, location: str) -> Predicate:
    affixes = tuple(operand) if isinstance(operand, list) else (operand,)
    if not affixes or not all(isinstance(affix, str) for affix in affixes):
        raise build_field_error(location, "must be a string or an array of at least one string")

    def matches(value: Any, budget: StepBudget) -> bool:
        if len(affixes) > 1:
            budget.consume_steps(len(affixes))
        return type(value) is str and has_affix(value, affixes)

    return matches


def _compile_exist(operand: Any, location: str) -> Predicate:
    if not isinstance(operand, bool):
        raise build_field_error(location, "must be true or false")
    return lambda value, budget: (value is not MISSING) is operand


# Each function takes the operand, and the operand's path for error messages.
COMPARISONS: dict[str, Callable[[Any, str], Predicate]] = {
    "$eq": _compile_eq,
    "$neq": _compile_neq,
    "$gt": partial(_compile_ordering, operator.gt),
    "$gte": partial(_compile_ordering, operator.ge),
    "$lt": partial(_compile_ordering, operator.lt),
    "$lte": partial(_compile_ordering, operator.le),
    "$in": partial(_compile_membership, True),
    "$nin": partial(_compile_membership, False),
    "$startsWith": partial(_compile_affix, str.startswith),
    "$endsWith": partial(_compile_affix, str.endswith),
    "$exist": _compile_exist,
}
