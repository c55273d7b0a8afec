"""Layers of a published shape, run straight on the kernels, for timing them in their real order."""

import statistics

import torch
from torch import Tensor

from stepgraph.kernels import batch as layout
from stepgraph.kernels.attention.paged_reference import NO_ROTATION, Rotation
from stepgraph.kernels.batch import Batch, Draws, Scoring, SlotState
from stepgraph.kernels.linear.projection_reference import Norm, Projection
from stepgraph.kernels.linear.weight import Weight
from stepgraph.kernels.platforms import find_platform
from stepgraph.kernels.step.speculation_reference import Span

DEVICE = "cuda"
_BLOCK = 16
_BYTES_PAST_L2 = 150 * 2**20

Rows = list[tuple[int, int]]
"""Each row's cached and new tokens. Up to 32 new ones are a token and its drafts."""


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, scale)


class LayerChain:
    def __init__(self, config: dict, layers: int | None = None, bits: int = 16) -> None:
        self._config, self._bits = config, bits
        self.size, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads", self.heads)
        self.head_size = config.get("head_dim", self.size // self.heads)
        self.cached_shape = (2, self.kv_heads, self.head_size)
        self._gated = "intermediate_size" in config
        self._inner = config["intermediate_size" if self._gated else "ffn_dim"]
        self.layers = [self._layer()]
        layer_bytes = sum(projection.weight.data.nbytes for projection in self.layers[0].values())
        count = layers or max(3, _BYTES_PAST_L2 // layer_bytes)
        self.layers += [self._layer() for _ in range(count - 1)]

        self._graph: torch.cuda.CUDAGraph | None = None
        gain, head_gain = normal(self.size), normal(self.head_size)
        self._norm, self._rotation = Norm("layer", gain, gain, 1e-5), NO_ROTATION
        if self._gated:
            self._norm = Norm("rms", gain, None, 1e-6)
            self._rotation = Rotation(
                normal(32768, self.head_size).float(), head_gain, head_gain, 1e-6
            )

    def prepare(self, rows: Rows) -> None:
        count, tokens = len(rows), sum(new for _, new in rows)
        columns = -(-max(map(sum, rows)) // _BLOCK)

        def integers(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=DEVICE)

        table = torch.randperm(count * columns, device=DEVICE).int().view(count, columns)
        cached, new = torch.tensor(rows, dtype=torch.int32, device=DEVICE).t().contiguous()
        state = SlotState(integers(count, columns * _BLOCK), cached + new, cached)
        planes, kv_heads, size = self.cached_shape
        lines = 1 + count + layout.target_num_splits(kv_heads)
        decodes = tokens <= 32 * count
        tiles = 0 if decodes else tokens // layout.PREFILL_TILE + count
        cache_shape = (count * columns, planes, kv_heads, _BLOCK, size)
        self._batch = Batch(
            integers(tokens), integers(tokens), integers(count, layout.ROW_FIELDS), (table,),
            integers(lines, layout.DECODE_FIELDS + kv_heads),
            integers(1 + tiles, layout.PREFILL_FIELDS),
            tuple(normal(*cache_shape) for _ in self.layers), "triton", "paged",
        )  # fmt: skip
        schedule = [(count, 0), *((slot, row[1]) for slot, row in enumerate(rows))]
        kernels, draws = find_platform("triton"), Draws(integers(count), integers(count))
        planned = torch.tensor(schedule, dtype=torch.int32, device=DEVICE), state
        if decodes:
            kernels.prepare_spans(*planned, Span(), integers(tokens), self._batch, draws)
        else:
            kernels.prepare_inputs(*planned, integers(tokens), self._batch, draws, integers(count))
        self._stream = normal(tokens, self.size)
        self._qkv = normal(tokens, (self.heads + 2 * self.kv_heads) * self.head_size)

    def run(self) -> None:
        kernels, stream, qkv = find_platform("triton"), self._stream, self._qkv
        for layer, cache in zip(self.layers, self._batch.caches, strict=True):
            x = self._attend(qkv, cache)
            stream, x = kernels.add_and_project(x, layer["out"], stream, self._norm, layer["up"])
            stream, qkv = kernels.add_and_project(
                x, layer["down"], stream, self._norm, layer["qkv"]
            )

    def attend_only(self) -> None:
        for cache in self._batch.caches:
            self._attend(self._qkv, cache)

    def microseconds_a_layer(self) -> float:
        self.run()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._graph and self._graph.pool())
        try:
            self.run()
        finally:
            graph.capture_end()
        self._graph = graph  # keeps the memory pool for the next
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for mark in marks:
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        times = map(torch.cuda.Event.elapsed_time, marks[:-1], marks[1:])
        return 1e3 * statistics.median(times) / len(self.layers)

    def _attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        heads = qkv.unflatten(1, (-1, self.head_size))
        attend = find_platform("triton").store_and_attend
        assert attend
        parts = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
        return attend(*parts, self._rotation, cache, self._batch, Scoring(0.1)).flatten(1)

    def _weight(self, *shape: int) -> Weight:
        """Float8 has a scale for each line, and 4 bits a scale and a zero for 128 inputs."""
        *lines, inputs = shape
        if self._bits == 16:
            return Weight(normal(*shape, scale=inputs**-0.5))
        if self._bits == 8:
            return Weight(normal(*shape).to(torch.float8_e4m3fn), normal(*lines, 1).float() / 64)
        scales = normal(*lines, inputs // 128, scale=0.003).half()
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        return Weight(normal(*lines, inputs // 4).view(torch.int32), scales, zeros)

    def _layer(self) -> dict[str, Projection]:
        def linear(lines: int, inputs: int, activation: str = "") -> Projection:
            bias = None if self._gated else normal(lines)
            return Projection(self._weight(lines, inputs), bias, activation, activation == "silu")

        up = (
            (2 * self._inner, self.size, "silu")
            if self._gated
            else (self._inner, self.size, "relu")
        )
        return {
            "qkv": linear((self.heads + 2 * self.kv_heads) * self.head_size, self.size),
            "out": linear(self.size, self.heads * self.head_size),
            "up": linear(*up),
            "down": linear(self.size, self._inner),
        }
