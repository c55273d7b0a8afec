import pytest
import torch

from stepgraph import Platform
from stepgraph.kernels import platforms
from stepgraph.kernels.linear import mxfp4
from stepgraph.kernels.linear.ops import Epilogue, ProjectCall, WeightArguments
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import Mxfp4Weight, dequantize
from stepgraph.kernels.op_arguments import pack
from tests.engines import DEVICE
from tests.kernels.linear import test_projection
from tests.kernels.moe import test_experts
from tests.kernels.steps import DTYPES, MXFP4, kernels, normal, random_weight

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("num_tokens", [1, 64])
def test_kernels_read_every_code_exactly(num_tokens, dtype):
    """In every position of a pack, with the smallest and largest scales that the dtype holds."""
    codes = (torch.arange(64)[:, None] + torch.arange(64) * 7 // 3) % 16
    low, high = (115, 139) if dtype == torch.float16 else (60, mxfp4.MAX_SCALE_BYTE)
    scales = torch.linspace(low, high, 128).byte().view(64, 2)
    weight = Mxfp4Weight(mxfp4.pack_codes(codes).to(DEVICE), scales.to(DEVICE))
    values = torch.tensor([*mxfp4.E2M1_VALUES, *(-x for x in mxfp4.E2M1_VALUES)])[codes]
    expected = torch.ldexp(values, scales.int().repeat_interleave(32, 1) - 127).to(DEVICE, dtype)
    assert torch.equal(dequantize(weight, dtype), expected)
    one_hot = torch.eye(64, dtype=dtype, device=DEVICE)
    for columns in torch.arange(64).split(num_tokens)[::3]:
        output = kernels().project(one_hot[columns], None, Projection(weight))
        assert torch.equal(output, expected[:, columns].t())


@pytest.mark.parametrize("num_tokens", [2, 20, 300])
def test_dense_layers_match_the_reference(num_tokens):
    test_projection.assert_matches_reference("clamped", num_tokens, DTYPES[-1], 544, 96, 45, MXFP4)


@pytest.mark.parametrize("num_tokens", [1, 3, 20])
def test_experts_match_the_reference(num_tokens):
    shape = (4, 3, 160, 96)
    test_experts.assert_matches_reference(num_tokens, DTYPES[-1], *shape, MXFP4, like_gpt_oss=True)


def test_a_users_operation_never_gets_mxfp4(monkeypatch):
    """Its tensors look like those of INT4."""
    users = Platform(project=lambda *_: pytest.fail("it was called"))
    monkeypatch.setitem(platforms._registered, "a user's", users)
    x, weight = normal(3, 64), random_weight(MXFP4, None, 8, 64)
    call = ProjectCall(x, WeightArguments(weight.format, *weight), Epilogue(), "a user's")
    expected = x @ dequantize(weight, x.dtype).t()
    torch.testing.assert_close(torch.ops.stepgraph.project(*pack(call)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [2, 40])
def test_ungated_experts_match_the_reference(num_tokens):
    shape = (4, 2, 192, 64)
    test_experts.assert_matches_reference(num_tokens, torch.bfloat16, *shape, MXFP4, gated=False)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [100, 500])
def test_experts_whose_last_tiles_have_every_size(num_tokens):
    """One expert takes most tokens, and leaves the others tiles that shrink."""
    shape = (40, 4, 320, 192)
    test_experts.assert_matches_reference(num_tokens, torch.bfloat16, *shape, MXFP4)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 32, 300])
def test_dense_layers_whose_rows_end_inside_a_tile(num_tokens):
    sizes = (4096, 2880, 1024)
    test_projection.assert_matches_reference("llama", num_tokens, torch.bfloat16, *sizes, MXFP4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_tokens", "num_unpadded"), [(1, 1), (4, 3), (9, 0), (16, 15), (700, 650)]
)
@pytest.mark.parametrize("quantization", [None, MXFP4], ids=["bfloat16", "mxfp4"])
def test_gpt_oss_experts_of_the_published_size(quantization, num_tokens, num_unpadded):
    shape = (3, 2, 2880, 2880)
    test_experts.assert_matches_reference(
        num_tokens, torch.bfloat16, *shape, quantization, num_unpadded, like_gpt_oss=True
    )
