"""Platforms: which implementation of each operation an engine uses, and finding one by name.

A torch op takes only tensors and scalars, so compiled code refers to a platform by its name.
"""

import dataclasses
import functools
from importlib import metadata

from stepgraph.kernels import batch_invariant_reference
from stepgraph.kernels.attention import (
    cross_reference,
    mla_reference,
    non_causal_reference,
    paged_reference,
    relative_reference,
)
from stepgraph.kernels.hyper_connections import reference as streams_reference
from stepgraph.kernels.linear import lora_reference, projection_reference
from stepgraph.kernels.moe import expert_map_reference, grouped_linear_reference
from stepgraph.kernels.moe import reference as moe_reference
from stepgraph.kernels.protocols import (
    attention,
    hyper_connections,
    linear,
    moe,
    recurrent,
    sampling,
    sparse_attention,
    step,
)
from stepgraph.kernels.recurrent import (
    conv_reference,
    gated_norm_reference,
    linear_attention_reference,
    prepare_reference,
    selective_scan_reference,
)
from stepgraph.kernels.sampling import (
    gumbel_reference,
    logit_ops_reference,
    logprobs_reference,
    penalties_reference,
    timestamps_reference,
    top_k_top_p_reference,
)
from stepgraph.kernels.sparse_attention import reference as sparse_reference
from stepgraph.kernels.step import (
    inputs_reference,
    mrope_reference,
    ngram_lookup_reference,
    parallel_drafts_reference,
    speculation_reference,
)

ENTRY_POINT_GROUP = "stepgraph.platforms"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Platform:
    """A device and the operations that run on it. Any left out is the PyTorch reference."""

    device: str | None = None
    """A torch device type. None takes CUDA if there is a GPU, and else the CPU."""
    capturable: bool = False
    """No operation waits for the device, so steps can be CUDA graphs and the host can run ahead."""
    shares_prefixes: bool = False
    """Its attention operations follow `Batch.prefix_work`. Otherwise that is left empty."""
    supports_w8a8: bool = False
    """Its own `project`, `add_and_project` and `mix_experts` take W8A8 layers and INT8 weights.

    They then follow `Projection.input_scheme` and `output_quant`, and take an `x` that is quantized
    already. Otherwise activations stay unquantized, and INT8 checkpoints are refused.
    """

    apply_writes: step.ApplyWrites = inputs_reference.apply_writes
    prepare_inputs: step.PrepareInputs = inputs_reference.prepare_inputs
    prepare_mrope: step.PrepareMRope = mrope_reference.prepare_mrope
    commit_step: step.CommitStep = inputs_reference.commit_step
    prepare_spans: step.PrepareSpans = speculation_reference.prepare_spans
    accept_drafts: step.AcceptDrafts = speculation_reference.accept_drafts
    look_up_drafts: step.LookUpDrafts = ngram_lookup_reference.look_up_drafts
    plan_parallel_drafts: step.PlanParallelDrafts = parallel_drafts_reference.plan_parallel_drafts

    rotate_patches: attention.RotatePatches = paged_reference.rotate_patches
    write_cache: attention.WriteCache = paged_reference.write_cache
    attend: attention.Attend = paged_reference.attend
    store_and_attend: attention.StoreAndAttend | None = None
    """None runs RoPE, `write_cache` and `attend` in turn."""
    store_and_attend_quantized: attention.StoreAndAttendQuantized | None = None
    """None scales and quantizes in PyTorch, around the operations above."""
    store_and_attend_gated: attention.StoreAndAttendGated | None = None
    """None applies gated attention's output gate in PyTorch, after the operations above."""
    attend_with_sinks: attention.AttendWithSinks = paged_reference.attend_with_sinks
    store_and_attend_with_sinks: attention.StoreAndAttendWithSinks | None = None
    """None runs RoPE, `write_cache` and `attend_with_sinks` in turn, and the rest in PyTorch."""
    attend_shared_kv: attention.AttendSharedKV | None = None
    """None runs RoPE and `attend` in turn, and the rest in PyTorch."""
    attend_latents: attention.AttendLatents = mla_reference.attend_latents
    attend_within: attention.AttendWithin = non_causal_reference.attend_within
    attend_within_images: attention.AttendWithin | None = None
    """For a vision tower, whose rows are long and have no padding. None runs `attend_within`."""
    attend_within_masked: attention.AttendWithinMasked = non_causal_reference.attend_within_masked
    attend_to_source: attention.AttendToSource = cross_reference.attend_to_source
    attend_to_source_varlen: attention.AttendToSourceVarlen = (
        cross_reference.attend_to_source_varlen
    )
    attend_relative: attention.AttendRelative = relative_reference.attend_relative

    store_entries: sparse_attention.StoreEntries = sparse_reference.store_entries
    compress: sparse_attention.Compress = sparse_reference.compress
    select_entries: sparse_attention.SelectEntries = sparse_reference.select_entries
    attend_sparse: sparse_attention.AttendSparse = sparse_reference.attend_sparse
    attend_sparse_latents: sparse_attention.AttendSparseLatents = (
        sparse_reference.attend_sparse_latents
    )
    project_groups: sparse_attention.ProjectGroups = grouped_linear_reference.project_groups

    prepare_states: recurrent.PrepareStates = prepare_reference.prepare_states
    causal_conv: recurrent.CausalConv = conv_reference.causal_conv
    linear_attention: recurrent.LinearAttention = linear_attention_reference.linear_attention
    selective_scan: recurrent.SelectiveScan = selective_scan_reference.selective_scan
    gated_rms_norm: recurrent.GatedRMSNorm = gated_norm_reference.gated_rms_norm

    write_streams: hyper_connections.WriteStreams = streams_reference.write_streams
    read_streams: hyper_connections.ReadStreams = streams_reference.read_streams

    router_logits: moe.RouterLogits = moe_reference.router_logits
    route: moe.Route = moe_reference.route
    route_by_hash: moe.RouteByHash = moe_reference.route_by_hash
    map_experts: moe.MapExperts = expert_map_reference.map_experts
    mix_experts: moe.MixExperts = moe_reference.mix_experts

    project: linear.Project = projection_reference.project
    add_and_project: linear.AddAndProject = projection_reference.add_and_project
    adapt: linear.Adapt = lora_reference.adapt

    mask_tokens: sampling.MaskTokens = logit_ops_reference.mask_tokens
    add_bias: sampling.AddBias = logit_ops_reference.add_bias
    penalize: sampling.Penalize = penalties_reference.penalize
    count_tokens: sampling.CountTokens = penalties_reference.count_tokens
    ban_tokens: sampling.BanTokens = logit_ops_reference.ban_tokens
    end_thinking: sampling.EndThinking = logit_ops_reference.end_thinking
    mask_timestamps: sampling.MaskTimestamps = timestamps_reference.mask_timestamps
    find_cutoffs: sampling.FindCutoffs = top_k_top_p_reference.find_cutoffs
    draw: sampling.Draw = gumbel_reference.draw
    rank_tokens: sampling.RankTokens = logprobs_reference.rank_tokens

    @property
    def runs_w8a8(self) -> bool:
        """The references do, so a platform that keeps all three needs no flag."""
        return self.supports_w8a8 or (
            self.project is projection_reference.project
            and self.add_and_project is projection_reference.add_and_project
            and self.mix_experts is moe_reference.mix_experts
        )


_registered: dict[str, Platform] = {"torch": Platform(shares_prefixes=True)}
_batch_invariant_variants: dict[str, Platform] = {}


def register_platform(name: str, platform: Platform) -> None:
    """Make `LLM(platform=name)` run on `platform`."""
    if name == "triton" or _registered.get(name, platform) != platform:
        raise ValueError(f"the platform name {name!r} is taken")
    _registered[name] = platform


def registered_platforms() -> dict[str, Platform]:
    """Users' platforms, by name."""
    return {name: platform for name, platform in _registered.items() if name != "torch"}


def find_platform(name: str) -> Platform:
    """A built-in, registered or installed platform, or one from `register_batch_invariant`."""
    if name == "triton":
        return _triton_platform()
    if name in _batch_invariant_variants:
        return _batch_invariant_variants[name]
    if name not in _registered:
        _register_installed(name)
    return _registered[name]


def register_batch_invariant(name: str) -> str:
    """Register the batch-invariant variant of the platform `name`, and return the variant's name.

    In the variant, a token's result does not depend on the rest of its step. Triton has kernels for
    that. On any other platform, slow references replace the GEMMs, attention and LoRA.
    """
    if name == "triton":
        from stepgraph.kernels import batch_invariant  # needs Triton

        # The LoRA kernels are batch-invariant as they are.
        variant = dataclasses.replace(
            find_platform(name),
            project=batch_invariant.project,
            add_and_project=batch_invariant.add_and_project,
            store_and_attend=batch_invariant.store_and_attend,
            store_and_attend_quantized=batch_invariant.store_and_attend,
            store_and_attend_gated=batch_invariant.store_and_attend,
            store_and_attend_with_sinks=batch_invariant.store_and_attend,
            attend_shared_kv=batch_invariant.attend_shared_kv,
        )
    else:
        variant = dataclasses.replace(
            find_platform(name),
            project=batch_invariant_reference.project,
            add_and_project=batch_invariant_reference.add_and_project,
            attend=batch_invariant_reference.attend,
            store_and_attend=batch_invariant_reference.store_and_attend,
            store_and_attend_quantized=None,
            store_and_attend_gated=None,
            attend_with_sinks=batch_invariant_reference.attend_with_sinks,
            store_and_attend_with_sinks=None,
            attend_shared_kv=None,
            adapt=batch_invariant_reference.adapt,
        )
    variant_name = f"{name}, batch-invariant"
    _batch_invariant_variants[variant_name] = variant
    return variant_name


def is_batch_invariant(name: str) -> bool:
    return name in _batch_invariant_variants


def is_built_in_operation(operation: object) -> bool:
    """Whether it is one of our kernels or references. A user's may ignore newer settings.

    So only ours are given a zero-centered norm, partial RoPE, relu2 or ungated experts.
    """
    # Not `__module__`, which `functools.wraps` copies.
    module = getattr(operation, "__globals__", {}).get("__name__", "")
    return bool(module.startswith("stepgraph.kernels."))


def _register_installed(name: str) -> None:
    installed = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        known = ", ".join(sorted({"triton", *_registered, *installed.names}))
        raise ValueError(f"platform={name!r} is not registered; choose from {known}")
    register_platform(name, installed[name].load())


@functools.cache
def _triton_platform() -> Platform:
    # Imported late: the references must work where Triton is not installed.
    from stepgraph.kernels.triton_platform import TRITON

    return TRITON
