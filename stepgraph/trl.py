"""Running TRL's colocated rollouts on stepgraph. Call `install()` before you build the trainer."""

from types import SimpleNamespace
from typing import Any

from stepgraph.llm import LLM
from stepgraph.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = ["install"]


def install() -> None:
    """From now on, `use_vllm=True` with `vllm_mode="colocate"` means stepgraph in this process."""
    from trl.generation import vllm_generation
    from trl.trainer import grpo_trainer

    vllm_generation.LLM = _ColocatedLLM
    vllm_generation.SamplingParams = SamplingParams
    vllm_generation.StructuredOutputsParams = StructuredOutputsParams
    for module in (vllm_generation, grpo_trainer):
        module.is_vllm_available = _is_available


def _is_available(min_version: str | None = None) -> bool:
    """TRL asks for a version before it uses what only a newer vLLM has."""
    return min_version is None


class _ColocatedLLM(LLM):
    """An `LLM` with the chain of vLLM attributes through which TRL reaches `load_weights`."""

    def __init__(self, model: str, **arguments: Any) -> None:
        super().__init__(model, **arguments)
        self.warmup()  # later, the trainer may hold the memory that graphs need

    @property
    def llm_engine(self) -> SimpleNamespace:
        runner = SimpleNamespace(model=SimpleNamespace(load_weights=self.load_weights))
        executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
        return SimpleNamespace(**vars(super().llm_engine), model_executor=executor)
