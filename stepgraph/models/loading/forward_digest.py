"""A digest of what a user's model computes, from the operations that one forward pass calls."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from stepgraph.kernels.batch import Batch
from stepgraph.models.loading.identity import digest_tensors

_KNOWN_OPERATIONS = ("torch.", "aten.", "stepgraph.")
_LIBRARIES = {"stepgraph", "torch", "transformers"}


def forward_digest(
    model: nn.Module, weights: Iterable[Tensor], tokens: Tensor, batch: Batch
) -> bytes:
    """Hash the operations, their data flow and their constants, but not the weights' values.

    A model is traced once, so every step calls the same operations.
    """
    inputs = [*weights, tokens, *_tensors_in(list(vars(batch).values()))]
    with _Recorder(inputs) as recorder:
        model(tokens, batch)
    if recorder.saw_custom_operation:  # it is opaque, so hash the source files too
        for path in _source_files(model):
            recorder.digest.update(path.read_bytes())
    return recorder.digest.digest()


class _Recorder(TorchFunctionMode):
    """Owns the digest of the calls so far. Tensors appear in it as numbers, by first use."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self.saw_custom_operation = False
        self._tensors: list[Tensor] = []  # kept alive, so that no id is used twice
        self._numbers: dict[int, int] = {}
        for tensor in inputs:
            self._add(tensor)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = resolve_name(function) or _qualified_name(function)
        if not name.startswith(_KNOWN_OPERATIONS):
            self.saw_custom_operation = True
        self.digest.update(repr((name, self._describe([args, sorted(kwargs.items())]))).encode())
        result = function(*args, **kwargs)
        for tensor in _tensors_in(result):
            self._add(tensor)
        return result

    def _describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._describe(item) for item in value]
        if isinstance(value, torch.device):
            return value.type
        if not isinstance(value, Tensor):
            return repr(value)
        if id(value) not in self._numbers:  # neither an input nor a result, so a constant
            self.digest.update(digest_tensors([value.clone(memory_format=torch.contiguous_format)]))
            self._add(value)
        return self._numbers[id(value)]

    def _add(self, tensor: Tensor) -> None:
        self._numbers.setdefault(id(tensor), len(self._numbers))
        self._tensors.append(tensor)


def _qualified_name(function: Callable[..., Any]) -> str:
    module = getattr(function, "__module__", None) or "torch"  # a tensor's methods have none
    return f"{module}.{function.__name__}"


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)


def _source_files(model: nn.Module) -> list[Path]:
    """The files of all imported modules of the user's packages that define the model's classes."""
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    packages -= _LIBRARIES
    files = []
    for name, module in sorted(sys.modules.items()):
        if name.partition(".")[0] in packages:
            files.append(Path(getattr(module, "__file__", None) or ""))
    return [path for path in files if path.is_file()]
