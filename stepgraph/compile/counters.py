"""Counts of what the compiler and the graph capturer have done in this process."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from stepgraph.config import checks

__all__ = ["compilation_counter"]


@dataclasses.dataclass
class CompilationCounter:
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
        for name in deltas.keys() - before.keys():
            raise TypeError(f"unknown counter {name!r}; {checks.nearest(name, before)}")
        yield
        wrong = [
            f"{name} moved by {moved}, not {delta}"
            for name, delta in deltas.items()
            if (moved := getattr(self, name) - before[name]) != delta
        ]
        if wrong:
            raise AssertionError("; ".join(wrong))


compilation_counter = CompilationCounter()
