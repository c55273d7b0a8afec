"""Choosing the CUDA graph mode and the capture sizes."""

from stepgraph.config import CompilationConfig, CUDAGraphMode, EngineConfig
from stepgraph.graphs.keys import (
    GraphPolicy,
    SplitThresholds,
    default_capture_sizes,
    kernel_warmup_sizes,
)
from stepgraph.kernels.attention.backend import AttentionBackend
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.planning.choices import Choices

_LARGEST_CAPTURE = 2048
_LARGEST_FULL_STEP = 8192


def choose_graphs(
    config: EngineConfig,
    capturable: bool,
    attention: AttentionBackend,
    limits: Limits,
    shares_prefixes: bool,
    allows_last_tokens: bool,
    choices: Choices,
) -> GraphPolicy:
    mode = _choose_mode(config, capturable, attention, choices)
    sizes = _capture_sizes(config.compilation_config, limits.max_num_batched_tokens)
    max_rows = {limits.verify_query_len: limits.max_verify_rows, 1: limits.max_num_seqs}
    max_warmup_size = limits.max_num_batched_tokens
    if not capturable:  # without Triton, only Dynamo specializes on a size, and only on 1
        max_warmup_size = min(max_warmup_size, 3)
    warmup_sizes = kernel_warmup_sizes(max_warmup_size)
    split_thresholds = None
    if config.enable_dbo:
        split_thresholds = SplitThresholds(
            config.dbo_decode_token_threshold, config.dbo_prefill_token_threshold
        )
    return GraphPolicy(
        mode, sizes, max_rows, warmup_sizes, shares_prefixes, allows_last_tokens, split_thresholds
    )


def _choose_mode(
    config: EngineConfig, capturable: bool, attention: AttentionBackend, choices: Choices
) -> CUDAGraphMode:
    asked = config.compilation_config.cudagraph_mode
    if config.enforce_eager:
        automatic = CUDAGraphMode.NONE
        reason = "enforce_eager is set"
    elif not capturable:
        automatic = CUDAGraphMode.NONE
        reason = "CUDA graphs need a CUDA device and Triton's kernels"
    elif attention.why_not_capturable:
        automatic = CUDAGraphMode.PIECEWISE
        reason = attention.why_not_capturable
    else:
        reason = "every kernel reads its lengths on the device"
        return choices.choose("cudagraph_mode", asked, CUDAGraphMode.FULL, reason)

    if asked not in (None, CUDAGraphMode.NONE, automatic):
        raise ValueError(f"cudagraph_mode {asked} cannot work: {reason}")
    return choices.choose("cudagraph_mode", asked, automatic, reason)


def _capture_sizes(asked: CompilationConfig, max_tokens: int) -> list[int]:
    largest = asked.max_cudagraph_capture_size
    if asked.cudagraph_capture_sizes is not None:
        if largest is not None and max(asked.cudagraph_capture_sizes, default=0) != largest:
            raise ValueError("max_cudagraph_capture_size must be the largest capture size")
        return sorted({min(size, max_tokens) for size in asked.cudagraph_capture_sizes})

    sizes = default_capture_sizes(min(largest or _LARGEST_CAPTURE, max_tokens))
    sizes += [size for size in asked.compile_sizes or () if size < sizes[-1]]
    if largest is None and max_tokens <= _LARGEST_FULL_STEP:
        sizes.append(max_tokens)  # a batch job's prefill steps are all full
    return sorted(set(sizes))
