"""Compile the kernels for a GPU that is not there, and never launch them.

Each of the two entry points takes over Triton's driver, so it needs a process of its own.
"""

import dataclasses
import functools
import json
import re
import types

import torch
from triton import knobs
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.runtime import JITFunction, driver

empty = functools.partial(torch.zeros, dtype=torch.bfloat16)


class AbsentGPU:
    """A Triton driver that names a compilation target and has no device."""

    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)
        properties = {"multiprocessor_count": 132}
        self.utils = types.SimpleNamespace(get_device_properties=lambda device: properties)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability):
    """Returns a dict that collects each kernel's compiled variants by name."""
    compiled, launch = {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
        compiled.setdefault(self.__name__, {})[kernel.hash] = kernel

    driver.set_active(AbsentGPU(capability))
    JITFunction.run = compile_only
    return compiled


def stop_after_allocation(backend, stages, options, language, capability):
    """A kernel's memory is known before LLVM and ptxas run, which take most of the time."""

    def allocate(module, metadata):
        manager = ir.pass_manager(module.context)
        ptx_version = get_ptx_version_from_options(options, capability)
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        passes.ttgpuir.add_allocate_warp_groups(manager)
        passes.convert.add_scf_to_cf(manager)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, ptx_version)
        nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
        manager.run(module, "allocate")
        metadata["name"] = module.get_entry_func_name()
        metadata["shared"] = module.get_int_attr("ttg.shared")
        metadata["tmem_size"] = module.get_int_attr("ttg.tensor_memory_size")
        return ""

    stages["llir"] = allocate
    stages["ptx"] = lambda *_: ""
    stages["cubin"] = lambda *_: b""


def allocation_hook(*arguments):
    """Without arguments, Triton asks a hook for its part of the cache's key."""
    if not arguments:
        return "allocation", "allocation"
    return stop_after_allocation(*arguments)


def needs_of(kernel):
    """The shared and tensor memory that a compiled variant needs, and what identifies it."""
    constants = {kernel.src.fn.arg_names[path[0]]: x for path, x in kernel.src.constants.items()}
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_columns": kernel.metadata.tmem_size or 0,
        "stages": kernel.metadata.num_stages,
        "constants": {name: str(x) for name, x in constants.items() if name.isupper()},
    }


def programs_per_sm(kernel):
    """Hopper's GEMM divides an SM's registers among them. Its producer adds four warps."""
    if kernel.name != "_hopper_gemm":
        return 1
    return 65536 // (32 * (kernel.metadata.num_warps + 4) * kernel.metadata.maxnreg)


def linear_and_moe(kernels, capability):
    from stepgraph.kernels.linear.projection_reference import Norm, Projection
    from stepgraph.kernels.moe.reference import Routing
    from tests.kernels.steps import MXFP4, random_weight, w8a8_projection

    for quantization, token_counts in (
        (None, (1, 32, 64, 200, 1000)),
        ("4-bit with zeros", (1, 32, 1000)),
        (MXFP4, (1, 32, 1000)),
        ("float8 by channel", (1, 32, 1000)),
    ):
        weight = functools.partial(random_weight, quantization, torch.bfloat16)
        into = Projection(weight(1024, 128))
        onward = Projection(weight(2048, 1024), None, "silu", True)
        up = Projection(weight(4, 128, 128), None, "silu", True)
        down = Projection(weight(4, 128, 64))
        for num_tokens in token_counts:
            norm, x = Norm("rms", empty(1024), None, 1e-6), empty(num_tokens, 128)
            kernels.add_and_project(x, into, empty(num_tokens, 1024), norm, onward)
            topk = kernels.route(
                empty(num_tokens, 4), None, Routing(2), torch.zeros(num_tokens).int()
            )
            kernels.mix_experts(x, *topk, up, down, (x, None))
    token_ids = torch.zeros(1).int()
    kernels.map_experts(topk[0], torch.zeros(4, 64).int(), torch.zeros(4).long())
    routing = Routing(2, "sqrtsoftplus")
    kernels.route_by_hash(empty(1, 4), torch.zeros(9, 2).int(), token_ids, routing, token_ids)
    for name in ["int8 by token", *(["fp8 by token", "fp8 in blocks"] if capability >= 89 else [])]:
        for num_tokens in (1, 32, 3000):
            kernels.project(empty(num_tokens, 256), None, w8a8_projection(name, 1024, 256))


def all_to_all():
    from stepgraph.kernels.moe.all_to_all import PeerAllToAll
    from stepgraph.kernels.moe.exchange_buffers import BufferLayout, ExchangeLimits
    from stepgraph.kernels.moe.routed_tokens import PeerExperts, RoutedTokens
    from stepgraph.kernels.peer_memory import barrier

    layout = BufferLayout(ExchangeLimits(4, 2 * 7168, 6), 2)
    flags = torch.zeros(2).long()
    memory = types.SimpleNamespace(
        data=torch.zeros(layout.num_bytes, dtype=torch.uint8),
        offsets=flags,
        barrier=lambda: barrier(flags, flags, flags.int(), 0, 10**10),
    )
    peer, experts = PeerAllToAll(memory, layout, 0), PeerExperts(0, 16, 16)
    tokens = RoutedTokens(empty(4, 7168), torch.zeros(4, 6).int(), torch.zeros(4, 6))
    received = peer.dispatch(tokens, experts, 0)
    peer.combine(received.x, received.topk_ids, tokens.topk_ids, experts, 0)


def attention(kernels):
    from stepgraph.kernels.attention.mla_reference import MLAParams
    from stepgraph.kernels.attention.paged_reference import RopeParams
    from stepgraph.kernels.batch import ScoreParams
    from tests.kernels.steps import (
        STEPS,
        VERIFY_ROWS,
        prepared_step,
        references,
        with_room_for_prefixes,
    )

    for rows in (STEPS["decode"], [(1, 1, 0)] * 200, [(0, 1100, 0)], VERIFY_ROWS):
        query_len = 32 if rows is VERIFY_ROWS else 1
        batch = prepared_step(references(), rows, 1, 128, torch.bfloat16, query_len=query_len).batch
        query, key, value = empty(len(batch.positions), 6, 128).split([4, 1, 1], 1)
        rotation = RopeParams(torch.zeros(9, 128), empty(128), empty(128), 1e-6)
        for step in (batch, with_room_for_prefixes(batch))[: 2 if rows is VERIFY_ROWS else 1]:
            kernels.store_and_attend(
                query, key, value, rotation, *step.caches, step, ScoreParams(1.0)
            )
        # Qwen3.5's: partial RoPE, zero-centered norms and an output gate.
        rotation = rotation._replace(table=torch.zeros(9, 32), norm_kind="zero_centered_rms")
        kernels.store_and_attend_gated(
            query, key, value, rotation, *batch.caches, batch, ScoreParams(1.0), None, None, query
        )
        # Its M-RoPE.
        images, axes = torch.zeros(9, 5).int(), torch.zeros(16).int()
        kernels.prepare_mrope(batch, images, rotation.table, axes, rotation.table)
        rotation = rotation._replace(by_token=True)
        kernels.store_and_attend(
            query, key, value, rotation, *batch.caches, batch, ScoreParams(1.0)
        )
    kernels.rotate_patches(empty(9, 32, 72), torch.zeros(9, 72))
    # Hopper has its own prefill kernel, but not for heads so small.
    batch = with_room_for_prefixes(prepared_step(references(), STEPS["mixed"], 1, 16).batch)
    kernels.attend(torch.zeros(len(batch.positions), 2, 16), *batch.caches, batch, ScoreParams(1.0))
    latent = MLAParams(empty(512), 1e-6, torch.zeros(9, 64), True, empty(16 * 256, 512))
    for rows in (STEPS["mixed"], [(0, 600, 0)]):  # the second is long enough to be expanded
        batch = prepared_step(references(), rows, 1, 576, torch.bfloat16, kv_parts=1).batch
        batch = with_room_for_prefixes(batch)
        query, compressed = empty(len(batch.positions), 16, 192), empty(len(batch.positions), 576)
        kernels.attend_latents(query, compressed, latent, *batch.caches, batch, 1.0)
    # Hopper has its own decode kernel, but not for RoPE keys so small.
    latent = MLAParams(empty(32), 1e-6, torch.zeros(9, 16), True, empty(2 * 32, 32))
    batch = prepared_step(references(), STEPS["decode"], 1, 48, torch.bfloat16, kv_parts=1).batch
    query, compressed = empty(len(batch.positions), 2, 32), empty(len(batch.positions), 48)
    kernels.attend_latents(query, compressed, latent, *batch.caches, batch, 1.0)


def sinks_and_shared_kv(kernels):
    from stepgraph.kernels.attention.paged_reference import RopeParams
    from stepgraph.kernels.batch import ScoreParams
    from tests.kernels.steps import STEPS, VERIFY_ROWS, prepared_step, references

    for rows, query_len in ((STEPS["mixed"], 1), (VERIFY_ROWS, 3)):
        batch = prepared_step(references(), rows, 1, 64, torch.bfloat16, query_len=query_len).batch
        query, key, value = empty(len(batch.positions), 10, 64).split([8, 1, 1], 1)
        rotation = RopeParams(torch.zeros(9, 64), None, None, 0.0)
        rest = *batch.caches, batch, ScoreParams(1.0, 128), None, None, None
        kernels.store_and_attend_with_sinks(query, key, value, rotation, *rest, empty(8))
        kernels.attend_shared_kv(query, rotation._replace(query_gain=empty(64)), *rest)


def hyper_connections(kernels):
    """At DeepSeek-V4-Pro's size."""
    from stepgraph.kernels.hyper_connections.reference import StreamRead, StreamWrite

    meta = functools.partial(torch.empty, device="meta")
    for dtype, num_tokens in [(torch.float32, 99), *((torch.bfloat16, x) for x in (1, 64, 4096))]:
        streams = meta(num_tokens, 4, 7168, dtype=dtype)
        write = StreamWrite(streams[:, 0], meta(num_tokens, 20))
        weights = meta(24, 4 * 7168), meta(24), meta(3)
        kernels.read_streams(streams, write, StreamRead(*weights, 0.1, 0.1, 20, streams[0, 0], 0.1))
    kernels.write_streams(streams, write)


def encoders(kernels):
    from stepgraph.kernels.attention.non_causal_reference import EncoderMask
    from tests.kernels.steps import STEPS, prepared_step, references

    for head_dim, dtype in ((64, torch.bfloat16), (32, torch.float32)):
        batch = prepared_step(references(), STEPS["mixed"], 2, head_dim, dtype).batch
        query, key, value = empty(len(batch.positions), 6, head_dim, dtype=dtype).split(2, 1)
        kernels.attend_within(query, key, value, batch.positions, batch.owners, 1.0)
        kernels.attend_within_images(query, key, value, batch.positions, batch.owners, 1.0)
        mask = EncoderMask(64, empty(2, 257, dtype=dtype), empty(len(query), dtype=torch.bool))
        kernels.attend_within_masked(query, key, value, batch.positions, batch.owners, 1.0, mask)
        kernels.attend_to_source(query, *batch.caches, batch.rows, batch.block_table, 1500, 1.0)
        lengths = empty(len(batch.block_table), dtype=torch.int32)
        kernels.attend_to_source_varlen(
            query, *batch.caches, batch.rows, batch.block_table, lengths, 1.0
        )
        position_scores = empty(2, len(query), 880, dtype=dtype)
        kernels.attend_relative(query, key, value, position_scores, batch.rows, 438, 1.0)


def speculation(kernels):
    from stepgraph.kernels.step.ngram_lookup_reference import NgramParams
    from tests.kernels.steps import VERIFY_ROWS, parallel_plan, prepared_step

    step = prepared_step(kernels, VERIFY_ROWS, query_len=3)
    computed = step.state.computed
    kernels.plan_parallel_drafts(step.schedule, computed, computed, 1, parallel_plan(8, 2))
    kernels.accept_drafts(
        step.state, step.batch.rows, step.tokens, step.draws, step.tokens, step.last
    )
    for corpus in (None, step.tokens):
        kernels.look_up_drafts(step.schedule, step.state, corpus, NgramParams(1, 9, True), 7)


def recurrent(kernels):
    from tests.kernels.real_shapes import GATED_ATTENTION, attend, batch_of, recurrent_layer

    for name in ("Qwen3.5-35B-A3B", "mamba-130m", "LFM2"):
        recurrent_layer(kernels, name, torch.bfloat16, query_lens=[1])
    sizes = next(iter(GATED_ATTENTION.values()))
    attend(kernels, batch_of("few", sizes[1]), sizes, torch.bfloat16, torch.bfloat16)


def lora_and_batch_invariance(kernels, invariant):
    from stepgraph.kernels.attention.paged_reference import NO_ROPE
    from stepgraph.kernels.batch import ScoreParams
    from stepgraph.kernels.linear.projection_reference import Projection
    from stepgraph.kernels.linear.weight import Weight
    from tests.kernels.linear.test_lora import adapters_for
    from tests.kernels.steps import STEPS, prepared_step, references

    adapters, y = adapters_for(9, 1024, [256, 64], torch.bfloat16), empty(9, 320)
    kernels.adapt(empty(9, 1024), y, adapters, y)
    kernels.adapt(adapters.owners, y, adapters, empty(9, 320))
    for num_tokens in (1000, 3000):
        invariant.project(empty(num_tokens, 128), None, Projection(Weight(empty(1024, 128))))
    batch = prepared_step(references(), STEPS["mixed"], 1, 128, torch.bfloat16).batch
    heads = empty(len(batch.positions), 6, 128).split([4, 1, 1], 1)
    invariant.store_and_attend(*heads, NO_ROPE, *batch.caches, batch, ScoreParams(1.0, 9))


def timestamps(kernels):
    """At Whisper's sizes."""
    from stepgraph.kernels.batch import SampleRows
    from stepgraph.kernels.sampling.timestamps_reference import TimestampIds

    slots = torch.zeros(2, dtype=torch.int32)
    tokens = torch.zeros(2, 448, dtype=torch.int32)
    logits = torch.zeros(2, 51865, dtype=torch.float16)
    ids = TimestampIds(50257, 50364, 50414)
    kernels.mask_timestamps(logits, SampleRows(slots, slots), tokens, slots, ids)


def every_kernel(folder, capability):
    """Print the needs of each kernel, compiled to machine code at small shapes."""
    compiled = compile_instead_of_launching(int(capability))

    from stepgraph.graphs.keys import StepKey
    from stepgraph.kernels.platforms import (
        find_platform,
        register_batch_invariant,
        register_platform,
    )
    from tests.engines import engine_of, small_llm
    from tests.kernels.sparse_attention.published import sparse_attention

    kernels = dataclasses.replace(find_platform("triton"), device="cpu", capturable=False)
    register_platform("absent", kernels)
    with small_llm(folder, platform="absent", dtype="bfloat16") as llm:
        engine_of(llm).core.runner.dummy_run(StepKey(64, 8, False, 1, False))
    linear_and_moe(kernels, int(capability))
    all_to_all()
    attention(kernels)
    sinks_and_shared_kv(kernels)
    hyper_connections(kernels)
    sparse_attention(kernels, torch.bfloat16, torch.bfloat16, (1, 64))
    encoders(kernels)
    timestamps(kernels)
    speculation(kernels)
    recurrent(kernels)
    lora_and_batch_invariance(kernels, find_platform(register_batch_invariant("triton")))
    print(json.dumps([needs_of(x) for variants in compiled.values() for x in variants.values()]))


def real_shapes(capability, pattern=""):
    """Print the needs of each kernel that the cases which match `pattern` launch."""
    compiled = compile_instead_of_launching(int(capability))
    knobs.runtime.add_stages_inspection_hook = allocation_hook

    from stepgraph.kernels.platforms import find_platform, register_batch_invariant
    from tests.kernels.real_shapes import cases

    platforms = find_platform("triton"), find_platform(register_batch_invariant("triton"))
    needs = []
    for label, call in cases(*platforms, has_fp8=int(capability) >= 89):
        if re.search(pattern, label):
            compiled.clear()
            call()
            kernels = [x for variants in compiled.values() for x in variants.values()]
            needs += [
                needs_of(x) | {"case": label, "programs_per_sm": programs_per_sm(x)}
                for x in kernels
            ]
    print(json.dumps(needs))
