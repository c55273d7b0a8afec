"""The memory floor: the bytes that a step must read, over the bandwidth of the device."""

import collections
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stepgraph.benchmarks.prompts import CLIP_SAMPLES
from stepgraph.config import checks
from stepgraph.kernels.attention.cache_spec import (
    CacheSpec,
    CrossAttentionSpec,
    SlidingWindowSpec,
    SparseAttentionSpec,
)
from stepgraph.kernels.recurrent.ops import CAUSAL_CONV, LINEAR_ATTENTION, SELECTIVE_SCAN
from stepgraph.kernels.recurrent.state_spec import ConvSpec, WindowSpec
from stepgraph.kernels.sparse_attention.ops import SPARSE_ATTENTION
from stepgraph.llm import LLM
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.attention import CrossAttention
from stepgraph.models.layers.basic import Embedding
from stepgraph.models.layers.hyper_connections import HyperConnection
from stepgraph.models.layers.linear import LinearBase, QuantizedWeight
from stepgraph.models.layers.moe import Experts
from stepgraph.models.layers.recurrent import LinearAttention, RecurrentLayer
from stepgraph.models.layers.sparse_attention import SparseAttention
from stepgraph.models.registry import cached_layers, recurrent_layers
from stepgraph.models.speech_seq2seq import SpeechSeq2Seq
from stepgraph.runtime.assembly.engine import Engine
from stepgraph.runtime.executors.uniproc import UniprocExecutor
from stepgraph.runtime.runner.memory_budget import device_memory

# Several times the last-level cache, so that the probe reads memory.
_CPU_PROBE_BYTES = 2**29
_GPU_PROBE_BYTES = 2**30
_MIN_L2_MULTIPLE = 4
_TRIALS = 3
_GPU_LAUNCHES = 20
_ENCODER_MODULES = {"image": "vision", "audio": "encoder"}
"""By modality: the model's child that runs only for a prompt."""


class StepBytes(NamedTuple):
    """The least that one decode step must read."""

    weights: int
    kv_cache: int
    recurrent_state: int


def memory_bandwidth(device: torch.device) -> float:
    """Bytes a second, measured now: the faster of a plain read, and a copy's reads and writes.

    On a CPU it uses as many threads as torch does.
    """
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"memory bandwidth can be measured on 'cpu' and 'cuda', not on '{device}'")
    size = _gpu_probe_bytes(device) if device.type == "cuda" else _CPU_PROBE_BYTES
    buffer = torch.ones((2, size // 2**21 * 2**18), dtype=torch.float32, device=device)
    source, target = buffer
    # `neg` and not `copy_`, which may go to a GPU's slower copy engine.
    probes = (buffer.sum, lambda: torch.neg(source, out=target))
    seconds = min(_probe_seconds(probe, device) for probe in probes for _ in range(_TRIALS))
    return buffer.nbytes / seconds


def decode_step_bytes(llm: LLM, batch_size: int, context: int, prefix_len: int = 0) -> StepBytes:
    """For `batch_size` sequences of `context` tokens, of which all share the first `prefix_len`.

    It is a lower bound for any tokens: they may all be routed to the same experts, and may all be
    the same row of an embedding table. Adapters and a draft model are not counted.
    """
    kv_cache = kv_cache_bytes(llm, batch_size, context, prefix_len)
    state = sum(state_bytes_by_operation(llm, batch_size).values())
    return StepBytes(_weight_bytes(_engine_of(llm).model), kv_cache, state)


def kv_cache_bytes(llm: LLM, batch_size: int, context: int, prefix_len: int = 0) -> int:
    """The part of `decode_step_bytes` that changes from step to step."""
    checks.integer("batch_size", batch_size, 1)
    checks.integer("context", context, 1)
    checks.integer("prefix_len", prefix_len, 0, context)
    engine = _engine_of(llm)
    kv_elements = 0
    for layer in cached_layers(engine.model):
        spec = layer.cache_spec
        if isinstance(spec, CrossAttentionSpec):
            assert isinstance(engine.model, SpeechSeq2Seq)
            num_tokens = batch_size * engine.model.encoder.num_frames(CLIP_SAMPLES)
        else:
            num_tokens = _tokens_read(spec, batch_size, context, prefix_len)
        kv_elements += num_tokens * torch.Size(spec.token_shape).numel()
    return kv_elements * engine.plan.cache_dtype.itemsize


def state_bytes_by_operation(llm: LLM, batch_size: int) -> dict[str, int]:
    """One read of each sequence's checkpoints, and of the earlier inputs in its windows.

    A scan's ring is left out, since it is empty after a fold.
    """
    engine = _engine_of(llm)
    layers = recurrent_layers(engine.model)
    fused_convs = {layer.conv1d for layer in layers if isinstance(layer, LinearAttention)}
    attention_windows = {x.state for x in engine.model.modules() if isinstance(x, SparseAttention)}
    totals: dict[str, int] = collections.defaultdict(int)
    for layer in layers:
        spec = layer.state_spec
        if isinstance(spec, WindowSpec):
            if layer not in attention_windows:  # a compressor reads its own only now and then
                continue
            operation = SPARSE_ATTENTION
            size = (spec.size - 1) * spec.num_channels * engine.plan.dtype.itemsize
        elif isinstance(spec, ConvSpec):
            operation = LINEAR_ATTENTION if layer in fused_convs else CAUSAL_CONV
            size = (spec.kernel_size - 1) * spec.num_channels * engine.plan.dtype.itemsize
        else:
            operation = LINEAR_ATTENTION if isinstance(layer, LinearAttention) else SELECTIVE_SCAN
            checkpoint, *_ = spec.tensors(checkpoint_interval=1, query_len=1)
            size = torch.Size(checkpoint.shape).numel() * torch.float32.itemsize
        totals[operation] += batch_size * size
    return dict(totals)


def _engine_of(llm: LLM) -> Engine:
    executor = llm.executor
    if not isinstance(executor, UniprocExecutor):
        raise ValueError("the memory floor needs the model in this process, and it is in workers")
    if not executor.info.generates:
        raise ValueError("a pooling model has no decode step")
    return executor.engine


def _tokens_read(spec: CacheSpec, batch_size: int, context: int, prefix_len: int) -> int:
    if isinstance(spec, SparseAttentionSpec):  # each row reads its own
        num_entries = context // spec.ratio
        return batch_size * min(num_entries, spec.max_read or num_entries)
    visible = min(context, spec.window) if isinstance(spec, SlidingWindowSpec) else context
    own = min(visible, context - prefix_len)
    shared = visible - own
    return batch_size * own + shared


def _weight_bytes(model: Backbone) -> int:
    # By address, so that a tied weight counts once: whole, as the LM head reads it.
    by_address: dict[int, int] = {}
    for tensor, num_bytes in _weight_reads(model):
        address = tensor.data_ptr()
        by_address[address] = max(num_bytes, by_address.get(address, 0))
    return sum(by_address.values())


def _weight_reads(module: nn.Module) -> Iterator[tuple[Tensor, int]]:
    """Each weight beneath `module`, and how many of its bytes a decode step reads."""
    if isinstance(module, Embedding | nn.Embedding):
        yield module.weight, module.weight[0].nbytes
        return
    if isinstance(module, Experts):
        num_held = module.down_proj.shape[0]
        num_read = max(0, module.top_k - (module.num_experts - num_held))  # others hold the rest
        for projection in module.children():
            for tensor, num_bytes in _weight_reads(projection):
                yield tensor, num_bytes * num_read // num_held
        return

    tensors: list[Tensor] = list(module.parameters(recurse=False))
    # Other modules' buffers are tables, as RoPE's is.
    if isinstance(module, LinearBase | QuantizedWeight | RecurrentLayer | HyperConnection):
        tensors += [x for name, x in module.named_buffers(recurse=False) if name != "tid2eid"]
    for tensor in tensors:
        if not tensor.is_meta:  # another pipeline stage holds it
            yield tensor, tensor.nbytes
    for name, child in module.named_children():
        if name != _prompt_only_child(module):
            yield from _weight_reads(child)


def _prompt_only_child(module: nn.Module) -> str | None:
    if isinstance(module, Backbone) and module.modality:
        return _ENCODER_MODULES.get(module.modality)
    if any(isinstance(child, CrossAttention) for child in module.children()):
        return "kv_proj"  # it fills the cross-attention cache
    return None


def _gpu_probe_bytes(device: torch.device) -> int:
    """An engine may hold nearly all of the GPU's memory."""
    free, _ = device_memory(device)
    size = min(_GPU_PROBE_BYTES, free // 2)
    needed = _MIN_L2_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size
    if size < needed:
        raise ValueError(
            f"measuring the bandwidth needs {2 * needed >> 20} MiB of free memory on {device}, "
            f"which has {free >> 20}; lower gpu_memory_utilization"
        )
    return size


def _probe_seconds(probe: Callable[[], object], device: torch.device) -> float:
    if device.type == "cpu":
        started = time.perf_counter()
        probe()
        return time.perf_counter() - started
    with torch.cuda.device(device):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        probe()  # the GPU is busy with it while the host queues the rest
        start.record()
        for _ in range(_GPU_LAUNCHES):
            probe()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3 / _GPU_LAUNCHES
