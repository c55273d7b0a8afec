"""DeepSeek-V4's MTP head: one layer with only a sliding window, over the target's streams."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import Batch
from stepgraph.models.config import SLIDING, ModelConfig
from stepgraph.models.families.deepseek_v4.model import DeepSeekV4
from stepgraph.models.families.eagle import DraftHead
from stepgraph.models.families.llama import norm
from stepgraph.models.layers.linear import Linear

_PREFIX = "mtp.0."
_OUTSIDE_THE_LAYER = (
    "enorm.",
    "hnorm.",
    "e_proj.",
    "h_proj.",
    "norm.",
    "hc_head",
    "head.",
    "embed.",
)


class DeepSeekV4MTP(DraftHead, DeepSeekV4):
    """The tensors under `mtp.0.`. Its output has the layout of the target's, so it can chain."""

    has_recurrent_windows = False  # a drafter can have no recurrent state
    aux_layers = (1,)

    def __init__(self, config: ModelConfig) -> None:
        overrides = {
            "num_hidden_layers": 1,
            "layer_types": [SLIDING],
            "mlp_layer_types": ["moe"],
            "tie_word_embeddings": False,
        }
        super().__init__(ModelConfig(config.fields | overrides, config.max_model_len))
        size = config.hidden_size
        self.target_aux_layers = (config.num_hidden_layers,)
        self.enorm = norm(config, size)
        self.hnorm = norm(config, size)
        self.e_proj = Linear(size, size)
        self.h_proj = Linear(size, size)

    @property
    def output_size(self) -> int:
        return len(self.example_hidden_state())

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        name = checkpoint_name.removeprefix("model.")
        if not name.startswith(_PREFIX):
            return None
        name = name.removeprefix(_PREFIX).replace("emb.tok_emb.", "embed.")
        if not name.startswith(_OUTSIDE_THE_LAYER):
            name = f"layers.0.{name}"
        return super().map_weight_name(name)

    def first_streams(self, tokens: Tensor, batch: Batch) -> Tensor:
        assert batch.hidden is not None
        size = self.norm.size
        # Unlike a reshape, a copy does not depend on whether there is just one token.
        previous = batch.hidden[:, size:].clone(memory_format=torch.contiguous_format)
        streams = self.h_proj(self.hnorm(previous.view(-1, size)))
        embedding = self.e_proj(self.enorm(self.embed_tokens(tokens)))
        return (streams.view(-1, self.num_streams, size) + embedding[:, None]).flatten(1)
