"""How conversations become prompts, and answers become messages."""

from typing import Annotated

from stepgraph.config import checks
from stepgraph.config.fields import argument_group


@argument_group
class ChatArguments:
    """Chat"""

    chat_template: Annotated[
        str | None, checks.path, "A Jinja template or its file, in place of the checkpoint's."
    ] = None
    reasoning_parser: Annotated[
        str | None, checks.text, "The format in which the model thinks, such as 'qwen3'."
    ] = None
    tool_call_parser: Annotated[
        str | None, checks.text, "The format in which the model calls tools, such as 'hermes'."
    ] = None
