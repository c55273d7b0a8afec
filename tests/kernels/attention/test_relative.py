import itertools

import pytest
import torch

from tests.kernels.steps import DTYPES, TOLERANCE, integers, kernels, normal, references


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("lengths", "head_dim"), [((1, 3, 70, 64), 20), ((33, 2), 160)])
def test_relative_attention_matches_the_reference(lengths, head_dim, dtype):
    """The second row and the padding hold NaN, which must not reach the other rows."""
    *firsts, end = itertools.accumulate(lengths, initial=0)
    rows = integers([[0, first, n, n] for first, n in zip(firsts, lengths, strict=True)])
    merged = normal(end + 5, 6, head_dim, dtype=dtype)
    scores = normal(2, end + 5, 144, seed=1, dtype=dtype) * head_dim**0.5
    finite = [x for x in range(end) if not firsts[1] <= x < firsts[1] + lengths[1]]
    for token in set(range(end + 5)) - set(finite):
        merged[token] = scores[:, token] = torch.nan
    actual, expected = (
        platform.attend_relative(*merged.split(2, 1), scores, rows, 70, head_dim**-0.5)[finite]
        for platform in (kernels(), references())
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])
