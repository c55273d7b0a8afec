"""Every operation whose tiles depend on a shape, called at the shapes of published models.

The tensors are on the meta device, so this is for kernels that are compiled and never launched.
"""

import dataclasses
import functools

import torch

from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.paged_backend import PagedBackend
from stepgraph.kernels.attention.paged_reference import NO_ROPE, RopeParams
from stepgraph.kernels.batch import ScoreParams
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.linear.lora_reference import Adapters
from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.linear.weight import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Weight
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.recurrent.calls import GatedNorm, StateWork
from stepgraph.kernels.recurrent.work import STATE_CHUNK_FIELDS, STATE_ROW_FIELDS
from tests.kernels.recurrent.layers import PUBLISHED
from tests.kernels.sparse_attention.published import sparse_attention
from tests.kernels.steps import STEPS, prepared_step, references, with_room_for_prefixes

BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn

# (hidden size, MLP size)
DENSE = {"Qwen3-0.6B": (1024, 3072), "Qwen3-8B": (4096, 12288)}
# (hidden size, an expert's size, experts, top-k)
EXPERTS = {"Qwen3-30B-A3B": (2048, 768, 128, 8)}
UNGATED_EXPERTS = {"Nemotron 3 Nano": (2688, 1856, 128, 6)}
# These are compiled only in the formats that they are published in.
PUBLISHED_EXPERTS = {
    "gpt-oss-20b": ((2880, 2880, 32, 4), ["mxfp4", BF16]),
    "DeepSeek-V4-Flash": ((4096, 2048, 256, 6), ["mxfp4"]),
    "DeepSeek-V4-Pro": ((7168, 3072, 384, 6), ["mxfp4"]),
    "Gemma 4 26B-A4B": ((2816, 704, 128, 8), [BF16]),
    "GLM-4.5": ((5120, 1536, 160, 8), [BF16]),
    "GLM-4.5-Air": ((4096, 1408, 128, 8), [BF16, "fp8 by channel, W8A8 token"]),
}
# (num_heads, num_kv_heads, head_dim)
ATTENTION = {
    "SmolLM2-135M": (9, 3, 64),
    "Qwen3-8B": (32, 8, 128),
    "Gemma 3 4B": (8, 4, 256),
    "Gemma 4's full layers": (8, 2, 512),
    "Gemma 4 12B's full layers": (16, 1, 512),
    "gpt-oss": (64, 8, 64),
    "GLM-4 MoE": (96, 8, 128),
}
# These also have an output gate, zero-centered QK-norms, and RoPE on a quarter of each head.
GATED_ATTENTION = {"Qwen3.5-2B": (8, 2, 256), "Qwen3.5-35B-A3B": (16, 2, 256)}
# The token counts at which the rules in tiles.py change their answers.
TOKENS = (1, 2, 3, 16, 32, 64, 128, 256, 1024, 4096)


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(weight_format, *shape):
    *rows, in_features = shape
    groups = (*rows, cdiv(in_features, 128))
    if weight_format == "fp8 by channel":
        return Fp8Weight(empty(*shape, dtype=FP8), empty(*rows, 1, dtype=FP32))
    if weight_format == "fp8 by block":
        return Fp8Weight(empty(*shape, dtype=FP8), empty(*groups, dtype=FP32))
    if weight_format == "int8":
        return Int8Weight(empty(*shape, dtype=torch.int8), empty(*rows, 1, dtype=FP32))
    if weight_format == "int4":
        packed = empty(*rows, in_features // 8, dtype=torch.int32)
        return Int4Weight(
            packed, empty(*groups, dtype=torch.half), empty(*groups, dtype=torch.uint8)
        )
    if weight_format == "mxfp4":
        packed = empty(*rows, in_features // 8, dtype=torch.int32)
        return Mxfp4Weight(packed, empty(*rows, in_features // 32, dtype=torch.uint8))
    return Weight(empty(*shape, dtype=weight_format))


def layer(weight_format, *shape, activation=""):
    """A format may end in its input scheme. An activation quantizes its result if it can."""
    name, _, scheme = str(weight_format).partition(", W8A8 ")
    projection = Projection(
        weight(name if scheme else weight_format, *shape),
        activation=activation,
        gated=activation == "silu",
        input_scheme=scheme,
        input_scale=empty(1, dtype=FP32) if scheme == "static" else None,
    )
    if activation and scheme in ("static", "block"):
        return projection._replace(output_quant=projection.input_quant)
    return projection


def dense_layers(kernels, weight_format, sizes):
    """The projection into the residual stream, the norm, and the gated projection after it."""
    dtype = FP32 if weight_format is FP32 else BF16
    hidden_size, intermediate_size = sizes
    into = layer(weight_format, hidden_size, hidden_size)
    onward = layer(weight_format, 2 * intermediate_size, hidden_size, activation="silu")
    norm = Norm("rms", empty(hidden_size, dtype=dtype), None, 1e-6)
    for num_tokens in TOKENS:
        x = empty(num_tokens, hidden_size, dtype=dtype)
        kernels.add_and_project(x, into, x, norm, onward)


def experts(kernels, weight_format, sizes, gated=True):
    dtype = FP32 if weight_format is FP32 else BF16
    hidden_size, intermediate_size, num_experts, top_k = sizes
    router = Projection(weight(dtype, num_experts, hidden_size))
    up_shape = (num_experts, (1 + gated) * intermediate_size, hidden_size)
    up = layer(weight_format, *up_shape, activation="silu" if gated else "relu2")
    down = layer(weight_format, num_experts, hidden_size, intermediate_size)
    for num_tokens in (1, 32, 64, 256, 512, 4096):
        x = empty(num_tokens, hidden_size, dtype=dtype)
        logits = kernels.project(x, None, router)
        topk = kernels.route(logits, None, Routing(top_k), empty(num_tokens, dtype=torch.int32))
        kernels.mix_experts(x, *topk, up, down, (x, None))


@functools.cache
def batch_of(kind, num_kv_heads, query_len=1):
    rows = {
        "few": [],
        "many": [(1, 1, 0)] * 62,
        "mixed": STEPS["mixed"],
        "long chunk": [(0, 600, 0)],
        "verify": [(1, query_len, 0)] * 6,
    }[kind]
    batch = prepared_step(
        references(), rows or [(1, 1, 0)], num_kv_heads, 1, query_len=query_len
    ).batch
    if kind == "few":
        first = {name: getattr(batch, name)[:1] for name in ("rows", "positions", "owners")}
        return dataclasses.replace(batch, **first)
    return with_room_for_prefixes(batch) if kind in ("mixed", "long chunk") else batch


def attend(kernels, batch, sizes, dtype, cache_dtype, rotates=True):
    num_heads, num_kv_heads, head_dim = sizes
    projected = empty(len(batch.positions), num_heads + 2 * num_kv_heads, head_dim, dtype=dtype)
    norm_weight = empty(head_dim, dtype=dtype)
    rotation = (
        RopeParams(empty(9, head_dim, dtype=FP32), norm_weight, norm_weight, 1e-6)
        if rotates
        else NO_ROPE
    )
    cache = empty(9, 2, num_kv_heads, 16, head_dim, dtype=cache_dtype)
    query, key, value = projected.split([num_heads, num_kv_heads, num_kv_heads], 1)
    rest = cache, batch, ScoreParams(1.0)
    if sizes in GATED_ATTENTION.values():
        table = empty(9, head_dim // 4, dtype=FP32)
        rotation = rotation._replace(table=table, norm_kind="zero_centered_rms")
        query, gate = empty(len(query), num_heads, 2 * head_dim, dtype=dtype).chunk(2, -1)
        kernels.store_and_attend_gated(query, key, value, rotation, *rest, None, None, gate)
    else:
        kernels.store_and_attend(query, key, value, rotation, *rest)


def attention(kernels, sizes, dtype, cache_dtype):
    _, num_kv_heads, _ = sizes
    for kind in ("few", "many", "mixed"):
        attend(kernels, batch_of(kind, num_kv_heads), sizes, dtype, cache_dtype)
    max_query_len = min(32, PagedBackend().max_verify_query_len(*sizes, dtype))
    if max_query_len < 2:  # the heads leave no room for drafts
        return
    for query_len in sorted({min(4, max_query_len), max(2, max_query_len // 2), max_query_len}):
        attend(kernels, batch_of("verify", num_kv_heads, query_len), sizes, dtype, cache_dtype)
    widest = with_room_for_prefixes(batch_of("verify", num_kv_heads, max_query_len))
    attend(kernels, widest, sizes, dtype, cache_dtype)


def mla(kernels, num_heads, dtype, cache_dtype):
    """DeepSeek's sizes: V2-Lite has 16 heads, and V3 has 128."""
    latent = MLAParams(
        empty(512, dtype=dtype),
        1e-6,
        empty(9, 64, dtype=FP32),
        True,
        empty(num_heads * 256, 512, dtype=dtype),
    )
    cache = empty(9, 1, 1, 16, 576, dtype=cache_dtype)
    for kind in ("few", "many", "mixed", "long chunk"):
        batch = batch_of(kind, 1)
        query = empty(len(batch.positions), num_heads, 192, dtype=dtype)
        compressed = empty(len(batch.positions), 576, dtype=dtype)
        kernels.attend_latents(query, compressed, latent, cache, batch, 1.0)


def encoders(kernels, num_heads, head_dim, dtype):
    batch = batch_of("mixed", num_heads)
    query, key, value = empty(len(batch.positions), 3 * num_heads, head_dim, dtype=dtype).split(
        num_heads, 1
    )
    cache = empty(9, 2, num_heads, 16, head_dim, dtype=dtype)
    kernels.attend_within(query, key, value, batch.positions, batch.owners, 1.0)
    patches = empty(len(query), 48, 80, dtype=dtype).split(16, 1)  # Qwen2.5-VL's
    kernels.attend_within_images(*patches, batch.positions, batch.owners, 1.0)
    kernels.attend_to_source(query, cache, batch.rows, batch.block_table, 1500, 1.0)


def cohere_asr(kernels, dtype):
    batch = batch_of("mixed", 8)
    num_tokens = len(batch.positions)
    query, key, value = empty(num_tokens, 24, 160, dtype=dtype).split(8, 1)
    position_scores = empty(8, num_tokens, 880, dtype=dtype)
    kernels.attend_relative(query, key, value, position_scores, batch.rows, 438, 1.0)
    query = empty(num_tokens, 8, 128, dtype=dtype)
    cache = empty(9, 2, 8, 16, 128, dtype=dtype)
    lengths = empty(len(batch.block_table), dtype=torch.int32)
    kernels.attend_to_source_varlen(query, cache, batch.rows, batch.block_table, lengths, 1.0)


def lora(kernels, rank, dtype):
    """On Qwen3-8B's merged Q, K and V."""
    sizes = [4096, 1024, 1024]
    ranks, token_slots, adapter_slots = (
        empty(*shape, dtype=torch.int32) for shape in ((4, 3), (32,), (8,))
    )
    down, up = empty(4, 3, rank, 4096, dtype=dtype), empty(4, sum(sizes), rank, dtype=dtype)
    y = empty(32, sum(sizes), dtype=dtype)
    kernels.adapt(
        empty(32, 4096, dtype=dtype),
        y,
        Adapters(down, up, ranks, token_slots, adapter_slots, sizes),
        y,
    )


def recurrent_layer(kernels, name, dtype, query_lens=(1, 3, 16)):
    def work(num_rows, num_chunks):
        return StateWork(
            empty(1 + num_rows, STATE_ROW_FIELDS, dtype=torch.int32),
            empty(1 + num_chunks, STATE_CHUNK_FIELDS, dtype=torch.int32),
        )

    for query_len in query_lens:
        layer = PUBLISHED[name](dtype, query_len)
        steps = [(query_len, work(1, 0)), (64 * query_len, work(64, 0)), (512, work(256, 520))]
        for num_tokens, step in steps:
            layer.run(kernels, empty(num_tokens, layer.width, dtype=dtype), step)
    rows, slots = empty(1, 4, dtype=torch.int32), empty(1024, dtype=torch.int32)
    kernels.prepare_states(rows, slots, slots, 16, work(1, 0))
    x = empty(1, 8192, dtype=dtype)
    kernels.gated_rms_norm(x, x, GatedNorm(x[0], 8192, 1e-5, norm_before_gate=False))


def cases(kernels, invariant, has_fp8):
    """Yields (label, a call that launches its kernels). Before sm_89, only weights may be FP8."""
    formats = [BF16, FP32, "int4", "int8", "int8, W8A8 token", "fp8 by channel", "fp8 by block"]
    if has_fp8:
        formats += [f"fp8 by channel, W8A8 {scheme}" for scheme in ("token", "static")]
        formats += ["fp8 by block, W8A8 block"]
    types = [(BF16, BF16), (FP32, FP32), *([(BF16, FP8)] if has_fp8 else [])]
    for weight_format in formats:
        for name, sizes in DENSE.items():
            yield (
                f"{name}, {weight_format}",
                functools.partial(dense_layers, kernels, weight_format, sizes),
            )
        for name, sizes in EXPERTS.items():
            yield (
                f"{name}, {weight_format}",
                functools.partial(experts, kernels, weight_format, sizes),
            )
        for name, sizes in UNGATED_EXPERTS.items():
            call = functools.partial(experts, kernels, weight_format, sizes, gated=False)
            yield f"{name}, {weight_format}", call
        if "W8A8" not in str(weight_format):
            call = functools.partial(dense_layers, invariant, weight_format, DENSE["Qwen3-0.6B"])
            yield f"Qwen3-0.6B, {weight_format}, batch invariant", call
    for name, (sizes, published_formats) in PUBLISHED_EXPERTS.items():
        for weight_format in published_formats:
            if weight_format in (*formats, "mxfp4"):
                call = functools.partial(experts, kernels, weight_format, sizes)
                yield f"{name}, {weight_format}", call
    yield "Qwen3-8B, mxfp4", functools.partial(dense_layers, kernels, "mxfp4", DENSE["Qwen3-8B"])
    yield "Gemma 4 31B", functools.partial(dense_layers, kernels, BF16, (5376, 21504))
    for dtype, cache_dtype in types:
        label = f"sparse attention, {dtype}, cache of {cache_dtype}"
        yield label, functools.partial(sparse_attention, kernels, dtype, cache_dtype)
        for name, sizes in (ATTENTION | GATED_ATTENTION).items():
            label = f"{name}, {dtype}, cache of {cache_dtype}"
            yield label, functools.partial(attention, kernels, sizes, dtype, cache_dtype)
            batch = batch_of("mixed", sizes[1])
            call = functools.partial(attend, invariant, batch, sizes, dtype, cache_dtype)
            yield f"{label}, batch invariant", call
        label = f"DeepSeek, {dtype}, cache of {cache_dtype}"
        yield label, functools.partial(mla, kernels, 16, dtype, cache_dtype)
    yield "Mixtral, int4", functools.partial(experts, kernels, "int4", (4096, 14336, 8, 2))
    yield "DeepSeek-V3", functools.partial(mla, kernels, 128, BF16, BF16)
    for dtype in (torch.half, FP32):
        yield f"Whisper large-v3, {dtype}", functools.partial(encoders, kernels, 20, 64, dtype)
        yield f"Cohere ASR, {dtype}", functools.partial(cohere_asr, kernels, dtype)
        for name in PUBLISHED:
            yield f"{name}, {dtype}", functools.partial(recurrent_layer, kernels, name, dtype)
        yield f"LoRA of rank 1,024, {dtype}", functools.partial(lora, kernels, 1024, dtype)
