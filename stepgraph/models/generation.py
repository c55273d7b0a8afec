"""What a checkpoint says about generating: its EOS ids, and its sampling defaults."""

from dataclasses import dataclass
from typing import Any

from stepgraph.models.checkpoint import Checkpoint
from stepgraph.models.config import ModelConfig

_FILE = "generation_config.json"
_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class GenerationDefaults:
    eos_ids: frozenset[int]
    sampling: dict[str, Any]
    """Arguments for the `SamplingParams` of calls that pass none."""


def read_generation_defaults(
    checkpoint: Checkpoint, config: ModelConfig, source: str, tokenizer_eos: int | None
) -> GenerationDefaults:
    """`source` is "auto", "vllm" for no sampling defaults, or a folder with its own file."""
    if source in ("auto", "vllm"):
        fields = checkpoint.read_json(_FILE) or {}
    else:
        other = Checkpoint(source)
        fields = (other.folder and other.read_json(_FILE)) or {}
        if not fields:
            raise ValueError(f'generation_config must be "auto", "vllm" or a folder with {_FILE}')

    stated = fields.get("eos_token_id", config.get("eos_token_id"))
    eos = [tokenizer_eos, *(stated if isinstance(stated, list) else [stated])]
    sampling = {ours: fields[name] for name, ours in _FIELDS.items() if name in fields}
    return GenerationDefaults(
        frozenset(x for x in eos if x is not None and 0 <= x < config.vocab_size),
        {} if source == "vllm" else sampling,
    )
