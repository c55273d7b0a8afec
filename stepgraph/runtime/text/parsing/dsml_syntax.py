"""Calls in DeepSeek's DSML tags, where an attribute tells a string from a value in JSON."""

import json
import re
from typing import Any

from stepgraph.runtime.text.parsing.json_syntax import to_json
from stepgraph.runtime.text.parsing.tools import Call, Tool

DSML = "｜DSML｜"
_INVOKE = re.compile(rf'\s*<{DSML}invoke name="([^"\n]+)">\s*')
_PARAMETER = re.compile(
    rf'<{DSML}parameter name="([^"\n]*)" string="(true|false)">'
    rf"((?:(?!<{DSML}parameter ).)*?)</{DSML}parameter>\s*",
    re.DOTALL,
)
_INVOKE_END = f"</{DSML}invoke>"


class DsmlCalls:
    """An `invoke` for each call, and in it a `parameter` for each argument."""

    is_json = False

    def read(self, body: str, tools: list[Tool]) -> tuple[list[Call], str]:
        calls = []
        position = 0
        while invoke := _INVOKE.match(body, position):
            arguments, end = _read_arguments(body, invoke.end())
            if not body.startswith(_INVOKE_END, end):
                break
            calls.append(Call(invoke[1], arguments))
            position = end + len(_INVOKE_END)
        if not calls:
            raise ValueError("no call")
        return calls, body[position:]

    def write(self, calls: list[Call]) -> list[str]:
        lines = []
        for name, arguments in calls:
            lines.append(f'<{DSML}invoke name="{name}">')
            for key, value in arguments.items():
                is_string = isinstance(value, str)
                opening = f'<{DSML}parameter name="{key}" string="{to_json(is_string)}">'
                lines.append(f"{opening}{value if is_string else to_json(value)}</{DSML}parameter>")
            lines.append(_INVOKE_END)
        return ["\n".join(lines)]


def _read_arguments(body: str, position: int) -> tuple[dict[str, Any], int]:
    arguments = {}
    while parameter := _PARAMETER.match(body, position):
        key, is_string, text = parameter.groups()
        arguments[key] = text if is_string == "true" else json.loads(text, strict=False)
        position = parameter.end()
    return arguments, position
