"""Compiled models in the compile cache: finding one that still holds, and storing a new one."""

import json
import logging
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from stepgraph.compile import folders
from stepgraph.compile.cache import OPTIONS, READS, REPORT
from stepgraph.compile.counters import compilation_counter
from stepgraph.compile.dependencies import Dependencies
from stepgraph.compile.entries import Entries, checksum
from stepgraph.compile.factors import described_options
from stepgraph.compile.inputs import example_inputs
from stepgraph.compile.lowering import Compilation
from stepgraph.compile.pieces import load_piece
from stepgraph.compile.program import Program
from stepgraph.compile.settings import CompileSettings
from stepgraph.kernels.batch import Batch
from stepgraph.torch_private import state

logger = logging.getLogger("stepgraph")

_PROGRAM = "program.pickle"
_DEPENDENCIES = "dependencies.pickle"
_NO_OPTIONS = b"{}"


class Hit(NamedTuple):
    key: str
    program: Program
    summary: dict[str, Any]


def load_program(
    entries: Entries,
    factors: dict[str, Any],
    model: nn.Module,
    example: tuple[Tensor, Batch],
    settings: CompileSettings,
) -> Hit | str:
    """The program of an entry whose dependencies still hold, or why there is none."""
    changes = []
    reason = None
    tokens, batch = example_inputs(*example)
    for key in entries.candidates(factors):
        try:
            dependencies: Dependencies = pickle.loads(entries.read_file(key, _DEPENDENCIES))
            if change := dependencies.first_change(model, tokens, batch):
                changes.append(change)
                continue
            if not _options_hold(entries.read_file(key, OPTIONS), settings):
                reason = "the nearest entry differs in Inductor's options"
                continue
            summary, files = entries.use(key)
            if summary["max_tokens"] >= settings.max_tokens:
                return Hit(key, _program_of(files, model, settings), summary)
            reason = f"the entry holds for max_num_batched_tokens up to {summary['max_tokens']}"
        except Exception as error:  # whatever is wrong with the entry, recompiling replaces it
            logger.warning("rebuilding the damaged %s (%r)", entries.path(key), error)
            reason = "the entry was damaged"
    if changes and not reason:
        return f"the nearest entry differs in {min(changes).name}"
    return reason or entries.why_missing(factors)


def save_program(
    entries: Entries, factors: dict[str, Any], compilation: Compilation, settings: CompileSettings
) -> bool:
    """Store the compilation as an entry. Returns False if it could not be written."""
    dependencies = compilation.dependencies
    assert isinstance(dependencies, Dependencies)
    artifacts = {name: piece.artifact for name, piece in compilation.pieces.items()}
    uses_inductor = any(isinstance(artifact, bytes) for artifact in artifacts.values())
    options = _options_file(settings) if uses_inductor else _NO_OPTIONS
    files = {
        _DEPENDENCIES: pickle.dumps(dependencies),
        _PROGRAM: pickle.dumps((compilation.plan, artifacts)),
        READS: json.dumps(dependencies.read_values()).encode(),
        OPTIONS: options,
        REPORT: json.dumps(compilation.report).encode(),
        **folders.pack_libraries(),
    }
    key_end = checksum(dependencies.digest().encode() + options)
    is_saved = entries.write(factors, key_end, compilation.summary, files)
    if is_saved:
        compilation_counter.num_compiled_artifacts_saved += len(artifacts)
    return is_saved


def _options_file(settings: CompileSettings) -> bytes:
    return json.dumps(described_options(settings), default=repr).encode()


def _options_hold(stored: bytes, settings: CompileSettings) -> bool:
    if stored == _NO_OPTIONS:  # a pass of the user's would have had every piece go to Inductor
        return not state.has_custom_passes()
    return stored == _options_file(settings)


def _program_of(files: Mapping[str, bytes], model: nn.Module, settings: CompileSettings) -> Program:
    folders.unpack_libraries(files)
    plan, artifacts = pickle.loads(files[_PROGRAM])
    functions = {name: load_piece(x, settings.inductor_options) for name, x in artifacts.items()}
    compilation_counter.num_compiled_artifacts_loaded += len(functions)
    return Program(plan, functions, model)
