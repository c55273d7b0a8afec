"""The hyper-connections' operations in a traced model. `reference.py` has the math.

Their streams are [num_tokens, num_streams, hidden_size], or that with the last two flattened.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepgraph.kernels.hyper_connections.reference import StreamRead, StreamWrite
from stepgraph.kernels.op_arguments import define_named_op
from stepgraph.kernels.platforms import find_platform

READ_STREAMS = "stepgraph::read_streams"
WRITE_STREAMS = "stepgraph::write_streams"
WRITE_AND_READ_STREAMS = "stepgraph::write_and_read_streams"


class ReadCall(NamedTuple):
    """`stepgraph::read_streams`: a sublayer's normalized input, and its `StreamWrite.mix`."""

    streams: Tensor
    read: StreamRead
    platform: str


class WriteCall(NamedTuple):
    """`stepgraph::write_streams`: the streams after a sublayer."""

    streams: Tensor
    write: StreamWrite
    platform: str


class WriteAndReadCall(NamedTuple):
    """`stepgraph::write_and_read_streams`: the results of both. A pass makes this call."""

    streams: Tensor
    write: StreamWrite
    read: StreamRead
    platform: str


def _run_read(call: ReadCall) -> tuple[Tensor, Tensor]:
    streams = _dense_streams(call.streams, len(call.read.norm_weight))
    _, x, mix = find_platform(call.platform).read_streams(streams, None, call.read)
    return x, mix


def _run_write(call: WriteCall) -> Tensor:
    streams = _dense_streams(call.streams, call.write.output.shape[1])
    written = find_platform(call.platform).write_streams(streams, _dense_write(call.write))
    return written.view(call.streams.shape)


def _run_write_and_read(call: WriteAndReadCall) -> tuple[Tensor, Tensor, Tensor]:
    streams = _dense_streams(call.streams, len(call.read.norm_weight))
    read_streams = find_platform(call.platform).read_streams
    written, x, mix = read_streams(streams, _dense_write(call.write), call.read)
    return written.view(call.streams.shape), x, mix


def _dense_streams(streams: Tensor, hidden_size: int) -> Tensor:
    return streams.contiguous().view(len(streams), -1, hidden_size)


def _dense_write(write: StreamWrite) -> StreamWrite:
    return StreamWrite(write.output.contiguous(), write.mix.contiguous())


def _like_read(call: ReadCall | WriteAndReadCall) -> tuple[Tensor, Tensor]:
    num_tokens = call.streams.shape[0]
    hidden_size = call.read.norm_weight.shape[0]
    num_coefficients, num_inputs = call.read.fn.shape
    mix_shape = (num_tokens, num_coefficients - num_inputs // hidden_size)
    x = call.streams.new_empty((num_tokens, hidden_size))
    return x, x.new_empty(mix_shape, dtype=torch.float32)


def _like_streams(call: WriteCall | WriteAndReadCall) -> Tensor:
    return call.streams.new_empty(call.streams.shape)


def _like_write_and_read(call: WriteAndReadCall) -> tuple[Tensor, Tensor, Tensor]:
    return _like_streams(call), *_like_read(call)


define_named_op(READ_STREAMS, ReadCall, _run_read, _like_read)
define_named_op(WRITE_STREAMS, WriteCall, _run_write, _like_streams)
define_named_op(WRITE_AND_READ_STREAMS, WriteAndReadCall, _run_write_and_read, _like_write_and_read)
