"""Compiling a module for an engine's buffers: the model, or one that runs beside it."""

import contextlib
from dataclasses import dataclass, field, replace

import torch.distributed as dist
from torch import Tensor, nn

from stepgraph.compile.cache import CompileCache
from stepgraph.compile.compiler import CompiledModel, compile_model
from stepgraph.compile.fork_server import ForkServer
from stepgraph.compile.settings import CompileSettings
from stepgraph.runtime.runner.step_buffers import StepBuffers


@dataclass(frozen=True)
class ModelCompiler:
    """Holds what all of an engine's compilations share."""

    settings: CompileSettings
    buffers: StepBuffers
    cache: CompileCache | None
    cleanup: contextlib.ExitStack
    kernel_server: ForkServer | None
    """Where Triton kernels will be compiled, if they are to be compiled all at once."""
    why_not_cached: list[str] = field(default_factory=list)
    """A reason for each module that the next start will compile again."""

    def compile(
        self,
        module: nn.Module,
        dump_folder: str = "",
        hidden: Tensor | None = None,
        max_tokens: int | None = None,
        token_inputs: tuple[Tensor, ...] = (),
    ) -> CompiledModel:
        """`hidden` and `token_inputs` are one token's examples of `Batch`'s, if it reads them.

        `max_tokens` is for a module whose batches are not the scheduler's steps.
        """
        settings = self.settings
        if settings.dump_path:
            dump_path = settings.dump_path / _rank_folder() / dump_folder
            settings = replace(settings, dump_path=dump_path)
        if max_tokens:
            settings = replace(settings, max_tokens=max_tokens, compile_sizes=())
        batch = self.buffers.batch(1, 1, decode=False)
        example = (self.buffers.tokens, replace(batch, hidden=hidden, token_inputs=token_inputs))
        compiled = compile_model(
            module, example, settings, self.cache, self.cleanup, self._start_kernel_server
        )
        if compiled.why_not_cached:
            self.why_not_cached.append(compiled.why_not_cached)
        return compiled

    def _start_kernel_server(self) -> None:
        """Its imports then run beside the trace."""
        if self.kernel_server:
            self.kernel_server.start()


def _rank_folder() -> str:
    """Ranks that dump into one folder would replace each other's files."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return f"rank_{rank}" if rank else ""
