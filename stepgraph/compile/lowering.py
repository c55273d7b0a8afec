"""From a model to compiled pieces: trace it, run the passes, split the graph and compile."""

import collections
import contextlib
import dataclasses
import uuid
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.compile.counters import compilation_counter
from stepgraph.compile.dependencies import Dependencies
from stepgraph.compile.dumps.dump import Dump
from stepgraph.compile.dumps.report import Report
from stepgraph.compile.dumps.reporter import Reporter
from stepgraph.compile.fingerprints import Uncacheable, digest
from stepgraph.compile.passes import PASSES
from stepgraph.compile.pieces import CompiledPiece, StaticPieces, compile_for_any_size
from stepgraph.compile.program import CallPlan, PieceId
from stepgraph.compile.settings import CompileSettings
from stepgraph.compile.split import split_graph
from stepgraph.compile.trace import Trace, trace_model
from stepgraph.kernels.batch import Batch

_USUAL_MAX_TOKENS = 2**15
"""A trace is checked up to here too, so that it can serve another `max_num_batched_tokens`."""


@dataclass(frozen=True)
class Compilation:
    """What the compiler made of a model, and what that depends on."""

    plan: CallPlan
    pieces: dict[PieceId, CompiledPiece]
    dependencies: Dependencies | Uncacheable
    summary: dict[str, Any]
    report: Report


def lower_model(
    model: nn.Module, example: tuple[Tensor, Batch], settings: CompileSettings
) -> Compilation:
    options = settings.inductor_options
    dump = Dump(settings.dump_path)
    _, batch = example

    def lower(trace: Trace) -> tuple[Compilation, StaticPieces]:
        reporter = Reporter(model, batch, trace, settings)
        dump.graph("traced", trace.graph)
        fusions = {}
        for name in settings.passes:
            outcome = PASSES[name].run(trace.graph.graph, batch.platform)
            fusions[name] = len(outcome.rewrites)
            reporter.add_pass(name, outcome)
            dump.graph(f"after_{name}", trace.graph)

        split = split_graph(trace, settings.splitting_ops)
        with _inductor_cache_tag(trace.dependencies):
            pieces = compile_for_any_size(split.pieces, options)
        max_tokens = _checked_max_tokens(trace, settings.max_tokens)
        report = reporter.finish(split, pieces, max_tokens)
        summary = {"model": report["model"], "max_tokens": max_tokens, "fusions": fusions}
        summary |= _count_calls(split.plan)
        static = StaticPieces(split.pieces, trace.token_counts[0], settings.compile_sizes)
        return Compilation(split.plan, pieces, trace.dependencies, summary, report), static

    dump.start()
    dynamic, static = trace_model(model, example, settings.max_tokens, lower, dump.decompiling())
    with _inductor_cache_tag(dynamic.dependencies):
        static_pieces = static.compile(options)
    dump.finish(dynamic.report, static_pieces)

    num_uses = sum(dynamic.summary["piece_uses"])
    compilation_counter.num_piecewise_graphs_seen += len(dynamic.plan.calls)
    compilation_counter.num_piecewise_capturable_graphs_seen += num_uses
    compilation_counter.num_backend_compilations += num_uses * (1 + len(settings.compile_sizes))
    return dataclasses.replace(dynamic, pieces=dynamic.pieces | static_pieces)


def _checked_max_tokens(trace: Trace, needed: int) -> int:
    """The most tokens in a step that the compiled code is known to hold for."""
    trace.check_sizes(
        [needed], "the compiled model assumes {condition}; lower max_num_batched_tokens={count}"
    )
    wanted = max(needed, _USUAL_MAX_TOKENS)
    return wanted if trace.holds_for(range(needed, wanted + 1)) else needed


def _count_calls(plan: CallPlan) -> dict[str, Any]:
    uses = collections.Counter(call.target for call in plan.calls)
    return {
        "piece_uses": [count for target, count in uses.items() if isinstance(target, int)],
        "splits": {target: count for target, count in uses.items() if isinstance(target, str)},
    }


def _inductor_cache_tag(
    dependencies: Dependencies | Uncacheable,
) -> contextlib.AbstractContextManager[None]:
    """Add the custom operations' fingerprints to the keys of Inductor's own caches.

    Those caches last as long as the process, and would not notice a redefined operation.
    """
    if isinstance(dependencies, Uncacheable):
        tag = uuid.uuid4().hex
    else:
        tag = digest(dependencies.op_calls)
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=config.cache_key_tag + tag)
