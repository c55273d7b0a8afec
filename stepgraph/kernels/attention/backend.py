"""The interface of an attention backend. `backends.py` finds one by name."""

import abc
from collections.abc import Callable

import torch
from torch import Tensor

from stepgraph.kernels.attention.calls import AttentionCall, MLACall
from stepgraph.kernels.attention.kv_scales_reference import multiply, scale_inputs
from stepgraph.kernels.attention.work_lists import WorkLists
from stepgraph.kernels.linear.quantize_reference import NO_QUANT, quantize
from stepgraph.kernels.platforms import Platform

_MAX_QUERY_ELEMENTS = 2**14
"""The verify kernel holds a row's queries for one KV head in one tile, of at most this size."""


class AttentionBackend(abc.ABC):
    """A way to run causal attention over the paged KV cache, and what that way supports.

    All engines share one instance, so it has no state. What is planned once a step and read by
    every layer lives in the `WorkLists` that it makes for each engine.
    """

    name: str
    """Its value of the `attention_backend` setting."""
    display_name: str
    """What messages call it."""
    why_not_capturable: str | None = None
    """If it cannot be in a CUDA graph, the reason. It then runs between a step's graph segments."""
    fuses_rope = False
    """Whether it passes QK-norm and RoPE to `Platform.store_and_attend`, where there is one."""
    supports_mla = False
    """Whether it implements `attend_mla`."""
    supports_batch_invariance = False
    """Whether a batch-invariant platform makes its results batch-invariant."""
    shares_prefixes = False
    """Whether it reads a shared prefix once, on a platform that does."""

    def make_work_lists(self, rows: Tensor, max_tokens: int, num_kv_heads: int) -> WorkLists:
        """Allocate an engine's buffers for the plan of a step."""
        return WorkLists(rows, max_tokens, num_kv_heads)

    @abc.abstractmethod
    def attend(self, platform: Platform, call: AttentionCall) -> Tensor:
        """Run one layer: QK-norm and RoPE if the call has them, the cache write, and attention.

        The call has a key and a value, and no `kv_scales`, `output_quant`, `gate` or `sinks`.
        """

    def attend_quantized(self, platform: Platform, call: AttentionCall) -> Tensor:
        """Run a layer that has `kv_scales` or `output_quant`. The default wraps `attend`."""
        return wrap_in_pytorch(self.attend, platform, call)

    def attend_gated(self, platform: Platform, call: AttentionCall) -> Tensor:
        """Run a layer that has a `gate`, and perhaps `kv_scales` or `output_quant`."""
        assert call.gate is not None
        ungated = call._replace(gate=None, output_quant=NO_QUANT)
        attend = self.attend if call.kv_scales is None else self.attend_quantized
        return _gate_and_quantize(attend(platform, ungated), call)

    def attend_with_sinks(self, platform: Platform, call: AttentionCall) -> Tensor:
        """Run a layer that has `sinks`, and perhaps `kv_scales`, `output_quant` or a `gate`."""
        raise ValueError(f'attention_backend="{self.name}" has no attention sinks')

    def attend_shared_kv(self, platform: Platform, call: AttentionCall) -> Tensor:
        """Run a layer that reads another's cache, so has no key or value. It has no `sinks`."""
        raise ValueError(f'attention_backend="{self.name}" cannot share a KV cache between layers')

    def attend_mla(self, platform: Platform, call: MLACall) -> Tensor:
        """Run one MLA layer."""
        raise ValueError(f'attention_backend="{self.name}" cannot read a cache of latents')

    def max_verify_query_len(
        self, num_heads: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> int:
        """The most tokens in a row of a verify step, for a layer of this shape: 1 + its drafts.

        The default is the documented limit, which is what fits in the tile of `verify.py`.
        """
        max_queries = _MAX_QUERY_ELEMENTS // max(128, head_dim)
        if head_dim > 256 and dtype is torch.float32:
            # A tile of 32 would not fit in the 99 KiB of shared memory of sm_86, 89 and 120.
            max_queries = min(max_queries // 2, 16)
        return max(1, max_queries * num_kv_heads // num_heads)


def wrap_in_pytorch(
    attend: Callable[[Platform, AttentionCall], Tensor], platform: Platform, call: AttentionCall
) -> Tensor:
    """Apply the call's `kv_scales`, `gate` and `output_quant` around `attend`, which gets none."""
    plain = call._replace(gate=None, output_quant=NO_QUANT)
    if call.kv_scales is None:
        output = attend(platform, plain)
    else:
        output = multiply(attend(platform, scale_inputs(plain)), call.kv_scales[1])
    return _gate_and_quantize(output, call)


def _gate_and_quantize(output: Tensor, call: AttentionCall) -> Tensor:
    if call.gate is not None:
        output = output * call.gate.sigmoid()
    if call.output_quant.format:
        return quantize(output.flatten(1), call.output_quant)
    return output.contiguous()
