import pytest
import torch

from tests.kernels.steps import (
    DTYPES,
    TOLERANCE,
    integers,
    kernels,
    normal,
    references,
)


def run_encoder_attention(platform, lengths, head_dim, dtype):
    """The second row and the padding hold NaN, which must not reach the other rows."""
    owners = integers([9 - row for row, n in enumerate(lengths) for _ in range(n)] + [-1] * 70)
    positions = integers([x for n in lengths for x in range(n)] + [0] * 70)
    merged, is_finite = normal(len(owners), 6, head_dim, dtype=dtype), (owners >= 0) & (owners != 8)
    merged[~is_finite] = torch.nan
    return platform.attend_within(*merged.split(2, 1), positions, owners, head_dim**-0.5)[is_finite]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("lengths", "head_dim"), [((1, 3, 1, 59, 64, 130, 2), 20), ((515, 9), 64)])
def test_encoder_attention_matches_the_reference(lengths, head_dim, dtype):
    actual, expected = (
        run_encoder_attention(x, lengths, head_dim, dtype) for x in (kernels(), references())
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])
