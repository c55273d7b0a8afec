import pytest
import torch

from tests.kernels.steps import DTYPES, TOLERANCE, kernels, normal, references


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("num_heads", "head_dim"), [(6, 72), (4, 64)])
def test_rotating_patches_matches_the_reference(num_heads, head_dim, dtype):
    heads = normal(5, num_heads + 3, head_dim, dtype=dtype)[:, :num_heads]
    angles = normal(5, head_dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    actual, expected = (x.rotate_patches(heads, cos_sin) for x in (kernels(), references()))
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])
