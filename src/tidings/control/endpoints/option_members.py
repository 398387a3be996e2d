"""Adds the fields of `EndpointOptions` to request and response models."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, cast, get_args, get_origin

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from tidings.core.endpoint_options import OptionField

Usage = Literal["create", "edit", "response"]


def add_option_members[Model: type[Struct]](
    options: Iterable[OptionField], usage: Usage, *, after: str
) -> Callable[[Model], Model]:
    """Return a class decorator that inserts a member for each of `options` after the field named `after`.

    `usage` determines how the members are declared:
    - `create`: an omitted member has the option's default.
    - `edit`: an omitted member is UNSET.
    - `response`: each member is required and has no constraints.

    A JSON option is declared as `Raw`. `EndpointOptions` stores it as text, so a request model converts
    `Raw` to text, and a response model converts text to `Raw`.

    The decorator rebuilds the model as a keyword-only Struct, and does not copy the model's methods.
    """
    options = list(options)
    option_members = [_define_member(option, usage) for option in options]
    json_option_names = [option.name for option in options if option.json_types]
    convert_value = _convert_to_raw if usage == "response" else _convert_to_text

    def convert_json_options(instance: Struct) -> None:
        for name in json_option_names:
            setattr(instance, name, convert_value(getattr(instance, name)))

    def rebuild_model(model: Model) -> Model:
        members: list[tuple[str, Any, Any]] = []
        for field in msgspec.structs.fields(model):
            if field.name in model.__annotations__:  # skip inherited fields
                default = msgspec.field(default=field.default, name=field.encode_name)
                members.append((field.name, field.type, default))
        index = [name for name, *_ in members].index(after) + 1
        members[index:index] = option_members
        rebuilt_model = msgspec.defstruct(
            model.__name__,
            members,
            bases=model.__bases__,
            module=model.__module__,
            namespace={"__doc__": model.__doc__, "__post_init__": convert_json_options},
            kw_only=True,
        )
        return cast(Model, rebuilt_model)

    return rebuild_model


def _convert_to_text(value: object) -> object:
    if not isinstance(value, Raw):
        return value
    text = msgspec.json.format(value, indent=-1).decode()
    return None if text == "null" else text


def _convert_to_raw(value: Raw | str | None) -> Raw | None:
    return Raw(value.encode()) if isinstance(value, str) else value


def _define_member(option: OptionField, usage: Usage) -> tuple[str, Any, Any]:
    """Return the member's name, annotation and default."""
    if option.json_types:
        description = get_args(get_args(option.annotation)[0])[1].description
        meta = Meta(description=description, extra_json_schema={"type": [*option.json_types, "null"]})
        default = {"create": None, "edit": UNSET, "response": msgspec.NODEFAULT}[usage]
        return option.name, Annotated[Raw, meta], default
    match usage:
        case "create":
            return option.name, option.annotation, option.default
        case "edit":
            return option.name, option.annotation | UnsetType, UNSET
        case "response":
            # Declare a `Literal` as `str`, so that a generated client accepts values added in later releases.
            value_type = str if get_origin(option.value_type) is Literal else option.value_type
            return option.name, value_type | None if option.default is None else value_type, msgspec.NODEFAULT
