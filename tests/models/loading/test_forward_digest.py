"""The digest of a user's model is part of stored KV connector keys."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from stepgraph.models import CausalLM, Experts, Linear, ModelConfig, Router, Routing
from stepgraph.models.loading.forward_digest import forward_digest
from stepgraph.models.loading.weights import randomize_weights
from stepgraph.models.quantization.loader import QuantizedLoader
from stepgraph.models.quantization.schemes import find_scheme
from stepgraph.runtime.weights.updates import checkpoint_tensors


class DenseAndMoE(CausalLM):
    def __init__(self):
        super().__init__()
        self.dense = Linear(32, 32, bias=True)
        self.router = Router(32, 4, corrected=True)
        self.experts = Experts(4, 32, 32, Routing(2, scale=2.5))
        self.lm_head = nn.Identity()

    def forward(self, x, batch):
        return self.dense(self.experts(self.dense(x), self.router, batch))


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (None, "7a396262e2ea6d67"),
        ({"quant_method": "awq", "group_size": 32}, "642ccc901a9cd7af"),
    ],
    ids=["unquantized", "awq"],
)
def test_the_digest_stays_the_same_from_one_version_to_the_next(quantization, expected):
    """If this fails, users' stored entries will miss: raise KEY_VERSION, and say so."""
    device = torch.device("cpu")
    scheme = find_scheme(ModelConfig({"quantization_config": quantization}), None)
    loader = QuantizedLoader(scheme, device, "torch") if scheme else None
    model = DenseAndMoE()
    randomize_weights(model, 0, device, torch.float32, loader, borrowed={})
    batch = SimpleNamespace(owners=torch.zeros(2).int(), platform="torch")
    digest = forward_digest(model, checkpoint_tensors(model), torch.zeros(2, 32), batch)
    assert digest.hex()[:16] == expected
