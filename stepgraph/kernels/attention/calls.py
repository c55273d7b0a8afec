"""The arguments of the attention operations, by name. `op_arguments.py` packs and unpacks them."""

from typing import NamedTuple

from torch import Tensor

from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.non_causal_reference import NO_MASK, EncoderMask
from stepgraph.kernels.attention.paged_reference import RopeParams
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.linear.quantize_reference import NO_QUANT, ActivationQuant


class LayerBatch(NamedTuple):
    """One layer's part of a `Batch`, which describes the fields."""

    cache: Tensor
    positions: Tensor
    owners: Tensor
    rows: Tensor
    block_table: Tensor
    decode_work: Tensor
    prefill_work: Tensor
    prefix_work: Tensor | None
    prefix_rows: Tensor | None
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
            None,
            self.prefix_work,
            self.prefix_rows,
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
        prefix_work=batch.prefix_work,
        prefix_rows=batch.prefix_rows,
        platform=batch.platform,
        backend=batch.attention_backend,
    )


class AttentionCall(NamedTuple):
    """`stepgraph::attention`: store `key` and `value` in the paged cache, and attend causally."""

    query: Tensor  # [num_tokens, num_heads, head_dim]
    key: Tensor | None  # [num_tokens, num_kv_heads, head_dim]; None if another layer has stored it
    value: Tensor | None  # like `key`
    rope: RopeParams  # `NO_ROPE`, until the pass fuse_rotation moves RoPE into the call
    layer: LayerBatch
    scoring: ScoreParams
    kv_scales: Tensor | None = None  # [2] float32: the cache holds keys and values divided by these
    output_quant: ActivationQuant = NO_QUANT  # if a pass sets it, the result is quantized rows
    gate: Tensor | None = None  # like `query`: its sigmoid multiplies the result, before quantizing
    sinks: Tensor | None = None  # [num_heads] each head's extra logit in the softmax denominator


class MLACall(NamedTuple):
    """`stepgraph::latent_attention`: store `compressed` in the paged cache, and run MLA."""

    query: Tensor  # [num_tokens, num_heads, nope_dim + rope_dim]
    compressed: Tensor  # [num_tokens, latent_dim + rope_dim] the KV latent, then the RoPE key
    mla: MLAParams
    layer: LayerBatch
    scale: float


class EncoderAttentionCall(NamedTuple):
    """`stepgraph::full_attention`: an encoder's self-attention."""

    query: Tensor  # [num_tokens, num_heads, head_dim]
    key: Tensor  # like `query`
    value: Tensor  # like `query`
    positions: Tensor  # [num_tokens]
    owners: Tensor  # [num_tokens] each token's slot
    platform: str
    scale: float
    mask: EncoderMask = NO_MASK
    rows_are_images: bool = False  # they are then long, and no token is padding


class CrossAttentionCall(NamedTuple):
    """`stepgraph::cross_attention`: attention over cached encoder tokens."""

    query: Tensor  # [num_tokens, num_heads, head_dim]
    cache: Tensor  # [num_blocks, 2, num_heads, block_size, head_dim]
    rows: Tensor  # [num_rows, 4] see `Row`
    block_table: Tensor  # [slots, max_blocks]
    platform: str
    num_encoder_tokens: int  # of every sequence, unless there are `encoder_lens`
    scale: float
    encoder_lens: Tensor | None  # [slots]


class RelativeAttentionCall(NamedTuple):
    """`stepgraph::relative_attention`: an encoder's self-attention with relative positions."""

    query: Tensor  # [num_tokens, num_heads, head_dim]
    key: Tensor  # like `query`
    value: Tensor  # like `query`
    position_scores: Tensor  # [num_heads, num_tokens, at least 2 * max_len - 1]
    rows: Tensor  # [num_rows, 4] see `Row`
    platform: str
    max_len: int  # of a row
    scale: float
