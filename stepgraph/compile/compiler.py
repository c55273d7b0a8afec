"""Turning a model into the function that runs it, by loading it from the cache or compiling it."""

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
from stepgraph.compile.program import CallPlan, PieceId, Program
from stepgraph.compile.settings import CompileSettings
from stepgraph.compile.split import split_graph
from stepgraph.compile.stock import stock_compiled
from stepgraph.compile.trace import Trace, trace_model
from stepgraph.config import CompilationMode
from stepgraph.kernels.batch import Batch
from stepgraph.models.config import ModelConfig
from stepgraph.models.loading.progress import status_line

logger = logging.getLogger("stepgraph")

_PROGRAM = "program.pickle"
_DEPENDENCIES = "dependencies.pickle"


@dataclass(frozen=True)
class CompiledModel:
    """Owns a model's forward function in any compilation mode, and how it was obtained."""

    forward: Callable[[Tensor, Batch], Tensor]
    cache_outcome: str = "not used"
    summary: dict[str, Any] = field(default_factory=dict)
    """The pieces, the splits and the fusions, as the cache entry lists them."""
    is_new: bool = False
    """Whether it was traced just now. Its Triton kernels are then unlikely to be cached."""

    def forward_last_tokens(self, tokens: Tensor, batch: Batch, indices: Tensor) -> Tensor:
        """See `Program.forward_last_tokens`."""
        assert isinstance(self.forward, Program), "the plan allows this only in mode 3"
        return self.forward.forward_last_tokens(tokens, batch, indices)

    def fill_caches(self, tokens: Tensor, batch: Batch) -> None:
        """Run a forward only to write the KV cache. A `Program` skips what follows the writes."""
        getattr(self.forward, "fill_caches", self.forward)(tokens, batch)


@dataclass(frozen=True)
class _Compilation:
    """What the compiler made of a model, and what that depends on."""

    plan: CallPlan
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
    """`example` is one step's inputs. `cleanup` must stay open while the result is in use."""
    if settings.mode is CompilationMode.NONE:
        return CompiledModel(model)
    if settings.mode is CompilationMode.STOCK_TORCH_COMPILE:
        return CompiledModel(cleanup.enter_context(stock_compiled(model, settings)))

    compilation_counter.num_models_seen += 1
    device = example[0].device
    gpus = [device] if device.type == "cuda" else []
    outcome = "not used"
    # Inductor makes random example inputs, which must not advance the caller's generators.
    with folders.inductor_folders(), torch.random.fork_rng(gpus):
        try:
            factors = cache_factors(model, config, example[1], settings)
        except Uncacheable as reason:
            outcome = f"not used, because {reason}"
            factors = {}
            cache = None
        if cache and settings.dump_path:
            outcome = "bypassed, because a dump needs a fresh trace"
        elif cache:
            with gc_disabled():  # loading creates many small objects, and none is garbage yet
                found = _load_from_cache(cache, factors, model, example, settings)
            if isinstance(found, CompiledModel):
                return found
            outcome = f"miss: {found}"
        logger.info("compiling the model (cache %s)", outcome)
        reuse = " (later starts reuse the result)" if cache else ""
        with status_line(f"Compiling the model{reuse}", at_once=True):
            compilation = _compile(model, example, settings)

    if cache and isinstance(compilation.dependencies, Uncacheable):
        outcome = f"not used, because {compilation.dependencies}"
        logger.info("the compile cache is %s", outcome)
    elif cache:
        _save_to_cache(cache, factors, compilation)
    functions = {name: piece.function for name, piece in compilation.pieces.items()}
    program = Program(compilation.plan, functions, model)
    return CompiledModel(program, outcome, compilation.summary, is_new=True)


def _load_from_cache(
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
            return CompiledModel(_load_program(files, model, settings), f"hit, {key}", summary)
        except Exception as error:  # whatever is wrong with the entry, recompiling replaces it
            logger.warning("rebuilding the damaged %s (%r)", cache.path(key), error)
            damaged = True
    if damaged:
        return "the entry was damaged"
    if changes:
        return f"the nearest entry differs in {min(changes).name}"
    return cache.why_missing(factors)


def _save_to_cache(cache: CompileCache, factors: dict[str, Any], compilation: _Compilation) -> None:
    dependencies = compilation.dependencies
    assert isinstance(dependencies, Dependencies)
    artifacts = {name: piece.artifact for name, piece in compilation.pieces.items()}
    files = {
        _DEPENDENCIES: pickle.dumps(dependencies),
        READS: "\n".join(dependencies.read_names()).encode(),
        _PROGRAM: pickle.dumps((compilation.plan, artifacts)),
        **folders.pack_libraries(),
    }
    if cache.write(factors, dependencies.digest(), compilation.summary, files):
        compilation_counter.num_compiled_artifacts_saved += len(artifacts)


def _load_program(files: dict[str, bytes], model: nn.Module, settings: CompileSettings) -> Program:
    folders.unpack_libraries(files)
    plan, artifacts = pickle.loads(files[_PROGRAM])
    functions = {
        name: torch_private.load_piece(artifact, settings.inductor_options)
        for name, artifact in artifacts.items()
    }
    compilation_counter.num_compiled_artifacts_loaded += len(functions)
    return Program(plan, functions, model)


def _compile(
    model: nn.Module, example: tuple[Tensor, Batch], settings: CompileSettings
) -> _Compilation:
    """Trace the model, run the fusion passes, split the graph and compile the pieces."""
    options = settings.inductor_options
    dump = Dump(settings.dump_path)
    _, batch = example

    def lower(trace: Trace) -> tuple[_Compilation, StaticPieces]:
        fusions = run_passes(trace.graph, settings.passes, batch.platform, dump)
        split = split_graph(trace, settings.splitting_ops)
        dump.pieces(split)
        with _inductor_cache_tag(trace.dependencies):
            dynamic_pieces = compile_for_any_size(split.pieces, options)
        trace.check_sizes(
            [settings.max_tokens],
            "the compiled model assumes {condition}; lower max_num_batched_tokens={count}",
        )
        static = StaticPieces(split.pieces, trace.token_counts[0], settings.compile_sizes)
        dynamic = _Compilation(
            plan=split.plan,
            pieces=dynamic_pieces,
            summary={"fusions": fusions},
            dependencies=trace.dependencies,
        )
        return dynamic, static

    with dump.recording():
        dynamic, static = trace_model(
            model, example, settings.max_tokens, lower, dump.decompiling()
        )
        with _inductor_cache_tag(dynamic.dependencies):
            pieces = dynamic.pieces | static.compile(options)

    plan = dynamic.plan
    uses = collections.Counter(call.target for call in plan.calls)
    piece_uses = [count for target, count in uses.items() if isinstance(target, int)]
    splits = {target: count for target, count in uses.items() if isinstance(target, str)}
    compilation_counter.num_piecewise_graphs_seen += len(plan.calls)
    compilation_counter.num_piecewise_capturable_graphs_seen += sum(piece_uses)
    compilation_counter.num_backend_compilations += sum(piece_uses) * len(pieces) // len(piece_uses)
    summary = {"piece_uses": piece_uses, "splits": splits, **dynamic.summary}
    dump.index(summary)
    return _Compilation(plan, pieces, summary, dynamic.dependencies)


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
