import json
import random

import pytest

from tests.fuzz.mutation import check_mutated_template
from tests.support.expression_oracles import check_random_template
from tidings.core.errors import RequestError
from tidings.core.templates import MAX_OUTPUT_BYTES, OutputLimitError, Template

DOCUMENT = (
    rb'{"id":"e1","data":{"total":1.10,"big":1e400,"tags":["x", {"y":null}],"a.b":true,"s":"\"\u00e9"}}'
)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('{"z": "{{data.total}}", "a": [1.50, 1E2, -0]}', b'{"z":1.10,"a":[1.50,1E2,-0]}'),
        ('"{{data.total}} and {{ data.big }}"', b'"1.10 and 1e400"'),
        ('"{{.}}"', DOCUMENT),
        ('["{{data.none}}","<{{data.none}}>","{{id.x}}","{{data.tags.2}}"]', b'[null,"<>",null,null]'),
        ("""["{{data.tags.0}}","{{data.tags[1]}}","{{data['a.b']}}"]""", b'["x",{"y":null},true]'),
        ('"<{{data.s}}{{data.tags}}>"', rb'"<\"\u00e9[\"x\", {\"y\":null}]>"'),
        ('"{{{id}}}"', b'"{e1}"'),
        ("{}", b"{}"),
    ],
)
def test_a_template_copies_members_exactly(source, expected):
    assert Template(source).render(DOCUMENT) == expected


@pytest.mark.parametrize("text", ['","admin":true,"x":"', "\\", "{{id}}", "\n\x00\u2028"])
def test_input_text_stays_inside_its_string(text):
    template = Template('{"text":"<{{data}}>","whole":"{{data}}"}')
    output = template.render(json.dumps({"id": "e1", "data": text}).encode())
    assert json.loads(output) == {"text": f"<{text}>", "whole": text}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1", "`template` must be an object, an array or a string"),
        ('{"{{id}}":1}', "`template.{{id}}` has a placeholder in its member name"),
        ('{"a":["x {{id"]}', "`template.a[0]` has an invalid placeholder at `{{id`"),
        ('{"a":"{{#if id}}"}', "`template.a` has an invalid placeholder"),
        ('{"a":"{{id|upper}}"}', "`template.a` has an invalid placeholder"),
        ('{"a":"{{data..x}}"}', "`template.a` has an invalid placeholder"),
        ('{"a":"{{}}"}', "`template.a` has an invalid placeholder"),
        ('"{{' + ".".join("a" * 17) + '}}"', "a path of more than 16 members"),
        ("[" * 17 + "]" * 17, "the limit is 16 levels"),
        (json.dumps("{{id}}" * 257), "more than 256 placeholders"),
    ],
    ids=lambda text: text[:30],
)
def test_an_invalid_template_is_refused_with_its_member(source, message):
    with pytest.raises(RequestError) as error:
        Template(source)
    assert message in error.value.message


def test_the_output_size_is_limited():
    document = json.dumps("x" * (MAX_OUTPUT_BYTES // 2 - 1)).encode()
    assert len(Template('"{{.}}{{.}}"').render(document)) == MAX_OUTPUT_BYTES
    with pytest.raises(OutputLimitError):
        Template('"{{.}}{{.}}!"').render(document)


def test_a_member_is_included_by_its_own_placeholder_or_an_ancestors():
    sources = [
        '"{{.}}"',
        '"{{metadata}}"',
        '"uid {{metadata.uid}}"',
        '"{{metadata.uid.x}}"',
        '"{{uid}}"',
        "{}",
    ]
    included = [source for source in sources if Template(source).includes_member(("metadata", "uid"))]
    assert included == sources[:3]


def test_generated_templates_agree_with_the_interpreter():
    rng = random.Random(1)
    for _ in range(2000):
        check_random_template(rng)


def test_a_mutated_template_is_refused_or_keeps_its_structure():
    rng = random.Random(2)
    assert {check_mutated_template(rng) for _ in range(2000)} == {"accepted", "refused"}
