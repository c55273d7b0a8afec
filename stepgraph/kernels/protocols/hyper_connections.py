"""Hyper-connections. `streams` is [num_tokens, num_streams, hidden_size], and contiguous."""

from typing import Protocol

from torch import Tensor

from stepgraph.kernels.hyper_connections.reference import StreamRead, StreamWrite


class WriteStreams(Protocol):
    """The streams after a sublayer's write-back, as a new tensor."""

    def __call__(self, streams: Tensor, write: StreamWrite, /) -> Tensor: ...


class ReadStreams(Protocol):
    """`WriteStreams` unless `write` is None, and then the next sublayer's read.

    Returns the streams, the sublayer's input after its RMSNorm, and its `StreamWrite.mix`. That has
    no columns if `read` is the head's.
    """

    def __call__(
        self, streams: Tensor, write: StreamWrite | None, read: StreamRead, /
    ) -> tuple[Tensor, Tensor, Tensor]: ...
