"""Reading a JSON schema: its subschemas, its references, and what values they allow."""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_REFERENCE_DEPTH = 1000
"""In subschemas. At about twice this, llguidance overflows 8 MiB of stack."""

_HOLD_SCHEMAS = (
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "oneOf",
    "prefixItems",
    "propertyNames",
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DEFINITION = re.compile(r"#(?:/(?:\$defs|definitions)(?:/[^/]*)?)?")
_LARGEST_RANGE = 1024


class SchemaDocument:
    """Owns a parsed schema, and answers questions about its subschemas."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._has_one_base = True
        self.subschemas = list(self._walk())
        # An inner `$id` changes what the references below it mean.
        self._has_one_base = not any("$id" in x or "id" in x for x in self.subschemas[1:])

    def define_targets(self) -> None:
        """Give each subschema that a `$ref` points into a definition, which no rewrite moves."""
        names: dict[int, str] = {}
        for schema in self.subschemas:
            target = self._referenced(schema)
            if target is None or _DEFINITION.fullmatch(schema["$ref"]):
                continue
            definitions = self.root.setdefault("$defs", {})
            if id(target) not in names:
                numbered = (f"target{n}" for n in itertools.count(len(definitions)))
                names[id(target)] = next(name for name in numbered if name not in definitions)
                definitions[names[id(target)]] = target
            schema["$ref"] = f"#/$defs/{names[id(target)]}"

    def target(self, schema: Any) -> Any:
        """Follow `$ref`s to the end. The result allows every value that `schema` allows."""
        seen = set()
        while isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            referenced = self._referenced(schema)
            if referenced is None:
                break
            schema = referenced
        return schema

    def alternatives(self, schema: Any) -> list[Any]:
        """Flatten unions into subschemas that together allow every value that `schema` allows."""
        found = []
        seen = set()
        pending = [schema]
        while pending:
            current = self.target(pending.pop())
            if id(current) in seen:
                continue
            seen.add(id(current))
            branches = None
            if isinstance(current, dict) and current.keys().isdisjoint(("properties", "enum")):
                branches = current.get("anyOf") or current.get("oneOf")
            if isinstance(branches, list):
                pending += reversed(branches)
            else:
                found.append(current)
        return found

    def finite_values(self, schema: Any) -> list[Any] | None:
        """A superset of the values that `schema` allows. None if they cannot be listed."""
        values: dict[Any, Any] = {}
        for alternative in self.alternatives(schema):
            listed = _listed_values(alternative)
            if listed is None:
                return None
            for value in listed:
                values.setdefault(json_identity(value), value)
        return list(values.values())

    def validator(self, schema: Any) -> Callable[[Any], bool]:
        """Whether llguidance allows a value under a subschema."""
        definitions = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        array = definitions | {"type": "array", "items": schema}  # satisfiable, if only when empty
        matcher = byte_matcher(f"start: %json {json.dumps(array)}")
        if matcher.is_error():
            raise ValueError(matcher.get_error())

        def allows(value: Any) -> bool:
            text = json.dumps([value], ensure_ascii=False).encode()
            return bool(matcher.deep_copy().consume_tokens(list(text)))

        return allows

    def _referenced(self, schema: Schema) -> Any:
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not self._has_one_base:
            return None
        base, *steps = unquote(reference).split("/")
        found: Any = self.root if base == "#" else None
        for step in steps:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            if not isinstance(found, dict):
                return None
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        return found

    def _walk(self) -> Iterator[Schema]:
        """Depth first, and definitions where they are first used, as llguidance goes."""
        seen = set()
        pending: list[tuple[Any, int]] = [(self.root, 0)]
        while pending:
            schema, depth = pending.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            if depth > MAX_REFERENCE_DEPTH:
                raise ValueError(f"its references go more than {MAX_REFERENCE_DEPTH} levels deep")
            seen.add(id(schema))
            yield schema
            inner = [self._referenced(schema)]
            for keyword in _HOLD_SCHEMAS:
                held = schema.get(keyword)
                inner += held if isinstance(held, list) else [held]
            for keyword in _HOLD_NAMED_SCHEMAS:
                if isinstance(schema.get(keyword), dict):
                    inner += schema[keyword].values()
            pending += [(subschema, depth + 1) for subschema in reversed(inner)]


def json_identity(value: Any) -> Any:
    """Equal for values that JSON Schema calls equal: 1 is 1.0, but not True."""
    if isinstance(value, dict):
        return frozenset((key, json_identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("array", *map(json_identity, value))
    return ("boolean", value) if isinstance(value, bool) else value


def byte_matcher(lark: str) -> Any:
    """A matcher whose tokens are bytes."""
    import llguidance

    limits = llguidance.LLParserLimits(verbose_errors=False, initial_lexer_fuel=10**8)
    return llguidance.LLMatcher(_byte_tokenizer(), lark, log_level=0, limits=limits)


@functools.cache
def _byte_tokenizer() -> Any:
    import llguidance

    return llguidance.LLTokenizer("byte")


def _listed_values(schema: Any) -> list[Any] | None:
    if not isinstance(schema, dict):
        return [] if schema is False else None
    if "const" in schema:
        return [schema["const"]]
    if isinstance(schema.get("enum"), list):
        return schema["enum"]
    if schema.get("type") == "boolean":
        return [False, True]
    if schema.get("type") == "null":
        return [None]
    low: Any = schema.get("minimum", schema.get("exclusiveMinimum"))
    high: Any = schema.get("maximum", schema.get("exclusiveMaximum"))
    bounded = isinstance(low, int | float) and isinstance(high, int | float)
    if schema.get("type") == "integer" and bounded and high - low <= _LARGEST_RANGE:
        return list(range(math.ceil(low), math.floor(high) + 1))
    return None
