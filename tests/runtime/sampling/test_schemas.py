"""Random outputs of JSON schemas, against jsonschema and pydantic."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.runtime.sampling.matchers import accepts, grammar_of, samples


class Tide(enum.StrEnum):
    EBB = "ebb"
    FLOOD = "flood"


class Ferry(BaseModel):
    kind: Literal["ferry"] = "ferry"
    decks: int = Field(1, ge=1, le=4)


class Barge(BaseModel):
    kind: Literal["barge", "lighter"]


class Tug(BaseModel):
    kind: Literal["tug"] = "tug"
    tows: Annotated["Ferry | Barge | Tug", Field(discriminator="kind")] | None = None


def validator_of(schema):
    validator = jsonschema.Draft202012Validator
    return validator(schema, format_checker=validator.FORMAT_CHECKER)


def assert_gives_valid_output(schema, count):
    texts = samples(grammar_of(json=schema), count)
    validator = validator_of(schema)
    for text in texts:
        assert validator.is_valid(json.loads(text)), (schema, text)
    return texts


SHORT_KEY = Annotated[str, Field(pattern="^[a-c]+$", max_length=2)]
FIELDS = {
    "literal keys": (dict[Literal["am", "pm"], bool], {"am": True, "pm": False}),
    "one literal key": (dict[Literal["am"], int], {"am": 1}),
    "enum keys": (dict[Tide, int], {"flood": 1}),
    "counted keys": (
        Annotated[dict[Literal["a", "b", "c", "d"], bool], Field(min_length=2, max_length=3)],
        {"b": True, "d": True},
    ),
    "many literal keys": (dict[Literal[*(f"k.{n}" for n in range(500))], bool], {"k.499": True}),
    "integer keys": (dict[int, bool], {"-12": True}),
    "date keys": (dict[datetime.date, bool], {"2024-02-29": True}),
    "constrained keys": (dict[SHORT_KEY, bool], {"ab": True}),
    "keys of some length": (dict[Annotated[str, Field(min_length=2)], bool], {"xyz": True}),
    "any values": (dict[str, Any], {"a": [None]}),
    "a set": (set[Tide], ["flood", "ebb"]),
    "a larger set": (frozenset[Annotated[int, Field(gt=0, le=10)]], [1, 5, 8]),
    "a tuple": (tuple[int, Literal["x"], bool], [1, "x", True]),
    "a tagged union": (Annotated[Ferry | Barge, Field(discriminator="kind")], {"kind": "ferry"}),
    "a recursive union": (Tug, {"kind": "tug", "tows": {"kind": "tug", "tows": None}}),
    "a decimal": (decimal.Decimal, 1.25),
    "money": (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2, ge=0)], 999.95),
    "digits": (Annotated[decimal.Decimal, Field(max_digits=3)], 1.25),
    "a fraction": (fractions.Fraction, "1/3"),
    "int64": (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 2**62),
    "an infinite default": (Annotated[float, Field(float("inf"), gt=0)], 0.5),
    "a deprecated field": (Annotated[int, Field(deprecated=True)], 1),
    "a date": (datetime.date, "2000-02-29"),
    "a time": (datetime.time, "23:59:59Z"),
    "a moment": (pydantic.AwareDatetime, "2031-12-31T00:00:00.5+01:00"),
    "a duration": (datetime.timedelta, "P3DT4H"),
    "a uuid": (uuid.UUID, str(uuid.UUID(int=5))),
    "a uuid4": (pydantic.UUID4, str(uuid.UUID(int=5, version=4))),
    "a path": (pathlib.Path, "/a b"),
    "bytes": (bytes, "abc"),
    "base64": (pydantic.Base64Bytes, "YQ=="),
    "a secret": (pydantic.SecretStr, "abc"),
    "a web address": (pydantic.HttpUrl, "https://a-b.example.org:8080/x/y?z=1#top"),
    "any address": (pydantic.AnyUrl, "s3://bucket/key"),
    "an IP address": (pydantic.IPvAnyAddress, "fe80::1"),
    "an IP interface": (pydantic.IPvAnyInterface, "10.1.2.3/8"),
    "an IPv4 network": (ipaddress.IPv4Network, "10.1.128.0/17"),
    "an IPv6 network": (ipaddress.IPv6Network, "2001:db8::/32"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("annotation", "example"), FIELDS.values(), ids=FIELDS)
def test_the_forms_that_pydantic_writes(annotation, example):
    closed = pydantic.ConfigDict(extra="forbid")
    model = pydantic.create_model("Model", __config__=closed, value=(annotation, ...))
    schema = model.model_json_schema()
    assert assert_gives_valid_output(schema, 5)
    grammar = grammar_of(json=model)
    assert accepts(grammar, json.dumps({"value": example}))
    texts = samples(grammar, 15)
    assert texts
    for text in texts:
        model.model_validate_json(text)
        validator_of(schema).validate(json.loads(text))


BOOLEAN = {"type": "boolean"}
CLOSED = {"type": "object", "additionalProperties": False}
SCHEMAS = {
    "a pattern with only a required key": (
        CLOSED | {"required": ["x"], "patternProperties": {"^x$": BOOLEAN}},
        {"x": True},
    ),
    "a pattern with only declared keys": (
        CLOSED | {"properties": {"x": {}, "y": {}}, "patternProperties": {"^[xy]$": BOOLEAN}},
        {"x": True, "y": False},
    ),
    "a pattern whose key is required elsewhere": (
        {"allOf": [CLOSED | {"patternProperties": {"^x$": BOOLEAN}}, {"required": ["x"]}]},
        {"x": True},
    ),
    "a pattern with other keys": (
        CLOSED | {"required": ["x"], "patternProperties": {"^x": BOOLEAN}},
        {"x": True, "xy": False},
    ),
    "string names": ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}),
    "names by pattern": (
        {
            "type": "object",
            "properties": {"A": {}, "b": {}},
            "propertyNames": {"pattern": "^[a-z]$"},
        },
        {"b": 1, "c": 2},
    ),
    "names that a closed object lacks": (
        CLOSED | {"properties": {"a": BOOLEAN, "b": {}}, "propertyNames": {"enum": ["a", "c"]}},
        {"a": True},
    ),
    "at least two declared keys": (
        {"type": "object", "properties": dict.fromkeys("abc", BOOLEAN), "minProperties": 2},
        {"a": True, "c": False},
    ),
    "labelled constants": ({"oneOf": [{"const": n, "title": str(n)} for n in range(900)]}, 899),
    "3,000 labels": ({"enum": [f"topic {n}" for n in range(3000)]}, "topic 2999"),
    "30,000 labels": ({"type": "string", "enum": [f"é.{n}" for n in range(30000)]}, "é.29999"),
    "a format of its own": ({"type": "string", "format": "call-sign", "maxLength": 3}, "abc"),
    "a control character": ({"const": "a\x01"}, "a\x01"),
    "keys named as keywords": (
        CLOSED | {"properties": {"format": {"const": {"default": 1}}, "default": BOOLEAN}},
        {"format": {"default": 1}, "default": True},
    ),
    "a decimal with a lookahead": (
        {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*\.?\d*$"}]},
        1.5,
    ),
    "a reference into a rewritten keyword": (
        CLOSED
        | {
            "properties": {
                "a": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
                "b": {"$ref": "#/properties/a/items"},
            }
        },
        {"a": [2, 1], "b": 2},
    ),
    "definitions elsewhere": (
        {"$ref": "#/components/a~1b", "components": {"a/b": {"type": "string", "format": "uuid4"}}},
        str(uuid.UUID(int=5, version=4)),
    ),
}


@pytest.mark.parametrize(("schema", "example"), SCHEMAS.values(), ids=SCHEMAS)
def test_a_rewritten_schema_gives_valid_output(schema, example):
    assert assert_gives_valid_output(schema, 20)
    assert accepts(grammar_of(json=schema), json.dumps(example, ensure_ascii=False))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"properties": {"a": BOOLEAN}}, r'{"a": true, "\u0061": 5}'),
        ({"patternProperties": {"^a": BOOLEAN}}, r'{"\u0061b": 5}'),
        ({"type": "string", "format": "date"}, '"2023-02-29"'),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0"),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, "-0"),
        ({"type": "number", "minimum": 0, "maximum": 3.4e38}, "4" + "0" * 38),
        ({"type": "integer", "maximum": 2**63 - 1}, str(2**63)),
        ({"type": "integer", "maximum": 2**53 + 3}, str(2**53 + 4)),
    ],
    ids=range(8),
)
def test_an_invalid_value_that_is_rarely_sampled_cannot_be_written(schema, text):
    assert not validator_of(schema).is_valid(json.loads(text))
    assert not accepts(grammar_of(json=schema), text)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, "use a list"),
        ({"type": "object", "minProperties": 2}, "minProperties=2 cannot be enforced"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "two branches of a oneOf"),
        ({"propertyNames": {"not": {"const": "a"}}}, "propertyNames"),
        ({"not": BOOLEAN}, '"not"'),
        ({"const": 2**53 + 1}, "would be rounded"),
        ({"required": [f"k{n}" for n in range(30000)]}, "the limit is 10000"),
        (
            {
                "$ref": "#/$defs/0",
                "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2000)},
            },
            "1000 levels",
        ),
        ({"properties": 5}, "wrong type"),
        ({"type": "string", "format": "regex"}, "format: regex"),
    ],
    ids=range(10),
)
def test_what_cannot_be_enforced_is_refused(schema, message):
    with pytest.raises(ValueError, match=message):
        grammar_of(json=schema)


KEYS = ["a", "b", "ab", "é"]
PATTERNS = ["^a$", "^(a|b)$", "^a", "b$", "^[ab]{1,2}$", ".*", "^[^a]+$", "^a|b$"]
CONSTANTS = [0, 1, 1.5, -2, True, None, "a", "b", "", '"', [1], {"a": 1}]
NUMBERS = [-100, -7, -1.5, -0.25, 0, 0.05, 0.5, 1, 2, 9.75, 10, 99, 1000]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def some(values, max_count):
        return rng.sample(values, rng.randint(1, max_count))

    keywords = {
        "number": {
            "minimum": lambda: rng.choice(NUMBERS),
            "maximum": lambda: rng.choice(NUMBERS),
            "exclusiveMinimum": lambda: rng.choice(NUMBERS),
            "exclusiveMaximum": lambda: rng.choice(NUMBERS),
        },
        "integer": {
            "minimum": lambda: rng.choice(NUMBERS),
            "maximum": lambda: rng.choice(NUMBERS),
            "multipleOf": lambda: rng.choice([2, 7]),
        },
        "string": {
            "minLength": lambda: rng.randint(0, 2),
            "maxLength": lambda: rng.randint(1, 12),
            "pattern": lambda: rng.choice(PATTERNS),
            "format": lambda: rng.choice(["date", "ipv4", "path"]),
        },
        "boolean": {},
        "array": {
            "items": inner,
            "prefixItems": lambda: [inner()],
            "minItems": lambda: rng.randint(0, 2),
            "maxItems": lambda: rng.randint(0, 3),
            "uniqueItems": lambda: True,
        },
        "object": {
            "properties": lambda: {key: inner() for key in some(KEYS, 3)},
            "required": lambda: some(KEYS, 2),
            "additionalProperties": lambda: rng.choice([False, False, inner()]),
            "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
            "propertyNames": lambda: rng.choice(
                [{"enum": some(KEYS, 4)}, {"pattern": rng.choice(PATTERNS)}, {"maxLength": 1}]
            ),
            rng.choice(["minProperties", "maxProperties"]): lambda: rng.randint(1, 3),
        },
    }
    kinds = ["number", "integer", "string", "boolean", "enum", "false"]
    if depth > 0:
        kinds += ["array", "object", "object", "union"] * 2 * depth
    kind = rng.choice(kinds)
    if kind == "false":
        return rng.choice([False, {}])
    if kind == "enum":
        return {"enum": some(CONSTANTS, 4)}
    if kind == "union":
        return {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]}
    chosen = [name for name in keywords[kind] if rng.random() < 0.4]
    return {"type": kind} | {name: keywords[kind][name]() for name in chosen}


@pytest.mark.parametrize("seed", range(2))
def test_a_random_schema_is_refused_or_gives_valid_output(seed):
    rng = random.Random(seed)
    accepted = 0
    for _ in range(100):
        schema = random_schema(rng, 2) or {}
        try:
            grammar_of(json=schema)
        except ValueError:
            continue
        accepted += bool(assert_gives_valid_output(schema, 6))
    assert accepted > 40
