import pytest
import torch

from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.moe.reference import Routing
from tests.kernels.steps import (
    DTYPES,
    PACKINGS,
    TOLERANCE,
    integers,
    kernels,
    normal,
    references,
    weight_of,
    widened,
)
from tests.marks import slow

ROUTINGS = {
    "softmax": (5, Routing(2)),
    "unnormalized": (64, Routing(6, normalize=False, scale=2.0)),
    "best of each group": (160, Routing(6, normalize=False, groups=8, top_groups=3)),
    "two of each group": (12, Routing(3, "sigmoid", True, 2.5, 3, 2, 2)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 3, 40, 300])
def test_router_logits_are_not_rounded(tokens, dtype):
    x = normal(tokens, 256, dtype=dtype)
    weight = weight_of(None, dtype, 16, 256).data
    exact = (x.double() @ weight.double().t()).float()
    for platform in (kernels(), references()):
        torch.testing.assert_close(platform.router_logits(x, weight), exact, atol=5e-5, rtol=0)


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_matches_the_twin(name):
    experts, routing = ROUTINGS[name]
    logits, owners = normal(9, experts, dtype=torch.float16), integers([0] * 8 + [-1])
    logits[0] = 0.5  # of equal scores, the first wins
    bias = normal(experts, seed=1) - 1 if routing.scoring == "sigmoid" else None
    ours, twin = (x.route(logits, bias, routing, owners) for x in (kernels(), references()))
    assert ours[0].tolist() == twin[0].tolist()
    assert ours[0][-1].tolist() == [-1] * routing.top_k
    torch.testing.assert_close(ours[1], twin[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ROUTINGS)
def test_broken_logits_still_choose_real_and_different_experts(name):
    experts, routing = ROUTINGS[name]
    logits = normal(3, experts)
    logits[0], logits[1], logits[2, 1:] = torch.nan, torch.inf, -torch.inf
    chosen, shares = kernels().route(logits, None, routing, integers([0] * 3))
    assert all(len({*row} & {*range(experts)}) == routing.top_k for row in chosen.tolist())
    assert shares[0].isnan().all()


def assert_matches_twin(tokens, dtype, experts, top_k, size, inner, packing=None, real=None):
    real = tokens if real is None else real
    x, addend = normal(tokens, size, dtype=dtype), normal(tokens, size, seed=1, dtype=dtype)
    logits, owners = normal(tokens, experts, seed=2), integers([0] * real + [-1] * (tokens - real))
    x[real:], logits[:, 1] = torch.nan, logits[:, 1] + 3  # one expert is crowded
    choice = references().route(logits, None, Routing(top_k), owners)
    up = Projection(weight_of(packing, dtype, experts, 2 * inner, size), None, "silu", True)
    down = Projection(weight_of(packing, dtype, experts, size, inner), factor=0.6)
    ours = kernels().mix_experts(x, *choice, up, down, (addend, x))
    exact = (layer._replace(weight=widened(layer.weight)) for layer in (up, down))
    twin = references().mix_experts(x.float(), *choice, *exact, (addend, x))
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(ours[:real].float(), twin[:real], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "real"), [(2, 1), (3, 0), (24, 17), slow(300, 300)])
def test_mixing_matches_the_twin(tokens, real, dtype):
    assert_matches_twin(tokens, dtype, 5, 2, 72, 40, real=real)


@pytest.mark.parametrize("tokens", [1, slow(20)])
@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_experts_match_the_twin(packing, tokens):
    assert_matches_twin(tokens, DTYPES[-1], 4, 3, 160, 64, packing)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 200, 2048])
def test_a_published_size_matches_the_twin(tokens):
    assert_matches_twin(tokens, torch.bfloat16, 32, 8, 1024, 512)
