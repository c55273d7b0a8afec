"""Tensor parallelism for recurrent mixers: a rank keeps some heads or channels, and their state.

Their tensors join several kinds of channels, such as queries, keys and values, along one axis. Each
kind is a *section*, and is sharded by itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.linear import Linear, meta_parameter
from stepgraph.models.layers.mixers import GatedDeltaNet, Mamba2Mixer, MambaMixer, ShortConv
from stepgraph.models.quantization.schemes import Scheme
from stepgraph.models.sharding.layer_shard import OUTPUT_AXIS, LayerShard
from stepgraph.models.sharding.tensor_parallel import RankGroup, make_row_parallel


class _Section(NamedTuple):
    size: int
    start: int  # this rank's range within it
    end: int


_Sections = dict[str, Sequence[_Section]]
"""By the name of a checkpoint's linear layer or tensor within the mixer."""


def shard_mixers(model: Backbone, tp_group: RankGroup, scheme: Scheme | None) -> None:
    for path, mixer in list(model.named_modules()):
        if isinstance(mixer, GatedDeltaNet):
            sections = _split_gated_delta_net(mixer, tp_group)
        elif isinstance(mixer, Mamba2Mixer):
            sections = _split_mamba2(mixer, tp_group)
        elif isinstance(mixer, MambaMixer):
            channels = [_even_section(len(mixer.D), 1, tp_group, "channels of a Mamba layer")]
            sections = dict.fromkeys(("conv1d", "dt_proj", "A_log", "D"), channels)
            sections["in_proj"] = 2 * channels
            make_row_parallel(model, f"{path}.x_proj", mixer.x_proj, tp_group, None)
        elif isinstance(mixer, ShortConv):
            num_channels = len(mixer.conv1d.weight)
            channels = [_even_section(num_channels, 1, tp_group, "channels of a convolution")]
            sections = {"conv1d": channels, "in_proj": 3 * channels}
        else:
            continue
        _keep_sections(model, path, mixer, sections)
        make_row_parallel(model, f"{path}.out_proj", mixer.out_proj, tp_group, scheme)


def _split_gated_delta_net(mixer: GatedDeltaNet, tp_group: RankGroup) -> _Sections:
    def by_key_head(size: int) -> _Section:
        per_head = size // mixer.num_key_heads
        return _even_section(mixer.num_key_heads, per_head, tp_group, "linear attention key heads")

    keys = by_key_head(mixer.key_size)
    values = by_key_head(mixer.value_size)
    sections: _Sections = {
        **dict.fromkeys(("in_proj_qkv", "conv1d"), (keys, keys, values)),
        **dict.fromkeys(
            ("in_proj_b", "in_proj_a", "A_log", "dt_bias"), (by_key_head(mixer.num_value_heads),)
        ),
        "in_proj_z": [values],
        "in_proj_qkvz": [by_key_head(2 * mixer.key_size + 2 * mixer.value_size)],
        "in_proj_ba": [by_key_head(2 * mixer.num_value_heads)],
    }
    mixer.num_key_heads //= tp_group.size
    mixer.num_value_heads //= tp_group.size
    return sections


def _split_mamba2(mixer: Mamba2Mixer, tp_group: RankGroup) -> _Sections:
    heads = _even_section(mixer.num_value_heads, 1, tp_group, "Mamba-2 heads")
    values = _even_section(mixer.num_value_heads, mixer.value_dim, tp_group, "Mamba-2 heads")
    key_group = tp_group.for_shared_heads(mixer.num_key_heads)
    keys = _even_section(mixer.num_key_heads, mixer.key_dim, key_group, "Mamba-2 groups")
    num_norm_groups = mixer.value_size // mixer.norm.group_size
    if num_norm_groups == 1:
        mixer.norm.all_reduce_ranks = list(tp_group.ranks)
    else:
        tp_group.local_range(num_norm_groups, "groups of a Mamba-2 layer's norm")
    mixer.num_key_heads //= key_group.size
    mixer.num_value_heads //= tp_group.size
    return {
        "in_proj": [values, values, keys, keys, heads],
        "conv1d": [values, keys, keys],
        "norm": [values],
        **dict.fromkeys(("A_log", "dt_bias", "D"), (heads,)),
    }


def _even_section(num_heads: int, head_size: int, group: RankGroup, what: str) -> _Section:
    start, end = group.local_range(num_heads, what)
    return _Section(num_heads * head_size, start * head_size, end * head_size)


def _keep_sections(model: Backbone, path: str, mixer: nn.Module, sections: _Sections) -> None:
    """Resize the mixer's weights, and record how the checkpoint's are cut."""

    def record(name: str) -> int:
        ranges = []
        offset = 0
        for section in sections[name]:
            ranges.append((offset + section.start, offset + section.end))
            offset += section.size
        model.shard.layer_shards[f"{path}.{name}"] = LayerShard(OUTPUT_AXIS, offset, tuple(ranges))
        return sum(end - start for start, end in ranges)

    for name, weight in list(mixer.named_buffers(recurse=False)):
        setattr(mixer, name, torch.empty_like(weight[: record(name)]))
    for name, child in mixer.named_children():
        if isinstance(child, Linear):
            part_names = [part.name for part in child.weight_parts(name)]
            if sizes := {part: record(part) for part in part_names if part in sections}:
                child.resize(sum(sizes.values()), child.shape[1])
                if hasattr(child, "parts"):
                    child.parts = sizes  # type: ignore[assignment]
        elif name in sections:
            size = record(name)
            for suffix, parameter in list(child.named_parameters()):
                setattr(child, suffix, meta_parameter(size, *parameter.shape[1:]))
