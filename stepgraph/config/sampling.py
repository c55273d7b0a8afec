"""Sampling settings of a whole engine. Those of one request are in `SamplingParams`."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

from stepgraph.config import checks
from stepgraph.config.fields import (
    argument_group,
    check_fields,
    documented,
    integer_in,
    nested,
    one_of,
)


@documented
@dataclasses.dataclass(kw_only=True)
class ReasoningConfig:
    """The markers around a model's thinking, for `thinking_token_budget` and grammars."""

    reasoning_start_str: Annotated[str, checks.text, "The text that starts the thinking."] = (
        "<think>"
    )
    reasoning_end_str: Annotated[str, checks.text, "The text that ends the thinking."] = "</think>"

    def __post_init__(self) -> None:
        check_fields(self)


@argument_group
class SamplingArguments:
    """Sampling"""

    generation_config: Annotated[
        str,
        checks.path,
        "'auto' reads the checkpoint's generation_config.json, 'vllm' ignores it; or a folder.",
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None,
        checks.mapping,
        "Fields that replace those of generation_config.json, such as {'temperature': 0.6}.",
    ] = None
    seed: Annotated[
        int, integer_in(0, 2**63 - 1), "The seed of requests that have none, and of dummy weights."
    ] = 0
    max_logprobs: Annotated[
        int,
        integer_in(-1),
        "The most logprobs that a request may ask for at a position; -1 for no limit.",
    ] = 20
    logprobs_mode: Annotated[
        str,
        one_of("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"),
        "What logprobs hold: also 'raw_logits', 'processed_logprobs' or 'processed_logits'.",
    ] = "raw_logprobs"
    logits_processors: Annotated[
        Sequence[Any],
        checks.listed,
        "Subclasses of LogitsProcessor, or 'module:Class' for each. They change the logits.",
    ] = ()
    reasoning_config: Annotated[
        ReasoningConfig | None,
        nested(ReasoningConfig),
        "The markers around thinking: a ReasoningConfig, or a dict of its fields.",
    ] = None
