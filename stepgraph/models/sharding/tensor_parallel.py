"""Tensor and expert parallelism, as rules on the names that checkpoints give their layers.

It follows Megatron-LM. In an attention or MLP block, a column-parallel layer keeps some of its
output channels, the row-parallel layer keeps the matching inputs, and an all-reduce sums that
layer's results. A block whose layers have other names is replicated on every rank.
"""

from dataclasses import dataclass

from torch import nn

from stepgraph.kernels.host_math import cdiv
from stepgraph.models.backbone import Backbone
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.attention import Attention, CachedLayer, MLAAttention
from stepgraph.models.layers.basic import Embedding, LayerNorm, RMSNorm
from stepgraph.models.layers.linear import Linear, LinearBase
from stepgraph.models.layers.moe import Experts
from stepgraph.models.quantization.schemes import Scheme
from stepgraph.models.sharding.expert_placement import (
    add_expert_map,
    apply_placement,
    hold_experts,
    initial_placement,
)
from stepgraph.models.sharding.layer_shard import INPUT_AXIS, OUTPUT_AXIS, LayerShard

_COLUMN_PARALLEL = {
    "q_proj",
    "k_proj",
    "v_proj",
    "c_attn",
    "q_b_proj",
    "kv_b_proj",
    "gate_proj",
    "up_proj",
    "c_fc",
    "fc1",
    "input_linear",
}
_ROW_PARALLEL = {"o_proj", "out_proj", "down_proj", "c_proj", "fc2", "output_linear"}
_NUM_SECTIONS = {"c_attn": 3, "input_linear": 2}
"""GPT-2 stores Q, K and V as one layer, and Granite a gate and an up projection."""


@dataclass(frozen=True)
class RankGroup:
    """Ranks that shard something among them, and this rank's index in `ranks`."""

    ranks: tuple[int, ...]
    index: int

    @property
    def size(self) -> int:
        return len(self.ranks)

    def local_range(self, total: int, what: str) -> tuple[int, int]:
        """This rank's (start, end) among `total` items. `what` names them for the error."""
        if total % self.size:
            raise ValueError(f"{self.size} ranks cannot share {total} {what} evenly")
        per_rank = total // self.size
        return self.index * per_rank, (self.index + 1) * per_rank

    def for_shared_heads(self, num_heads: int) -> "RankGroup":
        """The group that shards such heads as KV heads. If they are too few, ranks share one."""
        if self.size % num_heads:
            return self
        return RankGroup(self.ranks[:num_heads], self.index * num_heads // self.size)


def shard_vocabulary(model: CausalLM, tp_group: RankGroup, vocab_size: int) -> None:
    """Shard the token embedding and the LM head by rows.

    Every rank gets the same number of rows, a multiple of 8, so the last ones are padding.
    """
    layers: dict[str, Embedding | Linear] = {}
    tied_embedding = None
    for path, module in model.named_modules():
        if isinstance(module, Embedding) and module.num_embeddings == vocab_size:
            layers[path] = module
            if module.weight is model.lm_head.weight:
                tied_embedding = module
            break
    layers["lm_head"] = model.lm_head

    for path, layer in layers.items():
        if not model.shard.holds(path):
            continue
        num_rows = layer.get_parameter("weight").shape[0]
        rows_per_rank = cdiv(num_rows, 8 * tp_group.size) * 8
        start = tp_group.index * rows_per_rank
        ranges = ((start, start + rows_per_rank),)
        model.shard.layer_shards[path] = LayerShard(OUTPUT_AXIS, num_rows, ranges)
        layer.keep_shard(start, rows_per_rank, list(tp_group.ranks))
    if tied_embedding is not None:
        model.lm_head.weight = tied_embedding.weight


def shard_blocks(
    model: Backbone, tp_group: RankGroup, num_heads: int | None, scheme: Scheme | None
) -> None:
    """Shard every module that has both a column-parallel and a row-parallel linear layer."""
    model.shard.scheme = scheme
    for block_path, block in list(model.named_modules()):
        layers = {
            f"{block_path}.{name}": child
            for name, child in block.named_children()
            if isinstance(child, Linear)
        }
        checkpoint_names: set[str] = set()
        for path, layer in layers.items():
            checkpoint_names.update(_base_name(part.name) for part in layer.weight_parts(path))
        if not (checkpoint_names & _COLUMN_PARALLEL and checkpoint_names & _ROW_PARALLEL):
            continue
        kv_group = _shard_attention_heads(block, tp_group, num_heads)
        _shard_sinks(model, block_path, block, tp_group)
        for path, layer in layers.items():
            if _base_name(path) in _ROW_PARALLEL:
                make_row_parallel(model, path, layer, tp_group, scheme)
            else:
                _shard_outputs(model, path, layer, tp_group, kv_group)


def make_row_parallel(
    model: Backbone, path: str, layer: Linear, tp_group: RankGroup, scheme: Scheme | None
) -> None:
    """For a layer whose input is sharded, and whose result every rank needs whole."""
    if _can_shard_inputs(layer, tp_group, scheme):
        _shard_inputs(model, path, layer, tp_group)
        layer.all_reduce_ranks = list(tp_group.ranks)
    else:
        _shard_outputs_and_gather(model, path, layer, tp_group)


def shard_experts(
    model: Backbone,
    tp_group: RankGroup | None,
    ep_group: RankGroup | None,
    scheme: Scheme | None,
    num_redundant: int | None = None,
) -> None:
    """Give each rank of `ep_group` whole experts. Without one, shard each expert over `tp_group`.

    `num_redundant` is None unless load balancing will move them.
    """
    model.shard.scheme = scheme
    for path, layer in list(model.named_modules()):
        if not isinstance(layer, Experts):
            continue
        expert_group = ep_group
        if tp_group and not ep_group and not _can_shard_inputs(layer.down_proj, tp_group, scheme):
            expert_group = tp_group  # fall back to whole experts
        if ep_group and num_redundant is not None:
            placement = initial_placement(layer.num_experts, num_redundant, ep_group.size)
            num_slots = placement.shape[1]
            layer.keep_shard(ep_group.index * num_slots, num_slots)
            add_expert_map(layer)
            replica = ep_group.index // (tp_group.size if tp_group else 1)
            apply_placement(model.shard, path, layer, placement, ep_group.index, replica)
        elif expert_group:
            start, end = expert_group.local_range(layer.num_experts, "experts")
            layer.keep_shard(start, end - start)
            hold_experts(model.shard, path, layer, list(range(start, end)))
        elif tp_group:
            _shard_outputs(model, f"{path}.gate_up_proj", layer.gate_up_proj, tp_group, tp_group)
            _shard_inputs(model, f"{path}.down_proj", layer.down_proj, tp_group)
        layer.all_reduce_ranks = list(tp_group.ranks) if tp_group else []


def _shard_attention_heads(
    block: nn.Module, tp_group: RankGroup, num_heads: int | None
) -> RankGroup:
    """Set the block's local head counts, and return the group that shards its K and V projections.

    That group is smaller than `tp_group` when KV heads are replicated, as there are too few.
    """
    layer = next((child for child in block.children() if isinstance(child, CachedLayer)), None)
    if isinstance(layer, MLAAttention):  # every rank caches the whole latent
        start, end = tp_group.local_range(layer.num_heads, "attention heads")
        layer.num_heads = end - start
        return tp_group
    if not isinstance(layer, Attention):  # an MLP, or cross-attention
        if layer and num_heads:
            tp_group.local_range(num_heads, "attention heads")  # raises unless they divide evenly
        return tp_group
    norms = [child for child in block.children() if isinstance(child, RMSNorm | LayerNorm)]
    if any(norm.size != layer.head_size for norm in norms):
        raise ValueError("its attention has a norm across heads, which ranks cannot share")
    start, end = tp_group.local_range(layer.num_heads, "attention heads")
    kv_group = tp_group.for_shared_heads(layer.num_kv_heads)
    kv_start, kv_end = kv_group.local_range(layer.num_kv_heads, "KV heads")
    layer.num_heads = end - start
    layer.num_kv_heads = kv_end - kv_start
    return kv_group


def _shard_sinks(model: Backbone, path: str, block: nn.Module, tp_group: RankGroup) -> None:
    """An attention block's `sinks` has one logit for each query head."""
    sinks = getattr(block, "sinks", None)
    if not isinstance(sinks, nn.Parameter):
        return
    start, end = tp_group.local_range(len(sinks), "attention sinks")
    model.shard.layer_shards[f"{path}.sinks"] = LayerShard(OUTPUT_AXIS, len(sinks), ((start, end),))
    block.sinks = nn.Parameter(sinks.new_empty(end - start), requires_grad=False)


def _shard_outputs(
    model: Backbone, path: str, layer: LinearBase, tp_group: RankGroup, kv_group: RankGroup
) -> None:
    """Column parallelism. Of a merged layer, parts with other names are replicated."""
    local_sizes = {}
    for part in layer.weight_parts(path):
        name = _base_name(part.name)
        num_rows = part.num_rows
        if name not in _COLUMN_PARALLEL:
            local_sizes[name] = num_rows
            continue
        num_sections = _NUM_SECTIONS.get(name, 1)
        section_size = num_rows // num_sections
        group = kv_group if name in ("k_proj", "v_proj") else tp_group
        start, end = group.local_range(section_size, f"outputs of {part.name}")
        offsets = range(0, num_rows, section_size)
        ranges = tuple((offset + start, offset + end) for offset in offsets)
        model.shard.layer_shards[part.name] = LayerShard(
            OUTPUT_AXIS, num_rows, ranges, layer.transposed
        )
        local_sizes[name] = num_sections * (end - start)
    if hasattr(layer, "parts"):
        layer.parts = local_sizes  # type: ignore[assignment]
    layer.resize(*layer.shape[:-2], sum(local_sizes.values()), layer.shape[-1])


def _shard_inputs(model: Backbone, path: str, layer: LinearBase, tp_group: RankGroup) -> None:
    """Row parallelism."""
    num_inputs = layer.shape[-1]
    start, end = tp_group.local_range(num_inputs, f"inputs of {path}")
    layer_shard = LayerShard(INPUT_AXIS, num_inputs, ((start, end),), layer.transposed)
    for part in layer.weight_parts(path):
        model.shard.layer_shards[part.name] = layer_shard
    layer.resize(*layer.shape[:-1], end - start)


def _shard_outputs_and_gather(
    model: Backbone, path: str, layer: Linear, tp_group: RankGroup
) -> None:
    """For a row-parallel layer whose inputs cannot be sharded: all-gather its input and output."""
    num_rows, num_inputs = layer.shape
    start, end = tp_group.local_range(num_rows, f"outputs of {path}")
    model.shard.layer_shards[path] = LayerShard(
        OUTPUT_AXIS, num_rows, ((start, end),), layer.transposed
    )
    layer.resize(end - start, num_inputs)
    layer.all_gather_ranks = list(tp_group.ranks)


def _can_shard_inputs(layer: LinearBase, tp_group: RankGroup, scheme: Scheme | None) -> bool:
    """Nothing is loaded yet, so a layer of a quantized model may have any of its methods."""
    methods = (layer.linear_method,) if scheme is None else scheme.methods
    return all(method.can_shard_inputs(layer.shape[-1], tp_group.size) for method in methods)


def _base_name(path: str) -> str:
    return path.rpartition(".")[2]
