"""Chat templates for the families whose makers publish a Python encoder in place of one."""

import functools
from importlib import resources
from typing import Any

_BY_ARCHITECTURE = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
}
"""Each name is also a `tokenizer_mode` and a `tool_call_parser`."""


def choose_built_in_template(
    tokenizer_mode: str, architecture: str | None, checkpoint_has_template: bool
) -> str | None:
    """The source of the one that a model's tokenizer gets, if it gets one."""
    if tokenizer_mode in _BY_ARCHITECTURE.values():
        return read_built_in_template(tokenizer_mode)
    if architecture in _BY_ARCHITECTURE and not checkpoint_has_template:
        return read_built_in_template(_BY_ARCHITECTURE[architecture])
    return None


def built_in_template_name(source: Any) -> str | None:
    """None if `source` is not one of these."""
    names = _BY_ARCHITECTURE.values()
    return next((name for name in names if source == read_built_in_template(name)), None)


@functools.cache
def read_built_in_template(name: str) -> str:
    folder = resources.files(__name__)
    parts = (folder.joinpath(f"{part}.jinja") for part in ("deepseek_common", name))
    return "".join(part.read_text(encoding="utf-8") for part in parts)
