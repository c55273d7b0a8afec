"""Choosing the context length and the size of a step."""

import torch

from stepgraph.config import EngineConfig, checks
from stepgraph.models.backbone import Backbone
from stepgraph.models.config import ModelConfig
from stepgraph.models.pooling import PoolingConfig
from stepgraph.runtime.limits import STEPS_IN_FLIGHT, Limits
from stepgraph.runtime.planning.choices import Choices
from stepgraph.runtime.planning.drafting import choose_parallel_drafting

_LARGE_GPU_BYTES = 64 * 2**30
_LONG_STEP_TOKENS = 16384
_LARGE_HIDDEN_SIZE = 2048


def choose_limits(
    config: EngineConfig,
    model_class: type[Backbone],
    model_config: ModelConfig,
    pooling: PoolingConfig | None,
    device: torch.device,
    choices: Choices,
) -> Limits:
    max_model_len = _choose_max_model_len(config, model_config, pooling, choices)
    is_encoder = model_class.is_encoder
    chunked_prefill = config.enable_chunked_prefill and not is_encoder

    max_seqs, max_tokens, reason = _usual_step_size(device, is_encoder)
    tokens_reason = reason
    if _gains_from_long_steps(config, model_class, model_config, device):
        max_tokens = _LONG_STEP_TOKENS
        tokens_reason = "suits a large model on a large GPU"
    max_tokens = max(max_tokens, config.max_num_seqs or 1, 1 if chunked_prefill else max_model_len)
    max_tokens = choices.choose(
        "max_num_batched_tokens", config.max_num_batched_tokens, max_tokens, tokens_reason
    )
    max_seqs = choices.choose(
        "max_num_seqs", config.max_num_seqs, min(max_seqs, max_tokens), reason
    )
    if max_seqs > max_tokens:
        raise ValueError(
            f"max_num_seqs={max_seqs} is more than max_num_batched_tokens={max_tokens}"
        )
    if not chunked_prefill and max_tokens < max_model_len:
        raise ValueError(
            f"without chunked prefill, max_num_batched_tokens={max_tokens} must be at least "
            f"max_model_len={max_model_len}"
        )

    speculation = config.speculative_config
    num_drafts = speculation.num_speculative_tokens if speculation else 0
    limits = Limits(
        max_model_len=max_model_len,
        max_num_seqs=max_seqs,
        max_num_batched_tokens=max_tokens,
        block_size=config.block_size,
        vocab_size=checks.integer("vocab_size", model_config.vocab_size, 1, 2**24),
        chunked_prefill=chunked_prefill,
        verify_query_len=1 + num_drafts,
        parallel_drafting=choose_parallel_drafting(config, choices),
        num_pipeline_stages=config.pipeline_parallel_size,
        generates=pooling is None,
    )
    if limits.longest_query_len > max_tokens:
        raise ValueError(f"max_num_batched_tokens={max_tokens} has no room for {num_drafts} drafts")
    return limits


def choose_steps_in_flight(limits: Limits, is_asynchronous: bool) -> int:
    """Running ahead computes tokens past a stop, so it pays only if the host does not wait."""
    if limits.num_pipeline_stages > 1:
        return limits.num_pipeline_stages
    return STEPS_IN_FLIGHT if is_asynchronous else 1


def _choose_max_model_len(
    config: EngineConfig, model_config: ModelConfig, pooling: PoolingConfig | None, choices: Choices
) -> int:
    num_positions = model_config.context_limit
    automatic = num_positions
    reason = "the model's"
    if pooling and pooling.max_seq_length and pooling.max_seq_length < automatic:
        automatic = pooling.max_seq_length
        reason = "the checkpoint's max_seq_length"
    override = config.hf_overrides.get("max_model_len")  # as in vLLM's example of YaRN
    if override is not None:
        automatic = checks.integer("max_model_len in hf_overrides", override, 2)
        reason = "hf_overrides has it"

    length = choices.choose("max_model_len", config.max_model_len, automatic, reason)
    if length <= num_positions:
        return length
    too_long = f"max_model_len={length} is more than the model's {num_positions} positions"
    if model_config.rope["rope_type"] == "dynamic":
        raise ValueError(
            f"{too_long}. Past them dynamic RoPE changes with each sequence's length, which is "
            "not supported; lower it, or set yarn or linear scaling in hf_overrides"
        )
    raise ValueError(f"{too_long}; lower it, or extend the model's RoPE scaling in hf_overrides")


def _usual_step_size(device: torch.device, is_encoder: bool) -> tuple[int, int, str]:
    """Sequences, tokens, and the reason for them."""
    if device.type != "cuda":
        return 64, 1024, "suits a CPU"
    max_seqs = 1024 if _is_large_gpu(device) else 256
    max_tokens = 8192 if is_encoder else 4096  # no decoding sequence waits for an encoder's step
    return max_seqs, max_tokens, "suits the GPU's memory"


def _gains_from_long_steps(
    config: EngineConfig,
    model_class: type[Backbone],
    model_config: ModelConfig,
    device: torch.device,
) -> bool:
    """They prefill a little faster, but have no CUDA graph.

    A small model, or a shard of a large one, would then wait for the host to launch its kernels.
    A pipeline needs short steps to keep all its stages busy. A layer with a sliding window must
    cache a whole step beside its window, so long steps would take room from the context.
    """
    is_whole = config.tensor_parallel_size == config.pipeline_parallel_size == 1
    is_large = (model_config.get("hidden_size") or 0) >= _LARGE_HIDDEN_SIZE
    has_window = model_config.get("sliding_window") and model_config.get("use_sliding_window", True)
    has_paged_window = has_window and not model_class.has_recurrent_windows
    if model_class.is_encoder or has_paged_window:
        return False
    return _is_large_gpu(device) and is_large and is_whole


def _is_large_gpu(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.get_device_properties(device).total_memory > _LARGE_GPU_BYTES
