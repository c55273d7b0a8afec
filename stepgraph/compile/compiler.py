"""Turning a model into the function that runs it, by loading it from the cache or compiling it."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.compile import folders
from stepgraph.compile.cache import CompileCache
from stepgraph.compile.counters import compilation_counter
from stepgraph.compile.factors import cache_factors
from stepgraph.compile.fingerprints import Uncacheable
from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.compile.lowering import lower_model
from stepgraph.compile.program import Program
from stepgraph.compile.program_cache import Hit, load_program, save_program
from stepgraph.compile.settings import CompileSettings
from stepgraph.compile.stock import stock_compiled
from stepgraph.config import CompilationMode
from stepgraph.kernels.batch import Batch
from stepgraph.models.loading.progress import status_line

logger = logging.getLogger("stepgraph")


@dataclass(frozen=True)
class CompiledModel:
    """Owns a model's forward function in any compilation mode, and how it was obtained."""

    forward: Callable[[Tensor, Batch], Tensor]
    cache_outcome: str = "not used"
    summary: dict[str, Any] = field(default_factory=dict)
    """The pieces, the splits and the fusions, as the cache entry lists them."""
    is_new: bool = False
    """Whether it was traced just now. Its Triton kernels are then unlikely to be cached."""
    why_not_cached: str = ""
    """Why the next start will compile it again, if it will."""

    def forward_last_tokens(self, tokens: Tensor, batch: Batch, indices: Tensor) -> Tensor:
        """See `Program.forward_last_tokens`."""
        assert isinstance(self.forward, Program), "the plan allows this only in mode 3"
        return self.forward.forward_last_tokens(tokens, batch, indices)

    def fill_caches(self, tokens: Tensor, batch: Batch) -> None:
        """Run a forward only to write the KV cache. A `Program` skips what follows the writes."""
        getattr(self.forward, "fill_caches", self.forward)(tokens, batch)

    def skipping_repeats(self) -> contextlib.AbstractContextManager[None]:
        """See `Program.skipping_repeats`. Other forwards run whole."""
        return getattr(self.forward, "skipping_repeats", contextlib.nullcontext)()


def compile_model(
    model: nn.Module,
    example: tuple[Tensor, Batch],
    settings: CompileSettings,
    cache: CompileCache | None,
    cleanup: contextlib.ExitStack,
    on_cache_miss: Callable[[], None],
) -> CompiledModel:
    """`example` is one step's inputs. `cleanup` must stay open while the result is in use."""
    if settings.mode is CompilationMode.NONE:
        return CompiledModel(model)
    if settings.mode is CompilationMode.STOCK_TORCH_COMPILE:
        forward = cleanup.enter_context(stock_compiled(model, settings))
        return CompiledModel(forward, why_not_cached="compilation mode 1 has no cache")

    compilation_counter.num_models_seen += 1
    device = example[0].device
    gpus = [device] if device.type == "cuda" else []
    outcome = "not used"
    # Inductor makes random example inputs, which must not advance the caller's generators.
    with folders.inductor_folders(), torch.random.fork_rng(gpus):
        try:
            factors = cache_factors(model, example[1], settings)
        except Uncacheable as reason:
            outcome = f"not used, because {reason}"
            factors = {}
            cache = None
        if cache and settings.dump_path:
            outcome = "bypassed, because a dump needs a fresh trace"
        elif cache:
            with gc_disabled():  # loading creates many small objects, and none is garbage yet
                found = load_program(cache.programs, factors, model, example, settings)
            if isinstance(found, Hit):
                return CompiledModel(found.program, f"hit, {found.key}", found.summary)
            outcome = f"miss: {found}"
        logger.info("compiling the model (cache %s)", outcome)
        on_cache_miss()
        reuse = " (later starts reuse the result)" if cache else ""
        with status_line(f"Compiling the model{reuse}", at_once=True):
            compilation = lower_model(model, example, settings)

        is_saved = False
        if cache and isinstance(compilation.dependencies, Uncacheable):
            outcome = f"not used, because {compilation.dependencies}"
            logger.info("the compile cache is %s", outcome)
        elif cache:
            is_saved = save_program(cache.programs, factors, compilation, settings)
    functions = {name: piece.function for name, piece in compilation.pieces.items()}
    program = Program(compilation.plan, functions, model)
    why_not_cached = ""
    if not is_saved:
        is_unused = outcome.startswith("not used")
        why_not_cached = f"the cache is {outcome if is_unused else 'not writable'}"
    return CompiledModel(program, outcome, compilation.summary, True, why_not_cached)
