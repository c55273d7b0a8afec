"""The markers around each family's thinking, by the name that `reasoning_parser` takes."""

from typing import NamedTuple

from stepgraph.config import EngineConfig, ReasoningConfig, checks
from stepgraph.runtime.text.harmony import tokens as harmony
from stepgraph.runtime.text.tokenizer import Tokenizer


class ReasoningFormat(NamedTuple):
    """Grammars and `thinking_token_budget` go by the first of `starts` and of `ends`."""

    starts: tuple[str, ...]
    ends: tuple[str, ...]
    ignored: tuple[str, ...] = ()
    """Markers that are left out of the content."""
    answer_header: str = ""
    """What must come between the end marker and a grammar's value."""
    thinks_by_default: bool = True
    """What its templates take `enable_thinking` to be, if it is not given."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.starts + self.ends + self.ignored


_THINK_TAGS = ReasoningFormat(("<think>",), ("</think>",))
REASONING_FORMATS = {
    "cohere_command3": ReasoningFormat(
        ("<|START_THINKING|>",),
        ("<|END_THINKING|>",),
        ignored=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    "deepseek_r1": _THINK_TAGS,
    "deepseek_v3": _THINK_TAGS,
    "deepseek_v4": _THINK_TAGS,
    "gemma4": ReasoningFormat(("<|channel>thought",), ("<channel|>",), thinks_by_default=False),
    "glm45": _THINK_TAGS,
    "glm47": _THINK_TAGS,
    "granite": ReasoningFormat(
        ("Here is my thought process:", "Here's my thought process:"),
        ("Here is my response:", "Here's my response:"),
    ),
    "mistral": ReasoningFormat(("[THINK]",), ("[/THINK]",)),
    "nemotron_v3": _THINK_TAGS,
    "olmo3": _THINK_TAGS,
    harmony.REASONING_PARSER: ReasoningFormat(
        (harmony.ANALYSIS_HEADER,),
        (harmony.END,),
        answer_header=harmony.ASSISTANT_START + harmony.FINAL_HEADER,
    ),
    "qwen3": _THINK_TAGS,
}


def named_reasoning_format(config: EngineConfig) -> ReasoningFormat | None:
    """That of `reasoning_parser`, which must agree with `reasoning_config`."""
    if config.reasoning_parser is None:
        return None
    name = checks.choice("reasoning_parser", config.reasoning_parser, REASONING_FORMATS)
    return _agreeing_format(name, config)


def _agreeing_format(name: str, config: EngineConfig) -> ReasoningFormat:
    form = REASONING_FORMATS[name]
    start = form.starts[0]
    end = form.ends[0]
    given = config.reasoning_config
    if given and not (given.reasoning_start_str == start and given.reasoning_end_str.endswith(end)):
        raise ValueError(
            f"reasoning_config has other markers than reasoning_parser={name!r}, "
            f"which are {start!r} and {end!r}"
        )
    return form


def engine_reasoning_format(config: EngineConfig, tokenizer: Tokenizer) -> ReasoningFormat | None:
    """The markers that `config` names, or the default ones if the tokenizer has tokens for them."""
    if harmony.uses_harmony(config, tokenizer):
        return _agreeing_format(harmony.REASONING_PARSER, config)
    if named := named_reasoning_format(config):
        return named
    given = config.reasoning_config
    if given is None:
        has_tokens = set(_THINK_TAGS.markers) <= set(tokenizer.added_tokens.values())
        return _THINK_TAGS if has_tokens else None
    # A forced phrase may lead up to the default marker. A model that stops by itself writes
    # only the marker, so that is what to search for.
    default_end = ReasoningConfig().reasoning_end_str
    end = default_end if given.reasoning_end_str.endswith(default_end) else given.reasoning_end_str
    return ReasoningFormat((given.reasoning_start_str,), (end,))
