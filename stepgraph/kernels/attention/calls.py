"""The arguments of the attention operations, by name.

A torch op takes only tensors and scalars. So a layer builds a call and passes `call.pack()`, and
the operation, or a compiler pass, gets the call back from `unpack`. An operation's schema is the
call's fields in order, with each nested tuple spread out. To add an argument, add a field.

The KV connector keys of users' models hash the packed arguments, so changing them needs a new
`KEY_VERSION`.
"""

from typing import Any, NamedTuple

from torch import Tensor

from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.paged_reference import RopeParams
from stepgraph.kernels.batch import Batch, ScoreParams


class LayerBatch(NamedTuple):
    """One layer's part of a `Batch`, which describes the fields."""

    cache: Tensor
    positions: Tensor
    owners: Tensor
    rows: Tensor
    block_table: Tensor
    decode_work: Tensor
    prefill_work: Tensor
    platform: str
    backend: str

    def as_batch(self) -> Batch:
        """What the `Platform` operations take: a batch with this one cache and block table."""
        # Without keywords, which are slower.
        return Batch(
            self.positions,
            self.owners,
            self.rows,
            (self.block_table,),
            self.decode_work,
            self.prefill_work,
            (self.cache,),
            self.platform,
            self.backend,
        )


def layer_batch(batch: Batch, cache_index: int, group: int) -> LayerBatch:
    """The part of `batch` for the layer with this cache, in this cache group."""
    return LayerBatch(
        cache=batch.caches[cache_index],
        positions=batch.positions,
        owners=batch.owners,
        rows=batch.rows,
        block_table=batch.block_tables[group],
        decode_work=batch.decode_work,
        prefill_work=batch.prefill_work,
        platform=batch.platform,
        backend=batch.attention_backend,
    )


class AttentionCall(NamedTuple):
    """`stepgraph::attention`: store `key` and `value` in the paged cache, and attend causally."""

    query: Tensor  # [num_tokens, num_heads, head_dim]
    key: Tensor  # [num_tokens, num_kv_heads, head_dim]
    value: Tensor  # like `key`
    rope: RopeParams  # `NO_ROPE`, until the pass fuse_rotation moves RoPE into the call
    layer: LayerBatch
    scoring: ScoreParams

    def pack(self) -> tuple[Any, ...]:
        return (self.query, self.key, self.value, *self.rope, *self.layer, *self.scoring)

    @classmethod
    def unpack(cls, arguments: tuple[Any, ...]) -> "AttentionCall":
        query, key, value = arguments[:3]
        rope = _from_items(RopeParams, arguments[_ATTENTION_SLICES["rope"]])
        layer = _from_items(LayerBatch, arguments[_ATTENTION_SLICES["layer"]])
        scoring = _from_items(ScoreParams, arguments[_ATTENTION_SLICES["scoring"]])
        return _from_items(cls, (query, key, value, rope, layer, scoring))


class MLACall(NamedTuple):
    """`stepgraph::latent_attention`: store `compressed` in the paged cache, and run MLA."""

    query: Tensor  # [num_tokens, num_heads, nope_dim + rope_dim]
    compressed: Tensor  # [num_tokens, latent_dim + rope_dim] the KV latent, then the RoPE key
    mla: MLAParams
    layer: LayerBatch
    scale: float

    def pack(self) -> tuple[Any, ...]:
        return (self.query, self.compressed, *self.mla, *self.layer, self.scale)

    @classmethod
    def unpack(cls, arguments: tuple[Any, ...]) -> "MLACall":
        query, compressed = arguments[:2]
        mla = _from_items(MLAParams, arguments[_MLA_SLICES["mla"]])
        layer = _from_items(LayerBatch, arguments[_MLA_SLICES["layer"]])
        scale = arguments[-1]
        return _from_items(cls, (query, compressed, mla, layer, scale))


class NonCausalCall(NamedTuple):
    """`stepgraph::full_attention`: an encoder's self-attention. Flat, so it needs no packing."""

    query: Tensor  # [num_tokens, num_heads, head_dim]
    key: Tensor  # like `query`
    value: Tensor  # like `query`
    positions: Tensor  # [num_tokens]
    owners: Tensor  # [num_tokens] each token's slot
    platform: str
    scale: float


class CrossAttentionCall(NamedTuple):
    """`stepgraph::cross_attention`: attention over cached encoder tokens. Also flat."""

    query: Tensor  # [num_tokens, num_heads, head_dim]
    cache: Tensor  # [num_blocks, 2, num_heads, block_size, head_dim]
    rows: Tensor  # [num_rows, 4] see `Row`
    block_table: Tensor  # [slots, max_blocks]
    platform: str
    num_encoder_tokens: int
    scale: float


def packed_fields(call_type: type) -> list[tuple[str, Any]]:
    """The name and type of each packed argument, in order."""
    fields: list[tuple[str, Any]] = []
    for name, annotation in call_type.__annotations__.items():
        if hasattr(annotation, "_fields"):
            fields += packed_fields(annotation)
        else:
            fields.append((name, annotation))
    return fields


def _slices(call_type: type) -> dict[str, slice]:
    """Where each field lies among the packed arguments."""
    slices = {}
    start = 0
    for name, annotation in call_type.__annotations__.items():
        end = start + (len(annotation._fields) if hasattr(annotation, "_fields") else 1)
        slices[name] = slice(start, end)
        start = end
    return slices


_ATTENTION_SLICES = _slices(AttentionCall)
_MLA_SLICES = _slices(MLACall)
_from_items = tuple.__new__
"""A NamedTuple's `_make`, but faster. Outside CUDA graphs, every layer of every step unpacks."""
