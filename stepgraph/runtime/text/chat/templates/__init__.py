"""Chat templates for the families whose makers publish a Python encoder in place of one."""

from importlib import resources

from stepgraph.config import EngineConfig

_BY_ARCHITECTURE = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
}
"""Each name is also a `tokenizer_mode` and a `tool_call_parser`."""


def built_in_template_name(
    config: EngineConfig, architecture: str | None, checkpoint_has_template: bool
) -> str | None:
    """That of the template which the engine's chats use by default, if it is one of these."""
    if config.chat_template:
        return None
    if config.tokenizer_mode in _BY_ARCHITECTURE.values():
        return config.tokenizer_mode
    return None if checkpoint_has_template else _BY_ARCHITECTURE.get(architecture or "")


def read_built_in_template(name: str) -> str:
    folder = resources.files(__name__)
    parts = (folder.joinpath(f"{part}.jinja") for part in ("deepseek_common", name))
    return "".join(part.read_text(encoding="utf-8") for part in parts)
