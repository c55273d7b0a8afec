"""Hyper-connections: DeepSeek-V4's residual streams. `kernels/hyper_connections/` has the math.

`streams` is [num_tokens, num_streams, hidden_size], or that with the last two flattened:

    x, mix = connection.read(streams, norm, batch)
    streams = connection.write(streams, sublayer(x), mix, batch)
"""

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.hyper_connections.ops import ReadCall, WriteCall
from stepgraph.kernels.hyper_connections.reference import StreamRead, StreamWrite
from stepgraph.kernels.op_arguments import pack
from stepgraph.models.layers.basic import RMSNorm
from stepgraph.models.layers.linear import meta_float32

MAX_STREAMS = 4
"""With more, the kernels' tiles of weights would not fit in shared memory."""


class HyperConnection(nn.Module):
    """How one sublayer reads and writes the streams. Its weights stay in float32."""

    fn: Tensor
    base: Tensor
    scale: Tensor

    def __init__(
        self, hidden_size: int, num_streams: int, sinkhorn_iters: int, eps: float, rms_eps: float
    ) -> None:
        super().__init__()
        checks.integer("hc_mult", num_streams, 1, MAX_STREAMS)
        checks.integer("hc_sinkhorn_iters", sinkhorn_iters, 1)
        num_coefficients = (2 + num_streams) * num_streams
        self.register_buffer("fn", meta_float32(num_coefficients, num_streams * hidden_size))
        self.register_buffer("base", meta_float32(num_coefficients))
        self.register_buffer("scale", meta_float32(3))
        self.sinkhorn_iters = sinkhorn_iters
        self.eps = float(eps)
        self.rms_eps = float(rms_eps)

    def read(self, streams: Tensor, norm: RMSNorm, batch: Batch) -> tuple[Tensor, Tensor]:
        """The sublayer's input after `norm`, and the coefficients that `write` takes."""
        read = StreamRead(
            fn=self.fn,
            base=self.base,
            scale=self.scale,
            rms_eps=self.rms_eps,
            eps=self.eps,
            sinkhorn_iters=self.sinkhorn_iters,
            norm_weight=_plain_weight(norm),
            norm_eps=norm.eps,
        )
        return _read(streams, read, batch)

    def write(self, streams: Tensor, output: Tensor, mix: Tensor, batch: Batch) -> Tensor:
        """The streams after the sublayer, whose `output` is [num_tokens, hidden_size]."""
        call = WriteCall(streams, StreamWrite(output, mix), batch.platform)
        return torch.ops.stepgraph.write_streams(*pack(call))


class HyperHead(nn.Module):
    """Sums the streams after the last layer. Its weights stay in float32."""

    hc_fn: Tensor
    hc_base: Tensor
    hc_scale: Tensor

    def __init__(self, hidden_size: int, num_streams: int, eps: float, rms_eps: float) -> None:
        super().__init__()
        checks.integer("hc_mult", num_streams, 1, MAX_STREAMS)
        self.register_buffer("hc_fn", meta_float32(num_streams, num_streams * hidden_size))
        self.register_buffer("hc_base", meta_float32(num_streams))
        self.register_buffer("hc_scale", meta_float32(1))
        self.eps = float(eps)
        self.rms_eps = float(rms_eps)

    def forward(self, streams: Tensor, norm: RMSNorm, batch: Batch) -> Tensor:
        """[num_tokens, hidden_size], after `norm`."""
        read = StreamRead(
            fn=self.hc_fn,
            base=self.hc_base,
            scale=self.hc_scale,
            rms_eps=self.rms_eps,
            eps=self.eps,
            sinkhorn_iters=0,
            norm_weight=_plain_weight(norm),
            norm_eps=norm.eps,
        )
        x, _ = _read(streams, read, batch)
        return x


def _read(streams: Tensor, read: StreamRead, batch: Batch) -> tuple[Tensor, Tensor]:
    if streams.shape[1:].numel() != read.fn.shape[1]:
        raise ValueError(
            f"a token's streams have shape {list(streams.shape[1:])}, and should have "
            f"{read.fn.shape[1]} elements"
        )
    return torch.ops.stepgraph.read_streams(*pack(ReadCall(streams, read, batch.platform)))


def _plain_weight(norm: RMSNorm) -> Tensor:
    if type(norm) is not RMSNorm:
        raise TypeError(f"hyper-connections apply a plain RMSNorm, and no {type(norm).__name__}")
    return norm.weight
