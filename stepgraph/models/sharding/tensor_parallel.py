"""Tensor and expert parallelism, as rules on the names that checkpoints give their layers.

In a block, the layers that widen keep some of their lines, the one that narrows keeps the matching
inputs, and the ranks sum its results. A block with other names stays whole on every rank.
"""

from dataclasses import dataclass

from torch import nn

from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.attention import Attention, CachedLayer
from stepgraph.models.layers.basic import Embedding, LayerNorm, RMSNorm
from stepgraph.models.layers.linear import Linear, Matrix
from stepgraph.models.layers.moe import Experts
from stepgraph.models.quantization.schemes import Scheme
from stepgraph.models.sharding.shard import INPUTS, LINES, LayerShard

_WIDENING = {
    "q_proj", "k_proj", "v_proj", "c_attn", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "c_fc",
    "fc1",
}  # fmt: skip
_NARROWING = {"o_proj", "out_proj", "down_proj", "c_proj", "fc2"}


@dataclass(frozen=True)
class RankGroup:
    ranks: tuple[int, ...]
    index: int

    @property
    def size(self) -> int:
        return len(self.ranks)

    def span(self, whole: int, what: str) -> tuple[int, int]:
        if whole % self.size:
            raise ValueError(f"{self.size} ranks cannot share {whole} {what} evenly")
        return self.index * whole // self.size, (self.index + 1) * whole // self.size


def shard_vocabulary(model: CausalLM, share: RankGroup, vocab_size: int) -> None:
    """The embedding and the head. Each rank gets the same number of lines, padded at the end."""
    layers = [(path, x) for path, x in model.named_modules() if isinstance(x, Embedding)]
    embeddings = [(path, x) for path, x in layers if x.entries == vocab_size][:1]
    tied = any(x.weight is model.lm_head.weight for _, x in embeddings)
    for path, layer in [*embeddings, ("lm_head", model.lm_head)]:
        if model.shard.holds(path):
            whole = layer.get_parameter("weight").shape[0]
            count = -(-whole // (8 * share.size)) * 8
            first = share.index * count
            model.shard.cuts[path] = LayerShard(LINES, whole, ((first, first + count),))
            layer.keep(first, count, list(share.ranks))  # type: ignore[operator]
    if tied:
        model.lm_head.weight = embeddings[0][1].weight


def shard_blocks(
    model: CausalLM, share: RankGroup, heads: int | None, scheme: Scheme | None
) -> None:
    for path, block in list(model.named_modules()):
        layers = {
            f"{path}.{name}": x for name, x in block.named_children() if isinstance(x, Linear)
        }
        names = {_last(piece.name) for name, x in layers.items() for piece in x.pieces(name)}
        if not (names & _WIDENING and names & _NARROWING):
            continue
        key_share = _shard_attention(block, share, heads)
        for name, layer in layers.items():
            if _last(name) not in _NARROWING:
                _keep_lines(model, name, layer, share, key_share)
            elif _can_cut_inputs(layer, share, scheme):
                _keep_inputs(model, name, layer, share)
                layer.all_reduce_ranks = list(share.ranks)
            else:
                first, end = share.span(layer.shape[0], f"outputs of {name}")
                model.shard.cuts[name] = LayerShard(
                    LINES, layer.shape[0], ((first, end),), layer.transposed
                )
                layer.resize(end - first, layer.shape[1])
                layer.all_gather_ranks = list(share.ranks)


def shard_experts(
    model: CausalLM, share: RankGroup | None, spread: RankGroup | None, replicas: RankGroup | None,
    scheme: Scheme | None,
) -> None:  # fmt: skip
    """Each expert is cut among `share`, unless `spread` has whole ones for each of its ranks."""
    for path, layer in [(path, x) for path, x in model.named_modules() if isinstance(x, Experts)]:
        count, owners = layer.down_proj.shape[0], spread
        if share and not (spread or _can_cut_inputs(layer.down_proj, share, scheme)):
            owners = share
        if owners:
            first, end = owners.span(count, "experts")
            model.shard.absent |= {f"{path}.{x}" for x in range(count) if not first <= x < end}
            layer.keep(first, end - first, list(replicas.ranks) if replicas else [])
        elif share:
            _keep_lines(model, f"{path}.gate_up_proj", layer.gate_up_proj, share, share)
            _keep_inputs(model, f"{path}.down_proj", layer.down_proj, share)
        layer.all_reduce_ranks = list(share.ranks) if share else []


def _shard_attention(block: nn.Module, share: RankGroup, heads: int | None) -> RankGroup:
    """Returns the share of the keys and values: with few KV heads, several ranks hold each."""
    layer = next((x for x in block.children() if isinstance(x, CachedLayer)), None)
    if not isinstance(layer, Attention):
        if layer and heads:
            share.span(heads, "attention heads")
        return share
    norms = (x for x in block.children() if isinstance(x, RMSNorm | LayerNorm))
    if any(norm.size != layer.head_size for norm in norms):
        raise ValueError("its attention has a norm across heads, which ranks cannot share")
    first, end = share.span(layer.heads, "attention heads")
    keys = share
    if share.size % layer.kv_heads == 0:
        keys = RankGroup(share.ranks[: layer.kv_heads], share.index * layer.kv_heads // share.size)
    first_key, end_key = keys.span(layer.kv_heads, "KV heads")
    layer.heads, layer.kv_heads = end - first, end_key - first_key
    layer.cached_shape = (2, layer.kv_heads, layer.head_size)
    return keys


def _keep_lines(
    model: CausalLM, path: str, layer: Matrix, share: RankGroup, key_share: RankGroup
) -> None:
    sizes = {}
    for piece in layer.pieces(path):
        name, whole = _last(piece.name), piece.lines.stop - piece.lines.start
        sizes[name] = whole
        if name in _WIDENING:
            count = 3 if name == "c_attn" else 1  # queries, keys and values in one
            own = key_share if name in ("k_proj", "v_proj") else share
            first, end = own.span(whole // count, f"outputs of {piece.name}")
            spans = tuple((x + first, x + end) for x in range(0, whole, whole // count))
            model.shard.cuts[piece.name] = LayerShard(LINES, whole, spans, layer.transposed)
            sizes[name] = count * (end - first)
    if hasattr(layer, "parts"):
        layer.parts = sizes  # type: ignore[assignment]
    layer.resize(*layer.shape[:-2], sum(sizes.values()), layer.shape[-1])


def _keep_inputs(model: CausalLM, path: str, layer: Matrix, share: RankGroup) -> None:
    first, end = share.span(layer.shape[-1], f"inputs of {path}")
    for piece in layer.pieces(path):
        model.shard.cuts[piece.name] = LayerShard(
            INPUTS, layer.shape[-1], ((first, end),), layer.transposed
        )
    layer.resize(*layer.shape[:-1], end - first)


def _can_cut_inputs(layer: Matrix, share: RankGroup, scheme: Scheme | None) -> bool:
    """Not through a group of quantized inputs, nor if the groups are scattered."""
    if scheme is None:
        return True
    unit = max(scheme.group_size or 1, 128 // scheme.bits)
    return not scheme.reorders and layer.shape[-1] % (share.size * unit) == 0


def _last(name: str) -> str:
    return name.rpartition(".")[2]
