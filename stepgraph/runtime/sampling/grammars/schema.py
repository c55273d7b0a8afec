"""From a JSON schema to one that llguidance accepts, and enforces without a dead end.

Each rewrite keeps the set of valid values or narrows it, so the output is valid under the
original. A keyword that has no such rewrite stays, and llguidance refuses it by name.
"""

import itertools
import json
import math
import re
from typing import Any

from stepgraph.config import checks
from stepgraph.runtime.sampling.grammars.formats import (
    FORMAT_PATTERNS,
    NATIVE_FORMATS,
    UNSUPPORTED_FORMATS,
)
from stepgraph.runtime.sampling.grammars.schema_document import Schema, SchemaDocument
from stepgraph.runtime.sampling.grammars.schema_objects import (
    MAX_ALTERNATIVES,
    add_constraint,
    count_only_declared_keys,
    name_exhausted_patterns,
    pattern_of,
    rewrite_property_counts,
    rewrite_property_names,
)
from stepgraph.runtime.sampling.grammars.schema_unions import tags_to_require

MAX_SCHEMA_DEPTH = 100
MAX_PROPERTIES = 10_000
"""llguidance recurses over an object's properties, and 30,000 overflow its stack."""

_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,32}"
"""Enough to indent. With no bound, a model can fill its whole output with it."""
_ONE_LINE = {
    "whitespace_pattern": None,
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_SHORT_ESCAPES = 'nrbtf\\"'
"""Without \\uXXXX, which llguidance lets a key use to repeat another one with any value."""
_CONTROL_CHARACTER = re.compile(r"(?<!\\)\\u00(?:[01].|7f)")
"""As `json.dumps` writes one. A constant that holds one needs \\uXXXX after all."""
_ANNOTATIONS = ("contentSchema", "default", "deprecated", "discriminator", "examples")
"""llguidance refuses some of these, at least beside recursion, and others may hold infinity."""
_DECIMAL_LOOKAHEAD = "^(?!^[-+.]*$)"
"""Some versions of pydantic allow a `Decimal` as a number, or as a string with this lookahead."""
_LARGEST_ENUM = 5000
_LARGEST_EXACT_INTEGER = 2**53
_LARGEST_BOUND = 10**18


def schema_to_lark(
    text: str, disable_any_whitespace: bool, disable_additional_properties: bool
) -> str:
    schema = parse_json(text)
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        checks.refuse("a schema", "a JSON object", schema)
    options = {"whitespace_pattern": _WHITESPACE}
    if not _CONTROL_CHARACTER.search(json.dumps(schema)):
        options["json_allowed_escapes"] = _SHORT_ESCAPES
    try:
        schema["x-guidance"] = options | schema.get("x-guidance", {})
        if disable_any_whitespace:
            schema["x-guidance"] |= _ONE_LINE
        _rewrite(SchemaDocument(schema), disable_additional_properties)
    except (AttributeError, OverflowError, TypeError) as error:
        raise ValueError(f"a keyword has a value of the wrong type ({error})") from None
    return f"start: %json {json.dumps(schema, allow_nan=False)}"


def parse_json(text: str) -> Any:
    parsed = json.loads(text.removeprefix("\ufeff"))
    level = [parsed]
    for _ in range(MAX_SCHEMA_DEPTH):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                next_level += value.values()
            elif isinstance(value, list):
                next_level += value
        level = next_level
    if level:
        raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    return parsed


def _rewrite(document: SchemaDocument, closes_objects: bool) -> None:
    document.define_targets()
    subschemas = document.subschemas
    # Branches must be disjoint as the user wrote them, so this comes before any change.
    unions = [(x, tags_to_require(x, document)) for x in subschemas if "oneOf" in x]
    for schema in subschemas:
        _rewrite_scalars(schema)
    before = json.dumps(document.root) if unions else None
    for schema in subschemas:
        if closes_objects and ("properties" in schema or "patternProperties" in schema):
            schema.setdefault("additionalProperties", False)
        if "propertyNames" in schema:
            rewrite_property_names(schema, document)
        if "minProperties" in schema or "maxProperties" in schema:
            count_only_declared_keys(schema)
        if schema.get("uniqueItems") is not None:
            _rewrite_unique_items(schema, document)
    for _, tags in unions:
        for schema, tag in tags or ():
            if tag not in schema.setdefault("required", []):
                schema["required"].append(tag)
    if any(tags is None for _, tags in unions) and json.dumps(document.root) != before:
        # llguidance might find narrowed branches disjoint, where the user's are not.
        raise ValueError("a value could match two branches of a oneOf; use anyOf if it may")
    for schema, tags in unions:
        if tags is not None:
            add_constraint(schema, {"anyOf": schema.pop("oneOf")})

    known_names = _known_names(subschemas)
    if len(known_names) > MAX_PROPERTIES:
        raise ValueError(f"it names {len(known_names)} properties; the limit is {MAX_PROPERTIES}")
    for schema in subschemas:
        if schema.get("patternProperties"):
            name_exhausted_patterns(schema, known_names, document)
        if "minProperties" in schema or "maxProperties" in schema:
            rewrite_property_counts(schema)
        _rewrite_large_enum(schema)


def _known_names(subschemas: list[Schema]) -> list[str]:
    """Of the whole document, since `allOf` and `$ref` can bring any of them to an object."""
    names = []
    for schema in subschemas:
        names += schema.get("properties", ())
        if isinstance(schema.get("required"), list):
            names += schema["required"]
    return list(dict.fromkeys(names))


def _rewrite_scalars(schema: Schema) -> None:
    for keyword in _ANNOTATIONS:
        schema.pop(keyword, None)
    branches = [x for x in schema.get("anyOf", ()) if isinstance(x, dict)]
    if any(branch.get("type") == "number" for branch in branches):
        for branch in branches:
            if str(branch.get("pattern")).startswith(_DECIMAL_LOOKAHEAD):
                schema["anyOf"].remove(branch)
    name = schema.get("format")
    if isinstance(name, str) and name not in NATIVE_FORMATS | UNSUPPORTED_FORMATS:
        del schema["format"]  # in JSON Schema, an unknown format is only an annotation
        if name in FORMAT_PATTERNS:
            add_constraint(schema, {"pattern": FORMAT_PATTERNS[name]})
    _rewrite_bound(schema, "minimum", "exclusiveMinimum", outwards=-1)
    _rewrite_bound(schema, "maximum", "exclusiveMaximum", outwards=1)
    _check_constants(schema)


def _rewrite_bound(schema: Schema, inclusive: str, exclusive: str, outwards: int) -> None:
    """Move a bound inwards where llguidance would let a number past it, or refuse it."""
    if schema.get(exclusive) is True and inclusive in schema:  # as draft 4 writes it
        schema[exclusive] = schema.pop(inclusive)
    for keyword in (inclusive, exclusive):
        bound = schema.get(keyword, 0)
        if bound * outwards == math.inf:
            del schema[keyword]
        elif bound * outwards > _LARGEST_BOUND and schema.get("type") != "integer":
            schema[keyword] = outwards * _LARGEST_BOUND
        elif abs(bound) >= _LARGEST_EXACT_INTEGER:  # it is read as a double
            schema[keyword] = int(math.nextafter(bound, -outwards * math.inf))

    # llguidance allows an exclusive integer bound itself if the other bound is less than 1 away.
    bound = schema.get(exclusive)
    if bound is None or isinstance(bound, bool) or schema.get("type") == "integer":
        return
    if bound % 1 == 0 and bound * outwards <= 0:
        del schema[exclusive]
        step = 1e-14 * max(1, abs(bound))
        add_constraint(schema, {inclusive: bound - outwards * step})


def _check_constants(schema: Schema) -> None:
    for value in [schema.get("const"), *schema.get("enum", ())]:
        if isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER:
            raise ValueError(f"the constant {value} is past 2^53, and would be rounded")


def _rewrite_unique_items(schema: Schema, document: SchemaDocument) -> None:
    """List the arrays without repeats: in any order if they are few, and else in one order."""
    unique = schema.pop("uniqueItems")
    max_items = schema.get("maxItems", math.inf)
    if not unique or max_items <= 1:
        return
    items = schema.get("items")
    values = None if "prefixItems" in schema else document.finite_values(items)
    if values is not None:
        values = list(filter(document.validator(items), values))
        sizes = range(schema.get("minItems", 0), min(max_items, len(values)) + 1)
        for arrange in (itertools.permutations, itertools.combinations):
            arrays = (list(x) for size in sizes for x in arrange(values, size))
            listed: list[Any] = list(itertools.islice(arrays, MAX_ALTERNATIVES + 1))
            if len(listed) <= MAX_ALTERNATIVES:
                schema["items"] = True  # or llguidance would check each listed item again
                add_constraint(schema, {"enum": listed})
                return
    raise ValueError(
        "uniqueItems, which pydantic writes for a set, can be enforced only on items of a few "
        "listed values; use a list, and drop repeats afterwards"
    )


def _rewrite_large_enum(schema: Schema) -> None:
    """llguidance limits a schema's size, and a pattern counts as one node."""
    values = schema.get("enum", ())
    if len(values) > _LARGEST_ENUM and all(isinstance(value, str) for value in values):
        del schema["enum"]
        add_constraint(schema, {"type": "string", "pattern": pattern_of(values)})
