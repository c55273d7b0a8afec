"""A request's `tools` and `tool_choice`, checked, and a call to one of them."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepgraph.config import checks

_NAMED_CHOICE = '{"type": "function", "function": {"name": ...}}'


class Tool(NamedTuple):
    name: str
    description: Any
    parameters: dict[str, Any]
    """A JSON schema. It is empty for a function without parameters."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class ToolChoice(NamedTuple):
    mode: str
    """One of "auto", "none", "required" and "named"."""
    name: str | None = None

    @property
    def is_forced(self) -> bool:
        return self.mode in ("required", "named")


def read_tools(given: list[Any]) -> list[Tool]:
    """In OpenAI's form, as bare functions, or as the Python functions that transformers takes."""
    tools = [_read_tool(f"tools[{index}]", tool) for index, tool in enumerate(given)]
    by_name: dict[str, Tool] = {}
    for tool in tools:
        if by_name.setdefault(tool.name, tool).parameters != tool.parameters:
            raise ValueError(f"tools has two different functions named {tool.name!r}")
    return tools


def read_tool_choice(given: Any) -> ToolChoice:
    if given is None:
        return ToolChoice("auto")
    if isinstance(given, str) and given in ("auto", "none", "required"):
        return ToolChoice(given)
    if isinstance(given, Mapping) and given.get("type", "function") == "function":
        function = given.get("function")
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return ToolChoice("named", function["name"])
    checks.refuse("tool_choice", f"'auto', 'none', 'required' or {_NAMED_CHOICE}", given)


def _read_tool(field: str, given: Any) -> Tool:
    if inspect.isfunction(given) or inspect.ismethod(given):
        given = _schema_of_function(field, given)
    function = checks.mapping(field, given)
    checks.choice(f"{field}.type", function.get("type") or "function", ["function"])
    if "function" in function:
        field += ".function"
        function = checks.mapping(field, function["function"])
    name = checks.text(f"{field}.name", function.get("name"))
    if not name:
        raise ValueError(f"{field}.name is empty")
    parameters = function.get("parameters")
    parameters = {} if parameters is None else checks.mapping(f"{field}.parameters", parameters)
    return Tool(name, function.get("description"), parameters)


def _schema_of_function(field: str, function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # its errors for docstrings and type hints share no other base
        raise ValueError(f"{field} has no schema: {error}") from None
