import pytest
import torch

from stepgraph.kernels.attention.non_causal_reference import EncoderMask
from tests.kernels.steps import (
    DTYPES,
    TOLERANCE,
    integers,
    kernels,
    normal,
    references,
)


def run_encoder_attention(platform, lengths, head_dim, dtype, mask=None):
    """The second row and the padding hold NaN, which must not reach the other rows."""
    owners = integers([9 - row for row, n in enumerate(lengths) for _ in range(n)] + [-1] * 70)
    positions = integers([x for n in lengths for x in range(n)] + [0] * 70)
    merged, is_finite = normal(len(owners), 6, head_dim, dtype=dtype), (owners >= 0) & (owners != 8)
    merged[~is_finite] = torch.nan
    arguments = (*merged.split(2, 1), positions, owners, head_dim**-0.5)
    if mask:
        return platform.attend_within_masked(*arguments, mask)[is_finite]
    return platform.attend_within(*arguments)[is_finite]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("lengths", "head_dim"), [((1, 3, 1, 59, 64, 130, 2), 20), ((515, 9), 64)])
def test_encoder_attention_matches_the_reference(lengths, head_dim, dtype):
    actual, expected = (
        run_encoder_attention(x, lengths, head_dim, dtype) for x in (kernels(), references())
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("window", "has_bias", "hides_keys"), [(9, False, False), (0, True, False), (2, True, True)]
)
def test_a_mask_matches_the_reference(window, has_bias, hides_keys, dtype):
    """With hidden keys, some queries see none in their window."""
    lengths = (1, 3, 20, 150)
    is_attended = integers(list(range(sum(lengths) + 70))) % 16 < 9
    bias = normal(2, 25, seed=1, dtype=dtype) if has_bias else None
    mask = EncoderMask(window, bias, is_attended if hides_keys else None)
    actual, expected = (
        run_encoder_attention(x, lengths, 32, dtype, mask) for x in (kernels(), references())
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])
