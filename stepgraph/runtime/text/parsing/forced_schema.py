"""The JSON schema that makes a model call one of some tools."""

from typing import Any

from stepgraph.config import checks
from stepgraph.runtime.text.parsing.tools import Tool, ToolChoice
from stepgraph.sampling_params import SamplingParams

_HOLD_VALUES = ("const", "default", "enum", "examples")
_HOLD_NAMED_SCHEMAS = ("$defs", "definitions", "patternProperties", "properties")
_ADD_PROPERTIES = ("$ref", "allOf", "anyOf", "oneOf")


def tools_to_force(params: SamplingParams, tools: list[Tool], choice: ToolChoice) -> list[Tool]:
    """Those that a forced call may go to, if the request allows one."""
    if not tools:
        raise ValueError("tool_choice forces a call, so it needs tools")
    if params.structured_outputs is not None:
        raise ValueError(
            "tool_choice forces a call, so it cannot go with response_format or structured_outputs"
        )
    if not params.detokenize:
        raise ValueError("tool_choice forces a call, so it needs detokenize=True")
    allowed = [tool for tool in tools if choice.name in (None, tool.name)]
    if not allowed:
        nearest = checks.nearest(choice.name, [tool.name for tool in tools])
        raise ValueError(f"tool_choice names {choice.name!r}, which is not in tools; {nearest}")
    return allowed


def calls_schema(tools: list[Tool], parallel: bool) -> dict[str, Any]:
    """A list of objects with "name" and then "arguments", which is what `ForcedCallReader` reads.

    A call to a single tool has its name too, or the model would not know which it is calling.
    """
    definitions = {}
    calls = []
    for index, tool in enumerate(tools):
        key = f"tool{index}"
        try:
            definitions[key] = _rebased(arguments_schema(tool), key)
        except RecursionError:
            raise ValueError(f"tools has {tool.name!r}, which is nested too deeply") from None
        properties = {"name": {"const": tool.name}, "arguments": {"$ref": f"#/$defs/{key}"}}
        calls.append(_closed_object(properties))
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if parallel else schema | {"maxItems": 1}


def _closed_object(properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def arguments_schema(tool: Tool) -> dict[str, Any]:
    if not tool.parameters:
        return _closed_object({})
    types = tool.parameters.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise ValueError(f"tools has {tool.name!r}, whose parameters are not of the type 'object'")
    # It is no longer a document of its own, which these would say.
    schema = {name: x for name, x in tool.parameters.items() if name not in ("$id", "$schema")}
    if _lists_all_parameters(schema):  # a function would fail on one that the model made up
        schema.setdefault("additionalProperties", False)
    return schema | {"type": "object"}


def _lists_all_parameters(schema: dict[str, Any]) -> bool:
    listed = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return False
    lists_required = all(isinstance(name, str) and name in listed for name in required)
    return lists_required and schema.keys().isdisjoint(_ADD_PROPERTIES)


def _rebased(schema: Any, key: str) -> Any:
    """A copy whose references hold once it is the definition `key` of another schema."""
    if isinstance(schema, list):
        return [_rebased(each, key) for each in schema]
    if not isinstance(schema, dict) or "$id" in schema:  # references below an $id start from it
        return schema
    rebased = dict(schema)
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and value.startswith("#"):
            is_pointer = value == "#" or value.startswith("#/")
            rebased[keyword] = f"#/$defs/{key}{value[1:]}" if is_pointer else f"#{key}.{value[1:]}"
        elif keyword == "$anchor":
            rebased[keyword] = f"{key}.{value}"
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            rebased[keyword] = {name: _rebased(each, key) for name, each in value.items()}
        elif keyword not in _HOLD_VALUES:
            rebased[keyword] = _rebased(value, key)
    return rebased
