"""Speculative decoding: where draft tokens come from, and how many."""

import dataclasses
import os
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
from stepgraph.config.model import QUANTIZATIONS
from stepgraph.config.parallel import MAX_RANKS, ParallelArguments

MAX_SPECULATIVE_TOKENS = 31
MAX_PARALLEL_DRAFTS = 16
"""A parallel drafter's row has two tokens for each draft, and a row can have 32."""
MAX_LOOKUP_TOKENS = 256

_LOOKUP_METHODS = {"ngram": (5, 5), "suffix": (1, 24)}
"""The methods that match earlier tokens, with their default shortest and longest match."""
_MODEL_METHODS = ("draft_model", "eagle", "eagle3", "mtp")
_METHOD_ALIASES = {
    "[ngram]": "ngram",
    "ngram_gpu": "ngram",
    "deepseek_mtp": "mtp",
    "glm4_moe_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
    "qwen3_5_mtp": "mtp",
}


def _method(name: str, value: Any) -> str:
    method = _METHOD_ALIASES.get(checks.text(name, value), value)
    return checks.choice(name, method, (*_LOOKUP_METHODS, *_MODEL_METHODS, "custom_class"))


def _draft_model(name: str, value: Any) -> type | str:
    if not isinstance(value, type | str | os.PathLike):
        checks.refuse(name, "a name, a path or a Proposer class", value)
    return value if isinstance(value, type) else checks.path(name, value)


@documented
@dataclasses.dataclass(kw_only=True)
class SpeculativeConfig:
    """How tokens are drafted. docs/speculation.md explains the methods."""

    method: Annotated[
        str | None,
        _method,
        "'ngram', 'suffix', 'draft_model', 'eagle', 'eagle3', 'mtp' or 'custom_class'.",
    ] = None
    model: Annotated[
        Any,
        _draft_model,
        "The draft model's name or folder, or a Proposer class. It can stand for the method.",
    ] = None
    num_speculative_tokens: Annotated[
        int,
        integer_in(1, MAX_SPECULATIVE_TOKENS),
        "The most draft tokens of a request in one step.",
    ] = 3
    prompt_lookup_min: Annotated[
        int | None,
        integer_in(1, MAX_LOOKUP_TOKENS),
        "The shortest match, in tokens; by default 5 for 'ngram' and 1 for 'suffix'.",
    ] = None
    prompt_lookup_max: Annotated[
        int | None,
        integer_in(1, MAX_LOOKUP_TOKENS),
        "The longest match, in tokens; by default 5 for 'ngram' and 24 for 'suffix'.",
    ] = None
    revision: Annotated[
        str | None, checks.text, "The branch, tag or commit of the draft model."
    ] = None
    quantization: Annotated[
        str | None,
        one_of(*QUANTIZATIONS),
        "'fp8' quantizes the draft model's weights while loading.",
    ] = None
    quantize_activations: Annotated[
        bool | None,
        checks.flag,
        "As for `LLM`. By default the draft model's scheme decides, unless the target's is False.",
    ] = None
    draft_tensor_parallel_size: Annotated[
        int | None,
        integer_in(1, MAX_RANKS),
        "How many ranks share the draft model: 1, or tensor_parallel_size.",
    ] = None
    parallel_drafting: Annotated[
        bool | None,
        checks.flag,
        "Draft all tokens in one forward pass; by default, if the drafter is PARD or P-EAGLE.",
    ] = None
    use_heterogeneous_vocab: Annotated[
        bool, checks.flag, "Let the draft model have another tokenizer than the target."
    ] = False
    back_off: Annotated[
        bool, checks.flag, "Draft fewer tokens, or none, when drafting would not pay."
    ] = True

    def __post_init__(self) -> None:
        check_fields(self)
        self._resolve_method()
        self._refuse_unused_fields()
        if self.method:
            self.check_method(self.method)
        if self.parallel_drafting and self.num_speculative_tokens > MAX_PARALLEL_DRAFTS:
            raise ValueError(
                "with parallel_drafting, num_speculative_tokens can be at most "
                f"{MAX_PARALLEL_DRAFTS}; lower it, or set parallel_drafting=False"
            )
        if self.method in _LOOKUP_METHODS:
            shortest, longest = self.lookup_range
            if shortest > longest:
                raise ValueError("prompt_lookup_min must be at most prompt_lookup_max")

    @property
    def has_model(self) -> bool:
        """Whether a draft model is loaded. Without a method, its checkpoint says which kind."""
        return self.method is None or self.method in _MODEL_METHODS

    @property
    def lookup_range(self) -> tuple[int, int]:
        """The shortest and the longest match of a lookup method."""
        shortest = self.prompt_lookup_min
        longest = self.prompt_lookup_max
        if self.method == "ngram":  # one bound alone sets both
            shortest = shortest or longest
            longest = longest or shortest
        default_shortest, default_longest = _LOOKUP_METHODS[str(self.method)]
        return shortest or default_shortest, longest or max(default_longest, shortest or 1)

    def check_method(self, method: str) -> None:
        """Refuse the options that `method` lacks. It may be one that the checkpoint told."""
        if self.parallel_drafting and method not in ("draft_model", "eagle3"):
            raise ValueError(
                "parallel_drafting needs method 'draft_model' (PARD) or 'eagle3' (P-EAGLE), "
                f"not {method!r}"
            )
        if self.use_heterogeneous_vocab and method != "draft_model":
            raise ValueError(f"use_heterogeneous_vocab needs method 'draft_model', not {method!r}")

    def _resolve_method(self) -> None:
        if self.model in ("ngram", "[ngram]") and self.method in (None, "ngram"):
            self.method = "ngram"  # vLLM also takes this method as the model's name
            self.model = None
        if isinstance(self.model, type):
            self.method = checks.choice("method", self.method or "custom_class", ["custom_class"])
        if self.model is None and self.method not in (*_LOOKUP_METHODS, "mtp"):
            needed = f"a model for method {self.method!r}" if self.method else "a method or a model"
            raise ValueError(f"speculative_config needs {needed}")

    def _refuse_unused_fields(self) -> None:
        if self.method in _LOOKUP_METHODS:
            unused = ["model"]
        else:
            unused = ["prompt_lookup_min", "prompt_lookup_max"]
        if not self.has_model or self.method == "mtp":
            unused += ["revision", "quantization", "quantize_activations"]
        given = [name for name in unused if getattr(self, name) is not None]
        if given:
            raise ValueError(f"speculative_config's {given[0]} has no effect with this method")


@argument_group
class SpeculationArguments:
    """Speculative decoding"""

    speculative_config: Annotated[
        SpeculativeConfig | None,
        nested(SpeculativeConfig),
        "How tokens are drafted: a SpeculativeConfig, or a dict of its fields.",
    ] = None


def check_speculation(speculation: SpeculativeConfig, parallel: ParallelArguments) -> None:
    if parallel.pipeline_parallel_size > 1 or parallel.replicas_share_experts:
        raise ValueError(
            "speculation cannot go with a pipeline, or with experts that replicas share"
        )
    if speculation.draft_tensor_parallel_size not in (None, 1, parallel.tensor_parallel_size):
        raise ValueError("draft_tensor_parallel_size must be 1 or tensor_parallel_size")
