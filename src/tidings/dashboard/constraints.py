"""Normalizes the numbers that users enter, and describes a violated field constraint for users."""

import operator
import re
from collections.abc import Sized
from contextlib import suppress
from decimal import Decimal

import msgspec
from msgspec import inspect

_DECIMAL_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)", re.ASCII)


def _list_alternatives(type_info: inspect.Type) -> list[inspect.Type]:
    match type_info:
        case inspect.Metadata(type=inner_type):
            return _list_alternatives(inner_type)
        case inspect.UnionType(types=types):
            return [alternative for member in types for alternative in _list_alternatives(member)]
    return [type_info]


def normalize_numbers(type_info: inspect.Type, value: object) -> object:
    """Convert the numbers in `value` to JSON syntax, which msgspec requires: `.5` becomes `0.5`."""
    for alternative in _list_alternatives(type_info):
        match alternative, value:
            case inspect.IntType() | inspect.FloatType(), str(text) if _DECIMAL_PATTERN.fullmatch(text):
                return f"{Decimal(text):f}"
            case inspect.CollectionType(item_type=item_type), list(items):
                return [normalize_numbers(item_type, item) for item in items]
            case inspect.StructType(fields=fields), dict(members):
                return members | {
                    field.encode_name: normalize_numbers(field.type, members[field.encode_name])
                    for field in fields
                    if field.encode_name in members
                }
    return value


def describe_violation(annotation: object, value: object) -> str | None:
    """Return a message that says how to correct `value`, with no trailing period, or None if it is valid."""
    try:
        msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        return _describe_value(inspect.type_info(annotation), value) or str(error)
    return None


def _describe_value(type_info: inspect.Type, value: object) -> str | None:
    if value is None:
        return None
    descriptions = (
        _describe_alternative(alternative, value) for alternative in _list_alternatives(type_info)
    )
    return next(filter(None, descriptions), None)


def _describe_alternative(type_info: inspect.Type, value: object) -> str | None:
    match type_info, value:
        case inspect.IntType() | inspect.FloatType() as number_type, _:
            return _describe_number(number_type, value)
        case inspect.StrType(min_length=min_length, max_length=max_length, pattern=pattern), str(text):
            if min_length and not text:
                return "Enter some text other than spaces"
            if pattern and not re.search(pattern, text):
                return "Remove its control characters"
            return _describe_length(text, min_length, max_length, "characters")
        case inspect.CollectionType(item_type=item_type, min_length=min_length, max_length=max_length), list(
            items
        ):
            if min_length and not items:
                return "Choose at least one"
            item_causes = (_describe_value(item_type, item) for item in items)
            return _describe_length(items, min_length, max_length, "items") or next(
                filter(None, item_causes), None
            )
        case inspect.StructType(fields=fields), dict(members):
            return _describe_members(fields, members)
        case inspect.LiteralType(values=choices), str(text) if text not in choices:
            return f"Choose one of {', '.join(map(str, choices))}"
        case inspect.DateTimeType(), _:
            return "Enter a date and a time"
        case inspect.UUIDType(), _:
            return "Enter a UUID"
    return None


def _describe_members(fields: tuple[inspect.Field, ...], members: dict[str, object]) -> str | None:
    for field in fields:
        if field.encode_name in members:
            cause = _describe_value(field.type, members[field.encode_name])
        else:
            cause = "Enter a value" if field.required else None
        if cause:
            return f"{cause} for {field.name.replace('_', ' ')}"
    return None


def _describe_length(value: Sized, min_length: int | None, max_length: int | None, unit: str) -> str | None:
    if min_length is not None and len(value) < min_length:
        return f"Enter at least {min_length:,} {unit}"
    if max_length is not None and len(value) > max_length:
        return f"Enter at most {max_length:,} {unit}"
    return None


def _describe_number(type_info: inspect.IntType | inspect.FloatType, value: object) -> str | None:
    is_integer = isinstance(type_info, inspect.IntType)
    bounds = [
        (words, compare, bound)
        for words, compare, bound in (
            ("above", operator.gt, type_info.gt),
            ("of at least", operator.ge, type_info.ge),
            ("below", operator.lt, type_info.lt),
            ("of at most", operator.le, type_info.le),
        )
        if bound is not None
    ]
    with suppress(msgspec.ValidationError):
        number = msgspec.convert(value, int if is_integer else float, strict=False)
        if all(compare(number, bound) for _, compare, bound in bounds):
            return None
    noun = "a whole number" if is_integer else "a number"
    if type_info.ge is not None and type_info.le is not None:
        return f"Enter {noun} from {type_info.ge:,.10g} to {type_info.le:,.10g}"
    return f"Enter {noun} {' and '.join(f'{words} {bound:,.10g}' for words, _, bound in bounds)}".rstrip()
