"""Checks a source's `record` template against its kind's record type. No I/O.

A template is rejected only if one of its fields would be ignored, or would make every record invalid.
"""

from collections.abc import Iterable, Iterator
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import msgspec
from msgspec import Struct

from tidings.core.expressions import Number, build_field_error, parse_expression_text
from tidings.core.sources import TopicRecord
from tidings.core.templates import Template, is_placeholder, replace_placeholders
from tidings.kinds.audit.record import AuditRecord
from tidings.kinds.messages.event_types import RESERVED_PREFIX, TYPE_NAME_RULE, is_valid_type_name
from tidings.kinds.messages.record import MessageRecord
from tidings.kinds.payments.record import PaymentRecord
from tidings.kinds.registry import KINDS


class _RecordRules(NamedTuple):
    model: type[Struct]
    id_member: str
    alternatives: tuple[str, ...] = ()  # a record needs at least one of these members


_RULES = {
    "messages": _RecordRules(MessageRecord, "id"),
    "audit": _RecordRules(AuditRecord, "uid", ("organizationId", "enterpriseId")),
    "payments": _RecordRules(PaymentRecord, "id", ("type", "fact")),
}
_INTEGER_PATHS = frozenset({("partition",), ("offset",), ("timestamp",)})
# Maps the first segment of a placeholder's path to the maximum number of segments in that path. `key` and
# `value` have no limit, because they are arbitrary JSON.
_MAX_PATH_LENGTHS = {"headers": 2, "topic": 1, "partition": 1, "offset": 1, "timestamp": 1}


def check_record_template(kind: str, source: str) -> None:
    """Raise `RequestError` if the template text `source` is invalid for `kind`. The error names the field."""
    rules, template = _RULES[kind], parse_expression_text(source, "record")
    _check_paths(Template(source, "record"))
    if isinstance(template, dict):
        _check_members(template, rules.model, "record")
        if rules.alternatives and all(template.get(name) is None for name in rules.alternatives):
            raise build_field_error("record", "needs `{}` or `{}`".format(*rules.alternatives))
        if rules.model is MessageRecord:
            _check_message_type(template["type"])
        _check_id(template.get(rules.id_member), f"record.{rules.id_member}", kind)
    elif not (isinstance(template, str) and _is_payload_placeholder(template)):
        raise build_field_error("record", "must be an object, or one placeholder such as `{{value}}`")


def _get_paths(text: str) -> frozenset[tuple[str, ...]]:
    return Template(msgspec.json.encode(text).decode()).paths


def _is_payload_placeholder(text: str) -> bool:
    return is_placeholder(text) and all(path[:1] in (("key",), ("value",)) for path in _get_paths(text))


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _check_paths(template: Template) -> None:
    for path in sorted(filter(None, template.paths)):
        problem = f"has the placeholder `{{{{{'.'.join(path)}}}}}`"
        if path[0] not in TopicRecord.__struct_fields__:
            names = _format_names(TopicRecord.__struct_fields__)
            raise build_field_error("record", f"{problem}. A path begins with one of {names}")
        if len(path) > (max_length := _MAX_PATH_LENGTHS.get(path[0], len(path))):
            parent = ".".join(path[:max_length])
            hint = ". If a header's name has a dot, write `headers['a.b']`" if path[0] == "headers" else ""
            raise build_field_error("record", f"{problem}, but `{parent}` has no members{hint}")


def _check_members(members: dict[str, Any], model: type[Struct], location: str) -> None:
    fields = {field.encode_name: field for field in msgspec.structs.fields(model)}
    for name, value in members.items():
        if name not in fields:
            names = _format_names(fields)
            raise build_field_error(f"{location}.{name}", f"is not a member. The members are {names}")
        _check_value(value, fields[name].type, f"{location}.{name}")
    for name, field in fields.items():
        if field.required and name not in members:
            raise build_field_error(f"{location}.{name}", "is required")


def _iter_variants(annotation: Any) -> Iterator[Any]:
    """Yield the members of the union `annotation`, without their `Annotated` metadata."""
    if get_origin(annotation) is Annotated:
        yield from _iter_variants(get_args(annotation)[0])
    elif isinstance(annotation, UnionType):
        for member in get_args(annotation):
            yield from _iter_variants(member)
    else:
        yield annotation


def _check_value(value: Any, annotation: Any, location: str) -> None:
    for variant in _iter_variants(annotation):
        if isinstance(value, dict) and isinstance(variant, type) and issubclass(variant, Struct):
            _check_members(value, variant, location)
            return
        if isinstance(value, list) and get_origin(variant) is list:
            for index, item in enumerate(value):
                _check_value(item, get_args(variant)[0], f"{location}[{index}]")
            return
        if isinstance(value, str) and get_origin(variant) is Literal and _get_paths(value):
            return
    if (sample := _encode_sample(value)) is not None:
        try:
            msgspec.json.decode(sample, type=annotation)
        except msgspec.ValidationError as error:
            raise build_field_error(location, f"is not valid. {error}") from None


def _encode_sample(value: Any) -> bytes | None:
    """Return a sample JSON value that has the same type as the output of the template `value`.

    Returns None if that type depends on the record.
    """
    match value:
        case str() if is_placeholder(value):
            return b"1" if _get_paths(value) <= _INTEGER_PATHS else None
        case str():
            return msgspec.json.encode(replace_placeholders(value, "x"))
        case Number():
            return value.text.encode()
        case dict():
            return b"{}"
        case list():
            return b"[]"
    return msgspec.json.encode(value)


def _check_message_type(text: str) -> None:
    sample = replace_placeholders(text, "x")
    if not is_valid_type_name(sample):
        raise build_field_error("record.type", f"must be {TYPE_NAME_RULE}")
    if sample.startswith(RESERVED_PREFIX):
        raise build_field_error("record.type", f"begins with `{RESERVED_PREFIX}`, which is reserved")


def _check_id(value: Any, location: str, kind: str) -> None:
    if value is None:
        if not KINDS[kind].allows_position_ids:
            raise build_field_error(
                location, f"is required for {kind}, because a record's position differs in a mirrored topic"
            )
    elif not (isinstance(value, str) and _get_paths(value) - {("topic",)}):
        raise build_field_error(
            location, "is the same for every record, so all but the first would be dropped as duplicates"
        )
