"""Decoder layers of a published shape, run directly on the kernels to time them in real order."""

import itertools
import statistics

import torch
from torch import Tensor

from stepgraph.kernels import batch as layout
from stepgraph.kernels.attention.paged_reference import NO_ROPE, RopeParams
from stepgraph.kernels.batch import Batch, SampleRows, ScoreParams, SlotState
from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.linear.quantize_reference import PER_BLOCK, PER_TOKEN
from stepgraph.kernels.linear.weight import Fp8Weight, Int4Weight, Weight
from stepgraph.kernels.platforms import find_platform
from stepgraph.kernels.step.speculation_reference import QueryRange

DEVICE = "cuda"
MAX_POSITIONS = 32768
_BLOCK_SIZE = 16
_MAX_VERIFY_QUERY_LEN = 32
_MIN_WEIGHT_BYTES = 150 * 2**20
"""Well over the size of the L2 cache, so that weights come from memory as in a whole model."""

PRECISIONS = {"bf16": "", "fp8": PER_TOKEN, "fp8-block": PER_BLOCK, "w8a16": "", "int4": ""}
"""Each with its input scheme."""

Requests = list[tuple[int, int]]
"""Each request's cached tokens and query length. A mean of up to 32 is a decode or verify step."""


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, scale)


def _int_zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32, device=DEVICE)


class LayerChain:
    """Owns the random weights of a few dense layers and, after `prepare`, one step's inputs.

    A config with `intermediate_size` gives Qwen3's layers, and one with `ffn_dim` gives OPT's.
    """

    def __init__(self, config: dict, layers: int | None = None, precision: str = "bf16") -> None:
        self._config = config
        self._precision = precision
        self.hidden_size = config["hidden_size"]
        self.num_heads = config["num_attention_heads"]
        self.num_kv_heads = config.get("num_key_value_heads", self.num_heads)
        self.head_dim = config.get("head_dim", self.hidden_size // self.num_heads)
        self.cached_shape = (2, self.num_kv_heads, self.head_dim)  # of one token's key and value
        self._qkv_size = (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        self._gated = "intermediate_size" in config
        self._intermediate_size = config["intermediate_size" if self._gated else "ffn_dim"]

        self.layers = [self._make_layer()]
        layer_bytes = sum(projection.weight.data.nbytes for projection in self.layers[0].values())
        num_layers = layers or max(3, _MIN_WEIGHT_BYTES // layer_bytes)
        self.layers += [self._make_layer() for _ in range(num_layers - 1)]

        self._graph: torch.cuda.CUDAGraph | None = None
        norm_weight = normal(self.hidden_size)
        qk_norm_weight = normal(self.head_dim)
        if self._gated:
            self._norm = Norm("rms", norm_weight, None, 1e-6)
            cos_sin = normal(MAX_POSITIONS, self.head_dim).float()
            self._rotation = RopeParams(cos_sin, qk_norm_weight, qk_norm_weight, 1e-6)
        else:
            self._norm = Norm("layer", norm_weight, norm_weight, 1e-5)
            self._rotation = NO_ROPE

    def prepare(self, requests: Requests) -> None:
        """Make the KV caches, work lists and activations for a step of `requests`."""
        num_requests = len(requests)
        num_tokens = sum(query_len for _, query_len in requests)
        max_seq_len = max(cached + query_len for cached, query_len in requests)
        max_blocks = (max_seq_len + _BLOCK_SIZE - 1) // _BLOCK_SIZE
        is_prefill = num_tokens > _MAX_VERIFY_QUERY_LEN * num_requests
        self._batch = self._make_batch(num_requests, num_tokens, max_blocks, is_prefill)

        lengths = torch.tensor(requests, dtype=torch.int32, device=DEVICE)
        cached_lens, query_lens = lengths.t().contiguous()
        token_history = _int_zeros(num_requests, max_blocks * _BLOCK_SIZE)
        state = SlotState(token_history, cached_lens + query_lens, cached_lens)
        # A header, and then each request's slot and query length.
        entries = [(num_requests, 0)]
        entries += [(slot, query_len) for slot, (_, query_len) in enumerate(requests)]
        schedule = torch.tensor(entries, dtype=torch.int32, device=DEVICE)
        samples = SampleRows(_int_zeros(num_requests), _int_zeros(num_requests))
        token_ids = _int_zeros(num_tokens)

        kernels = find_platform("triton")
        if is_prefill:
            last_indices = _int_zeros(num_requests)
            kernels.prepare_inputs(schedule, state, token_ids, self._batch, samples, last_indices)
        else:
            kernels.prepare_spans(schedule, state, QueryRange(), token_ids, self._batch, samples)
        self._residual = normal(num_tokens, self.hidden_size)
        self._qkv = normal(num_tokens, self._qkv_size)

    def run(self) -> None:
        add_and_project = find_platform("triton").add_and_project
        residual = self._residual
        qkv = self._qkv
        for layer, cache in zip(self.layers, self._batch.caches, strict=True):
            x = self._attend(qkv, cache)
            residual, x = add_and_project(x, layer["out"], residual, self._norm, layer["up"])
            residual, qkv = add_and_project(x, layer["down"], residual, self._norm, layer["qkv"])

    def attend_only(self) -> None:
        for cache in self._batch.caches:
            self._attend(self._qkv, cache)

    def microseconds_per_layer(self) -> float:
        """The median over several replays of a CUDA graph of `run`."""
        self.run()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._graph.pool() if self._graph else None)
        try:
            self.run()
        finally:
            graph.capture_end()
        self._graph = graph  # keeps the memory pool alive for the next capture
        events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        milliseconds = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return 1e3 * statistics.median(milliseconds) / len(self.layers)

    def _attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        attend = find_platform("triton").store_and_attend
        assert attend
        heads = qkv.unflatten(1, (-1, self.head_dim))
        q, k, v = heads.split([self.num_heads, self.num_kv_heads, self.num_kv_heads], 1)
        return attend(q, k, v, self._rotation, cache, self._batch, ScoreParams(0.1)).flatten(1)

    def _make_batch(
        self, num_requests: int, num_tokens: int, max_blocks: int, is_prefill: bool
    ) -> Batch:
        """A shuffled block table, random caches, and empty tensors for the step's metadata."""
        num_blocks = num_requests * max_blocks
        block_table = torch.randperm(num_blocks, device=DEVICE).int().view(num_requests, max_blocks)
        kv_tensors, cache_heads, cache_dim = self.cached_shape
        cache_shape = (num_blocks, kv_tensors, cache_heads, _BLOCK_SIZE, cache_dim)
        caches = tuple(normal(*cache_shape) for _ in self.layers)

        decode_items = num_requests + layout.target_num_splits(cache_heads)
        prefill_items = num_tokens // layout.PREFILL_TILE + num_requests if is_prefill else 0
        positions = _int_zeros(num_tokens)
        token_slots = _int_zeros(num_tokens)
        rows = _int_zeros(num_requests, layout.ROW_FIELDS)
        # A work list has a header before its items.
        decode_work = _int_zeros(1 + decode_items, layout.DECODE_FIELDS + cache_heads)
        prefill_work = _int_zeros(1 + prefill_items, layout.PREFILL_FIELDS)
        return Batch(
            positions,
            token_slots,
            rows,
            (block_table,),
            decode_work,
            prefill_work,
            caches,
            "triton",
            "paged",
        )

    def _make_projection(self, *shape: int, activation: str = "") -> Projection:
        return Projection(
            self._make_weight(*shape),
            activation=activation,
            gated=activation == "silu",
            input_scheme=PRECISIONS[self._precision],
        )

    def _make_weight(self, *shape: int) -> Weight:
        """INT4 has a scale and a zero point for each 128 columns."""
        *rows, in_features = shape
        scale = in_features**-0.5
        if self._precision == "bf16":
            return Weight(normal(*shape, scale=scale))
        if self._precision == "int4":
            scales = normal(*rows, in_features // 128, scale=scale / 5)
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
            words = _int_zeros(*rows, in_features // 8).random_(-(2**31), 2**31)
            return Int4Weight(words, scales, zeros)
        num_groups = in_features // 128 if self._precision == "fp8-block" else 1
        scales = normal(num_groups, scale=scale / 100).float().expand(*rows, -1).contiguous()
        return Fp8Weight(normal(*shape, scale=80).clamp_(-448, 448).to(torch.float8_e4m3fn), scales)

    def _make_layer(self) -> dict[str, Projection]:
        def linear(num_rows: int, in_features: int, activation: str = "") -> Projection:
            bias = None if self._gated else normal(num_rows)
            projection = self._make_projection(num_rows, in_features, activation=activation)
            return projection._replace(bias=bias)

        up_rows = 2 * self._intermediate_size if self._gated else self._intermediate_size
        layer = {
            "qkv": linear(self._qkv_size, self.hidden_size),
            "out": linear(self.hidden_size, self.num_heads * self.head_dim),
            "up": linear(up_rows, self.hidden_size, "silu" if self._gated else "relu"),
            "down": linear(self.hidden_size, self._intermediate_size),
        }
        if self._precision == "fp8-block":  # as `fuse_quantization` does
            layer["up"] = layer["up"]._replace(output_quant=layer["down"].input_quant)
        return layer
