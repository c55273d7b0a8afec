"""The JSON schema of a pydantic class, with the limits that pydantic checks but does not write."""

import functools
import inspect
import re
from typing import Any

from stepgraph.runtime.sampling.grammars.formats import URL_AFTER_SCHEME, URL_SCHEME
from stepgraph.runtime.sampling.grammars.schema_document import Schema

_MAX_DECIMAL_PLACES = 8
_KEY_PATTERNS = {
    "int": "^(?:0|-?[1-9][0-9]*)$",
    "float": r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?$",
    "bool": "^(?:true|false)$",
}


def schema_of_class(model: Any) -> Any:
    parameter = inspect.signature(model.model_json_schema).parameters.get("schema_generator")
    if parameter is None:
        return model.model_json_schema()
    return model.model_json_schema(schema_generator=_narrowing(parameter.default))


@functools.cache
def _narrowing(base: Any) -> Any:
    class NarrowingGenerator(base):
        """Each method allows less than its base's does."""

        def decimal_schema(self, schema: Schema) -> Schema:
            written = super().decimal_schema(schema)
            numbers = [x for x in written.get("anyOf", ()) if x.get("type") == "number"]
            if not numbers:
                return written
            return {"allOf": [numbers[0], _digit_limits(schema)]}

        def dict_schema(self, schema: Schema) -> Schema:
            written = super().dict_schema(schema)
            key_type = schema.get("keys_schema", {}).get("type")
            if "patternProperties" in written:
                written["additionalProperties"] = False
            elif key_type in _KEY_PATTERNS:
                written["propertyNames"] = {"pattern": _KEY_PATTERNS[key_type]}
            return written

        def url_schema(self, schema: Schema) -> Schema:
            return _with_url_pattern(super().url_schema(schema), schema)

        def multi_host_url_schema(self, schema: Schema) -> Schema:
            return _with_url_pattern(super().multi_host_url_schema(schema), schema)

    return NarrowingGenerator


def _with_url_pattern(written: Schema, schema: Schema) -> Schema:
    schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ())) or URL_SCHEME
    written.pop("format", None)
    return written | {"pattern": f"^(?:{schemes}){URL_AFTER_SCHEME}$"}


def _digit_limits(schema: Schema) -> Schema:
    """A `Decimal`'s `max_digits` and `decimal_places`, as constraints on a JSON number."""
    digits: Any = schema.get("max_digits")
    places = schema.get("decimal_places")
    if digits is None and places is None:
        return {"exclusiveMinimum": -1e15, "exclusiveMaximum": 1e15}  # 1e999 would be infinity
    counts = [places] if places is not None else range(min(digits, _MAX_DECIMAL_PLACES) + 1)
    options = []
    for count in counts:
        option = {"multipleOf": float(f"1e-{min(count, _MAX_DECIMAL_PLACES)}")}
        if digits is not None:
            bound = 10 ** min(digits - count, 15)
            option |= {"exclusiveMinimum": -bound, "exclusiveMaximum": bound}
        options.append(option)
    return {"anyOf": options}
