"""What a model is told of its tools where the chat template cannot tell it."""

import json

from stepgraph.runtime.text.chat.messages import ToolCall
from stepgraph.runtime.text.parsing.tool_formats import ToolFormat
from stepgraph.runtime.text.parsing.tools import Call, Tool, ToolChoice

_EXAMPLE = Call("function_name", {"parameter_name": "value"})


class ToolInstructions:
    """Writes one request's tools, and earlier calls, in the format that its answer will have."""

    def __init__(self, tools: list[Tool], choice: ToolChoice, form: ToolFormat) -> None:
        self._tools = tools
        self._choice = choice
        self._format = form

    def describe_tools(self) -> str:
        lines = ["You can call these functions:"]
        for tool in self._tools:
            fields = {name: value for name, value in tool._asdict().items() if value is not None}
            try:
                lines.append(json.dumps(fields, ensure_ascii=False))
            except (TypeError, ValueError, RecursionError) as error:
                raise ValueError(f"tools has {tool.name!r}, which is not JSON: {error}") from None
        how = "Answer with a call" if self._choice.is_forced else "If you need one, call it"
        lines += f"{how} in this form:", self._format.write([_EXAMPLE])
        return "\n".join(lines)

    def write_calls(self, calls: list[ToolCall]) -> str:
        functions = [each.call["function"] for each in calls]
        try:
            return self._format.write([Call(str(x.get("name")), x["arguments"]) for x in functions])
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"tool_calls has arguments that are not JSON: {error}") from None
