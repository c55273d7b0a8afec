"""Fusing one sublayer's write-back into the residual streams with the next one's read of them."""

import operator

import torch
from torch import fx

from stepgraph.compile.passes.fusion import MUTATED, NotFused, Pass, Rewrite
from stepgraph.compile.passes.matching import (
    calls,
    erase,
    example,
    named_arguments,
    nothing_mutates,
    replace,
)
from stepgraph.kernels.hyper_connections.ops import (
    READ_STREAMS,
    WRITE_STREAMS,
    ReadCall,
    WriteAndReadCall,
    WriteCall,
)
from stepgraph.kernels.op_arguments import pack


def _reads_written_streams(node: fx.Node) -> bool:
    return calls(node, READ_STREAMS) and calls(node.args[0], WRITE_STREAMS)


def _fuse(read: fx.Node, platform: str) -> Rewrite:
    read_call = named_arguments(read, ReadCall)
    write = read_call.streams
    if not calls(write, WRITE_STREAMS):
        raise NotFused("the write-back is fused with another read of the same streams")
    if any(x is not write and x > write for x in read.all_input_nodes):
        raise NotFused("the read's weights are computed after the write-back")
    if not nothing_mutates(write, read):
        raise NotFused(MUTATED)

    write_call = named_arguments(write, WriteCall)
    call = WriteAndReadCall(
        write_call.streams, write_call.write, read_call.read, read_call.platform
    )
    graph = read.graph
    with graph.inserting_before(write):
        fused = graph.call_function(torch.ops.stepgraph.write_and_read_streams, pack(call))
        fused.meta["example_value"] = (example(write), *example(read))
        streams = graph.call_function(operator.getitem, (fused, 0))
    for item in list(read.users):  # each takes one of the read's two results
        item.args = (fused, 1 + item.args[1])  # type: ignore[operator]
    replace(write, streams)
    return Rewrite([fused, streams], erase(read, write))


FUSE_HYPER_CONNECTIONS = Pass(
    "a sublayer's write-back into the residual streams, and the next one's read of them",
    _reads_written_streams,
    _fuse,
)
