import json
import random

import pytest

from tests.fuzz.mutation import check_mutated_filter
from tests.support.expression_oracles import check_random_filter
from tidings.core.errors import RequestError
from tidings.core.filter_operators import MAX_STEPS, StepLimitError
from tidings.core.filters import Document, Filter

MISSING = None


def matches(pattern, value):
    document = "{}" if value is MISSING else f'{{"a":{value}}}'
    return Filter(f'{{"a":{pattern}}}').matches(Document(document.encode()))


@pytest.mark.parametrize(
    ("pattern", "matching", "failing"),
    [
        ("1", ["1", "1.0", "10e-1", "[2,1]", "[[1]]"], ["true", '"1"', "[]", "{}", MISSING]),
        ("true", ["true"], ["1"]),
        ("null", ["null"], ["false", "0", MISSING]),
        ("9007199254740993", ["9007199254740993.0"], ["9007199254740992"]),
        ("0.1", ["0.10"], ["0.10000000000000001"]),
        ('["x","y"]', ['["y","z","x"]'], ['["x"]', '"x"']),
        ('{"sku":"x","n":2}', ['[{"sku":"x","n":2}]'], ['[{"sku":"x","n":1},{"sku":"y","n":2}]']),
        ('{"$eq":[1,{"b":2}]}', ['[1.0,{"b":2}]'], ['[true,{"b":2}]', '[1,{"b":2,"c":3}]', '[1,{"c":2}]']),
        ('{"$neq":1}', ["2", "null", "true", "[1]"], ["1", MISSING]),
        ('{"$gt":1,"$lte":3}', ["3", "1.000000000000000000000000000000001"], ["1", '"2"', "[2]", MISSING]),
        ('{"$gt":1e1000}', ["9" * 5000, "1e" + "9" * 30], ["1e-" + "9" * 30, "0e" + "9" * 30, "1e1000"]),
        ('{"$gte":"2026-01"}', ['"2026-02"'], ['"2025"', "2027"]),
        ('{"$in":["usd",1]}', ['"usd"', "1.0"], ['"us"', "true", '["usd"]', MISSING]),
        ('{"$nin":["usd",1]}', ['"eur"', "true", "null"], ['"usd"', "1", MISSING]),
        ('{"$in":"ex"}', ['"text"', '["ex"]'], ['["text"]', "1"]),
        ('{"$nin":"ex"}', ['"other"', '["text"]'], ['"text"', "1"]),
        ('{"$startsWith":["x","y"],"$endsWith":"z"}', ['"yz"'], ['"zz"', '"xy"', "1"]),
        ('{"$exist":true}', ["null"], [MISSING]),
        ('{"$exist":false}', [MISSING], ["null"]),
        ('{"$or":[{"$exist":false},1]}', [MISSING, "1"], ["2"]),
        ('{"$or":[1,2],"$gt":1}', ["2"], ["1", "3"]),
        ('{"$or":[{"b":1}],"c":1}', ['{"b":1,"c":1}'], ['{"b":1}', '{"c":1}']),
        ('{"$and":[{"$gt":1},{"$lt":3}]}', ["2", "[0,2]"], ["3", "[0,4]"]),
        ('{"$not":"x"}', ['"y"', '["y"]', MISSING], ['"x"', '["y","x"]']),
        ('{"$$ref":1}', ['{"$ref":1}'], ['{"ref":1}', '{"$$ref":1}']),
    ],
)
def test_a_pattern_matches_the_documented_values(pattern, matching, failing):
    assert [value for value in matching + failing if matches(pattern, value)] == matching


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("[]", "`filter` must be an object"),
        ('{"data":NaN}', "`filter` is not JSON"),
        ('{"data":1,"data":2}', "`filter` has `data` twice"),
        ('{"data":1e1000001}', "exponent exceeds"),
        ('{"data":{"$exists":true}}', "`filter.data.$exists` is not an operator"),
        ('{"data":{"$exist":1}}', "`filter.data.$exist` must be true or false"),
        ('{"$or":[{"data":{"$gt":null}}]}', "`filter.$or[0].data.$gt` must be a number or a string"),
        ('{"$or":[]}', "`filter.$or` must be an array"),
        ('{"data":{"$in":[[1]]}}', "`filter.data.$in` must be a scalar or"),
        ('{"data":{"$endsWith":[1]}}', "`filter.data.$endsWith` must be a string"),
        ('{"$not":{"topic":"x"}}', "`filter.$not.topic` is not a top-level member. Those are `type`, `data`"),
        ('{"data":' * 17 + "1" + "}" * 17, "the limit is 16 levels"),
        (json.dumps({"data": "x" * 32768}), "limit of 32 KiB"),
        (json.dumps({"data": list(range(257))}), "more than 256 conditions"),
    ],
    ids=lambda text: text[:30],
)
def test_an_invalid_filter_is_refused_with_its_member(source, message):
    with pytest.raises(RequestError) as error:
        Filter(source, root_members=("type", "data"))
    assert message in error.value.message


def test_a_filter_at_the_limits_is_accepted():
    deepest = '{"data":' * 16 + "1" + "}" * 16
    assert Filter(deepest).matches(Document(deepest.encode()))
    assert matches(json.dumps({"$in": list(range(4000))}), "3999")


@pytest.mark.parametrize(
    ("pattern", "value"),
    [
        (1, [0] * (MAX_STEPS + 1)),
        ({"$or": [{"b": index} for index in range(200)]}, [{}] * 200),
        ({"$or": [{"$in": f"x{index}"} for index in range(200)]}, "x" * 200_000),
        ([{"$startsWith": [f"y{index}" for index in range(2000)]}], ["x"] * 30),
        ([{"$eq": [0] * 1000}], [[0] * 999 + [1]] * 60),
    ],
    ids=["elements", "branches", "substrings", "prefixes", "equality"],
)
def test_work_that_grows_with_the_input_is_limited(pattern, value):
    with pytest.raises(StepLimitError):
        matches(json.dumps(pattern), json.dumps(value))


def test_the_mismatch_is_the_first_failing_condition():
    compiled = Filter('{"data":{"total":{"$gte":100,"$lt":200},"tags":"x"},"$or":[{"type":"a"}]}')
    mismatches = {
        b'{"data":{"total":200}}': "data.total.$lt",
        b'{"data":{}}': "data.total",
        b'{"data":{"total":100,"tags":["y"]}}': "data.tags",
        b'{"data":{"total":100,"tags":["x"]}}': "$or",
        b'{"data":{"total":100,"tags":["x"]},"type":"a"}': None,
    }
    assert {text: compiled.find_mismatch(Document(text)) for text in mismatches} == mismatches


def test_generated_filters_agree_with_the_interpreter():
    rng = random.Random(1)
    match_count = sum(check_random_filter(rng) for _ in range(3000))
    assert 300 < match_count < 2700


def test_a_mutated_filter_is_refused_or_works():
    rng = random.Random(2)
    assert {check_mutated_filter(rng) for _ in range(1500)} == {"accepted", "refused"}
