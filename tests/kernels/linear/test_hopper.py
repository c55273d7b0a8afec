"""The warp-specialized GEMM, which only a Hopper GPU can run. `moe/` tests it with experts."""

import pytest
import torch

from stepgraph.kernels.linear.projection_reference import Projection
from tests.kernels.steps import normal, random_weight, references

pytestmark = pytest.mark.gpu


@pytest.fixture
def hopper():
    from stepgraph.kernels.linear.hopper import gemm

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return gemm


@pytest.mark.parametrize(
    ("num_tokens", "num_inputs", "num_outputs", "activation", "dtype"),
    [
        (4096, 1024, 3072, "silu", torch.bfloat16),
        (2200, 576, 1552, "silu", torch.bfloat16),
        (3, 64, 16, "silu", torch.bfloat16),
        (9000, 128, 400, "gelu_tanh", torch.float16),
    ],
)
def test_it_matches_the_reference(hopper, num_tokens, num_inputs, num_outputs, activation, dtype):
    x = normal(num_tokens, num_inputs, dtype=dtype)
    weight = random_weight(None, dtype, 2 * num_outputs, num_inputs)
    projection = Projection(weight, None, activation, gated=True)
    assert hopper.supports(x, projection)
    exact = projection._replace(weight=weight._replace(data=weight.data.float()))
    expected = references().project(x.float(), None, exact)

    output = torch.full(expected.shape, torch.nan, dtype=dtype, device="cuda")
    hopper.launch(x, projection, output)
    torch.testing.assert_close(output.float(), expected, rtol=2**-7, atol=1e-3)
    for _ in range(20):  # a race would show as a result that varies
        assert torch.equal(hopper.gated_gemm(x, projection), output)
