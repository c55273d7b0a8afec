import types

import pytest
import torch

from stepgraph import Platform
from stepgraph.kernels import platforms
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.moe.reference import Routing
from stepgraph.models.layers.moe import Experts, Router, unstack_experts
from tests.engines import DEVICE
from tests.kernels.steps import (
    DTYPES,
    QUANTIZATIONS,
    TOLERANCE,
    integers,
    kernels,
    normal,
    random_weight,
    reference_weight,
    references,
    relative_errors,
    w8a8_projection,
)
from tests.marks import slow

ROUTINGS = {
    "softmax": (5, Routing(2)),
    "unnormalized": (64, Routing(6, normalize=False, scale=2.0)),
    "best of each group": (160, Routing(6, normalize=False, groups=8, top_groups=3)),
    "two of each group": (12, Routing(3, "sigmoid", True, 2.5, 3, 2, 2)),
    "sqrt-softplus": (20, Routing(6, "sqrtsoftplus", scale=1.5)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_tokens", [1, 3, 40, 300])
def test_router_logits_are_not_rounded(num_tokens, dtype):
    x = normal(num_tokens, 256, dtype=dtype)
    weight = random_weight(None, dtype, 16, 256).data
    exact = (x.double() @ weight.double().t()).float()
    for platform in (kernels(), references()):
        torch.testing.assert_close(platform.router_logits(x, weight), exact, atol=5e-5, rtol=0)


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_matches_the_reference(name):
    num_experts, routing = ROUTINGS[name]
    logits, token_slots = normal(9, num_experts, dtype=torch.float16), integers([0] * 8 + [-1])
    logits[0] = 0.5  # ties go to the lower id
    bias = normal(num_experts, seed=1) - 1 if routing.scoring != "softmax" else None
    ours, expected = (
        x.route(logits, bias, routing, token_slots) for x in (kernels(), references())
    )
    assert ours[0].tolist() == expected[0].tolist()
    assert ours[0][-1].tolist() == [-1] * routing.top_k
    torch.testing.assert_close(ours[1], expected[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ROUTINGS)
def test_non_finite_logits_still_choose_valid_and_distinct_experts(name):
    num_experts, routing = ROUTINGS[name]
    logits = normal(3, num_experts)
    logits[0], logits[1], logits[2, 1:] = torch.nan, torch.inf, -torch.inf
    topk_ids, topk_weights = kernels().route(logits, None, routing, integers([0] * 3))
    assert all(len({*row} & {*range(num_experts)}) == routing.top_k for row in topk_ids.tolist())
    assert topk_weights[0].isnan().all()


def test_sqrt_softplus_keeps_the_precision_of_tiny_scores():
    logits = torch.linspace(-40, 30, 32, device=DEVICE)[None]
    routing = Routing(32, "sqrtsoftplus", normalize=False)
    _, weights = kernels().route(logits, None, routing, integers([0]))
    exact = logits.double().exp().log1p().sqrt().flip(1)
    torch.testing.assert_close(weights.double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("scoring", ["softmax", "sqrtsoftplus"])
def test_hash_routing_matches_the_reference(scoring):
    table = integers([[4, 0, 2], [1, 3, 1], [2, 2, 2]])
    token_ids, token_slots = integers([2, 0, 1, 10**6]).long(), integers([0, 0, 1, -1])
    arguments = (normal(4, 5), table, token_ids, Routing(3, scoring, scale=1.5), token_slots)
    ours, expected = (x.route_by_hash(*arguments) for x in (kernels(), references()))
    ids = [[2, -1, -1], [4, 0, 2], [1, 3, -1], [-1, -1, -1]]
    assert ours[0].tolist() == expected[0].tolist() == ids
    torch.testing.assert_close(ours[1][:3], expected[1][:3])


def assert_matches_reference(
    num_tokens,
    dtype,
    num_experts,
    top_k,
    hidden_size,
    intermediate_size,
    quantization=None,
    num_unpadded=None,
    gated=True,
    quantizes_down=True,
    like_gpt_oss=False,
):
    num_unpadded = num_tokens if num_unpadded is None else num_unpadded
    x, addend = (
        normal(num_tokens, hidden_size, dtype=dtype),
        normal(num_tokens, hidden_size, seed=1, dtype=dtype),
    )
    logits, token_slots = (
        normal(num_tokens, num_experts, seed=2),
        integers([0] * num_unpadded + [-1] * (num_tokens - num_unpadded)),
    )
    x[num_unpadded:], logits[:, 1] = torch.nan, logits[:, 1] + 3  # expert 1 is the most used
    topk = references().route(logits, None, Routing(top_k), token_slots)
    up = Projection(
        random_weight(
            quantization, dtype, num_experts, (1 + gated) * intermediate_size, hidden_size
        ),
        None,
        "silu" if gated else "relu2",
        gated,
    )
    quantization = quantization if quantizes_down else None
    down = Projection(
        random_weight(quantization, dtype, num_experts, hidden_size, intermediate_size), factor=0.6
    )
    if like_gpt_oss:
        up_bias = normal(num_experts, 2 * intermediate_size, seed=3, dtype=dtype)
        up = up._replace(bias=up_bias, activation="swiglu_oai", limit=1.25)
        down = down._replace(bias=normal(num_experts, hidden_size, seed=4, dtype=dtype))
    ours = kernels().mix_experts(x, *topk, up, down, (addend, x))
    exact = (
        layer._replace(
            weight=reference_weight(layer.weight),
            bias=None if layer.bias is None else layer.bias.float(),
        )
        for layer in (up, down)
    )
    expected = references().mix_experts(x.float(), *topk, *exact, (addend, x))
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(
        ours[:num_unpadded].float(), expected[:num_unpadded], rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("num_tokens", "num_unpadded"), [(2, 1), (3, 0), (24, 17), slow(300, 300)])
def test_fused_moe_matches_the_reference(num_tokens, num_unpadded, dtype):
    assert_matches_reference(num_tokens, dtype, 5, 2, 72, 40, num_unpadded=num_unpadded)


@pytest.mark.parametrize("num_tokens", [1, slow(20)])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_quantized_experts_match_the_reference(quantization, num_tokens):
    assert_matches_reference(num_tokens, DTYPES[-1], 4, 3, 160, 64, quantization)


@pytest.mark.slow
@pytest.mark.parametrize("num_tokens", [2, 20])
@pytest.mark.parametrize("quantization", [None, "symmetric 4-bit"])
def test_biased_and_clamped_experts_match_the_reference(quantization, num_tokens):
    shape = (4, 2, 96, 64)
    assert_matches_reference(num_tokens, DTYPES[-1], *shape, quantization, like_gpt_oss=True)


@pytest.mark.slow
@pytest.mark.parametrize("quantizes_down", [True, False])
def test_4_bit_experts_for_a_verify_step(quantizes_down):
    """Only 4-bit weights take a GEMV at 3 tokens, and a checkpoint may leave one projection out."""
    shape = (4, 3, 160, 64)
    assert_matches_reference(
        3, DTYPES[-1], *shape, "symmetric 4-bit", quantizes_down=quantizes_down
    )


@pytest.mark.parametrize("num_tokens", [1, 20])
@pytest.mark.parametrize("quantization", [None, "float8 by channel", "4-bit with zeros"])
def test_ungated_experts_match_the_reference(quantization, num_tokens):
    assert_matches_reference(num_tokens, DTYPES[-1], 4, 2, 160, 96, quantization, gated=False)


def assert_ungated_w8a8_experts_match(name, num_tokens, dtype, num_experts, hidden_size, inner):
    x = normal(num_tokens, hidden_size, dtype=dtype)
    logits = normal(num_tokens, num_experts, seed=2)
    topk = references().route(logits, None, Routing(2), integers([0] * num_tokens))
    up = w8a8_projection(name, num_experts, inner, hidden_size, activation="relu2")
    down = w8a8_projection(name, num_experts, hidden_size, inner)
    ours, expected = (
        y.mix_experts(x, *topk, up, down, (None, None)) for y in (kernels(), references())
    )
    assert relative_errors(ours, expected).mean() < 0.04


@pytest.mark.parametrize("num_tokens", [1, 9])
@pytest.mark.parametrize("name", ["int8 static", "fp8 in groups"])
def test_ungated_w8a8_experts_match_the_reference(name, num_tokens):
    assert_ungated_w8a8_experts_match(name, num_tokens, DTYPES[-1], 3, 64, 96)


@pytest.mark.parametrize("platform", ["torch", "a user's"])
def test_an_ungated_layer_is_a_sum_of_plain_mlps(monkeypatch, platform):
    """A user's `mix_experts` may assume a gate, so it is not called."""
    users = Platform(mix_experts=lambda *_: pytest.fail("it was called"))
    monkeypatch.setitem(platforms._registered, "a user's", users)
    x, up, down = normal(5, 8), normal(3, 6, 8, seed=1), normal(3, 8, 6, seed=2)
    experts, router = Experts(3, 8, 6, Routing(3), "relu2", gated=False), Router(8, 3)
    assert experts.gate_up_proj.weight.shape == up.shape
    for layer, weight in (
        (experts.gate_up_proj, up),
        (experts.down_proj, down),
        (router, normal(3, 8, seed=3)),
    ):
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    actual = experts(x, router, types.SimpleNamespace(owners=integers([0] * 5), platform=platform))
    hidden = torch.einsum("th,eih->tei", x, up).clamp(min=0) ** 2
    expected = torch.einsum("te,tei,ehi->th", router(x).softmax(1), hidden, down)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_stacked_up_projections_are_split_by_expert():
    stacked = normal(2, 6, 8)
    parts = dict(unstack_experts("mixer.experts.up_proj", stacked))
    assert list(parts) == [f"mixer.experts.{index}.up_proj.weight" for index in range(2)]
    assert torch.equal(torch.stack(list(parts.values())), stacked)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 32, 200, 2100])
@pytest.mark.parametrize("quantization", [None, "symmetric 4-bit"])
def test_ungated_experts_of_nemotrons_size(quantization, num_tokens):
    assert_matches_reference(
        num_tokens, torch.bfloat16, 16, 6, 2688, 1856, quantization, gated=False
    )


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 32, 100, 200, 2100])
@pytest.mark.parametrize("name", ["fp8 static", "fp8 in blocks"])
def test_ungated_w8a8_experts_of_nemotrons_size(name, num_tokens):
    assert_ungated_w8a8_experts_match(name, num_tokens, torch.bfloat16, 8, 2688, 1856)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 32, 200, 2048])
def test_a_published_size_matches_the_reference(num_tokens):
    assert_matches_reference(num_tokens, torch.bfloat16, 32, 8, 1024, 512)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("num_tokens", "num_unpadded", "num_experts", "top_k"),
    [(700, 650, 5, 2), (3000, 3000, 60, 4), (1000, 990, 30, 4), (1500, 0, 4, 1), (5000, 9, 160, 6)],
)
def test_long_steps_with_ragged_tiles_and_idle_experts(
    num_tokens, num_unpadded, num_experts, top_k, dtype
):
    """Hopper has a kernel of its own for these. Neither size is a multiple of its tiles."""
    assert_matches_reference(
        num_tokens, dtype, num_experts, top_k, 320, 192, num_unpadded=num_unpadded
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_tokens", "num_unpadded"), [(32, 30), (300, 300), (2100, 2000), (9, 0)]
)
@pytest.mark.parametrize("quantization", ["symmetric 4-bit", "4-bit with zeros"])
def test_4_bit_experts_of_a_published_size(quantization, num_tokens, num_unpadded):
    assert_matches_reference(
        num_tokens, torch.bfloat16, 24, 4, 2048, 768, quantization, num_unpadded
    )
