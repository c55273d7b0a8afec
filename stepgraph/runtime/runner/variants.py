"""Ways of running the model that only some steps need. Each has its own program and graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from stepgraph.compile.compiler import CompiledModel
from stepgraph.models.backbone import Backbone
from stepgraph.models.causal_lm import CausalLM
from stepgraph.runtime.scheduler.step import Step


@dataclass(frozen=True)
class ModelVariant:
    """A module tree over the model's weights, and its compiled forward."""

    model: Backbone
    compiled: CompiledModel
    needed_by: Callable[[Step], bool] = lambda step: False

    def compute_logits(self, hidden: Tensor, logits: Tensor) -> None:
        """In a pipeline, only the last stage has the LM head."""
        assert isinstance(self.model, CausalLM), "only a task that generates asks for logits"
        if self.model.shard.holds("lm_head"):
            self.model.logits(hidden, logits)


def variant_for(variants: Sequence[ModelVariant], step: Step) -> int:
    """The index of the last one that the step needs, or else 0."""
    for index in range(len(variants) - 1, 0, -1):
        if variants[index].needed_by(step):
            return index
    return 0
