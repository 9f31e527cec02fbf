"""Grammars of JSON Schemas, against the jsonschema package, Python's `re` and pydantic."""

import ctypes
import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import random
import re
import subprocess
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from fata import _abi
from libfata import FataError, Tokenizer
from puppet import write_puppet
from pydantic import BaseModel, Field

jsonschema = pytest.importorskip("jsonschema")


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.fixture(scope="module")
def run(build_dir, tmp_path_factory):
    """Gives each schema's result, with the texts that it takes as `fitting`. The puppet's tokens
    straddle the syntax."""
    puppet = write_puppet(tmp_path_factory.mktemp("puppet"), "", {})

    def run(schemas, texts=(), replies=20, tokenizer=puppet, max_tokens=600):
        lines = [line for schema in schemas for line in [dumps(schema), *("=" + t for t in texts)]]
        command = build_dir / "draw_replies", tokenizer, str(replies), str(max_tokens)
        output = subprocess.check_output(command, input="\n".join([*lines, ""]).encode())
        answers = map(json.loads, output.splitlines())
        return [
            next(answers) | {"fitting": [text for text in texts if next(answers).get("fits")]}
            for _ in schemas
        ]

    return run


def is_valid(schema, text):
    return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def check_exact(run, schemas, texts):
    """Just the valid texts fit, and random replies are valid."""
    for schema, result in zip(schemas, run(schemas, texts), strict=True):
        expected = [text for text in texts if is_valid(schema, text)]
        assert result["fitting"] == expected, (schema, result["error"])
        assert result["accepted"] == (not result["error"]), schema
        assert [text for text in result.get("replies", []) if not is_valid(schema, text)] == []


def draw_pattern(draw, depth=2):
    atoms = ["a", "b", "é", '"', ".", "[ab]", "[^a]", r"\d", r"\S", "[é-ü1]"]
    parts = []
    for _ in range(draw.randint(1, 3)):
        if depth and draw.random() < 0.15:
            parts.append(f"(?{draw.choice('=!')}{draw_pattern(draw, 0)}{draw.choice(['', '$'])})")
        atom = draw.choice(atoms)
        if depth and draw.random() < 0.3:
            atom = f"({draw_pattern(draw, depth - 1)}|{draw_pattern(draw, depth - 1)})"
        parts.append(atom + draw.choice(["", "", "*", "+", "?", "{2}", "{1,2}", "*?"]))
    return "".join(parts)


def test_patterns_and_lengths_take_what_python_does(run):
    draw = random.Random(0)
    schemas = [
        {
            "type": "string",
            "pattern": draw.choice(["", "^"]) + draw_pattern(draw) + draw.choice(["", "$"]),
        }
        | draw.choice([{}, {"minLength": 2}, {"maxLength": 3}, {"minLength": 3, "maxLength": 3}])
        for _ in range(80)
    ]
    words = (word for n in range(4) for word in itertools.product('abé"1', repeat=n))
    check_exact(run, schemas, [dumps("".join(word)) for word in words])


def test_bounds_and_steps_take_just_their_numbers(run):
    draw = random.Random(0)
    schemas = []
    for _ in range(80):
        low = draw.randint(-500, 400) / draw.choice([1, 4, 100])
        schema = {"type": draw.choice(["number", "integer"])}
        schema[draw.choice(["minimum", "exclusiveMinimum"])] = low
        schema[draw.choice(["maximum", "exclusiveMaximum"])] = low + draw.choice([0, 0.25, 3, 120])
        schemas.append(schema | draw.choice([{}, {"multipleOf": draw.choice([0.25, 1.5, 7, 100])}]))
    texts = [str(n) for n in range(-130, 131)] + [str(n / 4) for n in range(-41, 41, 2)]
    check_exact(run, schemas, texts)


def test_numbers_are_decimal_and_stay_within_bounds_as_doubles(run):
    texts = ["0.07", "19.99", "0.075", "0.99999999999999999", "0.9999999999999", str(2**63 - 1)]
    cents, below, wide = run(
        [{"multipleOf": 0.01, "maximum": 20}, {"exclusiveMaximum": 1}, {"minimum": 2**63 - 1}],
        texts,
    )
    assert cents["fitting"] == texts[:2]
    assert below["fitting"] == [texts[0], texts[2], texts[4]]
    assert wide["fitting"] == texts[5:]


def test_unique_items_take_just_the_lists_without_repeats(run):
    items = [{"type": "string"}, {"type": "integer"}, {"enum": ["a", "", 1, 12, 1.0]}]
    items += [{"type": "integer", "minimum": 0, "maximum": 2}, {"type": "string", "pattern": "^a"}]
    sizes = [{}, {"minItems": 2}, {"maxItems": 2}]
    schemas = [{"items": i, "uniqueItems": True} | size for i in items for size in sizes]
    lists = (v for n in range(4) for v in itertools.product(["a", "", "ab", 0, 1, 12], repeat=n))
    check_exact(run, schemas, [*map(dumps, lists), '["a", "\\u0061"]'])
    many = [{"items": {"enum": list(range(12))}, "uniqueItems": True} | size for size in sizes]
    check_exact(run, many, ["[0]", "[0, 11]", "[1, 1]", "[1, 2, 3]", "[1, 2, 2]"])


def draw_schema(draw, depth):
    def part():
        return draw_schema(draw, depth - 1)

    def keys():
        return draw.sample("abc", draw.randint(1, 2))

    types = ["object", "array", "string", "integer", "number", "boolean", "null"]
    leaves = [
        lambda: {"type": draw.sample(types, draw.randint(1, 3))},
        lambda: {"enum": draw.sample([1, 2.5, "a", "ab", None, True, [1], {"a": 1}], 3)},
        lambda: {draw.choice(["minimum", "exclusiveMaximum", "multipleOf"]): draw.randint(1, 3)},
        lambda: {draw.choice(["min", "max"]) + draw.choice(["Length", "Items", "Properties"]): 1},
        lambda: {"pattern": draw.choice(["^a", r"^\w+$", "b$"])},
        lambda: {"required": keys()},
        lambda: {"dependentRequired": {"a": keys()}},
        lambda: {"additionalProperties": False},
    ]
    branches = [
        lambda: {"properties": {key: part() for key in keys()}},
        lambda: {"properties": {key: part() for key in keys()}, "required": keys()},
        lambda: {"patternProperties": {"^a": part(), r"^\w$": part()}},
        lambda: {draw.choice(["items", "additionalProperties", "propertyNames", "not"]): part()},
        lambda: {"prefixItems": [part(), part()]},
        lambda: {"items": {"$ref": "#"}},
        lambda: {draw.choice(["anyOf", "oneOf", "oneOf", "allOf"]): [part(), part()]},
        lambda: {"if": part(), "then": part(), "else": part()},
    ]
    schema = {}
    for _ in range(draw.randint(1, 2)):
        schema |= draw.choice(leaves + 2 * branches if depth else leaves)()
    return schema


def test_replies_fit_random_combinations_of_keywords(run):
    draw = random.Random(0)
    schemas = [draw_schema(draw, 3) for _ in range(500)]
    schemas.append({"type": "integer", "minimum": 0, "maximum": 1, "not": {"const": 1}})
    results = run(schemas, replies=8, max_tokens=200)
    assert sum(result["accepted"] for result in results) > 400
    for schema, result in zip(schemas, results, strict=True):
        assert result["accepted"] == (not result["error"]), (schema, result["error"])
        assert [text for text in result["replies"] if not is_valid(schema, text)] == [], schema


def test_one_of_takes_the_values_of_exactly_one_branch(run):
    pair = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    schemas = [
        pair | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        pair | {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
        pair | {"minProperties": 1, "maxProperties": 1},
        {"type": "integer", "oneOf": [{"minimum": 2}, {"maximum": 4}]},
        {"type": "string", "oneOf": [{"pattern": "a"}, {"pattern": "b"}]},
    ]
    values = [{}, {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, 1, 2, 4, 5, "a", "b", "ab", "c"]
    check_exact(run, schemas, list(map(dumps, values)))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(gt=0, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None" = None


ORDINARY = {
    datetime.datetime: "2024-02-29T23:59:01.5+01:00",
    datetime.date: "2000-02-29",
    datetime.time: "07:00:00Z",
    datetime.timedelta: "P3DT4H",
    uuid.UUID: str(uuid.UUID(int=7)),
    pydantic.UUID4: str(uuid.UUID(int=7, version=4)),
    pydantic.AnyUrl: "https://example.org:8080/a%20b?c=d#e",
    ipaddress.IPv4Address: "192.168.0.255",
    ipaddress.IPv6Address: "fe80::1",
    pydantic.IPvAnyAddress: "::1",
    re.Pattern: r"^(a|b)+\d{2}[a-z]*$",
    decimal.Decimal: "-1.50",
    Annotated[float, Field(ge=0, lt=1)]: 0.25,
    Annotated[str, Field(pattern=r"^\p{Lu}\w+$", max_length=9)]: "Étude",
    tuple[int, str, bool]: [1, "a", True],
    set[str]: ["b", "a"],
    set[Colour]: ["blue", "red"],
    dict[Colour, int]: {"blue": 1},
    dict[str, list[float]]: {"a": [1e-07]},
    Dog: {"kind": "dog", "friend": {"kind": "cat", "lives": 9}},
}


def test_pydantic_reads_the_replies_to_its_own_schemas(run):
    for kind, value in ORDINARY.items():
        adapter = pydantic.TypeAdapter(kind)
        (result,) = run([adapter.json_schema()], [dumps(value)], replies=50)
        assert (result["error"], len(result["fitting"])) == ("", 1), kind
        assert result["replies"], kind
        for text in result["replies"]:
            # These schemas allow more than Python's types hold.
            if kind in (datetime.timedelta, decimal.Decimal, pydantic.AnyUrl):
                assert is_valid(adapter.json_schema(), text)
            else:
                adapter.validate_json(text)


def test_a_format_and_a_pattern_with_lookaheads_both_hold(run):
    """As zod describes an address."""
    pattern = r"^(?!\.)(?!.*\.\.)[\w.+]+@([a-z]+\.)+org$"
    texts = list(map(dumps, ["a.b@c.org", "a..b@c.org", "a@b.com", "a.@c.org"]))
    (result,) = run([{"type": "string", "format": "email", "pattern": pattern}], texts)
    assert result["fitting"] == texts[:1]


def test_a_recursive_union_goes_to_any_depth(run):
    """Until an object's last key, each level may be any of the four."""
    names, own = ["add", "sub", "mul", "div"], {"$ref": "#"}
    branches = [
        {"properties": {"left": own, "right": own, name: True}, "required": ["left", name]}
        for name in names
    ]
    text = "1"
    for level in range(3000):
        text = f'{{"left": {text}, "right": 2, "{names[level % 4]}": null}}'
    schema = {"anyOf": [*branches, {"type": "integer"}]}
    assert run([schema], [text, text[:-1], text + "}"], replies=0)[0]["fitting"] == [text]


def test_long_lists_outlast_the_cache_of_states(run):
    """Each item makes new states, so the cache is emptied many times under the four replies."""
    item = {"type": "integer", "minimum": 0, "maximum": 999}
    schema = {"items": item, "minItems": 3000, "maxItems": 3001}
    (result,) = run([schema], replies=4, max_tokens=100000)
    assert [is_valid(schema, text) for text in result["replies"]] == [True] * 4


def test_masks_of_a_real_vocabulary_follow_patterns(run, smollm2):
    """Here whole groups of tokens are allowed at once."""
    patterns = ["^[a-z]+$", "^[a-zA-Z ]{3,12}$", "^[^e]*$", "^.{2}x", r"^\w+\.\w+$"]
    schemas = [{"type": "string", "pattern": p, "maxLength": 20} for p in patterns]
    texts = list(map(dumps, ["international", "Hello world", "index.html", "a" * 21, "naïf 日本"]))
    results = run(schemas, texts, replies=100, tokenizer=smollm2)
    for schema, result in zip(schemas, results, strict=True):
        assert result["fitting"] == [text for text in texts if is_valid(schema, text)]
        assert [is_valid(schema, text) for text in result["replies"]] == [True] * 100


def test_an_enum_takes_values_that_begin_alike(run):
    values = [1, 12, 123, 13, "", "a", "ab", "abc", "b", "é", "è", [1], [1, 2]]
    texts = list(map(dumps, [*values, 2, 124, "ac", "ê", [2]]))
    check_exact(run, [{"enum": values + values}, {"enum": values[::2]}], texts)


def test_equal_grammars_are_one_and_bad_rules_are_refused(library):
    def compile_rules(*rules):
        grammar, array = ctypes.c_void_p(), (_abi.Rule * len(rules))(*rules)
        tokenizer.call("fata_grammar_from_rules", array, len(rules), 1, ctypes.byref(grammar))
        library.dll.fata_grammar_free(grammar)
        return grammar.value

    def schema(text):
        return _abi.Rule(_abi.RuleKind.SCHEMA, text=text, length=len(text))

    with Tokenizer(library, "random:qwen3-8b") as tokenizer:
        first, other, again = (compile_rules(schema(t)) for t in [b"{}", b'{"const": 1}', b"{}"])
        assert first == again != other
        for rule, cause in [
            (_abi.Rule(_abi.RuleKind.PAIR, first=2), "rule 1 refers to a rule that does not exist"),
            (_abi.Rule(_abi.RuleKind.EITHER, first=1), "leads back to itself"),
            (_abi.Rule(_abi.RuleKind.LITERAL, length=1), "no text"),
            (schema(b"{"), "schema: invalid JSON"),
            (schema(b'{"const": NaN}'), "not finite"),
            (schema(b'{"const": -%d}' % 10**30), "exceeds 64 bits"),
        ]:
            with pytest.raises(FataError, match=cause):
                compile_rules(rule)


def test_a_reference_starts_at_the_nearest_id(run):
    inner = {"items": {"$ref": "#/$defs/a%20b"}, "$defs": {"a b": {"const": 1}}}
    schemas = [
        {"items": inner | own, "$defs": {"a b": {"const": 2}}}
        for own in ({}, {"$id": "https://example.org/inner"})
    ]
    check_exact(run, schemas, ["[[1]]", "[[2]]"])


def test_a_class_takes_no_character_that_python_refuses(run):
    classes = [r"\w", r"\W", r"\d", r"\D", r"\s", r"\S"]
    pairs = itertools.product(["", "^"], classes, classes)
    schemas = [{"type": "string", "pattern": f"^[{''.join(parts)}]$"} for parts in pairs]
    texts = list(map(dumps, "a1 -é日\x1c\x85\xa0\u0663\u0915\u2028\ufeff"))
    for schema, result in zip(schemas, run(schemas, texts, replies=0), strict=True):
        assert [text for text in result["fitting"] if not is_valid(schema, text)] == [], schema
        assert ('"a"' in result["fitting"]) == is_valid(schema, '"a"'), schema
