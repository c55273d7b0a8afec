"""Compiling the distinct pieces of a split graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from stepgraph import torch_private
from stepgraph.compile import fx_code
from stepgraph.compile.counters import compilation_counter
from stepgraph.compile.program import PieceId
from stepgraph.torch_private import state


@dataclass(frozen=True)
class CompiledPiece:
    """A piece as a callable, and serialized for the compile cache."""

    function: Callable[..., Any]
    artifact: bytes | str
    """Inductor's, or the source of a piece that needed no Inductor."""
    generated_code: str = ""
    """What Inductor wrote for it."""


def load_piece(artifact: bytes | str, options: Mapping[str, Any]) -> Callable[..., Any]:
    if isinstance(artifact, str):
        return fx_code.load(artifact)
    return torch_private.load_piece(artifact, options)


def compile_for_any_size(
    pieces: Sequence[fx.GraphModule], options: Mapping[str, Any]
) -> dict[PieceId, CompiledPiece]:
    """Compile with a symbolic token count. Call it while the trace is still active."""
    return {
        (index, None): _compile(piece, _examples(piece), options, static=False)
        for index, piece in enumerate(pieces)
    }


class StaticPieces:
    """Owns a copy of each piece for each of `compile_sizes`, to compile after the trace ends."""

    def __init__(
        self, pieces: Sequence[fx.GraphModule], num_tokens: torch.SymInt, sizes: Sequence[int]
    ) -> None:
        symbol = torch_private.expression_of(num_tokens)
        self._uncompiled = {
            (index, size): (_without_examples(piece), _examples_at(piece, {symbol: size}))
            for index, piece in enumerate(pieces)
            for size in sizes
        }

    def compile(self, options: Mapping[str, Any]) -> dict[PieceId, CompiledPiece]:
        return {
            name: _compile(piece, examples, options, static=True)
            for name, (piece, examples) in self._uncompiled.items()
        }


def _compile(
    piece: fx.GraphModule, examples: list[Any], options: Mapping[str, Any], static: bool
) -> CompiledPiece:
    compilation_counter.num_inductor_compiles += 1
    is_customized = static or options or state.has_custom_passes()
    if not is_customized and not fx_code.needs_inductor(piece):
        return CompiledPiece(fx_code.load(piece.code), piece.code)
    with torch_private.generated_code() as sources:
        function, artifact = torch_private.compile_piece(piece, examples, options, static)
    return CompiledPiece(function, artifact, "\n".join(sources))


def _examples(piece: fx.GraphModule) -> list[Any]:
    return [node.meta["example_value"] for node in piece.graph.find_nodes(op="placeholder")]


def _examples_at(piece: fx.GraphModule, values: dict[Any, int]) -> list[Any]:
    """Real example inputs for a piece, with `values` substituted for the symbolic sizes."""

    def fixed(size: Any) -> int:
        value = torch_private.expression_of(size).xreplace(values)
        if getattr(value, "free_symbols", None):
            raise ValueError("compile_sizes needs attention among the splitting_ops (mode 3)")
        return int(value)

    def example(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return fixed(x)
        shape = [fixed(size) for size in x.shape]
        strides = [fixed(stride) for stride in x.stride()]
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)

    return [example(x) for x in _examples(piece)]


def _without_examples(piece: fx.GraphModule) -> fx.GraphModule:
    """A copy of a piece that holds none of the trace's fake tensors."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(piece.graph, {}))
    for node in graph.nodes:
        if "example_value" in node.meta:  # Inductor's cache looks for the key
            node.meta["example_value"] = None
    return fx.GraphModule(piece, graph)
