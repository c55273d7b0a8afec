"""What the engine asks of a model."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stepgraph.kernels.collectives import all_gather_columns
from stepgraph.kernels.linear.ops import ProjectCall
from stepgraph.models.config import ModelConfig, check_types, completed
from stepgraph.models.layers.basic import Embedding
from stepgraph.models.layers.linear import Linear
from stepgraph.models.layers.moe import unstacked
from stepgraph.models.sharding.shard import Shard

CUTTING = ("tensor_parallel_size", "pipeline_parallel_size")
PLAIN_DECODER: Mapping[str, tuple[Any, ...]] = {"is_causal": (True,), "per_layer_config": ({},)}
"""For `supported`: transformers reads these fields for every architecture."""


class CausalLM(nn.Module):
    """A decoder, built from a `ModelConfig`, whose modules have the checkpoint's names.

    `forward(tokens, batch)` returns hidden states [tokens, size], which `logits` projects.
    """

    lm_head: Linear
    logit_softcap: float | None = None
    taps: tuple[int, ...] = ()
    """Layers whose inputs `forward` returns too, behind its result, for a drafter."""
    head_platform: str | None = None
    """Whose kernels compute the logits, if not torch's own product."""

    can_be_shared: ClassVar[bool] = True
    is_encoder: ClassVar[bool] = False
    """It sees whole prompts, caches nothing, and gives only embeddings."""
    modality: ClassVar[str | None] = None
    """What its prompts may have in `multi_modal_data`."""
    lacks: ClassVar[tuple[str, ...]] = ()
    """Arguments of `LLM` that must keep their defaults."""
    overflows_float16: ClassVar[bool] = False
    defaults: ClassVar[Mapping[str, Any]] = {}
    """For the fields that config.json leaves out. Our own families list all that they read."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other names of fields. As in transformers, the other name wins if both are there."""
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Fields that the model can follow only at these values. Any other is refused."""
    checkpoint_prefixes: ClassVar[tuple[str, ...]] = ("model.",)
    """Dropped, in this order, from the front of a checkpoint's names where they stand."""
    renames: ClassVar[Mapping[str, str]] = {}
    """Parts of a checkpoint's names, and what they become, in this order."""
    ignored_weights: ClassVar[tuple[str, ...]] = ()
    """Endings of names that some checkpoints hold and the model has no use for."""

    def __init__(self) -> None:
        super().__init__()
        self.shard = Shard()

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """The config that the engine and the constructor will see."""
        fields = completed(config.fields, cls.defaults, cls.aliases, cls.supported)
        if is_built_in(cls):  # a user's field may be a number by default, and a list in the file
            check_types(fields, cls.defaults)
        return ModelConfig(fields)

    def own_name(self, stored: str) -> str | None:
        """What the model calls one of the checkpoint's tensors, or None to skip it."""
        if stored.endswith(self.ignored_weights):
            return None
        for prefix in self.checkpoint_prefixes:
            stored = stored.removeprefix(prefix)
        for old, new in self.renames.items():
            stored = stored.replace(old, new)
        return stored

    def own_tensors(self, stored: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """What the model holds of one of the checkpoint's tensors, by its own names."""
        if (name := self.own_name(stored)) is not None:
            for own, part in unstacked(name, tensor):
                if self.shard.holds(own):
                    yield own, self.shard.take(own, part)

    def leave_head_out(self) -> None:
        """Before loading, for a model whose logits will not be asked for."""
        self.shard.absent.add("lm_head")
        self.lm_head.bias = None

    def finish_loading(self) -> None:
        """Called once the weights are on the device."""

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Write the logits of `hidden` into `out` [rows, vocab_size]."""
        head = self.lm_head
        hidden = hidden[:, : head.shape[1]] if self.taps else hidden
        own = out.new_empty((len(out), head.shape[0])) if head.all_gather_ranks else out
        if self.head_platform:
            call = ProjectCall(
                hidden, data=head.weight, bias=head.bias, platform=self.head_platform
            )
            own.copy_(torch.ops.stepgraph.project(*call))
        else:
            self._multiply_head(hidden, own)
        if head.adapter is not None:
            head.adapter.add_into(hidden, own)
        if head.all_gather_ranks:
            out.copy_(all_gather_columns(own, head.all_gather_ranks)[:, : out.shape[1]])
        if self.logit_softcap:
            out.div_(self.logit_softcap).tanh_().mul_(self.logit_softcap)

    def _multiply_head(self, hidden: Tensor, out: Tensor) -> None:
        weight, bias = self.lm_head.weight, self.lm_head.bias
        # An odd width would put all of it on one of cuBLAS's slow kernels.
        even = len(weight) // 8 * 8 if hidden.is_cuda and len(hidden) > 1 else len(weight)
        for lines in [slice(even), slice(even, None)] if even < len(weight) else [slice(None)]:
            if bias is None:
                torch.mm(hidden, weight[lines].t(), out=out[:, lines])
            else:
                torch.addmm(bias[lines], hidden, weight[lines].t(), out=out[:, lines])


def output_head(embedding: Embedding, tied: bool) -> Linear:
    vocab_size, size = embedding.weight.shape
    head = Linear(size, vocab_size)
    if tied:
        head.weight = embedding.weight
    return head


def is_built_in(model_class: type[CausalLM]) -> bool:
    return model_class.__module__.startswith("stepgraph.")
