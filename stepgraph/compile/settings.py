"""What the compiler is asked to do, with every automatic choice already made."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepgraph.compile.dumps.report import EngineFacts
from stepgraph.config import CompilationMode


@dataclass(frozen=True)
class CompileSettings:
    """The resolved form of `CompilationConfig` that `compile_model` takes."""

    mode: CompilationMode
    splitting_ops: tuple[str, ...]
    passes: tuple[str, ...]
    compile_sizes: tuple[int, ...]
    inductor_options: dict[str, Any]
    max_tokens: int  # the most tokens in one step
    dump_path: Path | None
    gpu_passes: tuple[str, ...]
    """The passes that a GPU would run, where they differ from `passes`. A dump shows them too."""
    engine: EngineFacts | None = None  # for the report; set once the CUDA graphs are planned
