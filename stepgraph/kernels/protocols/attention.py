"""Attention operations. Queries, keys and values are [num_tokens, num_(kv_)heads, head_dim]."""

from typing import Protocol

from torch import Tensor

from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.non_causal_reference import EncoderMask
from stepgraph.kernels.attention.paged_reference import RopeParams
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.linear.quantize_reference import ActivationQuant


class WriteCache(Protocol):
    """Store the step's keys and values in one layer's paged KV cache."""

    def __call__(self, key: Tensor, value: Tensor, cache: Tensor, batch: Batch, /) -> None: ...


class Attend(Protocol):
    """Causal attention over the paged KV cache, which already holds the step's keys and values."""

    def __call__(
        self, query: Tensor, cache: Tensor, batch: Batch, scoring: ScoreParams, /
    ) -> Tensor: ...


class RotatePatches(Protocol):
    """RoPE for a vision tower's `heads`. `cos_sin` has a row for each patch."""

    def __call__(self, heads: Tensor, cos_sin: Tensor, /) -> Tensor: ...


class StoreAndAttend(Protocol):
    """QK-norm and RoPE as `rotation` says, `WriteCache` and `Attend`, fused."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rotation: RopeParams,
        cache: Tensor,
        batch: Batch,
        scoring: ScoreParams,
        /,
    ) -> Tensor: ...


class StoreAndAttendQuantized(Protocol):
    """`StoreAndAttend` for a layer whose cache has scales, whose output is quantized, or both.

    `kv_scales` is [2] float32: the cache holds key / k_scale and value / v_scale. Unless
    `output_quant` is None, the result is [num_tokens, row_size] rows of values and scales.
    """

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rotation: RopeParams,
        cache: Tensor,
        batch: Batch,
        scoring: ScoreParams,
        kv_scales: Tensor | None,
        output_quant: ActivationQuant | None,
        /,
    ) -> Tensor: ...


class StoreAndAttendGated(Protocol):
    """`StoreAndAttendQuantized`, with the output multiplied by `sigmoid(gate)` before quantizing.

    `gate` has the shape of `query`, and strides of its own for tokens and heads.
    """

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rotation: RopeParams,
        cache: Tensor,
        batch: Batch,
        scoring: ScoreParams,
        kv_scales: Tensor | None,
        output_quant: ActivationQuant | None,
        gate: Tensor,
        /,
    ) -> Tensor: ...


class AttendWithSinks(Protocol):
    """`Attend`, with attention sinks: exp(sinks[head]) is added to each softmax's denominator.

    `sinks` is [num_heads], in any float dtype. Neither the scale nor the soft cap applies to it.
    """

    def __call__(
        self, query: Tensor, cache: Tensor, batch: Batch, scoring: ScoreParams, sinks: Tensor, /
    ) -> Tensor: ...


class StoreAndAttendWithSinks(Protocol):
    """`StoreAndAttendGated` with the sinks of `AttendWithSinks`. The gate is optional.

    `rotation` may have partial RoPE and any `norm_kind`.
    """

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rotation: RopeParams,
        cache: Tensor,
        batch: Batch,
        scoring: ScoreParams,
        kv_scales: Tensor | None,
        output_quant: ActivationQuant | None,
        gate: Tensor | None,
        sinks: Tensor,
        /,
    ) -> Tensor: ...


class AttendSharedKV(Protocol):
    """`StoreAndAttendGated` for a layer that stores nothing, and reads an earlier layer's cache.

    The gate is optional. `rotation` may have partial RoPE and any `norm_kind`.
    """

    def __call__(
        self,
        query: Tensor,
        rotation: RopeParams,
        cache: Tensor,
        batch: Batch,
        scoring: ScoreParams,
        kv_scales: Tensor | None,
        output_quant: ActivationQuant | None,
        gate: Tensor | None,
        /,
    ) -> Tensor: ...


class AttendLatents(Protocol):
    """MLA: store each token's KV latent and RoPE key, which are `compressed`, then attend."""

    def __call__(
        self,
        query: Tensor,
        compressed: Tensor,
        latent: MLAParams,
        cache: Tensor,
        batch: Batch,
        scale: float,
        /,
    ) -> Tensor: ...


class AttendWithin(Protocol):
    """Non-causal self-attention within each row, for encoders. `owners` is each token's slot."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        positions: Tensor,
        owners: Tensor,
        scale: float,
        /,
    ) -> Tensor: ...


class AttendWithinMasked(Protocol):
    """`AttendWithin` with a sliding window, a relative position bias, or keys that none sees."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        positions: Tensor,
        owners: Tensor,
        scale: float,
        mask: EncoderMask,
        /,
    ) -> Tensor: ...


class AttendToSource(Protocol):
    """Cross-attention over each request's `length` encoder tokens, which are in `cache`."""

    def __call__(
        self,
        query: Tensor,
        cache: Tensor,
        rows: Tensor,
        block_table: Tensor,
        length: int,
        scale: float,
        /,
    ) -> Tensor: ...


class AttendToSourceVarlen(Protocol):
    """`AttendToSource`, with the number of encoder tokens of each slot in `lengths`."""

    def __call__(
        self,
        query: Tensor,
        cache: Tensor,
        rows: Tensor,
        block_table: Tensor,
        lengths: Tensor,
        scale: float,
        /,
    ) -> Tensor: ...


class AttendRelative(Protocol):
    """Non-causal self-attention within each row, with a score for each query and distance."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        position_scores: Tensor,
        rows: Tensor,
        max_len: int,
        scale: float,
        /,
    ) -> Tensor: ...
