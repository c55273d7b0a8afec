"""DeepSeek-V4's routing and clamped MLPs, against transformers' modules."""

import types

import pytest
import torch
import torch.nn.functional as F

from stepgraph import Platform
from stepgraph.compile.passes import PASSES
from stepgraph.kernels import platforms
from stepgraph.kernels.linear.ops import ProjectCall
from stepgraph.kernels.linear.projection_reference import apply_gate
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.op_arguments import unpack
from stepgraph.models.layers.moe import Experts, HashRouter, Router
from tests.engines import DEVICE
from tests.kernels.steps import integers, normal


@pytest.fixture
def users_platform(monkeypatch):
    def fail(*_):
        pytest.fail("it was called")

    users = Platform(route=fail, mix_experts=fail, project=lambda *x: Platform().project(*x))
    monkeypatch.setitem(platforms._registered, "a user's", users)


@pytest.mark.slow
@pytest.mark.usefixtures("users_platform")
@pytest.mark.parametrize("platform", ["torch", "triton", "a user's"])
@pytest.mark.parametrize("kind", ["moe", "hash_moe"])
def test_deepseek_v4s_experts_match_transformers(kind, platform):
    """A user's operations could ignore the scoring and the limit, so they are not called."""
    from transformers.models.deepseek_v4 import DeepseekV4Config, modeling_deepseek_v4

    config = DeepseekV4Config(
        vocab_size=11,
        hidden_size=16,
        moe_intermediate_size=8,
        n_routed_experts=5,
        num_experts_per_tok=3,
        num_hidden_layers=1,
        mlp_layer_types=[kind],
        swiglu_limit=1.5,
    )
    theirs = modeling_deepseek_v4.DeepseekV4SparseMoeBlock(config, 0).to(DEVICE)
    theirs.requires_grad_(False)
    for seed, parameter in enumerate(theirs.parameters()):
        parameter.copy_(normal(*parameter.shape, seed=seed) / 2)
    if kind == "hash_moe":
        router = HashRouter(16, 5, vocab_size=11, top_k=3)
        theirs.gate.tid2eid.copy_(normal(11, 3).mul(9).long() % 5)  # some rows repeat an expert
        router.tid2eid = theirs.gate.tid2eid.int()
    else:
        router = Router(16, 5, corrected=True)
        router.e_score_correction_bias = theirs.gate.e_score_correction_bias.copy_(normal(5))
    routing = Routing(3, config.scoring_func, scale=config.routed_scaling_factor)
    experts = Experts(5, 16, 8, routing, limit=config.swiglu_limit)
    router.weight = theirs.gate.weight
    experts.gate_up_proj.weight = theirs.experts.gate_up_proj
    experts.down_proj.weight = theirs.experts.down_proj

    x, tokens = normal(11, 16, seed=9), torch.arange(11, device=DEVICE).flip(0)
    batch = types.SimpleNamespace(owners=integers([0] * 11), platform=platform)
    expected = theirs(x[None], tokens[None])[0] - theirs.shared_experts(x)
    torch.testing.assert_close(experts(x, router, batch, tokens), expected, rtol=1e-4, atol=1e-4)


def test_a_dummy_hash_table_spreads_tokens_over_distinct_experts():
    router = HashRouter(4, 8, vocab_size=4000, top_k=3).to_empty(device="cpu")
    router.randomize_table(torch.Generator().manual_seed(0))
    router.check_table("tid2eid", router.tid2eid)
    assert (router.tid2eid.sort().values.diff() > 0).all()
    assert router.tid2eid.flatten().bincount().min() > 1350
    with pytest.raises(ValueError, match="tid2eid must hold integers from 0 to 7"):
        router.check_table("tid2eid", router.tid2eid + 1)


CLAMPS = {
    "both": (lambda gate, up: apply_gate(gate, up, "silu", 0.5), "torch", 0.5),
    "a user's platform": (lambda gate, up: apply_gate(gate, up, "silu", 0.5), "a user's", None),
    "two limits": (lambda gate, up: F.silu(gate.clamp(max=1)) * up.clamp(-2, 2), "torch", None),
    "a floor": (lambda gate, up: F.silu(gate.clamp(-1, 1)) * up.clamp(-1, 1), "torch", None),
    "only the gate": (lambda gate, up: F.silu(gate.clamp(max=1)) * up, "torch", None),
}


@pytest.mark.slow
@pytest.mark.usefixtures("users_platform")
@pytest.mark.parametrize("case", CLAMPS)
def test_a_dense_layers_clamps_are_fused(case):
    combine, platform, limit = CLAMPS[case]
    epilogues = []

    def backend(graph, inputs):
        (rewrite,) = PASSES["fuse_projections"].run(graph.graph, platform).rewrites
        epilogues.append(unpack(ProjectCall, rewrite.results[0].args).epilogue)
        graph.recompile()
        return graph

    def layer(x, weight):
        return combine(*F.linear(x, weight).chunk(2, dim=-1))

    torch.compiler.reset()
    inputs = normal(5, 8), normal(8, 8, seed=1)
    fused = torch.compile(layer, backend=backend, fullgraph=True, dynamic=False)
    torch.testing.assert_close(fused(*inputs), layer(*inputs))
    assert [(x.gated, x.limit) for x in epilogues] == [(limit is not None, limit)]
