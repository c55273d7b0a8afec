"""The base class of models that can generate."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph.kernels.collectives import all_gather_columns
from stepgraph.kernels.linear.ops import Epilogue, ProjectCall
from stepgraph.kernels.op_arguments import pack
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.basic import Embedding
from stepgraph.models.layers.linear import Linear

PLAIN_DECODER: Mapping[str, tuple[Any, ...]] = {"is_causal": (True,), "per_layer_config": ({},)}
"""A decoder's minimal `supported` table. transformers reads these fields for every architecture."""


class CausalLM(Backbone):
    """A decoder: a `Backbone` with an LM head, which its constructor sets as `lm_head`.

    `forward(tokens, batch)` returns hidden states [num_tokens, hidden_size], and `logits` projects
    them to the vocabulary.
    """

    lm_head: Linear
    logit_softcap: float | None = None
    aux_layers: tuple[int, ...] = ()
    """Layers whose inputs `forward` appends to its result's columns, for an EAGLE-3 drafter."""
    embeds_in_every_stage = False
    """Whether its layers read the tokens' embeddings, so that every pipeline stage needs them."""
    lm_head_platform: str | None = None
    """The platform whose kernels run `lm_head`. None means torch's own GEMM."""

    def skip_lm_head(self) -> None:
        """Do not load `lm_head`. Call it before loading a model whose logits are never needed.

        A model that scales its hidden states in place of its logits must then stop doing so.
        """
        self.shard.absent.add("lm_head")
        self.lm_head.bias = None

    def example_hidden_state(self) -> Tensor:
        return self.lm_head.weight[0].repeat(1 + len(self.aux_layers))

    def get_lm_head(self) -> Linear:
        return self.lm_head

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Write the logits of `hidden` [num_rows, hidden_size] to `out` [num_rows, vocab_size]."""
        head = self.lm_head
        if self.aux_layers:
            hidden = hidden[:, : head.shape[1]]
        # With tensor parallelism, each rank computes the logits of its shard of the vocabulary.
        local_logits = out.new_empty((len(out), head.shape[0])) if head.all_gather_ranks else out
        if self.lm_head_platform:
            weight = head.linear_method.weight_arguments(head)
            call = ProjectCall(hidden, weight, Epilogue(head.bias), self.lm_head_platform)
            local_logits.copy_(torch.ops.stepgraph.project(*pack(call)))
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
