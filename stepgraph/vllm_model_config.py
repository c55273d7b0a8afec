"""The `model_config` of `LLMEngine` and `AsyncLLM`."""

from types import SimpleNamespace

from stepgraph.config import EngineConfig
from stepgraph.runtime.executors.executor import EngineInfo


def vllm_model_config(config: EngineConfig, info: EngineInfo) -> SimpleNamespace:
    """The fields of vLLM's `ModelConfig` that programs read."""
    tokenizer_revision = config.tokenizer_revision
    if tokenizer_revision is None and not config.tokenizer:
        tokenizer_revision = config.revision
    return SimpleNamespace(
        model=config.model,
        dtype=info.dtype,
        max_model_len=info.max_model_len,
        tokenizer=config.tokenizer or config.model,
        tokenizer_revision=tokenizer_revision,
        trust_remote_code=config.trust_remote_code,
        seed=config.seed,
        logprobs_mode=config.logprobs_mode,
        get_diff_sampling_param=info.default_sampling.copy,
    )
