"""Mutated filters, templates and documents. A source is either refused with `RequestError`, or it works."""

import msgspec

from tests.support import expression_oracles as oracles
from tidings.core.errors import RequestError
from tidings.core.filters import Document, Filter
from tidings.core.templates import Template

TOKENS = [*"{}[]\",:\\.' 0-e$\x00é\ud800", "{{", "}}", "{{.}}", "[0]", "['a']", "null", "NaN", "$$", '"$or":']
TOKENS += ["\\ud800", "\\u0000", "\\u007b", "e" + "9" * 30, "e-" + "9" * 30, "9" * 5000, "[" * 70, "[]", "{}"]


def mutate_text(rng, text):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 0, 1, 3])
        text = text[:start] + rng.choice(["", text[rng.randrange(start + 1) : start], *TOKENS]) + text[end:]
    return text


def generate_document(rng):
    """Return a mutated document if it is still JSON, and otherwise the original."""
    text = oracles.dump_json({"a": oracles.generate_value(rng), "b": oracles.generate_value(rng)})
    try:
        mutated = mutate_text(rng, text).encode()
        msgspec.json.decode(mutated, type=msgspec.Raw)
    except msgspec.DecodeError, UnicodeError:
        return text.encode()
    return mutated


def check_mutated_filter(rng):
    source = oracles.dump_json({"a": oracles.generate_pattern(rng)})
    document = Document(generate_document(rng))
    for candidate in source, mutate_text(rng, source):
        try:
            compiled = Filter(candidate)
        except RequestError as error:
            assert candidate is not source and error.message.encode().startswith(b"`filter"), candidate
            return "refused"
        assert compiled.matches(document) is (compiled.find_mismatch(document) is None), candidate
    return "accepted"


def check_mutated_template(rng):
    source = mutate_text(rng, oracles.dump_json([oracles.generate_template(rng)]))
    try:
        compiled = Template(source)
    except RequestError as error:
        assert error.message.encode().startswith(b"`template"), source
        return "refused"
    output = oracles.load_json(compiled.render(generate_document(rng)))
    assert has_same_structure(oracles.load_json(source), output), source
    return "accepted"


def has_same_structure(template, output):
    """Return True if `output` differs from `template` only in strings that have a placeholder."""
    if isinstance(template, dict):
        return list(output) == list(template) and all(
            map(has_same_structure, template.values(), output.values(), strict=True)
        )
    if isinstance(template, list):
        return len(output) == len(template) and all(map(has_same_structure, template, output, strict=True))
    if type(template) is str and "{{" in template:
        return type(output) is str or (template.startswith("{{") and template.endswith("}}"))
    return type(output) is type(template) and output == template
