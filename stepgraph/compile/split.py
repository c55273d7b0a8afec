"""Cutting a graph at its splitting operations, and finding the pieces that are the same."""

import dataclasses
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, fx

from stepgraph import torch_private
from stepgraph.compile.inputs import Source
from stepgraph.compile.passes.matching import is_tensor
from stepgraph.compile.program import Call, CallPlan
from stepgraph.compile.source_lines import inherit_lines
from stepgraph.compile.trace import Trace
from stepgraph.kernels.attention.ops import ATTENTIONS
from stepgraph.kernels.eager import is_eager_op


@dataclass(frozen=True)
class Split:
    """A traced graph as pieces to compile, and the order in which to call them."""

    plan: CallPlan
    pieces: list[fx.GraphModule]
    """Without duplicates. Weights are inputs, so all the middle layers of a model share a piece."""
    splitting_nodes: list[fx.Node]


def split_graph(trace: Trace, splitting_ops: Collection[str]) -> Split:
    graph = trace.graph.graph
    builder = _CallPlanBuilder(graph.find_nodes(op="placeholder"), trace.sources)
    pieces: dict[str, fx.GraphModule] = {}
    splitting_nodes: list[fx.Node] = []
    pending: list[fx.Node] = []  # the nodes since the last splitting operation

    def end_piece() -> None:
        piece, inputs, outputs = _extract(trace.graph, pending, builder.sizes)
        if outputs or any(_may_mutate(node) for node in pending):
            signature = _signature(piece)
            kept = pieces.setdefault(signature, piece)
            for node, duplicate in zip(kept.graph.nodes, piece.graph.nodes, strict=True):
                inherit_lines(node, [duplicate])
            builder.add_call(list(pieces).index(signature), inputs, outputs)
        pending.clear()

    for node in graph.nodes:
        if node.op == "placeholder" or builder.has(node):
            continue
        name = torch_private.op_name(node.target)
        if node.op == "output":
            end_piece()
        elif name is not None and (name in splitting_ops or is_eager_op(name)):
            end_piece()
            builder.add_call(name, _positional_arguments(node), _result_nodes(node))
            splitting_nodes.append(node)
        else:
            pending.append(node)
    output = graph.output_node().all_input_nodes[0]
    plan = builder.finish(output, trace.token_counts)
    return Split(plan, list(pieces.values()), splitting_nodes)


def _extract(
    root: fx.GraphModule, nodes: list[fx.Node], sizes: dict[Any, fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """Copy `nodes` into a module. Also returns its inputs and outputs, as nodes of `root`."""
    inside = set(nodes)
    outputs = [x for x in nodes if is_tensor(x) and any(user not in inside for user in x.users)]
    # Both are ordered sets.
    body: dict[fx.Node, None] = {}
    inputs: dict[fx.Node, None] = {}

    def include(node: fx.Node) -> None:
        # Sizes and tuples cannot cross between pieces, so each piece recomputes them.
        if node not in inside and (node.op == "placeholder" or is_tensor(node)):
            inputs[node] = None
        elif node not in body:
            for source in node.all_input_nodes:
                include(source)
            body[node] = None

    for node in nodes:
        include(node)
    # Inductor needs every symbolic size of an input tensor as an input too.
    for node in filter(is_tensor, list(inputs)):
        for size in node.meta["example_value"].shape:
            symbols = sorted(torch_private.expression_of(size).free_symbols, key=str)
            inputs.update((sizes[symbol], None) for symbol in symbols)

    graph = fx.Graph()
    copies = {}
    ordered = sorted(inputs, key=is_tensor)  # sizes first
    for node in ordered:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["example_value"] = node.meta["example_value"]
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(root, graph), ordered, outputs


def _signature(piece: fx.GraphModule) -> str:
    """A piece's operations and input layouts, without names. Equal pieces are compiled once."""
    numbers = {node: f"%{index}" for index, node in enumerate(piece.graph.nodes)}
    lines = []
    for node in piece.graph.nodes:
        if node.op == "placeholder":
            x = node.meta["example_value"]
            if isinstance(x, Tensor):
                lines.append(repr((x.shape, x.stride(), x.storage_offset(), x.dtype)))
            else:
                lines.append(repr(x))
        else:
            arguments = fx.map_arg((node.args, node.kwargs), numbers.__getitem__)
            lines.append(repr((node.op, node.target, arguments)))
    return "\n".join(lines)


def _may_mutate(node: fx.Node) -> bool:
    """False for size arithmetic, which needs no piece of its own."""
    example = node.meta.get("example_value")
    return is_tensor(node) or (example is None and any(map(is_tensor, node.all_input_nodes)))


def _positional_arguments(node: fx.Node) -> Sequence[Any]:
    nested = any(x not in node.args for x in node.all_input_nodes)
    computed = any(x.op != "placeholder" and not is_tensor(x) for x in node.all_input_nodes)
    if node.kwargs or nested or computed:
        raise ValueError(
            f"{node.target} splits the graph, so it must be called with positional tensors and "
            "constants: no keywords, lists of tensors or computed sizes"
        )
    return node.args


def _result_nodes(node: fx.Node) -> list[fx.Node | None] | fx.Node:
    """The node itself or, if it returns a tuple, the node that takes each element, if any."""
    if not isinstance(node.meta.get("example_value"), tuple | list):
        return node
    items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    return [items.get(index) for index in range(len(node.meta["example_value"]))]


class _CallPlanBuilder:
    """Owns a `CallPlan` under construction: gives each node and constant a value index."""

    def __init__(self, placeholders: list[fx.Node], sources: list[Source]) -> None:
        self._indices: dict[object, int] = {node: index for index, node in enumerate(placeholders)}
        self._sources = dict(enumerate(sources))
        self._constants: dict[int, Any] = {}
        self._calls: list[Call] = []
        # The first input that holds each symbolic size.
        self.sizes = {
            torch_private.expression_of(node.meta["example_value"]): node
            for node in reversed(placeholders)
            if isinstance(node.meta["example_value"], torch.SymInt)
        }

    def has(self, node: fx.Node) -> bool:
        return node in self._indices

    def add_call(
        self,
        target: int | str,
        arguments: Sequence[Any],
        results: Sequence[fx.Node | None] | fx.Node,
    ) -> None:
        indices = tuple(map(self._argument_index, arguments))
        if isinstance(results, fx.Node):
            self._calls.append(Call(target, indices, self._add_value(results)))
        else:
            unpacked = tuple(None if node is None else self._add_value(node) for node in results)
            self._calls.append(Call(target, indices, unpacked))

    def finish(self, output: fx.Node, token_counts: Sequence[torch.SymInt]) -> CallPlan:
        """Find each value's last use, so that activations are freed as early as possible."""
        needed_later = {self._indices[output], *self._sources, *self._constants}
        calls = []
        for call in reversed(self._calls):
            last_uses = tuple(sorted(set(call.arguments) - needed_later))
            needed_later.update(last_uses)
            calls.append(dataclasses.replace(call, last_uses=last_uses))
        return CallPlan(
            sources=self._sources,
            constants=self._constants,
            calls=calls[::-1],
            output=self._indices[output],
            num_values=len(self._indices),
            token_inputs=self._token_inputs(token_counts),
        )

    def _token_inputs(self, token_counts: Sequence[torch.SymInt]) -> dict[int, int | None] | None:
        """See `CallPlan.token_inputs`."""
        *earlier, last = self._calls
        if not earlier or earlier[-1].target not in ATTENTIONS or isinstance(last.target, str):
            return None
        counts = {torch_private.expression_of(count) for count in token_counts}
        nodes = list(self._indices)
        inputs: dict[int, int | None] = {}
        for index in last.arguments:
            x = cast(fx.Node, nodes[index]).meta["example_value"]
            sizes = dict(enumerate(x.shape)) if isinstance(x, Tensor) else {None: x}
            for dimension, size in sizes.items():
                expression = torch_private.expression_of(size)
                if not expression.free_symbols:
                    continue
                # Selecting tokens gives a dense tensor, and the piece has the traced strides.
                is_dense = dimension is None or x.is_contiguous()
                if expression not in counts or index in inputs or not is_dense:
                    return None
                inputs[index] = dimension
        return inputs

    def _argument_index(self, argument: Any) -> int:
        if isinstance(argument, fx.Node):
            return self._indices[argument]
        index = self._add_value(object())
        self._constants[index] = list(argument) if isinstance(argument, list) else argument
        return index

    def _add_value(self, key: object) -> int:
        return self._indices.setdefault(key, len(self._indices))
