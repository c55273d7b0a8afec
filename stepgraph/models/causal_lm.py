"""The base class of all models: the interface between a model and the engine."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stepgraph.kernels.collectives import all_gather_columns
from stepgraph.kernels.linear.ops import ProjectCall
from stepgraph.models.config import ModelConfig, check_types, resolve_fields
from stepgraph.models.layers.basic import Embedding
from stepgraph.models.layers.linear import Linear
from stepgraph.models.layers.moe import unstack_experts
from stepgraph.models.sharding.shard import Shard

MODEL_PARALLEL_ARGUMENTS = ("tensor_parallel_size", "pipeline_parallel_size")
PLAIN_DECODER: Mapping[str, tuple[Any, ...]] = {"is_causal": (True,), "per_layer_config": ({},)}
"""A decoder's minimal `supported` table. transformers reads these fields for every architecture."""


class CausalLM(nn.Module):
    """A decoder, built from a `ModelConfig`, whose modules have the checkpoint's names.

    It owns the weights, and the rules that map a checkpoint's config fields and weight names to
    its own. `forward(tokens, batch)` returns hidden states [num_tokens, hidden_size], and
    `logits` projects them to the vocabulary.
    """

    lm_head: Linear
    logit_softcap: float | None = None
    taps: tuple[int, ...] = ()
    """Layers whose inputs `forward` appends to its result's columns, for an EAGLE-3 drafter."""
    head_platform: str | None = None
    """The platform whose kernels run `lm_head`. None means torch's own GEMM."""

    can_be_shared: ClassVar[bool] = True
    """Whether tensor and pipeline parallelism can split it across ranks."""
    is_encoder: ClassVar[bool] = False
    """An encoder runs each prompt in one step, has no KV cache, and returns only embeddings."""
    modality: ClassVar[str | None] = None
    """The key of `multi_modal_data` that it accepts."""
    lacks: ClassVar[tuple[str, ...]] = ()
    """Arguments of `LLM` that it does not support, and that must keep their defaults."""
    overflows_float16: ClassVar[bool] = False
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Values for fields that config.json omits. A built-in family lists every field it reads."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """From an alias to its config field. As in transformers, the alias wins if both are set."""
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """From a config field to the values that the model implements. Any other is refused."""
    checkpoint_prefixes: ClassVar[tuple[str, ...]] = ("model.",)
    """Prefixes to strip from a checkpoint's weight names, in this order."""
    renames: ClassVar[Mapping[str, str]] = {}
    """Substrings to replace in a checkpoint's weight names, in this order."""
    ignored_weights: ClassVar[tuple[str, ...]] = ()
    """Suffixes of weight names that some checkpoints hold and the model does not use."""

    def __init__(self) -> None:
        super().__init__()
        self.shard = Shard()

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """Apply `defaults`, `aliases` and `supported`. The constructor receives the result."""
        fields = resolve_fields(config.fields, cls.defaults, cls.aliases, cls.supported)
        # Not for a user's class, whose field may be a number by default and a list in the file.
        if is_built_in(cls):
            check_types(fields, cls.defaults)
        return ModelConfig(fields)

    def own_name(self, checkpoint_name: str) -> str | None:
        """The model's name for one of the checkpoint's tensors, or None to skip the tensor."""
        if checkpoint_name.endswith(self.ignored_weights):
            return None
        name = checkpoint_name
        for prefix in self.checkpoint_prefixes:
            name = name.removeprefix(prefix)
        for old, new in self.renames.items():
            name = name.replace(old, new)
        return name

    def own_tensors(self, checkpoint_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """This rank's shards of one of the checkpoint's tensors, under the model's names."""
        name = self.own_name(checkpoint_name)
        if name is None:
            return
        for part_name, part in unstack_experts(name, tensor):
            if self.shard.holds(part_name):
                yield part_name, self.shard.take(part_name, part)

    def leave_head_out(self) -> None:
        """Do not load `lm_head`. Call it before loading a model whose logits are never needed."""
        self.shard.absent.add("lm_head")
        self.lm_head.bias = None

    def finish_loading(self) -> None:
        """Called once the weights are on the device."""

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Write the logits of `hidden` [num_rows, hidden_size] to `out` [num_rows, vocab_size]."""
        head = self.lm_head
        if self.taps:
            hidden = hidden[:, : head.shape[1]]
        # With tensor parallelism, each rank computes the logits of its shard of the vocabulary.
        local_logits = out.new_empty((len(out), head.shape[0])) if head.all_gather_ranks else out
        if self.head_platform:
            call = ProjectCall(
                hidden, data=head.weight, bias=head.bias, platform=self.head_platform
            )
            local_logits.copy_(torch.ops.stepgraph.project(*call))
        else:
            self._lm_head_gemm(hidden, local_logits)
        if head.adapter is not None:
            head.adapter.add_into(hidden, local_logits)
        if head.all_gather_ranks:
            padded_logits = all_gather_columns(local_logits, head.all_gather_ranks)
            out.copy_(padded_logits[:, : out.shape[1]])
        if self.logit_softcap:
            out.div_(self.logit_softcap).tanh_().mul_(self.logit_softcap)

    def _lm_head_gemm(self, hidden: Tensor, out: Tensor) -> None:
        weight = self.lm_head.weight
        bias = self.lm_head.bias
        row_ranges = [slice(None)]
        if hidden.is_cuda and len(hidden) > 1 and len(weight) % 8:
            # cuBLAS picks a slow kernel unless N is a multiple of 8, so the remainder runs apart.
            num_aligned = len(weight) // 8 * 8
            row_ranges = [slice(num_aligned), slice(num_aligned, None)]
        for rows in row_ranges:
            if bias is None:
                torch.mm(hidden, weight[rows].t(), out=out[:, rows])
            else:
                torch.addmm(bias[rows], hidden, weight[rows].t(), out=out[:, rows])


def output_head(embedding: Embedding, tied: bool) -> Linear:
    """An `lm_head` for the vocabulary of `embedding`. With `tied`, the two share one weight."""
    vocab_size, hidden_size = embedding.weight.shape
    head = Linear(hidden_size, vocab_size)
    if tied:
        head.weight = embedding.weight
    return head


def is_built_in(model_class: type[CausalLM]) -> bool:
    return model_class.__module__.startswith("stepgraph.")
