import pytest
import torch

from tests.kernels.steps import DTYPES, TOLERANCE, integers, kernels, normal, references
from tests.marks import slow


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("num_heads", "head_dim"), [(6, 72), (4, 64)])
def test_rotating_patches_matches_the_reference(num_heads, head_dim, dtype):
    heads = normal(5, num_heads + 3, head_dim, dtype=dtype)[:, :num_heads]
    angles = normal(5, head_dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    actual, expected = (x.rotate_patches(heads, cos_sin) for x in (kernels(), references()))
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("lengths", "head_dim"),
    [((1, 3, 128, 70), 72), slow((600, 256, 9, 257), 64), slow((64, 16, 48, 300), 80)],
)
def test_attention_within_images_matches_the_reference(lengths, head_dim):
    """The second row holds NaN, which must not reach the others."""
    dtype = DTYPES[-1]
    owners = integers([row for row, length in enumerate(lengths) for _ in range(length)])
    positions = integers([x for length in lengths for x in range(length)])
    merged = normal(len(owners), 6, head_dim, dtype=dtype)
    merged[owners == 1] = torch.nan
    arguments = (*merged.split(2, 1), positions, owners, head_dim**-0.5)
    actual = kernels().attend_within_images(*arguments)[owners != 1]
    expected = references().attend_within(*arguments)[owners != 1]
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])
