"""How conversations become prompts, and answers become messages."""

import os
from pathlib import Path
from typing import Annotated, Any

from stepgraph.config import checks
from stepgraph.config.fields import argument_group


def _template(name: str, value: Any) -> str:
    """A file is read here, so that workers and a job's checksum get its text."""
    source = checks.path(name, value)
    path = os.path.expanduser(source)
    if os.path.isfile(path):
        try:
            source = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{name} names a file that cannot be read: {error}") from None
    if "{" not in source:
        checks.refuse(name, "a Jinja template, or a file that holds one", value)
    return checks.text(name, source)


@argument_group
class ChatArguments:
    """Chat"""

    chat_template: Annotated[
        str | None, _template, "A Jinja template or its file, in place of the checkpoint's."
    ] = None
    reasoning_parser: Annotated[
        str | None, checks.text, "The format in which the model thinks, such as 'qwen3'."
    ] = None
    tool_call_parser: Annotated[
        str | None, checks.text, "The format in which the model calls tools, such as 'hermes'."
    ] = None
