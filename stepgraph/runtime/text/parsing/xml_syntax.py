"""Calls in Qwen3-Coder's or GLM's tags. Only a tool's schema tells a string from other values."""

import re
from typing import Any

from stepgraph.runtime.text.parsing.json_syntax import to_json
from stepgraph.runtime.text.parsing.python_syntax import read_literal
from stepgraph.runtime.text.parsing.tools import Call, Tool

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*")
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>\s*+"
    r"(?=<parameter=|</function>)",
    re.DOTALL,
)
_FUNCTION_END = "</function>"
_GLM_NAME = re.compile(r"\s*([\w.:-]+)\s*")
_GLM_ARGUMENT = re.compile(
    r"<arg_key>([^<]*)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>\s*", re.DOTALL
)
_LEADING_ZERO = re.compile(r"\s*0\d")
_TYPE_NAMES = {
    bool: "boolean",
    dict: "object",
    float: "number",
    int: "number",
    list: "array",
    str: "string",
    type(None): "null",
}


class XmlCalls:
    """`<function=NAME>`, and in it a `<parameter=KEY>` for each argument."""

    is_json = False

    def read(self, body: str, tools: list[Tool]) -> tuple[list[Call], str]:
        calls = []
        position = 0
        while function := _FUNCTION.match(body, position):
            name = function[1]
            position = function.end()
            schema = next((tool.parameters for tool in tools if tool.name == name), {})
            arguments = {}
            while parameter := _PARAMETER.match(body, position):
                key, text = parameter.groups()
                arguments[key] = _typed(text, _parameter_types(schema, key))
                position = parameter.end()
            if not body.startswith(_FUNCTION_END, position):
                raise ValueError("the function is not closed")
            position += len(_FUNCTION_END)
            calls.append(Call(name, arguments))
        if not calls:
            raise ValueError("no call")
        return calls, body[position:]

    def write(self, calls: list[Call]) -> list[str]:
        bodies = []
        for name, arguments in calls:
            lines = [f"<function={name}>"]
            for key, value in arguments.items():
                text = value if isinstance(value, str) else to_json(value)
                lines += f"<parameter={key}>", text, "</parameter>"
            bodies.append("\n".join([*lines, _FUNCTION_END]))
        return bodies


class KeyValueCall:
    """A name, and then an `<arg_key>` and an `<arg_value>` for each argument."""

    is_json = False

    def __init__(self, separator: str) -> None:
        """`write` puts `separator` after the name and after each element."""
        self._separator = separator

    def read(self, body: str, tools: list[Tool]) -> tuple[list[Call], str]:
        name = _GLM_NAME.match(body)
        if name is None:
            raise ValueError("no name")
        schema = next((tool.parameters for tool in tools if tool.name == name[1]), None)
        arguments = {}
        position = name.end()
        while argument := _GLM_ARGUMENT.match(body, position):
            key = argument[1].strip()
            arguments[key] = _typed(argument[2], _parameter_types(schema or {}, key))
            position = argument.end()
        if position < len(body) or (schema is None and not arguments):
            raise ValueError("a word between the markers is a call only if it names a tool")
        return [Call(name[1], arguments)], ""

    def write(self, calls: list[Call]) -> list[str]:
        bodies = []
        for name, arguments in calls:
            elements = [name]
            for key, value in arguments.items():
                text = value if isinstance(value, str) else to_json(value)
                elements += f"<arg_key>{key}</arg_key>", f"<arg_value>{text}</arg_value>"
            bodies.append("".join(element + self._separator for element in elements))
        return bodies


def _typed(text: str, types: set[str]) -> Any:
    """`text` stays a string unless it spells a value of one of `types`, or there are none."""
    if types == {"string"}:
        return text
    if _LEADING_ZERO.match(text) and (not types or "string" in types):  # such as a postal code
        return text
    try:
        value = read_literal(text)
    except ValueError:
        return text
    fits = not types or _TYPE_NAMES[type(value)] in types
    return value if fits and not isinstance(value, str) else text


def _parameter_types(root: dict[str, Any], key: str) -> set[str]:
    types = set()
    for parent in _alternatives(root, root):
        properties = parent.get("properties")
        for schema in _alternatives(isinstance(properties, dict) and properties.get(key), root):
            names = [name for name in _as_list(schema.get("type")) if isinstance(name, str)]
            types |= {"number" if name == "integer" else name for name in names}
            values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
            types |= {_TYPE_NAMES.get(type(value), "string") for value in values}
            if schema.get("nullable"):  # as transformers marks an Optional
                types.add("null")
    return types


def _alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """`schema`, and those that it refers to or combines."""
    found: dict[int, dict[str, Any]] = {}
    pending = [schema]
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending.append(_referenced(schema.get("$ref"), root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += _as_list(schema.get(keyword))
    return list(found.values())


def _referenced(reference: Any, root: dict[str, Any]) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
