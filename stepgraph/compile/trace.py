"""Tracing a model once, for every token count."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from stepgraph import torch_private
from stepgraph.compile.counters import compilation_counter
from stepgraph.compile.dependencies import Dependencies, record_dependencies
from stepgraph.compile.fingerprints import Uncacheable
from stepgraph.compile.inputs import Source, example_inputs, model_tensors, step_tensors
from stepgraph.compile.source_lines import record_lines
from stepgraph.kernels.batch import Batch
from stepgraph.torch_private.observer import observing

_Result = TypeVar("_Result")
_PER_TOKEN = ("tokens", "positions", "owners", "hidden", "token_inputs")


@dataclass(frozen=True)
class Trace:
    """A graph with one output. Its nodes carry an `example_value` with symbolic sizes."""

    graph: fx.GraphModule
    sources: list[Source]  # one for each input of the graph
    token_counts: list[torch.SymInt]  # the symbolic sizes that all stand for the token count
    dependencies: Dependencies | Uncacheable

    def check_sizes(self, counts: Sequence[int], message: str) -> None:
        """Raise `message` if the trace assumes something that is false for one of the counts.

        Compiled pieces run without guards, so what they assume must always hold.
        """
        for assumption, condition in self.token_assumptions():
            count = _first_false(condition, counts)
            if count is not None:
                raise ValueError(
                    message.format(location=assumption.location, condition=condition, count=count)
                )

    def holds_for(self, counts: Sequence[int]) -> bool:
        return all(_first_false(x, counts) is None for _, x in self.token_assumptions())

    def token_assumptions(self) -> Iterator[tuple[torch_private.SizeAssumption, Any]]:
        """Those about the token count alone, each with its condition on the symbol "tokens"."""
        import sympy

        symbols = {torch_private.symbol_of(count) for count in self.token_counts}
        num_tokens = sympy.Symbol("tokens")
        for assumption in torch_private.size_assumptions(self.token_counts[0]):
            condition = assumption.condition.xreplace(dict.fromkeys(symbols, num_tokens))
            if condition.free_symbols <= {num_tokens} and condition is not sympy.true:
                yield assumption, condition


def _first_false(condition: Any, values: Sequence[int]) -> int | None:
    import sympy

    symbol = sympy.Symbol("tokens")
    holds = sympy.lambdify(symbol, condition, "math")  # far faster than substituting
    try:
        return next((x for x in values if not holds(x)), None)
    except NameError:  # lambdify does not know torch's own SymPy functions
        return next((x for x in values if not condition.subs(symbol, x)), None)


def trace_model(
    model: nn.Module,
    example: tuple[Tensor, Batch],
    max_tokens: int,
    use: Callable[[Trace], _Result],
    decompiler: AbstractContextManager[None],
) -> _Result:
    """Trace the model with Dynamo, and return `use(trace)`.

    `use` is a callback because symbolic shapes are valid only inside Dynamo's backend.
    """
    tokens, batch = example_inputs(*example, torch_private.mark_dynamic)
    named = model_tensors(model) | step_tensors(tokens, batch)
    names = {id(tensor): name for name, tensor in named.items()}
    results: list[_Result] = []

    def forward(tokens: Tensor, batch: Batch) -> Tensor:
        torch_private.require_equal(batch.positions.shape[0], tokens.shape[0])
        torch_private.require_equal(batch.owners.shape[0], tokens.shape[0])
        if batch.hidden is not None:
            torch_private.require_equal(batch.hidden.shape[0], tokens.shape[0])
        for token_input in batch.token_inputs:
            torch_private.require_equal(token_input.shape[0], tokens.shape[0])
        return model(tokens, batch)

    def backend(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compilation_counter.num_graphs_seen += 1
        record_lines(graph.graph)
        sources, token_counts = _name_inputs(graph, inputs, names)
        dependencies: Dependencies | Uncacheable
        try:
            dependencies = record_dependencies(observer.reads(), graph, model, tokens, batch)
        except Uncacheable as reason:
            dependencies = Uncacheable(str(reason))  # without the frames that hold the trace
        trace = Trace(graph, sources, token_counts, dependencies)
        trace.check_sizes(
            range(1, max_tokens + 1),
            "the model depends on the token count at {location}: it was traced with {condition}, "
            "which is false for {count} tokens. Write that line so that it works for every count, "
            "move it into a @stepgraph.eager function, or pass enforce_eager=True",
        )
        results.append(use(trace))
        return lambda *_: (tokens,)  # the example holds no values, so nothing is run

    with observing() as observer:
        torch_private.trace(forward, backend, (tokens, batch), decompiler)
    return results[0]


def _name_inputs(
    graph: fx.GraphModule, inputs: list[Any], names: dict[int, str]
) -> tuple[list[Source], list[torch.SymInt]]:
    """The source of each input of the graph, and the sizes that are the token count."""
    (outputs,) = graph.graph.output_node().args
    if not isinstance(outputs, Sequence) or len(outputs) != 1:
        raise ValueError("a model's forward must return one tensor, and keep none for later")

    placeholders = graph.graph.find_nodes(op="placeholder")
    examples = [node.meta["example_value"] for node in placeholders]
    sizes: dict[Any, Source] = {}
    token_counts: list[torch.SymInt] = []
    for node, example, given in zip(placeholders, examples, inputs, strict=True):
        if not isinstance(example, Tensor):
            continue
        if id(given) not in names:
            raise ValueError(
                f"the model reads a tensor that is not its own ({node.name}); "
                "make it a parameter or a buffer"
            )
        name = names[id(given)]
        for dimension, size in enumerate(example.shape):
            if isinstance(size, torch.SymInt):
                sizes[torch_private.symbol_of(size)] = Source(name, dimension)
                if name.partition(".")[0] in _PER_TOKEN:
                    token_counts.append(size)

    sources = []
    for node, example, given in zip(placeholders, examples, inputs, strict=True):
        if isinstance(example, Tensor):
            sources.append(Source(names[id(given)]))
        elif torch_private.symbol_of(example) in sizes:
            sources.append(sizes[torch_private.symbol_of(example)])
        elif torch_private.expression_of(example) in map(torch_private.expression_of, token_counts):
            # The length of a tensor that is not read, such as the positions without attention.
            sources.append(Source("tokens", 0))
            token_counts.append(example)
        else:
            raise ValueError(
                f"the model reads a size ({node.name}) of a tensor that it does not use; "
                "call its Attention layers, or pass enforce_eager=True"
            )
    return sources, token_counts
