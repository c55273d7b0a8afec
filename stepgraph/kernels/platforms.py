"""Which implementation of each operation an engine uses."""

import dataclasses
import functools
from collections.abc import Callable
from importlib import metadata

from torch import Tensor

from stepgraph.kernels import batch_invariant_reference as invariant
from stepgraph.kernels.attention import mla_reference as latent_attention
from stepgraph.kernels.attention import non_causal_reference as unmasked_attention
from stepgraph.kernels.attention import paged_reference as attention
from stepgraph.kernels.linear import lora_reference as adapters
from stepgraph.kernels.linear import projection_reference as projection
from stepgraph.kernels.moe import reference as experts
from stepgraph.kernels.sampling import gumbel_reference as draw
from stepgraph.kernels.sampling import logit_ops_reference as scores
from stepgraph.kernels.sampling import logprobs_reference as logprobs
from stepgraph.kernels.sampling import top_k_top_p_reference as cutoff
from stepgraph.kernels.step import inputs_reference as step
from stepgraph.kernels.step import ngram_lookup_reference as lookup
from stepgraph.kernels.step import speculation_reference as speculation

ENTRY_POINT_GROUP = "stepgraph.platforms"
INVARIANT = ", batch-invariant"
"""After a platform's name, it names the same with operations that no batch size can sway."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Platform:
    """A device and the operations that run on it. Any left out is the PyTorch twin."""

    device: str | None = None
    """A torch device type. None takes CUDA if there is a card, and else the CPU."""
    capturable: bool = False
    """No operation waits for the device, so steps can be CUDA graphs and the host can run ahead."""

    apply_writes: Callable[..., None] = step.apply_writes
    prepare_inputs: Callable[..., None] = step.prepare_inputs
    commit_step: Callable[..., None] = step.commit_step
    prepare_spans: Callable[..., None] = speculation.prepare_spans
    accept_drafts: Callable[..., None] = speculation.accept_drafts
    look_up_drafts: Callable[..., None] = lookup.look_up_drafts
    write_cache: Callable[..., None] = attention.write_cache
    attend: Callable[..., Tensor] = attention.attend
    store_and_attend: Callable[..., Tensor] | None = None
    """The rotation, `write_cache` and `attend` as one operation. None runs them in turn."""
    attend_latents: Callable[..., Tensor] = latent_attention.attend_latents
    attend_within: Callable[..., Tensor] = unmasked_attention.attend_within
    attend_to_source: Callable[..., Tensor] = unmasked_attention.attend_to_source
    router_logits: Callable[..., Tensor] = experts.router_logits
    route: Callable[..., tuple[Tensor, Tensor]] = experts.route
    mix_experts: Callable[..., Tensor] = experts.mix_experts
    project: Callable[..., Tensor] = projection.project
    add_and_project: Callable[..., tuple[Tensor, Tensor]] = projection.add_and_project
    adapt: Callable[..., None] = adapters.adapt
    mask_tokens: Callable[..., None] = scores.mask_tokens
    add_bias: Callable[..., None] = scores.add_bias
    penalize: Callable[..., None] = scores.penalize
    count_tokens: Callable[..., None] = scores.count_tokens
    ban_tokens: Callable[..., None] = scores.ban_tokens
    end_thinking: Callable[..., None] = scores.end_thinking
    find_cutoffs: Callable[..., None] = cutoff.find_cutoffs
    draw: Callable[..., None] = draw.draw
    rank_tokens: Callable[..., None] = logprobs.rank_tokens


_registered: dict[str, Platform] = {"torch": Platform()}


def register_platform(name: str, platform: Platform) -> None:
    """Make `LLM(platform=name)` run on `platform`."""
    if name in ("triton", "paged", "flex") or _registered.setdefault(name, platform) != platform:
        raise ValueError(f"the platform name {name!r} is taken")


def registered_platforms() -> dict[str, Platform]:
    return {name: platform for name, platform in _registered.items() if name != "torch"}


def find_platform(name: str) -> Platform:
    if name == "triton":
        return _triton_platform()
    if name.endswith(INVARIANT):
        return _invariant_platform(name.removesuffix(INVARIANT))
    if name not in _registered:
        installed = metadata.entry_points(group=ENTRY_POINT_GROUP)
        if name not in installed.names:
            known = ", ".join(sorted({"triton", *_registered, *installed.names}))
            raise ValueError(f"platform={name!r} is not registered; choose from {known}")
        register_platform(name, installed[name].load())
    return _registered[name]


@functools.cache
def _invariant_platform(name: str) -> Platform:
    usual, operations = find_platform(name), invariant
    if name == "triton":
        from stepgraph.kernels import batch_invariant as operations  # type: ignore[no-redef]
    return dataclasses.replace(
        usual,
        project=operations.project,
        add_and_project=operations.add_and_project,
        store_and_attend=operations.store_and_attend,
        adapt=usual.adapt if name == "triton" else invariant.adapt,
    )


@functools.cache
def _triton_platform() -> Platform:
    # Imported late: the twins must work where Triton is not installed.
    from stepgraph.kernels.attention import mla as latent
    from stepgraph.kernels.attention import non_causal as unmasked_attention
    from stepgraph.kernels.attention import paged as attention
    from stepgraph.kernels.linear import lora as adapters
    from stepgraph.kernels.linear import projection
    from stepgraph.kernels.moe import experts, routing
    from stepgraph.kernels.sampling import gumbel as draw
    from stepgraph.kernels.sampling import logit_ops as scores
    from stepgraph.kernels.sampling import logprobs
    from stepgraph.kernels.sampling import top_k_top_p as cutoff
    from stepgraph.kernels.step import inputs as step
    from stepgraph.kernels.step import ngram_lookup as lookup
    from stepgraph.kernels.step import speculation

    return Platform(
        capturable=True,
        apply_writes=step.apply_writes,
        prepare_inputs=step.prepare_inputs,
        commit_step=step.commit_step,
        prepare_spans=speculation.prepare_spans,
        accept_drafts=speculation.accept_drafts,
        look_up_drafts=lookup.look_up_drafts,
        write_cache=attention.write_cache,
        attend=attention.attend,
        store_and_attend=attention.store_and_attend,
        attend_latents=latent.attend_latents,
        attend_within=unmasked_attention.attend_within,
        attend_to_source=unmasked_attention.attend_to_source,
        router_logits=routing.router_logits,
        route=routing.route,
        mix_experts=experts.mix_experts,
        project=projection.project,
        add_and_project=projection.add_and_project,
        adapt=adapters.adapt,
        mask_tokens=scores.mask_tokens,
        add_bias=scores.add_bias,
        penalize=scores.penalize,
        count_tokens=scores.count_tokens,
        ban_tokens=scores.ban_tokens,
        end_thinking=scores.end_thinking,
        find_cutoffs=cutoff.find_cutoffs,
        draw=draw.draw,
        rank_tokens=logprobs.rank_tokens,
    )
