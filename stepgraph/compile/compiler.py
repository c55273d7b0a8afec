"""The way from a model to the function that runs it: from the cache, or through the compiler."""

import collections
import contextlib
import logging
import pickle
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph import torch_private
from stepgraph.compile import folders
from stepgraph.compile.cache import READS, CompileCache
from stepgraph.compile.counters import compilation_counter
from stepgraph.compile.dependencies import Dependencies
from stepgraph.compile.dump import Dump
from stepgraph.compile.factors import cache_factors
from stepgraph.compile.fingerprints import Uncacheable, digest
from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.compile.inputs import dynamic_example
from stepgraph.compile.passes import run_passes
from stepgraph.compile.pieces import CompiledPiece, StaticPieces, compile_for_any_size
from stepgraph.compile.program import PieceId, Program, Wiring
from stepgraph.compile.settings import CompileSettings
from stepgraph.compile.split import split_graph
from stepgraph.compile.stock import stock_compiled
from stepgraph.compile.trace import Trace, trace_model
from stepgraph.config import CompilationMode
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig

logger = logging.getLogger("stepgraph")

_PROGRAM = "program.pickle"
_DEPENDENCIES = "dependencies.pickle"


@dataclass(frozen=True)
class CompiledModel:
    forward: Callable[[Tensor, Batch], Tensor]
    cache_outcome: str = "not used"
    summary: dict[str, Any] = field(default_factory=dict)
    """The pieces, the splits and the fusions, as the cache entry lists them."""

    def fill_caches(self, tokens: Tensor, batch: Batch) -> None:
        """A forward whose result is not needed. In pieces, it leaves out the last ones."""
        getattr(self.forward, "fill_caches", self.forward)(tokens, batch)


@dataclass(frozen=True)
class _Compilation:
    """What the compiler made of a model, and what that depends on."""

    wiring: Wiring
    pieces: dict[PieceId, CompiledPiece]
    summary: dict[str, Any]
    dependencies: Dependencies | Uncacheable


def compile_model(
    model: nn.Module,
    config: ModelConfig,
    example: tuple[Tensor, Batch],
    settings: CompileSettings,
    cache: CompileCache | None,
    cleanup: contextlib.ExitStack,
) -> CompiledModel:
    if settings.mode is CompilationMode.NONE:
        return CompiledModel(model)
    if settings.mode is CompilationMode.STOCK_TORCH_COMPILE:
        return CompiledModel(cleanup.enter_context(stock_compiled(model, settings)))

    compilation_counter.num_models_seen += 1
    device = example[0].device
    cards = [device] if device.type == "cuda" else []
    outcome = "not used"
    with folders.inductor_folders(), torch.random.fork_rng(cards):  # Inductor draws example inputs
        try:
            factors = cache_factors(model, config, example[1], settings)
        except Uncacheable as reason:
            outcome = f"not used, because {reason}"
            factors = {}
            cache = None
        if cache and settings.dump_path:
            outcome = "bypassed, because a dump needs a fresh trace"
        elif cache:
            with gc_disabled():  # a record is many small objects, and none is garbage yet
                found = _find(cache, factors, model, example, settings)
            if isinstance(found, CompiledModel):
                return found
            outcome = f"miss: {found}"
        logger.info("compiling the model (cache %s)", outcome)
        compilation = _compile(model, example, settings)

    if cache and isinstance(compilation.dependencies, Uncacheable):
        outcome = f"not used, because {compilation.dependencies}"
        logger.info("the compile cache is %s", outcome)
    elif cache:
        _save(cache, factors, compilation)
    functions = {name: piece.function for name, piece in compilation.pieces.items()}
    program = Program(compilation.wiring, functions, model)
    return CompiledModel(program, outcome, compilation.summary)


def _find(
    cache: CompileCache,
    factors: dict[str, Any],
    model: nn.Module,
    example: tuple[Tensor, Batch],
    settings: CompileSettings,
) -> CompiledModel | str:
    """The model of an entry whose dependencies still hold, or why there is none."""
    changes = []
    damaged = False
    tokens, batch = dynamic_example(*example)
    for key in cache.candidates(factors):
        try:
            dependencies: Dependencies = pickle.loads(cache.read_file(key, _DEPENDENCIES))
            if change := dependencies.first_change(model, tokens, batch):
                changes.append(change)
                continue
            summary, files = cache.read(key)
            return CompiledModel(_load(files, model, settings), f"hit, {key}", summary)
        except Exception as error:  # whatever is wrong with it, a rebuild mends
            logger.warning("rebuilding the damaged %s (%r)", cache.path(key), error)
            damaged = True
    if damaged:
        return "the entry was damaged"
    if changes:
        return f"the nearest entry differs in {min(changes).name}"
    return cache.why_missing(factors)


def _save(cache: CompileCache, factors: dict[str, Any], compilation: _Compilation) -> None:
    dependencies = compilation.dependencies
    assert isinstance(dependencies, Dependencies)
    artifacts = {name: piece.artifact for name, piece in compilation.pieces.items()}
    files = {
        _DEPENDENCIES: pickle.dumps(dependencies),
        READS: "\n".join(dependencies.read_names()).encode(),
        _PROGRAM: pickle.dumps((compilation.wiring, artifacts)),
        **folders.pack_libraries(),
    }
    if cache.write(factors, dependencies.digest(), compilation.summary, files):
        compilation_counter.num_compiled_artifacts_saved += len(artifacts)


def _load(files: dict[str, bytes], model: nn.Module, settings: CompileSettings) -> Program:
    folders.unpack_libraries(files)
    wiring, artifacts = pickle.loads(files[_PROGRAM])
    functions = {
        name: torch_private.load_piece(artifact, settings.inductor_options)
        for name, artifact in artifacts.items()
    }
    compilation_counter.num_compiled_artifacts_loaded += len(functions)
    return Program(wiring, functions, model)


def _compile(
    model: nn.Module, example: tuple[Tensor, Batch], settings: CompileSettings
) -> _Compilation:
    options, dump = settings.inductor_options, Dump(settings.dump_path)

    def lower(trace: Trace) -> tuple[_Compilation, StaticPieces]:
        fusions = run_passes(trace.graph, settings.passes, example[1].platform, dump)
        split = split_graph(trace, settings.splitting_ops)
        dump.pieces(split)
        with _apart_in_inductors_caches(trace.dependencies):
            general = compile_for_any_size(split.pieces, options)
        trace.check_sizes(
            [settings.max_tokens],
            "the compiled model assumes {condition}; lower max_num_batched_tokens={count}",
        )
        static = StaticPieces(split.pieces, trace.token_counts[0], settings.compile_sizes)
        return _Compilation(split.wiring, general, {"fusions": fusions}, trace.dependencies), static

    with dump.recording():
        compilation, static = trace_model(
            model, example, settings.max_tokens, lower, dump.decompiling()
        )
        with _apart_in_inductors_caches(compilation.dependencies):
            pieces = compilation.pieces | static.compile(options)

    wiring = compilation.wiring
    uses = collections.Counter(call.target for call in wiring.calls)
    piece_uses = [count for target, count in uses.items() if isinstance(target, int)]
    compilation_counter.num_piecewise_graphs_seen += len(wiring.calls)
    compilation_counter.num_piecewise_capturable_graphs_seen += sum(piece_uses)
    compilation_counter.num_backend_compilations += sum(piece_uses) * len(pieces) // len(piece_uses)
    splits = {target: count for target, count in uses.items() if isinstance(target, str)}
    summary = {"piece_uses": piece_uses, "splits": splits, **compilation.summary}
    dump.index(summary)
    return _Compilation(wiring, pieces, summary, compilation.dependencies)


def _apart_in_inductors_caches(
    dependencies: Dependencies | Uncacheable,
) -> contextlib.AbstractContextManager[None]:
    """They last as long as the process, and would not notice that an operation was redefined."""
    if isinstance(dependencies, Uncacheable):
        tag = uuid.uuid4().hex
    else:
        tag = digest(dependencies.op_calls)
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=config.cache_key_tag + tag)
