"""What a rank that joins a running engine takes from a live one, to be built like it."""

from dataclasses import dataclass
from typing import Any, Self

from stepgraph.runtime.assembly.engine import Engine
from stepgraph.runtime.planning.plan import Plan
from stepgraph.runtime.weights.layout import WeightLayout

_STEP_MEMORY = ("activations", "graphs (reserved)", "more replicas (reserved)", "slack")
"""The entries of `MemoryBudget.usage` that the memory profile makes."""


@dataclass(frozen=True)
class RankTemplate:
    """It stands in for the checkpoint's tensors, and for the memory profile."""

    settings: dict[str, Any]
    weights: WeightLayout
    step_memory: dict[str, int]
    graph_pool_bytes: int

    @classmethod
    def of(cls, engine: Engine) -> Self:
        usage = engine.budget.usage
        return cls(
            settings=_settings(engine.plan),
            weights=WeightLayout.of(engine.model),
            step_memory={name: usage[name] for name in _STEP_MEMORY if name in usage},
            graph_pool_bytes=engine.core.runner.graphs.pool_bytes,
        )

    def require_same_plan(self, plan: Plan) -> None:
        """Another kind of GPU may have other defaults, and config.json may have changed."""
        for name, value in _settings(plan).items():
            if value != self.settings[name]:
                raise ValueError(f"a new rank would differ from the running ones in its {name}")


def step_settings(plan: Plan) -> dict[str, Any]:
    """Those that ranks must share if they step together."""
    return {
        "limits": plan.limits,
        "dtype": plan.dtype,
        "graphs": (plan.graphs.mode, plan.graphs.sizes),
    }


def _settings(plan: Plan) -> dict[str, Any]:
    return step_settings(plan) | {"config.json": plan.model_config.fields}
