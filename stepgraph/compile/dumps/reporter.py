"""Gathering a compilation's report while its graph is still at hand."""

import collections
from collections.abc import Mapping

import torch
from torch import fx, nn

from stepgraph import torch_private
from stepgraph.compile.dumps.assumptions import assumptions_of, size_conditions
from stepgraph.compile.dumps.node_text import node_text
from stepgraph.compile.dumps.piece_kernels import piece_kernels
from stepgraph.compile.dumps.report import (
    REPORT_VERSION,
    Fusion,
    GraphBreak,
    PassReport,
    Piece,
    Refusal,
    Report,
)
from stepgraph.compile.passes import PASSES
from stepgraph.compile.passes.fusion import Outcome
from stepgraph.compile.passes.matching import operation_name
from stepgraph.compile.pieces import CompiledPiece
from stepgraph.compile.program import PieceId
from stepgraph.compile.settings import CompileSettings
from stepgraph.compile.source_lines import lines_of
from stepgraph.compile.split import Split
from stepgraph.compile.trace import Trace
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.eager import is_eager_op


class Reporter:
    """Owns the report of one compilation. Make it before any pass has run."""

    def __init__(
        self, model: nn.Module, batch: Batch, trace: Trace, settings: CompileSettings
    ) -> None:
        self._model_class = f"{type(model).__module__}.{type(model).__qualname__}"
        self._device = batch.positions.device
        self._trace = trace
        self._settings = settings
        self._conditions = size_conditions(trace)
        self._passes = PassLog(trace.graph.graph, trace)
        self._gpu_passes: list[PassReport] = []
        if settings.dump_path and settings.gpu_passes:
            self._gpu_passes = _try_on_a_copy(trace, settings.gpu_passes, batch.platform)

    def add_pass(self, name: str, outcome: Outcome) -> None:
        self._passes.add(name, outcome)

    def finish(
        self, split: Split, compiled: Mapping[PieceId, CompiledPiece], max_tokens: int
    ) -> Report:
        engine = self._settings.engine
        assert engine, "the plan has added them"
        uses = collections.Counter(call.target for call in split.plan.calls)
        is_gpu = self._device.type == "cuda"
        return Report(
            version=REPORT_VERSION,
            model=engine["model"],
            model_class=self._model_class,
            device=torch.cuda.get_device_name(self._device) if is_gpu else self._device.type,
            engine=engine,
            calls=[call.name for call in split.plan.calls],
            pieces=[
                _piece(piece, uses[index], compiled[index, None].generated_code)
                for index, piece in enumerate(split.pieces)
            ],
            passes=self._passes.reports(),
            passes_off=[name for name in PASSES if name not in self._settings.passes],
            gpu_passes=self._gpu_passes,
            breaks=_breaks(split.splitting_nodes),
            assumptions=assumptions_of(self._trace, self._conditions, max_tokens),
        )


class PassLog:
    """Owns what the passes did to one graph. Rewrites at the same lines are shown once."""

    def __init__(self, graph: fx.Graph, trace: Trace) -> None:
        self._graph = graph
        inputs = zip(graph.find_nodes(op="placeholder"), trace.sources, strict=True)
        self._input_names = {
            node: source.name.removeprefix("model.")
            for node, source in inputs
            if source.dimension is None
        }
        self._passes: dict[str, tuple[list[Fusion], list[tuple[fx.Node, str]]]] = {}

    def add(self, name: str, outcome: Outcome) -> None:
        """Call it before the next pass runs."""
        fusions: dict[object, Fusion] = {}
        for results, removed in outcome.rewrites:
            lines = lines_of(results[:1])
            key = (*lines, *map(operation_name, removed))
            if key not in fusions:
                changed = {*results, *removed}
                before = [(x, old) for x, old in outcome.old_arguments.items() if x in changed]
                fusions[key] = Fusion(
                    count=0,
                    lines=[*lines],
                    before=[node_text(x, old, self._input_names) for x, old in before],
                    after=[node_text(x, (x.args, x.kwargs), self._input_names) for x in results],
                )
            fusions[key]["count"] += 1
        self._passes[name] = list(fusions.values()), outcome.refusals

    def reports(self) -> list[PassReport]:
        """A candidate that one pass refused and a later one fused is not listed as refused."""
        remaining = set(self._graph.nodes)
        return [
            PassReport(
                name=name,
                about=PASSES[name].about,
                fusions=fusions,
                refusals=_grouped([x for x in refusals if x[0] in remaining]),
            )
            for name, (fusions, refusals) in self._passes.items()
        ]


def _try_on_a_copy(trace: Trace, names: tuple[str, ...], platform: str) -> list[PassReport]:
    graph = fx.Graph()
    graph.output(graph.graph_copy(trace.graph.graph, {}))
    log = PassLog(graph, trace)
    for name in names:
        log.add(name, PASSES[name].run(graph, platform))
    return log.reports()


def _grouped(refusals: list[tuple[fx.Node, str]]) -> list[Refusal]:
    counts = collections.Counter(
        (tuple(lines_of([node])), operation_name(node), reason) for node, reason in refusals
    )
    return [
        Refusal(count=count, lines=[*lines], operation=operation, reason=reason)
        for (lines, operation, reason), count in counts.items()
    ]


def _piece(piece: fx.GraphModule, uses: int, generated_code: str) -> Piece:
    return Piece(
        uses=uses,
        kernels=piece_kernels(piece, generated_code),
        graph=piece.print_readable(False),
        generated_code=generated_code,
    )


def _breaks(nodes: list[fx.Node]) -> list[GraphBreak]:
    by_name: dict[str, list[fx.Node]] = {}
    for node in nodes:
        by_name.setdefault(str(torch_private.op_name(node.target)), []).append(node)
    return [
        GraphBreak(operation=name, count=len(x), lines=[*lines_of(x)], is_eager=is_eager_op(name))
        for name, x in by_name.items()
    ]
