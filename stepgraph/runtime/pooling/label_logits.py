"""A decoder's classifier that is made of a few rows of its LM head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.collectives import all_gather_columns
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.pooling import LabelTokens
from stepgraph.runtime.text.tokenizer import Tokenizer, require_tokenizer


def label_token_ids(labels: LabelTokens, tokenizer: Tokenizer | None, vocab_size: int) -> list[int]:
    ids = []
    for token in labels.tokens:
        token_id = require_tokenizer(tokenizer).token_id(token) if isinstance(token, str) else token
        if token_id is None or token_id >= vocab_size:
            raise ValueError(f"the label {token!r} is not a token of the model's vocabulary")
        ids.append(token_id)
    return ids


class LabelLogits:
    """Computes only the labels' logits, in float32: in 16 bits many documents would tie."""

    def __init__(self, model: CausalLM, token_ids: list[int], is_difference: bool) -> None:
        self._model = model
        self._is_difference = is_difference
        # With tensor parallelism every rank computes the same rows of its own shard. `_columns`
        # then picks each label's logit from the rank that has its token.
        ids = torch.tensor(token_ids, device=model.lm_head.weight.device)
        rows_per_rank = model.lm_head.shape[0]
        self._rows = ids % rows_per_rank
        self._columns = ids // rows_per_rank * len(ids) + torch.arange(len(ids), device=ids.device)

    def __call__(self, hidden: Tensor) -> Tensor:
        """From [num_rows, hidden_size] to [num_rows, num_labels]."""
        head = self._model.lm_head
        bias = None if head.bias is None else head.bias[self._rows].float()
        logits = F.linear(hidden, head.weight[self._rows].float(), bias)
        if head.all_gather_ranks:
            logits = all_gather_columns(logits, head.all_gather_ranks)[:, self._columns]
        if cap := self._model.logit_softcap:
            logits = (logits / cap).tanh() * cap
        return logits[:, 1:] - logits[:, :1] if self._is_difference else logits
