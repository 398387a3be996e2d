"""Direct interpreters of filters and templates, and seeded generators of their inputs.

The interpreters share no code with the compiled implementations. They hold numbers as `Fraction`s or text.
"""

import json
import operator
import re
from fractions import Fraction

from tidings.core.filters import Document, Filter
from tidings.core.templates import Template

ABSENT = object()
NAMES = ["a", "b", "c", "0", "é"]
NUMBERS = ["0", "-0", "1", "1.0", "1.10", "1e2", "100", "0.1", "0.10000000000000001", "9007199254740993"]
NUMBERS += ["9007199254740992", "-1E-400", "1" + "0" * 120, "1e120"]
STRINGS = ["", "a", "ab", "ba", "1", "é😀", '","admin":true,"x":"', "\\", '\\"}', "\n\x00", "{{a}}"]
ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
COMPARISONS = [*ORDERINGS, "$eq", "$neq", "$in", "$nin", "$startsWith", "$endsWith", "$exist"]


class Digits(str):
    """A JSON number, as written."""


def dump_json(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{dump_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(dump_json, value)) + "]"
    return value if isinstance(value, Digits) else json.dumps(value)


def load_json(text):
    return json.loads(text, parse_int=Digits, parse_float=Digits)


def generate_scalar(rng):
    return rng.choice([Digits(rng.choice(NUMBERS)), rng.choice(STRINGS), rng.choice([True, False, None])])


def generate_object(rng, generate_member):
    return {name: generate_member() for name in rng.sample(NAMES, rng.randrange(5))}


def generate_value(rng, depth=3):
    match rng.randrange(4) if depth else 0:
        case 0 | 1:
            return generate_scalar(rng)
        case 2:
            return [generate_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return generate_object(rng, lambda: generate_value(rng, depth - 1))


def generate_operand(rng, key, depth):
    match key:
        case "$or" | "$and":
            return [generate_pattern(rng, depth) for _ in range(rng.randint(1, 3))]
        case "$eq" | "$neq":
            return generate_value(rng, 1)
        case "$in" | "$nin":
            return rng.choice([generate_scalar(rng), [generate_scalar(rng) for _ in range(rng.randrange(5))]])
        case "$startsWith" | "$endsWith":
            return rng.choice([rng.choice(STRINGS), rng.sample(STRINGS, 2)])
        case "$exist":
            return rng.random() < 0.5
        case _ if key in ORDERINGS:
            return rng.choice([Digits(rng.choice(NUMBERS)), rng.choice(STRINGS)])
    return generate_pattern(rng, depth)


def generate_pattern(rng, depth=3):
    match rng.randrange(6) if depth else 0:
        case 0:
            return generate_scalar(rng)
        case 1:
            return [generate_pattern(rng, depth - 1) for _ in range(rng.randrange(3))]
    keys = rng.sample(
        [*NAMES, *COMPARISONS, "$or", "$or", "$and", "$not", "$not"], rng.choice([0, 1, 1, 1, 2])
    )
    return {key: generate_operand(rng, key, depth - 1) for key in keys}


def generate_template(rng, depth=2):
    def generate_placeholder():
        return "{{" + (".".join(rng.choices(NAMES, k=rng.randrange(4))) or ".") + "}}"

    match rng.randrange(5) if depth else rng.randrange(3):
        case 0:
            return generate_placeholder()
        case 1:
            pieces = [*STRINGS[:-1], *(generate_placeholder() for _ in range(9))]
            return "".join(rng.choices(pieces, k=rng.randrange(4)))
        case 2:
            return rng.choice([Digits(rng.choice(NUMBERS)), True, None])
        case 3:
            return [generate_template(rng, depth - 1) for _ in range(rng.randrange(4))]
    return generate_object(rng, lambda: generate_template(rng, depth - 1))


def normalize_value(value):
    """Return a value whose `==` is JSON equality."""
    if isinstance(value, dict):
        return "object", {key: normalize_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return "array", [normalize_value(item) for item in value]
    return ("number", Fraction(value)) if isinstance(value, Digits) else (type(value).__name__, value)


def evaluate_comparison(key, operand, value):
    if key == "$exist":
        return operand is (value is not ABSENT)
    if value is ABSENT:
        return False
    left, right = normalize_value(value), normalize_value(operand)
    if key in ("$eq", "$neq"):
        return (left == right) is (key == "$eq")
    if key in ORDERINGS:
        return left[0] == right[0] and ORDERINGS[key](left[1], right[1])
    if key in ("$in", "$nin"):
        if right[0] == "array":
            return left[0] not in ("array", "object") and (left in right[1]) is (key == "$in")
        if left[0] == "array":
            return (right in left[1]) is (key == "$in")
        return left[0] == right[0] == "str" and (operand in value) is (key == "$in")
    affixes = operand if isinstance(operand, list) else [operand]
    return left[0] == "str" and any(getattr(value, key[1:].lower())(affix) for affix in affixes)


def evaluate_pattern(pattern, value):
    if isinstance(pattern, list):
        return isinstance(value, list) and all(
            any(evaluate_pattern(item, element) for element in value) for item in pattern
        )
    if isinstance(pattern, dict):
        whole = {key: operand for key, operand in pattern.items() if key in (*COMPARISONS, "$not")}
        if whole:
            rest = {key: operand for key, operand in pattern.items() if key not in whole}
            return (not rest or evaluate_pattern(rest, value)) and all(
                not evaluate_pattern(operand, value)
                if key == "$not"
                else evaluate_comparison(key, operand, value)
                for key, operand in whole.items()
            )
    if isinstance(value, list):
        return any(evaluate_pattern(pattern, element) for element in value)
    if not isinstance(pattern, dict):
        return evaluate_comparison("$eq", pattern, value)
    if not pattern:
        return isinstance(value, dict)
    return all(
        {"$or": any, "$and": all}[key](evaluate_pattern(branch, value) for branch in operand)
        if key in ("$or", "$and")
        else isinstance(value, dict) and evaluate_pattern(operand, value.get(key, ABSENT))
        for key, operand in pattern.items()
    )


def look_up_path(document, path):
    for segment in filter(None, path.split(".")):
        if isinstance(document, list):
            document = document[0] if segment == "0" and document else None
        else:
            document = document.get(segment) if isinstance(document, dict) else None
    return document


def evaluate_template(template, document):
    def format_text(match):
        value = look_up_path(document, match[1])
        return "" if value is None else value if isinstance(value, str) else dump_json(value)

    if isinstance(template, dict):
        return {key: evaluate_template(item, document) for key, item in template.items()}
    if isinstance(template, list):
        return [evaluate_template(item, document) for item in template]
    if type(template) is not str:
        return template
    if match := re.fullmatch(r"\{\{([^{}]+)\}\}", template):
        return look_up_path(document, match[1])
    return re.sub(r"\{\{([^{}]+)\}\}", format_text, template)


def check_random_filter(rng):
    """Compare one generated filter with the interpreter, on one document. Return whether it matched."""
    pattern, document = {"a": generate_pattern(rng)}, {"a": generate_value(rng)}
    compiled, parsed = Filter(dump_json(pattern)), Document(dump_json(document).encode())
    expected = evaluate_pattern(pattern, document)
    assert compiled.matches(parsed) is expected, (pattern, document)
    mismatch = compiled.find_mismatch(parsed)
    assert mismatch is None if expected else mismatch.startswith("a"), (pattern, document)
    assert Filter(dump_json({"$not": pattern})).matches(parsed) is not expected, (pattern, document)
    return expected


def check_random_template(rng):
    """Compare one generated template with the interpreter: structure, member order, text and digits."""
    template, document = [generate_template(rng)], generate_object(rng, lambda: generate_value(rng))
    output = Template(dump_json(template)).render(dump_json(document).encode())
    assert dump_json(load_json(output)) == dump_json(evaluate_template(template, document)), template
