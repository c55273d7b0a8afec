"""A compiled model: pieces and operations, called in order. It is data, so a cache can hold it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph import torch_private
from stepgraph.compile.inputs import Source, model_tensors, step_tensors
from stepgraph.kernels.attention.work_lists import last_prefill_items
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.staged import Staged

PieceId = tuple[int, int | None]
"""Which distinct piece, and the token count it is specialized for, if any."""

_EARLIER_CALLS = slice(-2)
_LAST_ATTENTION = slice(-2, -1)
_LAST_PIECE = slice(-1, None)
_MAX_KEPT_BYTES = 2**24
"""When repeats are skipped, a larger result is allocated again for each."""


@dataclass(frozen=True)
class Call:
    """One call of a piece or a splitting operation. It names values by their `CallPlan` index."""

    target: int | str  # a distinct piece's index, or an operation's name
    arguments: tuple[int, ...]
    results: tuple[int | None, ...] | int  # a tuple unpacks the result; None drops an element
    last_uses: tuple[int, ...] = ()  # values that can be freed after this call

    @property
    def name(self) -> str:
        return self.target if isinstance(self.target, str) else f"piece {self.target}"


@dataclass(frozen=True)
class CallPlan:
    """The calls of one forward, which read and write one list of `num_values` values."""

    sources: dict[int, Source]  # the values that are weights or step inputs
    constants: dict[int, Any]
    calls: list[Call]
    output: int
    num_values: int
    token_inputs: dict[int, int | None] | None
    """The last piece's inputs that grow with the step, each with its dimension of tokens.

    The token count itself has None. The field is None if that piece needs all of a step's tokens.
    """


@dataclass(frozen=True)
class _Layout:
    """Where a result lay in its storage, which is all that decides the kernels that read it."""

    storage_size: int
    view: tuple[Any, ...]  # the arguments of `as_strided`
    dtype: torch.dtype
    device: torch.device

    def allocate(self) -> Tensor:
        storage = torch.empty(self.storage_size, dtype=self.dtype, device=self.device)
        return storage.as_strided(*self.view)


class Program:
    """Owns a model's compiled pieces, and runs a `CallPlan` over them and the model's weights."""

    def __init__(
        self, plan: CallPlan, pieces: Mapping[PieceId, Callable[..., Any]], model: nn.Module
    ) -> None:
        self._plan = plan
        self._skips_repeats = False
        weights = model_tensors(model)
        self._initial_values = [plan.constants.get(index) for index in range(plan.num_values)]
        self._step_inputs: list[tuple[int, Source]] = []
        for index, source in plan.sources.items():
            if source.name in weights:
                self._initial_values[index] = weights[source.name]
            else:
                self._step_inputs.append((index, source))

        # The function of each call, by token count. None stands for every other count.
        self._functions: dict[int | None, list[Callable[..., Any]]] = {}
        sizes = {size for _, size in pieces} | {None}
        for size in sizes:
            self._functions[size] = [
                pieces[call.target, size] if isinstance(call.target, int) else find_op(call.target)
                for call in plan.calls
            ]

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        values = self._bind(tokens, batch)
        self._run(values, slice(None), len(tokens))
        return values[self._plan.output]

    def forward_last_tokens(self, tokens: Tensor, batch: Batch, indices: Tensor) -> Tensor:
        """The forward's result at `indices`, which are those of each row's last token.

        Once the last layer has cached its keys and values, nothing reads what it makes of the
        other tokens. So its attention and the piece after that leave them out.
        """
        plan = self._plan
        if plan.token_inputs is None:
            return self(tokens, batch).index_select(0, indices)
        last_items = last_prefill_items(batch.prefill_work, indices)
        indices = indices.maximum(indices[0])  # padding has 0, a token that attention may skip
        values = self._bind(tokens, batch)
        self._run(values, _EARLIER_CALLS, len(tokens))

        for index, source in self._step_inputs:
            if source == Source("prefill_work"):
                values[index] = last_items
        self._run(values, _LAST_ATTENTION, len(tokens))

        for index, dimension in plan.token_inputs.items():
            if dimension is None:
                values[index] = len(indices)
            else:
                values[index] = values[index].index_select(dimension, indices)
        self._run(values, _LAST_PIECE, len(indices))
        return values[plan.output]

    def run_in_stages(
        self, tokens: Tensor, batch: Batch, op: str, staged_op: Callable[..., Staged]
    ) -> Staged:
        """The forward, with `staged_op` for the splitting operation `op`, and with its pauses."""
        values = self._bind(tokens, batch)
        start = 0
        for index, call in enumerate(self._plan.calls):
            if call.target == op:
                self._run(values, slice(start, index), len(tokens))
                work = staged_op(*[values[argument] for argument in call.arguments])
                _store(values, call.results, (yield from work))
                for argument in call.last_uses:
                    values[argument] = None
                start = index + 1
        self._run(values, slice(start, None), len(tokens))
        return values[self._plan.output]

    def fill_caches(self, tokens: Tensor, batch: Batch) -> None:
        """Run the forward only up to the last call that takes a KV cache."""
        sources = self._plan.sources
        caches = {index for index, source in sources.items() if source.name.startswith("caches.")}
        calls = self._plan.calls.copy()
        while caches.isdisjoint(calls[-1].arguments):
            calls.pop()
        self._run(self._bind(tokens, batch), slice(len(calls)), len(tokens))

    def _bind(self, tokens: Tensor, batch: Batch) -> list[Any]:
        """The values that a forward starts with."""
        values = self._initial_values.copy()
        tensors = step_tensors(tokens, batch)
        for index, (name, dimension) in self._step_inputs:
            values[index] = tensors[name] if dimension is None else tensors[name].shape[dimension]
        return values

    @contextlib.contextmanager
    def skipping_repeats(self) -> Iterator[None]:
        """Run each distinct call once. The result is meaningless, but every kernel is launched."""
        self._skips_repeats = True
        try:
            yield
        finally:
            self._skips_repeats = False

    def _run(self, values: list[Any], calls: slice, num_tokens: int) -> None:
        functions = (self._functions.get(num_tokens) or self._functions[None])[calls]
        planned = self._plan.calls[calls]
        if self._skips_repeats:
            results: dict[Hashable, Any] = {}
            functions = [partial(_once, results, *x) for x in zip(planned, functions, strict=True)]
        elif torch_private.is_profiling():
            functions = [partial(_named, *x) for x in zip(planned, functions, strict=True)]
        for call, function in zip(planned, functions, strict=True):
            # Local names for the arguments or the result would keep them past their last use.
            _store(values, call.results, function(*[values[index] for index in call.arguments]))
            for index in call.last_uses:
                values[index] = None


def _once(results: dict[Hashable, Any], call: Call, function: Any, *arguments: Any) -> Any:
    """A piece's inputs have one layout. Those of an operation may differ between layers."""
    key: Hashable = call.target
    if isinstance(call.target, str):
        key = key, *[(x.shape, x.stride()) if isinstance(x, Tensor) else str(x) for x in arguments]
    if key in results:
        return _map_results(_Layout.allocate, _Layout, results[key])
    returned = function(*arguments)
    results[key] = _map_results(_keep, Tensor, returned)
    return returned


def _keep(result: Tensor) -> Tensor | _Layout:
    """The memory budget has no room for a long step's results of every distinct call at once."""
    storage_bytes = result.untyped_storage().nbytes()
    if storage_bytes <= _MAX_KEPT_BYTES or not result.is_floating_point():  # it may hold indices
        return result
    size = storage_bytes // result.itemsize
    view = result.shape, result.stride(), result.storage_offset()
    return _Layout(size, view, result.dtype, result.device)


def _map_results(function: Callable[[Any], Any], kind: type, returned: Any) -> Any:
    if isinstance(returned, tuple | list):
        return [function(x) if isinstance(x, kind) else x for x in returned]
    return function(returned) if isinstance(returned, kind) else returned


def _named(call: Call, function: Any, *arguments: Any) -> Any:
    """A profile shows an operation by itself, and a piece under its name in a dump."""
    if isinstance(call.target, str):
        return function(*arguments)
    with torch_private.profiler_range(call.name):
        return function(*arguments)


def _store(values: list[Any], indices: tuple[int | None, ...] | int, returned: Any) -> None:
    if isinstance(indices, int):
        values[indices] = returned
        return
    for index, value in zip(indices, returned, strict=False):
        if index is not None:
            values[index] = value


def find_op(name: str) -> Callable[..., Any]:
    """The registered operation "namespace::name". Raises `AttributeError` if there is none."""
    namespace, _, op = name.partition("::")
    return getattr(getattr(torch.ops, namespace), op)
