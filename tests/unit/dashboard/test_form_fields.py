"""A form accepts numbers as people type them, and names an invalid field in plain words."""

from typing import Annotated, Literal

import pytest
from msgspec import Meta, Struct

from tidings.control.models import Name, Time
from tidings.dashboard.forms import FieldError, get_invalid_field, parse_fields


class Limits(Struct, rename="camel"):
    max_events: Annotated[int, Meta(ge=1, le=1000)]


class Form(Struct, rename="camel"):
    name: Name
    rate_limit: Annotated[float, Meta(gt=0)] | None = None
    delays: Annotated[tuple[Annotated[float, Meta(ge=1, le=60)], ...], Meta(max_length=2)] = ()
    states: Annotated[list[Literal["dead", "expired"]], Meta(min_length=1)] | None = None
    since: Time | None = None
    batch: Limits | None = None


@pytest.mark.parametrize(("text", "expected"), [(".5", 0.5), ("5.", 5), ("+05", 5), ("1e2", 100)])
def test_a_number_need_not_have_json_syntax(text, expected):
    assert parse_fields(Form, {"name": "a", "rateLimit": text}).rate_limit == expected


def test_numbers_are_read_inside_lists_and_structs_but_not_in_text():
    form = parse_fields(Form, {"name": ".5", "delays": ["01", "2."], "batch": {"maxEvents": "010"}})
    assert (form.name, form.delays, form.batch) == (".5", (1, 2), Limits(10))


@pytest.mark.parametrize(
    ("values", "field_name", "expected"),
    [
        ({"name": ""}, "name", "Enter some text other than spaces"),
        ({"name": "a" * 256}, "name", "Enter at most 255 characters"),
        ({"name": "a\0"}, "name", "Remove its control characters"),
        ({"rateLimit": "0"}, "rate_limit", "Enter a number above 0"),
        ({"rateLimit": "fast"}, "rate_limit", "Enter a number above 0"),
        ({"delays": ["1", "61"]}, "delays", "Enter a number from 1 to 60"),
        ({"delays": ["1"] * 3}, "delays", "Enter at most 2 items"),
        ({"states": []}, "states", "Choose at least one"),
        ({"states": ["lost"]}, "states", "Choose one of dead, expired"),
        ({"since": "noon"}, "since", "Enter a date and a time"),
        ({"batch": {"maxEvents": "1.5"}}, "batch", "Enter a whole number from 1 to 1,000 for max events"),
        ({"batch": {}}, "batch", "Enter a value for max events"),
    ],
)
def test_an_error_names_its_field_and_the_correction(values, field_name, expected):
    with pytest.raises(FieldError) as raised:
        parse_fields(Form, {"name": "a"} | values)
    assert get_invalid_field(raised.value) == field_name
    assert raised.value.message == f"Invalid {field_name.replace('_', ' ')}. {expected}."
