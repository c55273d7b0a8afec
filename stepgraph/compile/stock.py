"""Plain `torch.compile`, guards and recompilations included, as a baseline and a fallback."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx, nn

from stepgraph import torch_private
from stepgraph.compile import folders
from stepgraph.compile.counters import compilation_counter
from stepgraph.compile.inputs import step_tensors
from stepgraph.compile.settings import CompileSettings
from stepgraph.kernels.batch import Batch


@contextlib.contextmanager
def stock_compiled(
    model: nn.Module, settings: CompileSettings
) -> Iterator[Callable[[Tensor, Batch], Tensor]]:
    """Yields the forward function. It compiles on its first call, and again when a guard fails."""
    compilation_counter.stock_torch_compile_count += 1
    options = torch_private.inductor_options(settings.inductor_options)

    def backend(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        with folders.inductor_folders():
            return torch_private.inductor_backend()(graph, inputs, config_patches=options)

    def forward(tokens: Tensor, batch: Batch) -> Tensor:
        return model(tokens, batch)

    def run(tokens: Tensor, batch: Batch) -> Tensor:
        with torch_private.stock_settings():
            for tensor in step_tensors(tokens, batch).values():
                torch_private.mark_dynamic(tensor, 0)
            return compiled(tokens, batch)

    with contextlib.ExitStack() as stack:
        with folders.inductor_folders():  # importing Dynamo creates Inductor's folder
            compiled = stack.enter_context(
                torch_private.compiled_in_isolation(forward, backend=backend)
            )
        yield run
