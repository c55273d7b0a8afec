"""One rank's engine as `collective_rpc` sees it, with the attributes of vLLM's worker."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from stepgraph.config import CompilationMode, CUDAGraphMode, checks
from stepgraph.runtime.assembly.controls import Controls
from stepgraph.runtime.assembly.engine import Engine
from stepgraph.runtime.assembly.explain import explanation
from stepgraph.torch_private.state import module_hooks

_CONTROLS = [name for name in vars(Controls) if not name.startswith("_")]


class RankWorker:
    """It has the methods of `Controls` too. A `worker_extension_cls` is mixed into it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.device = engine.plan.device
        self.rank = torch.distributed.get_rank() if engine.config.world_size > 1 else 0
        if engine.config.enable_elastic_ep:  # torch's default group is then only the replica
            self.rank = engine.topology.rank
        self.local_rank = self.device.index or 0
        self.model_config = SimpleNamespace(
            model=engine.config.model,
            dtype=engine.plan.dtype,
            max_model_len=engine.plan.limits.max_model_len,
        )
        self.model_runner = SimpleNamespace(model=_UpdatableModel(engine))

    def __getattr__(self, name: str) -> Any:
        if name not in _CONTROLS:
            raise AttributeError(f"a worker has no attribute {name!r}")
        return getattr(self._engine.controls, name)

    def get_model(self) -> Any:
        return self.model_runner.model

    def apply_model(self, function: Callable[[torch.nn.Module], Any]) -> Any:
        model = self._engine.model
        before = _structure(model)
        result = self._engine.controls.apply_model(function)
        plan = self._engine.plan
        is_eager = (
            plan.compile.mode is CompilationMode.NONE and plan.graphs.mode is CUDAGraphMode.NONE
        )
        if not is_eager and (changed := _structure(model).items() - before.items()):
            raise ValueError(
                f"the function replaced or hooked {min(changed)[0] or 'the model'!r}, which "
                "compiled steps do not see; write to tensors in place, or pass enforce_eager=True"
            )
        return result

    def explain(self) -> str:
        return explanation(self._engine)

    def why_not_cached(self) -> list[str]:
        return self._engine.why_not_cached


class _UpdatableModel:
    """The model's attributes, and the `load_weights` that vLLM's models have."""

    def __init__(self, engine: Engine) -> None:
        self._model = engine.model
        self.load_weights = engine.controls.load_weights

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def worker_class(extension_name: str | None) -> type[RankWorker]:
    """`RankWorker`, with the methods of the class that `extension_name` names."""
    if not extension_name:
        return RankWorker
    extension = checks.imported("worker_extension_cls", extension_name)
    if not isinstance(extension, type):
        checks.refuse("worker_extension_cls", "the name of a class", extension_name)
    taken = {*dir(RankWorker), *_CONTROLS} & set(dir(extension))
    if clashes := sorted(name for name in taken if not name.startswith("__")):
        raise ValueError(f"worker_extension_cls has {clashes[0]!r}, as the worker does; rename it")
    return type(extension.__name__, (RankWorker, extension), {})


def call_worker(
    worker: RankWorker, method: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    if callable(method):
        return method(worker, *arguments, **keywords)
    known = [name for name in (*dir(type(worker)), *_CONTROLS) if not name.startswith("__")]
    if method not in known:
        raise ValueError(f"the worker has no method {method!r}; {checks.nearest(method, known)}")
    return getattr(worker, method)(*arguments, **keywords)


def _structure(model: torch.nn.Module) -> dict[str, Any]:
    """By name, what a compiled step has fixed: modules, their hooks, and tensors' addresses."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    modules = {name: (id(x), *map(id, module_hooks(x))) for name, x in model.named_modules()}
    return modules | {name: tensor.data_ptr() for name, tensor in tensors}
