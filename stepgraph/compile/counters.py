"""Counts of what the compiler and the graph capturer have done in this process."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from stepgraph.config import checks

__all__ = ["compilation_counter"]


@dataclasses.dataclass
class CompilationCounter:
    """Process-wide counts, which tests use to check what a start or a step compiled."""

    num_models_seen: int = 0
    num_graphs_seen: int = 0
    num_piecewise_graphs_seen: int = 0
    num_piecewise_capturable_graphs_seen: int = 0
    num_backend_compilations: int = 0
    num_inductor_compiles: int = 0
    num_compiled_artifacts_saved: int = 0
    num_compiled_artifacts_loaded: int = 0
    num_gpu_runner_capture_triggers: int = 0
    num_cudagraph_captured: int = 0
    stock_torch_compile_count: int = 0

    def clone(self) -> "CompilationCounter":
        return dataclasses.replace(self)

    @contextmanager
    def expect(self, **deltas: int) -> Iterator[None]:
        """Assert that the block moves each named counter by exactly this much."""
        before = dataclasses.asdict(self)
        unknown = [name for name in deltas if name not in before]
        if unknown:
            raise TypeError(f"unknown counter {unknown[0]!r}; {checks.nearest(unknown[0], before)}")
        yield
        wrong = []
        for name, delta in deltas.items():
            moved = getattr(self, name) - before[name]
            if moved != delta:
                wrong.append(f"{name} moved by {moved}, not {delta}")
        if wrong:
            raise AssertionError("; ".join(wrong))


compilation_counter = CompilationCounter()
