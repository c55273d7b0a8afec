"""Rewriting the keywords of a schema that constrain an object's keys."""

import itertools
import json
import re
from typing import Any

from stepgraph.runtime.sampling.grammars.schema_document import (
    Schema,
    SchemaDocument,
    byte_matcher,
)

MAX_ALTERNATIVES = 1024
"""The size limit of a union that lists the subsets of some keys or items."""
_MAX_NAMED_KEYS = 64
"""More become a pattern: each optional property slows the masks of those before it."""
_ANNOTATIONS = frozenset({"$comment", "description", "title", "type"})
_REPEATED_CLASS = re.compile(r"\^(\[[^\]]+\]|\\[dws]|[\w.])([+*])\$")


def rewrite_property_names(schema: Schema, document: SchemaDocument) -> None:
    """Express `propertyNames`, which llguidance refuses, as `properties` and their patterns."""
    names = schema["propertyNames"]
    values = document.finite_values(names)
    if values is not None:
        allows = document.validator(names)
        _keep_only(schema, [x for x in values if isinstance(x, str) and allows(x)], document)
        del schema["propertyNames"]
        return

    target = document.target(names)
    if target is not names and not names.keys() <= _ANNOTATIONS | {"$ref"}:
        return
    target = {} if target is True else target
    if target.get("type", "string") != "string":
        return
    if target.keys() <= _ANNOTATIONS or _restrict_keys(schema, target, document):
        del schema["propertyNames"]


def _keep_only(schema: Schema, names: list[str], document: SchemaDocument) -> None:
    is_plain = schema.keys().isdisjoint(("properties", "patternProperties", "minProperties"))
    if is_plain and len(names) > _MAX_NAMED_KEYS:
        others = schema.get("additionalProperties", True)
        schema["patternProperties"] = {pattern_of(names): others}
    else:
        declared = schema.get("properties", {})
        kept = [name for name in declared if name in names]
        kept += [name for name in names if name not in declared]
        schema["properties"] = _value_schemas(schema, kept, document)
        schema.pop("patternProperties", None)
    schema["additionalProperties"] = False


def _value_schemas(schema: Schema, names: list[str], document: SchemaDocument) -> Schema:
    """What the value of each key must be."""
    declared = schema.get("properties", {})
    found = {name: [declared[name]] if name in declared else [] for name in names}
    for pattern, value in schema.get("patternProperties", {}).items():
        for name in filter(document.validator({"pattern": pattern}), names):
            found[name].append(value)
    for parts in found.values():
        if not parts:
            parts.append(schema.get("additionalProperties", True))
    return {
        name: parts[0] if len(parts) == 1 else {"allOf": parts} for name, parts in found.items()
    }


def _restrict_keys(schema: Schema, names: Schema, document: SchemaDocument) -> bool:
    """Allow only the keys that a pattern and a range of lengths allow. False if it cannot."""
    if not names.keys() <= _ANNOTATIONS | {"pattern", "minLength", "maxLength"}:
        return False
    declared = schema.get("properties", {})
    others = schema.get("additionalProperties", True)
    patterns = schema.get("patternProperties", {})
    if patterns and "pattern" in names:
        return False
    if not patterns and others is not False:
        if declared and others not in (True, {}):  # a pattern's schema would bind those too
            return False
        patterns = {names.get("pattern"): others}
    bounded = {_with_length(pattern, names): value for pattern, value in patterns.items()}
    if None in bounded:
        return False
    allows = document.validator(names)
    schema["properties"] = {name: allows(name) and value for name, value in declared.items()}
    schema["patternProperties"] = bounded
    schema["additionalProperties"] = False
    return True


def _with_length(pattern: str | None, names: Schema) -> str | None:
    if "minLength" not in names and "maxLength" not in names:
        return pattern
    shortest = names.get("minLength", 0)
    longest = names.get("maxLength", "")
    if pattern is None:
        return f"^(?s:.){{{shortest},{longest}}}$"
    repeated = _REPEATED_CLASS.fullmatch(pattern)
    if repeated is None:
        return None
    shortest = max(shortest, int(repeated[2] == "+"))
    return f"^{repeated[1]}{{{shortest},{longest}}}$"


def name_exhausted_patterns(
    schema: Schema, known_names: list[str], document: SchemaDocument
) -> None:
    """Replace each pattern that matches nothing but `known_names` with the keys that it matches.

    llguidance takes an object's named keys out of its patterns. If that leaves none, it still
    allows the comma before one, and the output can never be finished.
    """
    for pattern in list(schema["patternProperties"]):
        names = list(filter(document.validator({"pattern": pattern}), known_names))
        if _matches_other_keys(pattern, names):
            continue
        named = _value_schemas(schema, names, document)
        schema["properties"] = schema.get("properties", {}) | named
        del schema["patternProperties"][pattern]


def _matches_other_keys(pattern: str, names: list[str]) -> bool:
    closed = {
        "type": "object",
        "properties": dict.fromkeys(names, False),
        "patternProperties": {pattern: True},
        "additionalProperties": False,
    }
    matcher = byte_matcher(f"start: %json {json.dumps(closed)}")
    return bool(matcher.consume_tokens(list(b'{"')))


def count_only_declared_keys(schema: Schema) -> None:
    """Close an object that says nothing of other keys, if its optional ones must be counted."""
    declared = schema.get("properties", {}).keys()
    required = set(schema.get("required", ()))
    others = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
    is_counted = "maxProperties" in schema or schema["minProperties"] > len(required)
    if is_counted and required < declared and schema.keys().isdisjoint(others):
        schema["additionalProperties"] = False


def rewrite_property_counts(schema: Schema) -> None:
    """llguidance counts a repeated key twice, and does not count optional properties."""
    required = set(schema.get("required", ()))
    min_optional = schema.get("minProperties", 0) - len(required)
    if schema.get("additionalProperties") is not False or schema.get("patternProperties"):
        if min_optional > 1:
            raise ValueError(
                f"minProperties={schema['minProperties']} cannot be enforced on keys that are not "
                "listed, since one could repeat; name them in required or propertyNames"
            )
        return

    properties = schema.get("properties", {})
    optional = [name for name, value in properties.items() if name not in required]
    max_optional = schema.get("maxProperties", len(required) + len(optional)) - len(required)
    if max_optional >= len(optional):
        schema.pop("maxProperties", None)
    if min_optional <= 1 and (max_optional == 1 or max_optional >= len(optional)):
        return
    sizes = range(max(min_optional, 0), min(max_optional, len(optional)) + 1)
    subsets = itertools.chain.from_iterable(itertools.combinations(optional, n) for n in sizes)
    listed = list(itertools.islice(subsets, MAX_ALTERNATIVES + 1))
    if len(listed) > MAX_ALTERNATIVES:
        return
    schema.pop("minProperties", None)
    schema.pop("maxProperties", None)
    choices = [
        {"required": list(keys), "properties": {x: False for x in optional if x not in keys}}
        for keys in listed
    ]
    add_constraint(schema, {"anyOf": choices})


def add_constraint(schema: Schema, constraint: Schema) -> None:
    if schema.keys().isdisjoint(constraint):
        schema.update(constraint)
    else:
        schema["allOf"] = [*schema.get("allOf", ()), constraint]


def pattern_of(strings: list[Any]) -> str:
    """A pattern that matches `strings` and nothing else."""

    def escape(string: str) -> str:
        return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in string)

    escaped = map(escape, strings)
    return f"^(?:{'|'.join(escaped)})$"
