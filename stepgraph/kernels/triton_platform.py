"""The platform of our Triton kernels. Importing this module needs Triton."""

from stepgraph.kernels.attention import (
    cross,
    mla,
    non_causal,
    paged,
    patch_attention,
    patch_rope,
    relative,
)
from stepgraph.kernels.hyper_connections.read import read_streams
from stepgraph.kernels.hyper_connections.write import write_streams
from stepgraph.kernels.linear import lora, projection
from stepgraph.kernels.moe import expert_map, experts, grouped_linear, routing
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.recurrent import conv, gated_norm, linear_attention, prepare, selective_scan
from stepgraph.kernels.sampling import (
    gumbel,
    logit_ops,
    logprobs,
    penalties,
    timestamps,
    top_k_top_p,
)
from stepgraph.kernels.sparse_attention import attend, compress, entries, indexer
from stepgraph.kernels.step import inputs, mrope, ngram_lookup, parallel_drafts, speculation

TRITON = Platform(
    capturable=True,
    shares_prefixes=True,
    supports_w8a8=True,
    apply_writes=inputs.apply_writes,
    prepare_inputs=inputs.prepare_inputs,
    prepare_mrope=mrope.prepare_mrope,
    commit_step=inputs.commit_step,
    prepare_spans=speculation.prepare_spans,
    accept_drafts=speculation.accept_drafts,
    look_up_drafts=ngram_lookup.look_up_drafts,
    plan_parallel_drafts=parallel_drafts.plan_parallel_drafts,
    rotate_patches=patch_rope.rotate_patches,
    write_cache=paged.write_cache,
    attend=paged.attend,
    store_and_attend=paged.store_and_attend,
    store_and_attend_quantized=paged.store_and_attend,
    store_and_attend_gated=paged.store_and_attend,
    attend_with_sinks=paged.attend_with_sinks,
    store_and_attend_with_sinks=paged.store_and_attend,
    attend_shared_kv=paged.attend_shared_kv,
    attend_latents=mla.attend_latents,
    attend_within=non_causal.attend_within,
    attend_within_images=patch_attention.attend_within_images,
    attend_within_masked=non_causal.attend_within_masked,
    attend_to_source=cross.attend_to_source,
    attend_to_source_varlen=cross.attend_to_source_varlen,
    attend_relative=relative.attend_relative,
    store_entries=entries.store_entries,
    compress=compress.compress,
    select_entries=indexer.select_entries,
    attend_sparse=attend.attend_sparse,
    attend_sparse_latents=attend.attend_sparse_latents,
    project_groups=grouped_linear.project_groups,
    prepare_states=prepare.prepare_states,
    causal_conv=conv.causal_conv,
    linear_attention=linear_attention.linear_attention,
    selective_scan=selective_scan.selective_scan,
    gated_rms_norm=gated_norm.gated_rms_norm,
    write_streams=write_streams,
    read_streams=read_streams,
    router_logits=routing.router_logits,
    route=routing.route,
    route_by_hash=routing.route_by_hash,
    map_experts=expert_map.map_experts,
    mix_experts=experts.mix_experts,
    project=projection.project,
    add_and_project=projection.add_and_project,
    adapt=lora.adapt,
    mask_tokens=logit_ops.mask_tokens,
    add_bias=logit_ops.add_bias,
    penalize=penalties.penalize,
    count_tokens=penalties.count_tokens,
    ban_tokens=logit_ops.ban_tokens,
    end_thinking=logit_ops.end_thinking,
    mask_timestamps=timestamps.mask_timestamps,
    find_cutoffs=top_k_top_p.find_cutoffs,
    draw=gumbel.draw,
    rank_tokens=logprobs.rank_tokens,
)
